"""Each loss and each metric, against numbers worked out by hand."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from gazetrain.batch import Faces
from gazetrain.evaluation.metrics import euler_mae_deg
from gazetrain.models.base import GazeEstimate, GazeModel
from gazetrain.models.losses import compute_loss

LOOKING_UP = [0, -math.sin(0.3), -math.cos(0.3)]


class LooksUp(GazeModel):
    """Answers a pitch of 0.1 and no yaw."""

    def estimate(self, faces):
        return GazeEstimate(pitch_rad=torch.tensor([0.1]), yaw_rad=torch.tensor([0.0]))

    def own_loss(self, batch):
        label = GazeEstimate.of(batch.gaze)
        return (label.pitch_rad + 10 * label.yaw_rad).sum()


@pytest.mark.parametrize(
    ("loss", "expected"), [("l1", 0.2 / 2), ("l2", 0.2**2 / 2), ("angular", 0.2), ("own", 0.3)]
)
def test_each_gaze_loss_sets_pitch_against_pitch(loss, expected):
    batch = Faces(torch.empty(1), gaze=torch.tensor([LOOKING_UP]))
    assert compute_loss(LooksUp(), batch, loss).item() == pytest.approx(expected, abs=1e-6)


def test_euler_errors_of_either_sign_add_up():
    first, second = (
        Rotation.from_euler("XYZ", angles_deg, degrees=True).as_matrix()
        for angles_deg in ([[10, 20, 30], [0, 0, 179]], [[13, 14, 30], [0, 0, -178]])
    )
    assert euler_mae_deg(first, second) == pytest.approx(np.mean([3, 6, 0, 0, 0, 3]))
