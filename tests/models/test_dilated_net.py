import pytest
import torch
from torch.testing import assert_close

from gazedata.common.errors import GazekitError
from gazetrain.models import MODELS
from gazetrain.models.eyes import crop_eyes


def test_eye_patches_cover_60_by_40_px_about_each_centre():
    y, x = torch.meshgrid(torch.arange(224.0), torch.arange(224.0), indexing="ij")
    faces = torch.stack([torch.stack([x, y, torch.full_like(x, index)]) for index in range(2)])
    centers_px = torch.tensor([[[60.0, 80.0], [160.5, 84.0]], [[70.0, 90.0], [150.0, 70.25]]])
    eyes = crop_eyes(faces, centers_px, (64, 96), 60 / 224)  # each pixel says where it came from
    assert eyes.shape == (4, 3, 64, 96)
    assert_close(eyes[:, :2].mean((2, 3)), centers_px.flatten(0, 1))
    assert_close(eyes[:, 2].mean((1, 2)), torch.tensor([0.0, 0.0, 1.0, 1.0]))
    span_px = torch.tensor([60 * 95 / 96, 40 * 63 / 64])
    assert_close(eyes[:, :2, -1, -1] - eyes[:, :2, 0, 0], span_px.expand(4, 2))


def test_faces_without_eye_centres_are_refused():
    model = MODELS["dilated-net"].build(64)
    assert model.inputs == ("eye_centers_px",)
    with pytest.raises(GazekitError, match="no eye_centers_px"):
        model(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))
