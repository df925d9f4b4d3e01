"""A trained network behind one call, from a run's folder or from an ONNX file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError, missing_extra
from gazedata.common.inputs import read_bytes
from gazedata.common.ownership import FileKind
from gazedata.common.serialization import parse
from gazedata.geometry import FloatArray

CARD_KEY, CARD_VERSION = "gazekit", 1
INPUT_NAMES = ("images", "eye_centers_px")
MAX_ONNX_BYTES = 2 * 1024**3
# The metadata entry as protobuf writes it, after the weights.
ONNX_FILE = FileKind("a model from `gazekit export`", rb'\n\x07gazekit\x12.{1,3}\{"model": ')


@dataclass(frozen=True)
class Card:
    """What must travel with the weights. An ONNX file holds it as JSON, under `CARD_KEY`."""

    model: str
    task: Literal["gaze", "head-pose"]
    preset: str
    framing: Framing
    licences: tuple[str, ...]
    rendered: bool
    """Whether any of the training data was rendered."""
    unknown_training_data: bool
    weights_checksum: str
    format_version: int = CARD_VERSION


class Network(Protocol):
    card: Card

    def __call__(self, images: np.ndarray, eye_centers_px: np.ndarray) -> FloatArray:
        """Uint8 RGB (B, S, S, 3) and float32 (B, 2, 2) to gazes (B, 3) or rotations (B, 3, 3)."""


def open_network(model: Path, device: str = "auto") -> Network:
    if model.is_dir():
        from ..runs.run import open_run
        from .eager import EagerNetwork

        return EagerNetwork(open_run(model), device)
    if not model.is_file():
        raise GazekitError(f"{model} does not exist. Name a run's folder or an ONNX file.")
    if device.lower() not in ("auto", "cpu"):
        raise UsageError("An ONNX file runs on the CPU. Leave out --device, or name the run.")
    return OnnxNetwork(read_bytes(model, MAX_ONNX_BYTES), model)


class OnnxNetwork:
    def __init__(self, content: bytes, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError as error:
            raise missing_extra("onnx", "Running an ONNX file", error) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised, and need no second report.
        # Idle threads would spin on the cores that the face finder needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            self.card = parse(Card, json.loads(self._metadata[CARD_KEY]))
        except Exception:  # onnxruntime's errors have no common base.
            raise GazekitError(
                f"{path} is not a whole ONNX file from `gazekit export`. Name such a file, or "
                "a run's folder."
            ) from None
        if self.card.format_version > CARD_VERSION:
            raise GazekitError(f"{path} is from a newer gazekit. Upgrade this one.")
        self._inputs = [node.name for node in self._session.get_inputs()]

    def __repr__(self) -> str:
        return f"OnnxNetwork({self.card})"

    @property
    def _metadata(self) -> dict[str, str]:
        return self._session.get_modelmeta().custom_metadata_map

    def __call__(self, images: np.ndarray, eye_centers_px: np.ndarray) -> FloatArray:
        inputs = dict(zip(self._inputs, (images, eye_centers_px), strict=False))
        return self._session.run(None, inputs)[0].astype(np.float64)
