"""Checkpoints from the authors of Hopenet, GazeTR and L2CS-Net, turned into gazekit's models."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, shortlist, unknown_name
from gazedata.sources import SOURCES

from .base import ModelConfig
from .gazetr import GazeTRHybridConfig
from .head_pose import HeadPoseConfig
from .l2cs import L2CSConfig

Weights = dict[str, Tensor]

_SIZE_PX = 224
_L2CS_BIN_WIDTHS_DEG = {90: 4.0, 28: 3.0}  # for Gaze360 and MPIIFaceGaze


@dataclass(frozen=True)
class Checkpoint:
    """`config.build(framing.size_px).load_state_dict(weights)` gives the authors' model."""

    model_name: str
    config: ModelConfig
    framing: Framing
    """That of the data behind the published file."""
    weights: Weights
    licence: str


@dataclass(frozen=True)
class _Kind:
    model_name: str
    mark: str
    """A key that only this kind has."""
    config: Callable[[Weights], ModelConfig]
    prefixes: dict[str, tuple[str, ...]]
    """How a key starts here, and how it starts in the file; several are joined end to end."""
    licence: str
    bgr_key: str | None = None
    """The first convolution, if it was trained on BGR."""

    def sources(self, key: str) -> list[str]:
        ours = next((prefix for prefix in self.prefixes if key.startswith(prefix)), "")
        return [theirs + key.removeprefix(ours) for theirs in self.prefixes.get(ours, ("",))]


def _l2cs_config(weights: Weights) -> L2CSConfig:
    bins = weights["fc_yaw_gaze.bias"].numel()
    if bins not in _L2CS_BIN_WIDTHS_DEG:
        raise GazekitError(
            f"it has {bins} bins, whose width is unknown. The authors' files have 90 or 28"
        )
    bottlenecks = "layer1.0.conv3.weight" in weights
    return L2CSConfig("resnet50" if bottlenecks else "resnet18", bins, _L2CS_BIN_WIDTHS_DEG[bins])


_KINDS = {
    "hopenet": _Kind(
        model_name="head-pose",
        mark="fc_roll.bias",
        config=lambda _: HeadPoseConfig("resnet50", "hopenet"),
        prefixes={"trunk.": ("",), "out.logits.": ("fc_yaw.", "fc_pitch.", "fc_roll.")},
        licence="Hopenet's repository is under Apache-2.0. Its published weights have no licence "
        "of their own and were trained on 300W-LP, whose terms may apply.",
    ),
    "gazetr": _Kind(
        model_name="gazetr-hybrid",
        mark="feed.bias",
        config=lambda _: GazeTRHybridConfig(),
        prefixes={
            "embed.resnet.": ("base_model.",),
            "embed.narrow.": ("base_model.conv.",),
            "encoder.class_token": ("cls_token",),
            "encoder.positions": ("pos_embedding.weight",),
            "out.": ("feed.",),
        },
        licence="GazeTR's code is under CC BY-NC-SA 4.0 (non-commercial). Its published weights "
        "have no licence of their own and were trained on ETH-XGaze, whose terms may apply.",
        bgr_key="embed.resnet.conv1.weight",
    ),
    "l2cs": _Kind(
        model_name="l2cs",
        mark="fc_yaw_gaze.bias",
        config=_l2cs_config,
        # The authors' scripts swap the two names twice, so each layer does learn what it says.
        prefixes={"trunk.": ("",), "out.logits.": ("fc_yaw_gaze.", "fc_pitch_gaze.")},
        licence="L2CS-Net's repository is under the MIT licence. Its published weights have no "
        "licence of their own and were trained on Gaze360 or MPIIFaceGaze, whose terms may apply.",
    ),
}
KINDS = tuple(_KINDS)


def read_checkpoint(kind: str, path: Path | str) -> Checkpoint:
    """Read a state dict that the authors' code saved. No code in the file is ever run."""
    if kind not in _KINDS:
        raise unknown_name("kind of checkpoint", kind, KINDS)
    spec, theirs = _KINDS[kind], _load(Path(path))
    if spec.mark not in theirs:
        others = [name for name, other in _KINDS.items() if other.mark in theirs]
        remedy = f"Import it as {others[0]}." if others else "Check the file and the kind."
        raise GazekitError(f"{path} is not a {kind} checkpoint: it has no {spec.mark}. {remedy}")
    try:
        config = spec.config(theirs)
        weights = _convert(theirs, spec, config)
    except GazekitError as error:
        raise GazekitError(
            f"{path} does not fit {kind}: {error}. Use a checkpoint of the authors' own model."
        ) from error
    return Checkpoint(spec.model_name, config, _framing(config), weights, spec.licence)


def _framing(config: ModelConfig) -> Framing:
    if isinstance(config, L2CSConfig):
        return SOURCES["gaze360" if config.bins == 90 else "mpiifacegaze"].framings["benchmark"]
    if isinstance(config, HeadPoseConfig):
        return SOURCES["300wlp"].framings["benchmark"]  # The nearest to Hopenet's loose boxes.
    return Framing(correct_lens=False)  # ETH-XGaze's.


def _load(path: Path) -> Weights:
    if not path.is_file():
        raise GazekitError(f"{path} is not a file. Give the path of the downloaded checkpoint.")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Hopenet's files were written by Python 2, hence the encoding.
            loaded = torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except Exception as error:  # a damaged pickle can raise almost anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise GazekitError(
                f"{path} names Python objects besides weights. Loading them could run any code, "
                "so nothing was loaded. Use a file that holds only a state dict; if this should "
                "be one, download it again."
            ) from error
        raise GazekitError(
            f"{path} cannot be read as a PyTorch checkpoint. If the download was cut short or "
            "gave a web page, download it again."
        ) from error
    if not isinstance(loaded, dict) or not all(isinstance(v, Tensor) for v in loaded.values()):
        raise GazekitError(f"{path} is not a bare state dict. Save only `model.state_dict()`.")
    return {str(key).removeprefix("module."): value for key, value in loaded.items()}


def _convert(theirs: Weights, spec: _Kind, config: ModelConfig) -> Weights:
    with torch.device("meta"):
        expected = config.build(_SIZE_PX).state_dict()
    # Old files have no batch counters, and nothing reads them.
    weights = {key: torch.tensor(0) for key in expected if _is_counter(key)}
    sources = {key: spec.sources(key) for key in expected if key not in weights}
    _check_keys(theirs, [name for names in sources.values() for name in names])
    for key, names in sources.items():
        rows, *rest = expected[key].shape
        for name in names:
            _check_tensor(name, theirs[name], (rows // len(names), *rest))
        weights[key] = torch.cat([theirs[name].detach() for name in names]).float()
    if spec.bgr_key:
        weights[spec.bgr_key] = weights[spec.bgr_key].flip(1)
    return weights


def _check_keys(theirs: Weights, needed: list[str]) -> None:
    if missing := [name for name in needed if name not in theirs]:
        raise GazekitError(f"it lacks {shortlist(missing, 3)}")
    # A deeper ResNet has every key of a shallower one, and would load without complaint.
    spare = sorted(theirs.keys() - set(needed))
    if extra := [n for n in spare if not _is_counter(n) and not n.startswith("fc_finetune.")]:
        raise GazekitError(f"it also has {shortlist(extra, 3)}")


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise GazekitError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
    if not tensor.isfinite().all():
        raise GazekitError(f"{name} has values that are not finite")


def _is_counter(key: str) -> bool:
    return key.endswith(".num_batches_tracked")
