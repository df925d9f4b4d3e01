"""Head-pose models, whose trunks become the three-branch model's head branch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from .base import Model, ModelConfig, check_options
from .binned import BinnedAngles
from .layers import OutputLinear
from .resnet import Trunk, TrunkName
from .rotations import euler_to_rotation, geodesic_rad, rotation_to_euler, six_to_rotation


@dataclass(frozen=True)
class HeadPoseConfig(ModelConfig):
    trunk: TrunkName = "resnet50"
    output: Literal["rotation6d", "hopenet"] = "rotation6d"

    def __post_init__(self) -> None:
        check_options(self)

    def build(self, size_px: int) -> "HeadPoseModel":
        """The trunk pools whatever it is given, so any side will do."""
        return Hopenet(self.trunk) if self.output == "hopenet" else Rotation6D(self.trunk)


class HeadPoseModel(Model, ABC):
    def __init__(self, trunk: TrunkName) -> None:
        super().__init__()
        self.trunk = Trunk(trunk)

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Uint8 RGB (B, H, W, 3) in, float32 head-to-normalized-camera rotations (B, 3, 3) out."""

    @abstractmethod
    def loss(self, images: Tensor, head_rotation: Tensor) -> Tensor:
        """The scalar training loss against true rotations (B, 3, 3)."""


class Rotation6D(HeadPoseModel):
    """Regresses two axes of the rotation (Zhou et al., 2019), with a geodesic loss."""

    def __init__(self, trunk: TrunkName) -> None:
        super().__init__(trunk)
        self.out = OutputLinear(self.trunk.features, 6)
        nn.init.normal_(self.out.weight, std=1e-3)
        with torch.no_grad():
            self.out.bias.copy_(torch.eye(2, 3).flatten())  # start by facing the camera

    def forward(self, images: Tensor) -> Tensor:
        return six_to_rotation(self.out(self.trunk(images)))

    def loss(self, images: Tensor, head_rotation: Tensor) -> Tensor:
        return geodesic_rad(self(images), head_rotation).mean()


class Hopenet(HeadPoseModel):
    """Classifies yaw, pitch and roll into 3-degree bins (Ruiz et al., 2018).

    As in its recipe, the stem and the batch statistics stay fixed, and the bins learn 5x as fast.
    """

    def __init__(self, trunk: TrunkName) -> None:
        super().__init__(trunk)
        self.out = BinnedAngles(self.trunk.features, angles=3, bins=66, bin_width_deg=3)
        self.trunk.freeze(stem_only=True)

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        stages = [p for p in self.trunk.parameters() if p.requires_grad]
        return [(stages, 1.0), (list(self.out.parameters()), 5.0)]

    def forward(self, images: Tensor) -> Tensor:
        yaw_rad, pitch_rad, roll_rad = self.out(self.trunk(images)).unbind(dim=1)
        return euler_to_rotation(yaw_rad, pitch_rad, roll_rad)

    def loss(self, images: Tensor, head_rotation: Tensor) -> Tensor:
        angles_rad = torch.stack(rotation_to_euler(head_rotation), dim=1)
        return self.out.loss(self.trunk(images), angles_rad)
