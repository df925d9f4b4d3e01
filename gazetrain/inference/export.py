"""A run as one ONNX file, checked against torch before it is written."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gazedata.common.errors import GazekitError, UsageError, missing_extra
from gazedata.common.files import write_atomically
from gazedata.common.ownership import require_replaceable
from gazedata.common.serialization import to_json
from gazedata.progress import note

from ..models.tracing import trial_faces
from ..runs.run import Run, open_run
from ..tasks import TASKS
from .eager import EagerNetwork
from .network import CARD_KEY, INPUT_NAMES, ONNX_FILE, Card, OnnxNetwork

MAX_DIFFERENCE_DEG = 0.01
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3)


@dataclass(frozen=True)
class Exported:
    card: Card
    difference_deg: float
    """The largest between the file's predictions and those of the plain model in torch."""


def export(run: Run | str | Path, file: str | Path) -> Exported:
    """Write an ONNX file with a dynamic batch and uint8 input, and its `Card` as metadata."""
    path = Path(file)
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"{path} must end in .onnx.")
    require_replaceable(path, ONNX_FILE)
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise missing_extra("onnx", "Exporting", error) from None
    opened = run if isinstance(run, Run) else open_run(run)
    plain = EagerNetwork(opened, "cpu", fold=False)
    note(f"Exporting {plain.card.model}; this takes up to a minute")
    content = _to_onnx(EagerNetwork(opened, "cpu"))
    difference_deg = _difference_deg(plain, OnnxNetwork(content, path))
    if not difference_deg <= MAX_DIFFERENCE_DEG:
        raise GazekitError(
            f"The exported model is {difference_deg:.3f} degrees from torch's, above the limit of "
            f"{MAX_DIFFERENCE_DEG}, so {path} was not written. Use the run's folder instead."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return Exported(plain.card, difference_deg)


def _to_onnx(eager: EagerNetwork) -> bytes:
    card = eager.card
    inputs = eager.inputs(*trial_faces(TRACED_BATCH, card.framing.size_px))
    with _quietly():
        program = torch.onnx.export(
            eager.model,
            inputs,
            input_names=INPUT_NAMES[: len(inputs)],
            output_names=[TASKS[card.task].label],
            dynamic_shapes=[{0: "batch"}] * len(inputs),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info):
        del part.metadata_props[:]  # Stack traces, with the paths of the user's machine.
    model.metadata_props.add(key=CARD_KEY, value=to_json(card))
    return model.SerializeToString()


def _difference_deg(eager: EagerNetwork, exported: OnnxNetwork) -> float:
    error_deg = TASKS[eager.card.task].error_deg
    batches = [trial_faces(count, eager.card.framing.size_px) for count in CHECKED_BATCHES]
    return float(np.concatenate([error_deg(eager(*b), exported(*b)) for b in batches]).max())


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
