"""A run as one ONNX file, checked against torch before it is written."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from gazedata.common.errors import GazekitError, UsageError, missing_extra
from gazedata.common.files import write_atomically
from gazedata.common.ownership import require_replaceable
from gazedata.common.serialization import to_json
from gazedata.progress import note

from ..batch import Faces, trial_arrays
from ..models.base import Model
from ..runs.builtin import open_model_run
from ..runs.run import Run
from ..tasks import TASKS
from .backends import METADATA_KEY, ONNX_FILE, ModelMetadata, OnnxBackend
from .torch_backend import TorchBackend

if TYPE_CHECKING:
    import onnx

MAX_DIFFERENCE_DEG = 0.01
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3)


@dataclass(frozen=True)
class Exported:
    metadata: ModelMetadata
    difference_deg: float
    """The largest between the file's predictions and those of the plain model in torch."""


def export(run: Run | str | Path, file: str | Path) -> Exported:
    """Write an ONNX file with a dynamic batch and uint8 input, and its `ModelMetadata`."""
    path = Path(file)
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"{path} must end in .onnx, or name a folder with no suffix.")
    require_replaceable(path, ONNX_FILE)
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise missing_extra("onnx", "Exporting", error) from None
    opened = open_model_run(run)
    plain = TorchBackend(opened, "cpu", fold=False)
    note(f"Exporting {plain.metadata.model}; this takes up to a minute")
    content = _with_metadata(TorchBackend(opened, "cpu"))
    difference_deg = _difference_deg(plain, OnnxBackend(content, path))
    if not difference_deg <= MAX_DIFFERENCE_DEG:
        raise GazekitError(
            f"The exported model is {difference_deg:.3f} degrees from torch's, above the limit of "
            f"{MAX_DIFFERENCE_DEG}, so {path} was not written. Use the run's folder instead."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return Exported(plain.metadata, difference_deg)


class _PositionalModel(torch.nn.Module):
    """The exporter takes and gives tensors by position."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        faces = Faces(**dict(zip(("images", *self.model.inputs), tensors, strict=True)))
        return tuple(self.model.outputs(faces).values())


def _with_metadata(backend: TorchBackend) -> bytes:
    arrays = trial_arrays(TRACED_BATCH, backend.metadata.framing.size_px, backend.inputs)
    shapes = [{0: "batch"}] * len(arrays)
    model = to_onnx(_PositionalModel(backend.model), arrays, backend.output_names, shapes)
    model.metadata_props.add(key=METADATA_KEY, value=to_json(backend.metadata))
    return model.SerializeToString()


def to_onnx(
    module: torch.nn.Module,
    arrays: dict[str, np.ndarray],
    output_names: Sequence[str],
    dynamic_shapes: list[dict[int, str]] | None = None,
) -> "onnx.ModelProto":
    """Of a module that takes one list of tensors, which are like these named arrays."""
    with _quietly():
        program = torch.onnx.export(
            module.eval(),
            (list(map(torch.from_numpy, arrays.values())),),
            input_names=list(arrays),
            output_names=list(output_names),
            dynamic_shapes=dynamic_shapes and (dynamic_shapes,),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info):
        del part.metadata_props[:]  # Stack traces, with the paths of the user's machine.
    return model


def _difference_deg(plain: TorchBackend, exported: OnnxBackend) -> float:
    """In the prediction. It is infinite if a further output differs."""
    task, differences_deg = TASKS[plain.metadata.task], []
    for count in CHECKED_BATCHES:
        arrays = trial_arrays(count, plain.metadata.framing.size_px, plain.inputs)
        expected, actual = plain(**arrays), exported(**arrays)
        differences_deg += list(task.error_deg(expected.pop(task.label), actual[task.label]))
        if not all(np.allclose(actual[k], v, rtol=1e-3, atol=1e-4) for k, v in expected.items()):
            return np.inf
    return float(np.max(differences_deg))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of torch's internals and of libraries that no model here uses."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
