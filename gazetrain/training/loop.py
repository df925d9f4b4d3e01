"""The one training loop. All that is random depends only on the seed and the step."""

import math
import signal
import time
from dataclasses import dataclass

import numpy as np
import torch

from gazedata.common.errors import UsageError
from gazedata.common.signals import deferred_interrupts
from gazedata.progress import note, progress

from ..data.augment import augment, draw_changes
from ..data.corpus import Positions
from ..data.reader import Reader, epoch_batches
from ..ranks import Ranks
from ..runs.run import Epoch, Run
from ..tasks import Task
from .ledger import Ledger
from .recipes import Recipe
from .step import Learner

MAX_CHECKED_SAMPLES = 128
LOOK_EVERY_S = 1.0
"""Reading the loss waits for the device, so it is read only this often."""


@dataclass
class Loop:
    learner: Learner
    ledger: Ledger
    task: Task
    recipe: Recipe
    seed: int
    reader: Reader
    training: Positions
    validation: Positions
    ranks: Ranks
    checkpoint_every_s: float

    def __post_init__(self) -> None:
        batches = self._batches(epoch=0)
        if len(batches[-1]) < 2 * self.ranks.size:
            raise UsageError(
                f"A batch of {len(batches[-1])} gives some of the {self.ranks.size} ranks fewer "
                "than 2 faces. Raise --batch-size, which counts all ranks, or use fewer."
            )
        self._epoch_steps, self._steps = len(batches), len(batches) * self.recipe.epochs
        self._baseline_deg: float | None = None
        self._unread_losses: list[torch.Tensor] = []
        self._looked_s = time.monotonic()

    def compile(self, cuda_graphs: bool) -> None:
        first = self._batches(epoch=0)[0]
        (batch,) = self.reader.read([first[self.ranks.share(len(first))]])
        draws = draw_changes(np.random.default_rng(0), len(batch.images))
        self.learner.model.train()
        self.learner.objective.compile_for(
            augment(batch, self.recipe.augmentation, draws), cuda_graphs
        )

    def complete(self, run: Run) -> None:
        """Train to the end, and finish `run` with the chosen epoch's weights."""
        at = self.ledger.at
        if at.step:
            note(f"Resuming at step {at.step:,} of {self._steps:,}")
        with deferred_interrupts() as interrupts:
            while len(at.history) < self.recipe.epochs and self._train_epoch(interrupts):
                self._end_epoch()
            # The last epoch has no checkpoint, so a signal must wait for this too.
            if len(at.history) == self.recipe.epochs:
                self._finish(run)

    def _finish(self, run: Run) -> None:
        model, chosen = self.learner.reported, self.ledger.at.chosen
        model.load_state_dict(self.ledger.best, strict=False)
        errors_deg: tuple[float | None, ...]
        if len(self.validation):
            errors_deg = chosen.validation_error_deg, None, self._baseline_deg
        else:  # A model that fails on its own training data need not wait for a test.
            sample = self.training[:: math.ceil(len(self.training) / MAX_CHECKED_SAMPLES)]
            errors_deg = None, self._error_deg(sample, "Checking"), self._baseline_deg
        if self.ranks.is_first:
            run.finish(model.state_dict(), chosen.epoch, *errors_deg)

    def _train_epoch(self, interrupts: list[int]) -> bool:
        """Return whether the epoch is complete. If it is not, it is saved."""
        at, ranks = self.ledger.at, self.ranks
        epoch = len(at.history)
        batches = self._batches(epoch)[at.step - epoch * self._epoch_steps :]
        shares = self.reader.read(batch[ranks.share(len(batch))] for batch in batches)
        done = len(self.training) * (epoch + 1) - sum(map(len, batches))
        title, detail = f"Epoch {epoch + 1}/{self.recipe.epochs}", ""
        self.learner.model.train()
        self._looked_s = time.monotonic()
        with progress(title, len(self.training) * self.recipe.epochs, "faces", done) as meter:
            for count, batch in zip(map(len, batches), shares, strict=True):
                random = np.random.default_rng([self.seed, epoch, at.step, 1])
                torch.manual_seed(random.integers(2**62) + ranks.rank)  # For dropout.
                draws = draw_changes(random, count)[ranks.share(count)]
                batch = augment(batch, self.recipe.augmentation, draws)
                self._unread_losses.append(self.learner.step(batch, count, at.step, self._steps))
                at.step += 1

                # The ranks' clocks and signals differ, and they must all do the same.
                is_stale = not detail or time.monotonic() - self._looked_s >= LOOK_EVERY_S
                is_unsaved = self.ledger.unsaved_s >= self.checkpoint_every_s
                look, save, stop = ranks.sum([is_stale, is_unsaved, len(interrupts)])
                if look or save or stop:
                    detail = f"loss {self._look():.4f}"
                if save or stop:
                    self.ledger.save()
                if stop:
                    interrupts.append(signal.SIGTERM)  # In case only another rank got one.
                    return False
                meter.advance(count, detail)
        return True

    def _end_epoch(self) -> None:
        self._look()
        at = self.ledger.at
        epoch = Epoch(
            epoch=len(at.history) + 1,
            step=at.step,
            loss=at.epoch_loss_sum / self._epoch_steps,
            lr=self.recipe.lr_at(at.step - 1, self._steps),
            validation_error_deg=self._validate() if len(self.validation) else None,
            training_s=round(at.epoch_s, 3),
        )
        self.ledger.add_epoch(epoch, is_last=epoch.epoch == self.recipe.epochs)
        error_deg = epoch.validation_error_deg
        validation = "" if error_deg is None else f", validation error {error_deg:.2f} deg"
        speed = f"{len(self.training) / max(epoch.training_s, 1e-3):,.0f} faces/s"
        note(
            f"Epoch {epoch.epoch}/{self.recipe.epochs}: loss {epoch.loss:.4f}{validation}, {speed}"
        )

    def _validate(self) -> float:
        return self._error_deg(self.validation, "Validating")

    def _error_deg(self, positions: Positions, title: str) -> float:
        self.learner.agree_on_statistics()
        model = self.learner.reported.eval()
        answers, labels = self.task.predict(model, self.reader, positions, self.ranks, title)
        self._baseline_deg = float(self.task.error_deg(self.task.mean(labels), labels).mean())
        error_deg = float(self.task.error_deg(answers, labels).mean())
        return self.ledger.require_finite("predictions", error_deg)

    def _batches(self, epoch: int) -> list[Positions]:
        return epoch_batches(self.training, self.recipe.batch_size, self.seed, epoch)

    def _look(self) -> float:
        """Take in the losses since the last look, and return their mean."""
        if not self._unread_losses:
            return 0.0
        losses = self.ranks.sum(torch.stack(self._unread_losses).tolist()).tolist()
        self._unread_losses.clear()
        at, now_s = self.ledger.at, time.monotonic()
        for loss in losses:  # One by one, so that the sum does not depend on when we look.
            at.epoch_loss_sum += self.ledger.require_finite("loss", loss)
        at.epoch_s += now_s - self._looked_s
        self._looked_s = now_s
        return float(np.mean(losses))
