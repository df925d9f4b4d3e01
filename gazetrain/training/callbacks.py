"""Following a run as it trains: TensorBoard's curves, and the user's own functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gazedata.progress import note

from ..models.base import Model

TENSORBOARD_NAME = "tensorboard"


@dataclass(frozen=True)
class Progress:
    """One step, or the end of an epoch. Steps are reported in groups, about once a second."""

    folder: Path
    model: Model
    """As it is now. With a moving average, that is this model."""
    epoch: int
    step: int
    """Like `epoch`, counted from 1."""
    loss: float
    """The step's, or the mean of the epoch."""
    lr: float
    ends_epoch: bool = False
    validation_error_deg: float | None = None


Callback = Callable[[Progress], object]

CALLBACKS: list[Callback] = []
"""Those of every run. A plugin can add to it."""


def _guarded(callback: Callback) -> Callback:
    """A tracker that is down must not cost the run."""
    has_failed = False

    def call(progress: Progress) -> None:
        nonlocal has_failed
        try:
            callback(progress)
        except Exception as error:
            if not has_failed:
                name = getattr(callback, "__name__", type(callback).__name__)
                note(f"The callback {name} failed, and training goes on: {error!r}")
            has_failed = True

    return call


@contextmanager
def open_callbacks(
    given: Sequence[Callback], folder: Path, tensorboard: bool, step: int
) -> Iterator[list[Callback]]:
    """All callbacks of a run that starts or resumes after `step`."""
    users = list(map(_guarded, [*CALLBACKS, *given]))
    if not tensorboard:
        yield users
        return
    from torch.utils.tensorboard import SummaryWriter  # Slow to import.

    def draw(progress: Progress) -> None:
        curves = {"step/loss": progress.loss, "step/learning_rate": progress.lr}
        if progress.ends_epoch:
            curves = {"epoch/loss": progress.loss}
        if progress.validation_error_deg is not None:
            curves["epoch/validation_error_deg"] = progress.validation_error_deg
        for name, value in curves.items():
            writer.add_scalar(name, value, progress.step)

    # Purging hides the steps that a killed run logged after its last checkpoint.
    writer = SummaryWriter(str(folder / TENSORBOARD_NAME), purge_step=step + 1, flush_secs=5)
    with closing(writer):
        yield [draw, *users]
