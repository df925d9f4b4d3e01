"""The three-branch model (Lyu and Wang, 2024): a CNN, tokens and a head-pose trunk, fused."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from .base import Faces, GazeEstimate, GazeModel, ModelConfig, Recipe, check_options, check_size
from .layers import OutputLinear
from .mobile_former import LAYOUTS, LayoutName, MobileFormer, PConvMode, init_linears
from .resnet import Trunk

_FUSED_WIDTH = 128
_HEAD_WIDTH = 64


@dataclass(frozen=True)
class ThreeBranchConfig(ModelConfig):
    layout: LayoutName = "294M"
    pconv: PConvMode = "stride1"
    aft: bool = True
    """Mix the tokens by AFT, or by Mobile-Former's attention."""
    gates: bool = True
    """Gate the CNN's and the head's features, or leave them as Mobile-Former would."""
    fuse_hidden: int = 0
    """The width of an extra layer before the fusion, or 0 for none."""
    head_trunk: Literal["resnet50", "resnet18", "none"] = "resnet50"
    finetune_head: bool = False

    def __post_init__(self) -> None:
        check_options(self, fuse_hidden=0)

    def recipes(self, family: str) -> dict[str, Recipe]:
        paper, strong = super().recipes(family).values()
        return {"paper": replace(paper, loss="l1"), "strong": replace(strong, loss="angular")}

    @property
    def head_branch(self) -> str | None:
        return None if self.head_trunk == "none" else self.head_trunk

    def with_head_branch(self, trunk: Any) -> Self:
        finetune_head = self.finetune_head and trunk is not None
        return replace(self, head_trunk=trunk or "none", finetune_head=finetune_head)

    def build(self, size_px: int) -> "ThreeBranch":
        check_size(size_px)
        return ThreeBranch(self)


class ThreeBranch(GazeModel):
    def __init__(self, config: ThreeBranchConfig) -> None:
        super().__init__()
        self.config = config
        layout = LAYOUTS[config.layout]
        self.backbone = MobileFormer(layout, config.pconv, config.aft)
        self.gate = nn.SiLU() if config.gates else nn.Hardswish()  # the paper's u sigmoid(u)
        self.fuse = _fusion(self.backbone.features + layout.token_width, config.fuse_hidden)
        self.trunk: Trunk | None = None
        if config.head_trunk != "none":
            self.trunk = Trunk(config.head_trunk)
            if not config.finetune_head:
                self.trunk.freeze()
            self.head = nn.Sequential(
                nn.Linear(self.trunk.features, _HEAD_WIDTH),  # a 1x1 convolution of a 1x1 map
                nn.SiLU() if config.gates else nn.Identity(),
            )
            init_linears(self.head)
        self.out = OutputLinear(_FUSED_WIDTH + (0 if self.trunk is None else _HEAD_WIDTH), 2)
        init_linears(self.fuse)
        init_linears(self.out)

    @property
    def head_branch(self) -> Trunk | None:
        return self.trunk

    @property
    def frozen_trunk(self) -> Trunk | None:
        return None if self.config.finetune_head else self.trunk

    def estimate(self, faces: Faces) -> GazeEstimate:
        pooled, token = self.backbone(faces.images)
        features = self.fuse(torch.cat([self.gate(pooled), token], dim=1))
        if self.trunk is not None:
            features = torch.cat([features, self.head(self._head_features(self.trunk, faces))], 1)
        yaw_rad, pitch_rad = self.out(features).unbind(dim=1)
        return GazeEstimate(pitch_rad, yaw_rad)

    def _head_features(self, trunk: Trunk, faces: Faces) -> Tensor:
        if self.config.finetune_head or "trunk_features" not in vars(faces):
            return trunk(faces.images)
        return faces.trunk_features[:, 0].to(self.out.weight.dtype)


def _fusion(inputs: int, hidden: int) -> nn.Sequential:
    extra = [nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.Hardswish()] if hidden else []
    return nn.Sequential(*extra, nn.Linear(hidden or inputs, _FUSED_WIDTH), nn.Hardswish())
