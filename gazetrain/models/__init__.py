"""The gaze models by name. Each config's `build(size_px)` gives a model with random weights."""

from .base import ModelConfig
from .dilated_net import DilatedNetConfig
from .eye_band import EyeBandConfig
from .folding import folded
from .gazetr import GazeTRConvConfig, GazeTRHybridConfig, GazeTRPureConfig
from .l2cs import L2CSConfig
from .three_branch import ThreeBranchConfig

__all__ = ["MODELS", "folded"]

MODELS: dict[str, ModelConfig] = {
    "eye-band": EyeBandConfig(),
    "three-branch": ThreeBranchConfig(),
    "three-branch-small": ThreeBranchConfig(layout="52M"),
    "mobile-former": ThreeBranchConfig(pconv="none", aft=False, gates=False, head_trunk="none"),
    "gazetr-hybrid": GazeTRHybridConfig(),
    "gazetr-pure": GazeTRPureConfig(),
    "gazetr-conv": GazeTRConvConfig(),
    "dilated-net": DilatedNetConfig(),
    "l2cs": L2CSConfig(),
}
