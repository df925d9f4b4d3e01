"""The one training loop, for every model and task. All that is random follows the seed and step."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gazedata.common.cache import ENLARGE
from gazedata.common.errors import UsageError
from gazedata.common.signals import deferred_interrupts
from gazedata.progress import note, progress
from gazedata.shards.remote import DownloadError

from ..batch import Faces
from ..config import Recipe, TrainConfig
from ..data.augment import augment, draw_changes
from ..data.dataset import Indices
from ..data.feature_cache import MAX_SAMPLE_BYTES
from ..data.loader import BatchLoader
from ..data.shuffle import choose_window, epoch_batches, training_batches, windowed_order
from ..distributed import Ranks
from ..evaluation.evaluate import predict_samples
from ..hardware import Hardware
from ..models.base import UNCERTAINTY_HEAD, GazeModel, Model
from ..runs.run import Epoch, Run
from ..tasks import TASKS
from .callbacks import Callback, Progress, open_callbacks
from .checkpoint import Checkpointer, Learner
from .objective import Objective
from .uncertainty import fit_uncertainty

READ_LOSS_EVERY_S = 1.0
"""Reading a loss makes the host wait for the device."""
MAX_CHECKED_SAMPLES, MIN_MIXING_SHARDS = 128, 8


class Trainer:
    """Trains one run. Under several ranks each has a trainer, and only the main rank writes."""

    def __init__(
        self,
        run: Run,
        model: Model,
        loader: BatchLoader,
        training: Indices,
        validation: Indices,
        config: TrainConfig,
        hardware: Hardware,
        ranks: Ranks,
    ) -> None:
        assert run.settings.recipe is not None  # Only imported weights have none.
        self.run, self.recipe, self.seed = run, run.settings.recipe, run.settings.seed
        self.loader, self.training, self.validation = loader, training, validation
        self.config, self.ranks, self.task = config, ranks, TASKS[run.settings.task]
        self.learner = Learner(hardware.place(model), self.recipe)
        self.objective = Objective(model, self.recipe.loss, hardware)
        self.epoch_steps = self._count_epoch_steps()

        # Epochs that are added to a finished run get a new optimizer and a schedule of their own.
        first_epoch = max(run.settings.extended_after, default=0)
        self.schedule = range(first_epoch * self.epoch_steps, self.recipe.epochs * self.epoch_steps)

        # Resuming: a checkpoint restores the weights, the optimizer, the EMA and the state.
        self.checkpointer = Checkpointer(run.checkpoint_path, self.learner, writes=ranks.is_main)
        is_resumed = bool(self.checkpointer.state.step)
        if first_epoch and not is_resumed:
            self.checkpointer.continue_from(run.metrics()[:first_epoch])
        self.state = self.checkpointer.state
        if not is_resumed:
            self._choose_window()
        self._callbacks: Sequence[Callback] = ()

    def fit(self, compile: bool) -> None:
        """Train to the end and write the weights. After a stop signal, save and raise it."""
        runtime = self.config.runtime
        if self.state.step:
            note(f"Resuming at step {self.state.step:,} of {self.schedule.stop:,}")
        if self.run.settings.code:  # A mistake in a user's model must show now, not at the end.
            predict_samples(
                self.learner.ema_model.eval(), self.task, self.loader, self.training[:2], self.ranks
            )
        if compile:
            self._compile()
        objective: nn.Module = self.objective
        if self.ranks.world_size > 1:  # A user's model may have an output that its loss ignores.
            is_users = bool(self.run.settings.code)
            objective = DistributedDataParallel(objective, find_unused_parameters=is_users)

        tensorboard = runtime.tensorboard and self.ranks.is_main
        callbacks = open_callbacks(
            self.config.callbacks, self.run.folder, tensorboard, self.state.step
        )
        with callbacks as self._callbacks, deferred_interrupts() as interrupts:
            while not self.state.is_finished(self.recipe):
                if not self._train_epoch(objective, interrupts):
                    interrupts.append(signal.SIGTERM)  # For a rank that got no signal itself.
                    return
                self._end_epoch()
            self._finish()

    def _batches(self) -> Iterator[tuple[int, Faces]]:
        """The rest of this epoch: each batch's size, and this rank's part of it, augmented."""
        epoch, ranks = len(self.state.history), self.ranks
        batches = self._epoch_batches()[self.state.step - epoch * self.epoch_steps :]
        with closing(self.loader.read(b[ranks.part(len(b))] for b in batches)) as parts:
            for count, part in zip(map(len, batches), parts, strict=True):
                random = np.random.default_rng([self.seed, epoch, self.state.step, 1])
                torch.manual_seed(random.integers(2**62) + ranks.rank)  # For dropout and noise.
                changes = draw_changes(random, count)[ranks.part(count)]
                yield count, augment(part, self.recipe.augmentation, changes)

    def _epoch_batches(self) -> list[Indices]:
        state, epoch, batch_size = self.state, len(self.state.history), self.recipe.batch_size
        if not state.window or (state.fits_cache and epoch > state.first_epoch):
            return epoch_batches(self.training, batch_size, self.seed, epoch)
        random = np.random.default_rng([self.seed, epoch])
        order = windowed_order(self.loader.dataset, self.training, state.window, random)
        return training_batches(order, batch_size)

    def _choose_window(self) -> None:
        """It is part of the state, so a run resumes exactly whatever its cache is then."""
        feature_bytes = MAX_SAMPLE_BYTES if self.loader.features else 0
        own = choose_window(self.loader.dataset, self.training, feature_bytes)
        window, fits_cache = self.ranks.sum(np.multiply(own, self.ranks.is_main))
        self.state.window, self.state.fits_cache = int(window), bool(fits_cache)
        if window:
            when = "In the first epoch" if fits_cache else "As they exceed the cache"
            note(f"{when}, the shards stream, and are shuffled {window:.0f} at a time.")
        if not fits_cache and window < MIN_MIXING_SHARDS:
            note(f"WARNING: so few shards mix people poorly, which costs accuracy. {ENLARGE}")

    def _train_epoch(self, objective: nn.Module, interrupts: list[int]) -> bool:
        """Take the epoch's remaining steps. False if a signal has stopped it, after saving."""
        state, recipe, ranks, faces = self.state, self.recipe, self.ranks, len(self.training)
        done = faces * state.step // self.epoch_steps
        losses, read_s, status = list[Tensor](), time.monotonic(), ""
        self.learner.model.train()
        with (
            progress(self._title(), faces * recipe.epochs, "faces", done) as meter,
            self._saving_if_the_server_fails(losses),
        ):
            for count, batch in self._batches():
                weight = len(batch) / count * ranks.world_size  # The ranks' parts may be unequal.
                loss = train_step(
                    self.learner, objective, batch, weight, recipe, state.step, self.schedule
                )
                losses.append(loss)
                state.step += 1

                # The ranks' clocks and signals differ, so all act if any one must.
                read = not status or time.monotonic() - read_s >= READ_LOSS_EVERY_S
                save = self.checkpointer.unsaved_s >= self.config.runtime.checkpoint_every_s
                read, save, stop = ranks.sum([read, save, len(interrupts)])
                if read or save or stop or state.step % self.epoch_steps == 0:
                    status = f"loss {self._log_steps(losses):.4f}"
                    state.epoch_s += time.monotonic() - read_s
                    read_s = time.monotonic()
                if save or stop:
                    self.checkpointer.save()
                if stop:
                    return False
                meter.advance(count, status)
        return True

    @contextmanager
    def _saving_if_the_server_fails(self, losses: list[Tensor]) -> Iterator[None]:
        try:
            yield
        except DownloadError:
            if self.ranks.world_size == 1 and self.state.step:  # Other ranks may be in mid-step.
                if losses:
                    self._log_steps(losses)
                self.checkpointer.save()
            raise

    def _log_steps(self, losses: list[Tensor]) -> float:
        """Read and clear the latest losses, stop if one is not finite, and return their mean."""
        means = self.ranks.sum(torch.stack(losses).tolist()) / self.ranks.world_size
        losses.clear()
        for step, loss in enumerate(means.tolist(), self.state.step - len(means) + 1):
            self.state.epoch_loss_sum += self.checkpointer.require_finite("loss", loss)
            self._report(len(self.state.history) + 1, step, loss)
        self.learner.model.train()  # A callback may have evaluated it.
        return float(means.mean())

    def _end_epoch(self) -> None:
        """Validate and log. The checkpointer keeps the best weights, and usually saves."""
        state, title, error_deg = self.state, self._title(), None
        if len(self.validation):
            error_deg, state.baseline_error_deg = self._score(self.validation)
        number, loss = len(state.history) + 1, state.epoch_loss_sum / self.epoch_steps
        lr = self._lr_of(state.step)
        epoch = Epoch(number, state.step, loss, lr, error_deg, round(state.epoch_s, 3))
        self.checkpointer.add_epoch(epoch, is_last=number == self.recipe.epochs)
        self._report(number, state.step, loss, ends_epoch=True, error_deg=error_deg)
        note(f"{title}: {epoch}, {len(self.training) / max(epoch.training_s, 1e-3):,.0f} faces/s")

    def _finish(self) -> None:
        """Write the weights of the best epoch on the validation set or, without one, the last."""
        best, model = self.state.best_epoch, self.learner.ema_model
        if len(self.state.history) < self.recipe.epochs:
            note(f"Stopping early: no epoch since epoch {best.epoch} was better.")
        if self.run.settings.extended_after:  # The earlier weights are about to be replaced.
            self.checkpointer.save()
        training_deg, baseline_deg = None, self.state.baseline_error_deg
        if len(self.validation):  # The best weights leave out a frozen trunk.
            model.load_state_dict(self.checkpointer.best_weights, strict=False)
        else:  # A model that fails on its own training data need not wait for a test.
            every = math.ceil(len(self.training) / MAX_CHECKED_SAMPLES)
            training_deg, baseline_deg = self._score(self.training[::every])
        if self.recipe.uncertainty and isinstance(model, GazeModel):
            head = fit_uncertainty(model, self.loader, self.training, self.validation, self.ranks)
            model.add_module(UNCERTAINTY_HEAD, head)
        if self.ranks.is_main:
            errors_deg = best.validation_error_deg, training_deg, baseline_deg
            record = replace(self.run.record, shuffle_window=self.state.window)
            Run(self.run.folder, record).finish(model.state_dict(), best.epoch, *errors_deg)

    def _score(self, indices: Indices) -> tuple[float, float]:
        """The EMA model's error on these samples, and the mean baseline's."""
        model, task = self.learner.ema_model, self.task
        self.ranks.broadcast_buffers(model)
        outputs, labels = predict_samples(model.eval(), task, self.loader, indices, self.ranks)
        error_deg = float(task.error_deg(outputs[task.label], labels).mean())
        baseline_deg = float(task.baseline_error_deg(labels).mean())
        return self.checkpointer.require_finite("predictions", error_deg), baseline_deg

    def _compile(self) -> None:
        first = self._epoch_batches()[0]
        (batch,) = self.loader.read([first[self.ranks.part(len(first))]])
        changes = draw_changes(np.random.default_rng(0), len(batch))
        batch = augment(batch, self.recipe.augmentation, changes)
        batch = micro_batches(batch, self.recipe.accumulation_steps, step=0)[0]
        self.objective.train().compile_for(batch, self.config.runtime.cuda_graphs)

    def _report(
        self,
        epoch: int,
        step: int,
        loss: float,
        ends_epoch: bool = False,
        error_deg: float | None = None,
    ) -> None:
        folder, model, lr = self.run.folder, self.learner.ema_model, self._lr_of(step)
        for callback in self._callbacks if self.ranks.is_main else ():
            callback(Progress(folder, model, epoch, step, loss, lr, ends_epoch, error_deg))

    def _lr_of(self, step: int) -> float:
        """Of a step that is counted from 1."""
        return self.recipe.lr_at(step - 1 - self.schedule.start, len(self.schedule))

    def _title(self) -> str:
        return f"Epoch {len(self.state.history) + 1}/{self.recipe.epochs}"

    def _count_epoch_steps(self) -> int:
        batches = training_batches(self.training, self.recipe.batch_size)
        if len(batches[-1]) < 2 * self.ranks.world_size:
            raise UsageError(
                f"A batch of {len(batches[-1])} gives some of the {self.ranks.world_size} ranks "
                "fewer than 2 faces. Raise --batch-size, which counts all ranks, or use fewer."
            )
        return len(batches)


def train_step(
    learner: Learner,
    objective: nn.Module,
    batch: Faces,
    weight: float,
    recipe: Recipe,
    step: int,
    schedule: range,
) -> Tensor:
    """One optimizer step on this rank's part of a batch. Returns its loss, times `weight`.

    `schedule` holds the steps over which the learning rate runs its course.
    """
    learner.optimizer.zero_grad()
    losses, parts = [], micro_batches(batch, recipe.accumulation_steps, step)
    for part in parts:
        # With several ranks, the last backward pass also averages their gradients.
        waits = isinstance(objective, DistributedDataParallel) and part is not parts[-1]
        with objective.no_sync() if waits else nullcontext():  # type: ignore[operator]
            loss = objective(part) * (weight * len(part) / len(batch))
            loss.backward()
        losses.append(loss.detach())
    if recipe.clip_norm:
        nn.utils.clip_grad_norm_(learner.model.parameters(), recipe.clip_norm)
    for group in learner.optimizer.param_groups:
        group["lr"] = group["scale"] * recipe.lr_at(step - schedule.start, len(schedule))
    learner.optimizer.step()
    if recipe.average:  # A plain mean at first, then an exponential one.
        learner.update_ema(
            1 / max(min(step - schedule.start + 1, recipe.average * len(schedule)), 1)
        )
    return torch.stack(losses).sum()


def micro_batches(batch: Faces, count: int, step: int) -> list[Faces]:
    """`count` parts, each with the step, and with the two faces that batch norm needs."""
    count = max(min(count, len(batch) // 2), 1)
    step_tensor = torch.full((), step, device=batch.images.device)
    bounds = [len(batch) * number // count for number in range(count + 1)]
    return [
        batch.map(itemgetter(slice(*ends))).replace(step=step_tensor) for ends in pairwise(bounds)
    ]
