"""eye-band: a pretrained ResNet on the band across the eyes, one half of it at a time.

The half on the image's right is mirrored, so one network learns from both eyes. With few people to
learn from, that generalizes far better than seeing the whole face, or even the whole band.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from ..config import REAL_FACES, Recipe
from .base import Faces, GazeEstimate, GazeModel, Pretrained, check_options, check_size
from .eyes import EyeCropConfig, crop_eyes
from .layers import OutputLinear, pixel_rows
from .resnet import ResNet, imagenet

_EYE_SIZE_PX = 48, 64
_EYE_WIDTH = 0.65
"""As a fraction of the distance between the eyes: 69 px of a 224 px crop."""
_MIN_CONTRAST = 0.01


@dataclass(frozen=True)
class EyeBandConfig(EyeCropConfig):
    backbone: Literal["resnet18", "resnet50"] = "resnet18"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self)

    @property
    def pretrained(self) -> Pretrained:
        return imagenet("trunk")

    def recipes(self, family: str) -> dict[str, Recipe]:
        schedule = Recipe(12, 16, 3e-4, weight_decay=0.01, loss="own", warmup=0.1, decay="cosine")
        return {"strong": replace(schedule, augmentation=replace(REAL_FACES, roll_deg=10))}

    def build(self, size_px: int) -> "EyeBand":
        check_size(size_px)
        return EyeBand(self)


class EyeBand(GazeModel):
    eye_centers: Tensor

    def __init__(self, config: EyeBandConfig) -> None:
        super().__init__()
        self.register_buffer("eye_centers", config.eye_centers, persistent=False)
        self.eye_width = _EYE_WIDTH * (1 - 2 * config.eye_x)
        self.trunk = ResNet(config.backbone, stages=3).freeze(stem_only=True)
        self.out = OutputLinear(self.trunk.features, 2)
        nn.init.normal_(self.out.weight, std=1e-3)
        nn.init.zeros_(self.out.bias)

    def estimate(self, faces: Faces) -> GazeEstimate:
        return GazeEstimate(*self._each_eye_rad(faces.images).mean(dim=1).unbind(dim=1))

    def own_loss(self, batch: Faces) -> Tensor:
        """L1 for each eye apart, so that neither can rely on the other."""
        labels_rad = GazeEstimate.of(batch.gaze).angles_rad[:, None]
        return (self._each_eye_rad(batch.images) - labels_rad).abs().mean()

    def _each_eye_rad(self, images: Tensor) -> Tensor:
        """Pitch and yaw (B, 2, 2), from the eye on the image's left and from the other."""
        features = pixel_rows(self.trunk(self._eyes(images))).mean(dim=1)
        left, right = self.out(features).unflatten(0, (-1, 2)).unbind(dim=1)
        return torch.stack([left, torch.stack([right[:, 0], -right[:, 1]], dim=1)], dim=1)

    def _eyes(self, images: Tensor) -> Tensor:
        """(2B, 3, H, W) in grey, each standardized: colour and light say nothing of gaze."""
        grey = images.to(self.eye_centers.dtype).mean(dim=3)[:, None] / 255
        centers_px = (self.eye_centers * images.shape[1] - 0.5).expand(images.shape[0], 2, 2)
        eyes = crop_eyes(grey, centers_px, _EYE_SIZE_PX, self.eye_width)
        left, right = eyes.unflatten(0, (-1, 2)).unbind(dim=1)
        eyes = torch.stack([left, right.flip(3)], dim=1).flatten(0, 1)
        deviation, mean = torch.std_mean(eyes, dim=(2, 3), keepdim=True)
        eyes = (eyes - mean) / (deviation + _MIN_CONTRAST)
        return eyes.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
