"""The losses that a recipe can name for any gaze model."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Faces, GazeEstimate, GazeModel, Model


def _angular_rad(estimate: GazeEstimate, batch: Faces) -> Tensor:
    sine = torch.linalg.vector_norm(torch.linalg.cross(estimate.gaze, batch.gaze), dim=-1)
    return torch.atan2(sine, (estimate.gaze * batch.gaze).sum(-1)).mean()


LOSSES: dict[str, Callable[[GazeEstimate, Faces], Tensor]] = {
    "l1": lambda estimate, batch: F.l1_loss(
        estimate.angles_rad, GazeEstimate.of(batch.gaze).angles_rad
    ),
    "l2": lambda estimate, batch: F.mse_loss(
        estimate.angles_rad, GazeEstimate.of(batch.gaze).angles_rad
    ),
    "angular": _angular_rad,
}


def compute_loss(model: Model, batch: Faces, name: str) -> Tensor:
    if name == "auto":
        name = "l1" if type(model).own_loss is Model.own_loss else "own"
    if name == "own":
        return model.own_loss(batch)
    assert isinstance(model, GazeModel)
    return LOSSES[name](model.estimate(batch.only(model.inputs)), batch)
