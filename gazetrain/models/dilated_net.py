"""Dilated-Net (Chen and Shi, 2018): a small face, and both eyes through dilated convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from gazedata.progress import note
from gazedata.shards.index import Shards

from .base import Faces, GazeEstimate, GazeModel, Recipe, check_size
from .eyes import EyeCropConfig, crop_eyes
from .layers import OutputLinear, Pixels, init_convolutions, resized

_FACE_PX = 96
_EYE_SIZE_PX = 64, 96
_EYE_FRACTION = 60 / 224
"""Of the face's width: MPIIGaze's 60 px eye patch, at the 224 px face's scale."""


@dataclass(frozen=True)
class DilatedNetConfig(EyeCropConfig):
    fixed_eyes: bool = False
    """Crop at `eye_x` and `eye_y`, and not around each face's own eye centres."""

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        if all(shards.with_label("eye_centers_px").all() for shards in datasets):
            return super().for_shards(datasets)
        note("Some faces have no eye centres, so this model always crops at their average place.")
        return replace(super().for_shards(datasets), fixed_eyes=True)

    def recipes(self, family: str) -> dict[str, Recipe]:
        # A tenth every 8,000 steps, which is 12.2 epochs of an MPIIFaceGaze fold.
        paper = Recipe(100, 64, 1e-3, loss="l2").stepped(0, 12.2, 12.2, 0.1)
        return {"paper": paper, "strong": paper.strengthened()}

    def build(self, size_px: int) -> "DilatedNet":
        check_size(size_px)
        return DilatedNet(self)


class DilatedNet(GazeModel):
    fixed_eyes: Tensor

    def __init__(self, config: DilatedNetConfig) -> None:
        super().__init__()
        self.inputs = () if config.fixed_eyes else ("eye_centers_px",)
        self.register_buffer("fixed_eyes", config.eye_centers, persistent=False)
        self.pixels = Pixels(standardize=False)
        self.eye = nn.Sequential(
            *_vgg_start(),
            _conv(128, 64, kernel=1),
            _conv(64, 64, dilation=(2, 2)),
            _conv(64, 64, dilation=(3, 3)),
            _conv(64, 128, dilation=(4, 5)),
            _conv(128, 128, dilation=(5, 11)),
            nn.Flatten(),
            _dense(128 * 4 * 6, 256),
        )
        self.face = nn.Sequential(
            *_vgg_start(),
            nn.MaxPool2d(2),
            _conv(128, 256),
            _conv(256, 256),
            _conv(256, 256),
            nn.Sequential(nn.Conv2d(256, 64, 1), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
            _conv(64, 64),
            _conv(64, 64),
            nn.MaxPool2d(2),
            nn.Flatten(),
            _dense(64 * 6 * 6, 256),
            _dense(256, 32),
        )
        self.fuse = _dense(32 + 2 * 256, 256)
        self.out = OutputLinear(256, 2)
        init_convolutions(self)
        # With PyTorch's default, dropout alone would scatter the first predictions by 30 degrees.
        nn.init.normal_(self.out.weight, std=1e-3)

    def estimate(self, faces: Faces) -> GazeEstimate:
        if self.inputs:
            centers_px = faces.eye_centers_px
        else:
            centers_px = (self.fixed_eyes * faces.images.shape[1] - 0.5).expand(
                faces.images.shape[0], 2, 2
            )
        x = self.pixels(faces.images)
        eyes = self.eye(crop_eyes(x, centers_px, _EYE_SIZE_PX, _EYE_FRACTION)).reshape(-1, 2 * 256)
        features = self.fuse(torch.cat([self.face(resized(x, _FACE_PX)), eyes], dim=1))
        yaw_rad, pitch_rad = self.out(features).unbind(dim=1)
        return GazeEstimate(pitch_rad, yaw_rad)


def _vgg_start() -> list[nn.Module]:
    return [_conv(3, 64), _conv(64, 64), nn.MaxPool2d(2), _conv(64, 128), _conv(128, 128)]


def _conv(
    inputs: int, outputs: int, kernel: int = 3, dilation: tuple[int, int] | None = None
) -> nn.Sequential:
    """Dilated convolutions are not padded: they are what shrinks the eye's map."""
    padding = 0 if dilation else kernel // 2
    conv = nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation or 1)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _dense(inputs: int, outputs: int) -> nn.Sequential:
    linear = nn.Linear(inputs, outputs)
    return nn.Sequential(linear, nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.5))
