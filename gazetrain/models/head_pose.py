"""Head-pose models, whose trunks become the three-branch model's head branch.

Nothing here multiplies matrices, so autocast leaves the rotations in float32.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import Augmentation
from .base import Faces, Model, ModelConfig, Pretrained, Recipe, check_options
from .layers import BinnedAngles, OutputLinear
from .resnet import Trunk, TrunkName, imagenet

_RECIPES = {
    "rotation": Recipe(
        epochs=20,
        batch_size=16,
        lr=2e-3,
        weight_decay=0.01,
        loss="own",
        warmup=0.1,
        decay="cosine",
        augmentation=Augmentation(mirror=True, shift=0.02, zoom=0.05, roll_deg=15, color=0.1),
    ),
    "hopenet": Recipe(
        epochs=25,
        batch_size=128,
        lr=1e-5,
        betas=(0.9, 0.999),
        loss="own",
        augmentation=Augmentation(mirror=True, shift=0.033, zoom=0.08, blur=0.05),
    ),
}


@dataclass(frozen=True)
class HeadPoseConfig(ModelConfig):
    trunk: TrunkName = "resnet50"
    output: Literal["rotation6d", "hopenet"] = "rotation6d"

    task = "head-pose"

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def pretrained(self) -> Pretrained:
        return imagenet("trunk")

    def recipes(self, family: str) -> dict[str, Recipe]:
        return _RECIPES

    def build(self, size_px: int) -> Model:
        """The trunk pools whatever it is given, so any side will do."""
        return Hopenet(self.trunk) if self.output == "hopenet" else Rotation6D(self.trunk)


class Rotation6D(Model):
    """Regresses two axes of the rotation (Zhou et al., 2019), with a geodesic loss."""

    def __init__(self, trunk: TrunkName) -> None:
        super().__init__()
        self.trunk = Trunk(trunk)
        self.out = OutputLinear(self.trunk.features, 6)
        nn.init.normal_(self.out.weight, std=1e-3)
        with torch.no_grad():
            self.out.bias.copy_(torch.eye(2, 3).flatten())  # start by facing the camera

    def outputs(self, faces: Faces) -> dict[str, Tensor]:
        return {"head_rotation": six_to_rotation(self.out(self.trunk(faces.images)))}

    def own_loss(self, batch: Faces) -> Tensor:
        return geodesic_rad(self(batch.images), batch.head_rotation).mean()


class Hopenet(Model):
    """Classifies yaw, pitch and roll into 3-degree bins (Ruiz et al., 2018).

    As in its recipe, the stem and the batch statistics stay fixed, and the bins learn 5x as fast.
    """

    def __init__(self, trunk: TrunkName) -> None:
        super().__init__()
        self.trunk = Trunk(trunk).freeze(stem_only=True)
        self.out = BinnedAngles(self.trunk.features, angles=3, bins=66, bin_width_deg=3)

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        stages = [p for p in self.trunk.parameters() if p.requires_grad]
        return [(stages, 1.0), (list(self.out.parameters()), 5.0)]

    def outputs(self, faces: Faces) -> dict[str, Tensor]:
        return {"head_rotation": from_hopenet_angles(self.out(self.trunk(faces.images)))}

    def own_loss(self, batch: Faces) -> Tensor:
        return self.out.loss(self.trunk(batch.images), to_hopenet_angles(batch.head_rotation))


def six_to_rotation(six: Tensor) -> Tensor:
    """The rotation whose x and y axes are two rough vectors (..., 6), by Gram-Schmidt."""
    x = F.normalize(six[..., :3], dim=-1)
    z = F.normalize(torch.linalg.cross(x, six[..., 3:]), dim=-1)
    return torch.stack([x, torch.linalg.cross(z, x), z], dim=-1)


def geodesic_rad(a: Tensor, b: Tensor) -> Tensor:
    """The angle (...) between two rotations. Unlike acos, its gradient is finite at 0 and pi."""
    twice_sine = torch.linalg.vector_norm(torch.linalg.cross(a, b).sum(dim=-2), dim=-1)
    twice_cosine = (a * b).sum(dim=(-2, -1)) - 1
    return torch.atan2(twice_sine, twice_cosine)


def from_hopenet_angles(angles_rad: Tensor) -> Tensor:
    """Rotations (B, 3, 3) from Euler angles (B, 3) in the order of its bins: yaw, pitch, roll."""
    (sy, sp, sr), (cy, cp, cr) = angles_rad.sin().unbind(-1), angles_rad.cos().unbind(-1)
    rows = [
        [cy * cr, -cy * sr, sy],
        [cp * sr - sp * sy * cr, cp * cr + sp * sy * sr, sp * cy],
        [-sp * sr - cp * sy * cr, cp * sy * sr - sp * cr, cp * cy],
    ]
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)


def to_hopenet_angles(rotation: Tensor) -> Tensor:
    """The inverse, on the device. A profile gets a yaw of 95, not of 85 with a roll near 180."""
    top, last = rotation[..., 0, :], rotation[..., :, 2]
    sign = torch.where(top[..., 0] + last[..., 2] < 0, -1, 1)  # of cos(yaw)
    yaw_rad = torch.atan2(top[..., 2], sign * torch.hypot(top[..., 0], top[..., 1]))
    pitch_rad = torch.atan2(sign * last[..., 1], sign * last[..., 2])
    roll_rad = torch.atan2(-sign * top[..., 1], sign * top[..., 0])
    return torch.stack([yaw_rad, pitch_rad, roll_rad], dim=-1)
