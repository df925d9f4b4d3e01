"""The registry of models. Each config's `build(size_px)` gives a model with random weights."""

from gazedata.common.errors import unknown_name

from .base import ModelConfig
from .dilated_net import DilatedNetConfig
from .eye_band import EyeBandConfig
from .folding import folded
from .gazetr import GazeTRConvConfig, GazeTRHybridConfig, GazeTRPureConfig
from .head_pose import HeadPoseConfig
from .l2cs import L2CSConfig
from .losses import LOSSES
from .three_branch import ThreeBranchConfig

__all__ = ["HEAD_POSE_MODEL", "LOSSES", "MODELS", "find_model", "folded"]

HEAD_POSE_MODEL = "head-pose"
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
"""The gaze models, by name."""


def find_model(name: str) -> ModelConfig:
    """A model's spec, with its default options."""
    if name == HEAD_POSE_MODEL:
        return HeadPoseConfig()
    if name not in MODELS:
        raise unknown_name("model", name, MODELS)
    return MODELS[name]
