"""A run's progress on the disk: its checkpoint and its metrics log."""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically
from gazedata.common.serialization import parse, to_json

from ..runs.run import CHECKPOINT_NAME, METRICS_NAME, Epoch
from ..runs.weights import Weights, below, load_tensors, save_tensors, under
from .step import Learner

MAX_SAVING_SHARE = 0.02


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch_loss_sum: float = 0.0
    epoch_s: float = 0.0
    history: list[Epoch] = field(default_factory=list)

    @property
    def chosen(self) -> Epoch:
        """The best epoch on the validation subjects or, without any, the last."""
        return min(reversed(self.history), key=lambda epoch: epoch.validation_error_deg or 0)


class Ledger:
    """Starts from the checkpoint in `folder`, if there is one. Nothing non-finite is saved."""

    def __init__(self, folder: Path, learner: Learner, writes: bool) -> None:
        self._folder, self._learner, self._writes = folder, learner, writes
        self._path = folder / CHECKPOINT_NAME
        self.at, self.best = Position(), Weights()
        if self._path.exists():
            remedy = "Delete it to train from the start."
            tensors, position = load_tensors(self._path, remedy)
            if below("model.", tensors).keys() != below("model.", learner.state()).keys():
                raise GazekitError(f"{self._path} is not a checkpoint of this model. {remedy}")
            learner.load_state(tensors)
            self.at, self.best = parse(Position, position), below("best.", tensors)
        self._saved_s, self._saving_s = time.monotonic(), 0.0

    @property
    def unsaved_s(self) -> float:
        return time.monotonic() - self._saved_s

    def add_epoch(self, epoch: Epoch, is_last: bool) -> None:
        at = self.at
        at.history.append(epoch)
        at.epoch_loss_sum = at.epoch_s = 0.0
        if epoch.validation_error_deg is not None and at.chosen is epoch:
            self.best = self._learner.reported_weights()
        if is_last:
            self._require_finite_weights()
        elif self._saving_s <= MAX_SAVING_SHARE * self.unsaved_s:  # On a GPU, epochs are seconds.
            self.save()
        if self._writes:
            lines = (f"{to_json(epoch)}\n" for epoch in at.history)
            write_atomically(self._folder / METRICS_NAME, "".join(lines))

    def save(self) -> None:
        started_s = time.monotonic()
        self._require_finite_weights()
        if self._writes:
            tensors = self._learner.state() | under("best.", self.best)
            save_tensors(self._path, tensors, asdict(self.at))
        self._saved_s = time.monotonic()
        self._saving_s = self._saved_s - started_s

    def require_finite(self, what: str, value: float) -> float:
        if not math.isfinite(value):
            kept = "The last good checkpoint is kept. " * self._path.exists()
            raise GazekitError(
                f"{self._folder} diverged by step {self.at.step:,}: non-finite {what}. {kept}"
                "Train again with a lower --lr, into another folder."
            )
        return value

    def _require_finite_weights(self) -> None:
        sums = [t.detach().sum() for t in self._learner.state().values() if t.is_floating_point()]
        self.require_finite("weights", torch.stack(sums).sum().item())
