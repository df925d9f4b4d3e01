"""The two things that a model can learn. A task supplies the label, the loss and the error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gazedata.geometry import FloatArray, angle_between_deg, rotation_between_deg, unit
from gazedata.progress import progress

from .data.corpus import Positions
from .data.reader import Batch, Reader
from .models.base import Faces, GazeModel, Model
from .models.head_pose import HeadPoseModel
from .ranks import Ranks


@dataclass(frozen=True)
class Task:
    label: str
    label_shape: tuple[int, ...]
    loss: Callable[[Any, Batch, str], Tensor]
    """Of a model on a batch, given the recipe's name for the loss."""
    answer: Callable[[Any, Faces], Tensor]
    error_deg: Callable[[FloatArray, FloatArray], FloatArray]
    mean: Callable[[FloatArray], FloatArray]
    """The mean of many labels: the mean baseline."""

    @torch.no_grad()
    def predict(
        self, model: Model, reader: Reader, positions: Positions, ranks: Ranks, title: str
    ) -> tuple[FloatArray, FloatArray]:
        """The answers of a model in eval mode, and the true labels. Each rank does a share."""
        share, pairs = ranks.share(len(positions)), []
        with progress(title, len(positions[share]), "faces") as meter:
            for batch in reader.scan(positions[share]):
                pairs.append(torch.stack([self.answer(model, batch.faces), batch.labels]))
                meter.advance(len(batch.labels))
        everyones = np.zeros((2, len(positions), *self.label_shape))
        if pairs:
            everyones[:, share] = torch.cat(pairs, dim=1).cpu().numpy()
        answers, labels = ranks.sum(everyones)
        return answers, labels


def _gaze_loss(model: GazeModel, batch: Batch, kind: str) -> Tensor:
    x, y, z = batch.labels.unbind(-1)
    pitch_rad, yaw_rad = torch.atan2(-y, torch.hypot(x, z)), torch.atan2(-x, -z)
    if kind == "own":
        return model.own_loss(batch.faces, pitch_rad, yaw_rad)
    estimate = model.estimate(batch.faces)
    if kind == "angular":
        sine = torch.linalg.vector_norm(torch.linalg.cross(estimate.gaze, batch.labels), dim=-1)
        return torch.atan2(sine, (estimate.gaze * batch.labels).sum(-1)).mean()
    distance = F.l1_loss if kind == "l1" else F.mse_loss
    return distance(torch.stack(estimate), torch.stack([pitch_rad, yaw_rad]))


def _head_loss(model: HeadPoseModel, batch: Batch, kind: str) -> Tensor:
    return model.loss(batch.images, batch.labels)


def _mean_rotation(rotations: FloatArray) -> FloatArray:
    from scipy.spatial.transform import Rotation  # Slow to import.

    return np.asarray(Rotation.from_matrix(rotations).mean().as_matrix())


TASKS = {
    "gaze": Task(
        label="gaze",
        label_shape=(3,),
        loss=_gaze_loss,
        answer=lambda model, faces: model.estimate(faces).gaze,
        error_deg=angle_between_deg,
        mean=lambda gazes: unit(gazes.mean(0)),
    ),
    "head-pose": Task(
        label="head_rotation",
        label_shape=(3, 3),
        loss=_head_loss,
        answer=lambda model, faces: model(faces.images),
        error_deg=rotation_between_deg,
        mean=_mean_rotation,
    ),
}
