"""A trained model behind one call, and the forms of it that run without torch."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError, missing_extra
from gazedata.common.ownership import FileKind
from gazedata.common.serialization import parse
from gazedata.faces import builtin
from gazedata.geometry import FloatArray

from ..batch import MEASURED, UNCERTAINTY, check_images, measured_fields, trial_arrays

BATCH_FACES = 16
METADATA_KEY, METADATA_VERSION = "gazekit", 1
MAX_ONNX_BYTES = 2 * 1024**3
# The metadata entry as protobuf writes it, after the weights.
ONNX_FILE = FileKind("a model from `gazekit export`", rb'\n\x07gazekit\x12.{1,3}\{"model": ')


@dataclass(frozen=True)
class ModelMetadata:
    """What must travel with the weights. An ONNX file holds it as JSON, under `METADATA_KEY`."""

    model: str
    task: str
    preset: str
    framing: Framing
    licences: tuple[str, ...]
    rendered: bool
    """Whether any of the training data was rendered."""
    unknown_training_data: bool
    weights_checksum: str
    format_version: int = METADATA_VERSION
    failure: str | None = None
    """A sentence, if training found the model no better than the mean baseline."""


class Backend(ABC):
    metadata: ModelMetadata
    inputs: Sequence[str]
    """The batch fields that the model reads beside the images."""

    def __call__(self, images: ArrayLike, **fields: ArrayLike) -> dict[str, FloatArray]:
        """The model's named outputs for uint8 RGB crops (B, size, size, 3), and its `inputs`."""
        batches = list(map(self._run, self._batches(images, fields)))
        return {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}

    @cached_property
    def output_names(self) -> list[str]:
        """The task's label first."""
        return list(self._run(trial_arrays(1, self.metadata.framing.size_px, self.inputs)))

    def features(self, images: ArrayLike, **fields: ArrayLike) -> FloatArray:
        """(B, F): what the model's output layer gets for each crop."""
        raise UsageError("Only a run's folder gives features. Load that instead.")

    def _batches(
        self, images: ArrayLike, fields: dict[str, ArrayLike]
    ) -> Iterator[dict[str, np.ndarray]]:
        arrays = {"images": np.asarray(images)}
        check_images(arrays["images"], self.metadata.framing.size_px)
        lacking = set(self.inputs) - set(fields)
        fields |= measured_fields(list(arrays["images"]), self.metadata.framing, lacking)
        for name in self.inputs:
            arrays[name] = np.asarray(fields.get(name, ()), np.float32)
            if arrays[name].shape[:1] != arrays["images"].shape[:1]:
                raise UsageError(f"The model also reads {name}. Pass it, with a row for each crop.")
        if not len(arrays["images"]):
            raise UsageError("There are no crops to predict on.")
        for start in range(0, len(arrays["images"]), BATCH_FACES):
            yield {
                k: np.array(a[start : start + BATCH_FACES], order="C") for k, a in arrays.items()
            }

    @abstractmethod
    def _run(self, arrays: dict[str, np.ndarray]) -> dict[str, FloatArray]: ...


class BuiltinBackend(Backend):
    inputs = (MEASURED,)

    def __init__(self) -> None:
        self.metadata = ModelMetadata(
            model=builtin.BUILTIN,
            task="gaze",
            preset="normalized",
            framing=builtin.FRAMING,
            licences=(builtin.TERMS,),
            rendered=False,  # That is a warning for models which nobody has tried on real people.
            unknown_training_data=False,
            weights_checksum=builtin.builtin_checksum(),
        )

    def __repr__(self) -> str:
        return f"BuiltinBackend({self.metadata})"

    @staticmethod
    def outputs_of(readings: Sequence[builtin.Reading]) -> dict[str, FloatArray]:
        return {
            "gaze": np.array([reading.gaze for reading in readings]),
            UNCERTAINTY: np.array([reading.uncertainty_deg for reading in readings]),
        }

    def _run(self, arrays: dict[str, np.ndarray]) -> dict[str, FloatArray]:
        pairs = zip(arrays["images"], arrays[MEASURED], strict=True)
        return self.outputs_of([builtin.read_eyes(a, builtin.FRAMING, b) for a, b in pairs])


class OnnxBackend(Backend):
    def __init__(self, content: bytes, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError as error:
            raise missing_extra("onnx", "Running an ONNX file", error) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised, and need no second report.
        # Idle threads would spin on the cores that other frames need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.intra_op_num_threads = int(threads)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            stored = self._session.get_modelmeta().custom_metadata_map[METADATA_KEY]
            self.metadata = parse(ModelMetadata, json.loads(stored))
        except Exception:  # onnxruntime's errors have no common base.
            raise GazekitError(
                f"{path} is not a whole ONNX file from `gazekit export`. Name such a file, or "
                "a run's folder."
            ) from None
        if self.metadata.format_version > METADATA_VERSION:
            raise GazekitError(f"{path} is from a newer gazekit. Upgrade this one.")
        self.inputs = [node.name for node in self._session.get_inputs() if node.name != "images"]

    def __repr__(self) -> str:
        return f"OnnxBackend({self.metadata})"

    def _run(self, arrays: dict[str, np.ndarray]) -> dict[str, FloatArray]:
        pairs = zip(self._session.get_outputs(), self._session.run(None, arrays), strict=True)
        return {node.name: values.astype(np.float64) for node, values in pairs}
