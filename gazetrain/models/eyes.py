"""Cropping both eyes from a normalized face, inside a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gazedata.camera import LEFT_EYE_MM
from gazedata.common.errors import UsageError
from gazedata.shards.index import Shards

from .base import ModelConfig


@dataclass(frozen=True)
class EyeCropConfig(ModelConfig):
    eye_x: float = 0.263
    eye_y: float = 0.336
    """Where the eye on the image's left lies on average, as fractions of the crop's side."""

    def __post_init__(self) -> None:
        if not (0 < self.eye_x < 0.5 and 0 < self.eye_y < 1):
            raise UsageError("The model's eye_x must be from 0 to 0.5, and its eye_y from 0 to 1.")

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        framing = datasets[0].manifest.settings.framing
        from_center_mm = LEFT_EYE_MM[0], LEFT_EYE_MM[1] - framing.below_center_mm
        x, y = (round(0.5 + length_mm / framing.width_mm, 3) for length_mm in from_center_mm)
        return replace(self, eye_x=x, eye_y=y)

    @property
    def eye_centers(self) -> Tensor:
        """(2, 2): both, as fractions."""
        return torch.tensor([[self.eye_x, self.eye_y], [1 - self.eye_x, self.eye_y]])


def crop_eyes(x: Tensor, centers_px: Tensor, size_px: tuple[int, int], width: float) -> Tensor:
    """Square faces (B, C, S, S) and eye centres (B, 2, 2) in; (2B, C, *size_px) out, face by face.

    Each crop shows the fraction `width` of the face's side.
    """
    rows, columns = (
        torch.arange(count, dtype=x.dtype, device=x.device) - (count - 1) / 2 for count in size_px
    )
    # In grid_sample's units the face spans -1 to 1, from outer edge to outer edge.
    offsets = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    centers = (2 * centers_px.to(x.dtype) + 1) / x.shape[-1] - 1
    grid = centers[:, :, None, None] + offsets * (2 * width / size_px[1])
    stacked = F.grid_sample(x, grid.flatten(1, 2), align_corners=False)  # one eye above the other
    return stacked.permute(0, 2, 3, 1).reshape(-1, *size_px, x.shape[1]).permute(0, 3, 1, 2)


def mirror_right_eyes(eyes: Tensor) -> Tensor:
    """Flip every second crop from `crop_eyes`, so that one network can learn from both eyes."""
    left, right = eyes.unflatten(0, (-1, 2)).unbind(dim=1)
    return torch.stack([left, right.flip(3)], dim=1).flatten(0, 1)
