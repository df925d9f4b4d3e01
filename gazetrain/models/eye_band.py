"""eye-band: a pretrained backbone on the band across the eyes, one half of it at a time.

The half on the image's right is mirrored, so one network learns from both eyes. With few people to
learn from, that generalizes far better than seeing the whole face, or even the whole band.
"""

import math
from dataclasses import dataclass, replace
from typing import cast, get_args

import torch
from torch import Tensor, nn

from gazedata.common.errors import UsageError, unknown_name

from ..config import REAL_FACES, Recipe
from .base import Faces, GazeEstimate, GazeModel, Pretrained, check_size
from .eyes import EyeCropConfig, crop_eyes, mirror_right_eyes
from .layers import OutputLinear, pixel_rows
from .resnet import ResNet, TrunkName, imagenet
from .timm_backbone import PREFIX, TimmBackbone, fine_tuning, timm_weights

_EYE_SIZE_PX = 48, 64
_EYE_WIDTH = 0.65
"""As a fraction of the distance between the eyes: 69 px of a 224 px crop."""
_MIN_CONTRAST, _PHOTO_MEAN, _PHOTO_STD = 0.01, 0.45, 0.225
_AUGMENTATION = replace(REAL_FACES, roll_deg=10, light=0.4, stretch=0.25, glare=0.4, noise=0.03)


@dataclass(frozen=True)
class EyeBandConfig(EyeCropConfig):
    backbone: str = "resnet18"
    """Or "resnet50", or "timm/NAME"."""
    stages: int = 2
    """Of a ResNet's four. Early maps show where the iris lies, and less of the person."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.is_timm or self.backbone in get_args(TrunkName)):
            raise unknown_name("backbone", self.backbone, [*get_args(TrunkName), f"{PREFIX}NAME"])
        if not 1 <= self.stages <= 4:
            raise UsageError(f"The model's stages is {self.stages}; it must be from 1 to 4.")

    @property
    def is_timm(self) -> bool:
        return self.backbone.startswith(PREFIX)

    @property
    def pretrained(self) -> Pretrained:
        return timm_weights(self.backbone) if self.is_timm else imagenet("trunk")

    def recipes(self, family: str) -> dict[str, Recipe]:
        schedule = Recipe(12, 16, 3e-4, weight_decay=0.01, loss="own", warmup=0.1, decay="cosine")
        recipe = replace(schedule, augmentation=_AUGMENTATION)
        return {"strong": fine_tuning(self.backbone, recipe) if self.is_timm else recipe}

    def build(self, size_px: int) -> "EyeBand":
        check_size(size_px)
        return EyeBand(self)


class EyeBand(GazeModel):
    eye_centers: Tensor
    trunk: ResNet | TimmBackbone

    def __init__(self, config: EyeBandConfig) -> None:
        super().__init__()
        self.register_buffer("eye_centers", config.eye_centers, persistent=False)
        self.eye_width = _EYE_WIDTH * (1 - 2 * config.eye_x)
        if config.is_timm:
            self.trunk, self.cells = TimmBackbone(config.backbone, _EYE_SIZE_PX), 1
        else:
            self.trunk = ResNet(cast(TrunkName, config.backbone), config.stages).freeze(
                stem_only=True
            )
            self.cells = math.prod(
                math.ceil(side / 2 ** (config.stages + 1)) for side in _EYE_SIZE_PX
            )
        self.dropout = nn.Dropout(0.2)
        self.out = OutputLinear(self.trunk.features * self.cells, 2).start_near_zero()

    def estimate(self, faces: Faces) -> GazeEstimate:
        return GazeEstimate(*self._each_eye_rad(faces.images).mean(dim=1).unbind(dim=1))

    def own_loss(self, batch: Faces) -> Tensor:
        """L1 for each eye apart, so that neither can rely on the other."""
        labels_rad = GazeEstimate.of(batch.gaze).angles_rad[:, None]
        return (self._each_eye_rad(batch.images) - labels_rad).abs().mean()

    def _each_eye_rad(self, images: Tensor) -> Tensor:
        """Pitch and yaw (B, 2, 2), from the eye on the image's left and from the other."""
        eyes = self._eyes(images)
        if isinstance(self.trunk, TimmBackbone):
            features = self.trunk(eyes * _PHOTO_STD + _PHOTO_MEAN)
        else:  # The whole map, since pooling it would lose where the iris lies.
            features = pixel_rows(self.trunk(eyes)).flatten(1) / math.sqrt(self.cells)
        left, right = self.out(self.dropout(features)).unflatten(0, (-1, 2)).unbind(dim=1)
        return torch.stack([left, torch.stack([right[:, 0], -right[:, 1]], dim=1)], dim=1)

    def _eyes(self, images: Tensor) -> Tensor:
        """(2B, 3, H, W) in grey, each standardized: colour and light say nothing of gaze."""
        grey = images.to(self.eye_centers.dtype).mean(dim=3)[:, None] / 255
        centers_px = (self.eye_centers * images.shape[1] - 0.5).expand(images.shape[0], 2, 2)
        eyes = mirror_right_eyes(crop_eyes(grey, centers_px, _EYE_SIZE_PX, self.eye_width))
        deviation, mean = torch.std_mean(eyes, dim=(2, 3), keepdim=True)
        eyes = (eyes - mean) / (deviation + _MIN_CONTRAST)
        return eyes.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
