"""The registry of models. Each config's `build(size_px)` gives a model with random weights."""

import inspect
from dataclasses import fields

from gazedata.common.errors import UsageError, unknown_name
from gazedata.common.plugins import discover

from .base import ModelConfig
from .dilated_net import DilatedNetConfig
from .eye_band import EyeBandConfig
from .eye_net import EyeNetConfig
from .folding import folded
from .gazetr import GazeTRConvConfig, GazeTRHybridConfig, GazeTRPureConfig
from .gazetr_screen import GazeTRScreenConfig
from .head_pose import HeadPoseConfig
from .l2cs import L2CSConfig
from .losses import LOSSES
from .three_branch import ThreeBranchConfig
from .timm_backbone import PREFIX as TIMM_PREFIX
from .timm_backbone import TimmConfig

__all__ = [
    "BUILTIN_MODEL",
    "HEAD_POSE_MODEL",
    "LOSSES",
    "MODELS",
    "all_models",
    "find_model",
    "folded",
]

HEAD_POSE_MODEL, BUILTIN_MODEL = "head-pose", "eye-net"
MODELS: dict[str, ModelConfig] = {
    BUILTIN_MODEL: EyeNetConfig(),
    "eye-band": EyeBandConfig(),
    "three-branch": ThreeBranchConfig(),
    "three-branch-small": ThreeBranchConfig(layout="52M"),
    "mobile-former": ThreeBranchConfig(pconv="none", aft=False, gates=False, head_trunk="none"),
    "gazetr-hybrid": GazeTRHybridConfig(),
    "gazetr-pure": GazeTRPureConfig(),
    "gazetr-conv": GazeTRConvConfig(),
    "gazetr-screen": GazeTRScreenConfig(),
    "dilated-net": DilatedNetConfig(),
    "l2cs": L2CSConfig(),
}
"""The gaze models, by name."""
_OWN_NAMES = frozenset([*MODELS, HEAD_POSE_MODEL])


def is_own_model(name: str) -> bool:
    """Whether gazekit defines it, and not a plugin."""
    return name in _OWN_NAMES or name.startswith(TIMM_PREFIX)


def all_models() -> dict[str, ModelConfig]:
    """`MODELS`, with those of $GAZEKIT_PLUGINS and of installed packages."""
    discover("gazekit.models", MODELS)
    return MODELS


def find_model(name: str) -> ModelConfig:
    """A model's spec, with its default options."""
    if name == HEAD_POSE_MODEL:
        return HeadPoseConfig()
    if name.startswith(TIMM_PREFIX):
        return TimmConfig(name)
    if name not in MODELS and name not in all_models():
        error = unknown_name("model", name, [*MODELS, f"{TIMM_PREFIX}NAME"])
        raise UsageError(f"{error} For your own, pass `gazekit --plugin FILE.py`.")
    if not isinstance(MODELS[name], ModelConfig):
        raise UsageError(f"The model {name} must be registered as an instance of a ModelConfig.")
    if not _options(MODELS[name]) <= {field.name for field in fields(MODELS[name])}:
        raise UsageError(f"Put @dataclass(frozen=True) above the config class of {name}.")
    return MODELS[name]


def _options(config: ModelConfig) -> set[str]:
    hints = inspect.get_annotations(type(config)).items()
    return {name for name, hint in hints if "ClassVar" not in str(hint)}
