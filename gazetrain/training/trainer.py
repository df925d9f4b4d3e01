"""The one training loop, for every model and task. All that is random follows the seed and step."""

import hashlib
import math
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gazedata.common import plugins
from gazedata.common.errors import GazekitError, UsageError, counted, shortlist
from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import digest
from gazedata.common.signals import deferred_interrupts
from gazedata.progress import note, progress
from gazedata.shards.index import Shards, fetch_shards

from ..batch import Faces
from ..config import Recipe, TrainConfig
from ..data.augment import augment, draw_changes
from ..data.dataset import GazeDataset, Indices
from ..data.feature_cache import FeatureCache
from ..data.loader import BatchLoader, epoch_batches
from ..data.splits import Split
from ..distributed import Ranks
from ..evaluation.evaluate import predict_samples
from ..hardware import choose_hardware, handle_out_of_memory
from ..models.base import Model
from ..models.cost import known_cost
from ..runs.run import (
    RECORD_NAME,
    Epoch,
    Run,
    Settings,
    begun_run,
    new_run,
    open_run,
)
from ..tasks import TASKS
from .callbacks import Progress, open_callbacks
from .checkpoint import Checkpointer, Learner
from .model_init import ModelInit
from .objective import Objective

COMPILE_FROM_FACES = 500_000
"""Shorter work does not repay the minutes that compiling takes."""
READ_LOSS_EVERY_S = 1.0
"""Reading a loss makes the host wait for the device."""
MAX_CHECKED_SAMPLES = 128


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


class Trainer:
    """Trains runs of one model and recipe. They share its decoded images and cached features."""

    def __init__(
        self,
        datasets: Sequence[Shards],
        init: ModelInit,
        recipe_name: str,
        recipe: Recipe,
        code: dict[str, str],
        config: TrainConfig,
        ranks: Ranks,
        planned_runs: int = 1,
    ) -> None:
        self.init, self.recipe_name, self.recipe, self.code = init, recipe_name, recipe, code
        self.config, self.ranks, self._planned_runs = config, ranks, planned_runs
        self.task = TASKS[init.config.task]
        self.hardware = choose_hardware(config.runtime.device, config.runtime.precision, ranks)
        self.dataset = GazeDataset(datasets, datasets[0].manifest.settings.framing)
        self._loader: BatchLoader | None = None

    def fit(self, folder: Path, split: Split, seed: int, keep_head: bool = False) -> Run:
        """Train a run into `folder`, resume or extend it there, or return it if it is finished.

        With `keep_head`, the folder holds a copy of the head-pose run for as long as it needs one.
        """
        settings, ranks = self.settings(split, seed), self.ranks
        training, validation = map(self.dataset.indices, (split.training, split.validation))
        if self.recipe.patience and not len(validation):
            raise UsageError(f"patience needs a validation set, and this run is {split.protocol}.")
        with (
            lock_output_dir(folder, RECORD_NAME) if ranks.is_main else nullcontext(),
            handle_out_of_memory("Lower --batch-size, or raise accumulation_steps with --set."),
            ranks.handle_dist_errors(),
        ):
            earlier = begun_run(folder)
            run = (
                earlier.continued(settings, self.config.overrides)
                if earlier
                else self._new_run(folder, settings, split)
            )
            ranks.barrier()
            if run.record.result:
                note(f"{folder} is already finished.")
            else:
                self._announce(split)
                fetch_shards(
                    split.datasets, list(map(np.logical_or, split.training, split.validation))
                )
                if earlier and earlier.record.result:  # It stays finished until it is so again.
                    model = earlier.model_to_extend(run.checkpoint_path)
                else:
                    model = self.init.build(settings.framing.size_px, seed)
                    self._write_record(run, keep_head)
                self._train(run, model, training, validation)
            if ranks.is_main:
                run.checkpoint_path.unlink(missing_ok=True)
                self.init.discard_head_copy(folder)
            ranks.barrier()
        return open_run(folder)

    def _train(self, run: Run, model: Model, training: Indices, validation: Indices) -> None:
        recipe, runtime, ranks, seed = (
            self.recipe,
            self.config.runtime,
            self.ranks,
            run.settings.seed,
        )
        loader = self._prepare_loader(run, model, np.concatenate([training, validation]))
        learner = Learner(self.hardware.place(model), recipe)
        objective: nn.Module = Objective(model, recipe.loss, self.hardware)

        # Resuming restores the weights, the optimizer, the EMA and the step from the checkpoint.
        # Epochs that are added to a finished run get a new optimizer and a schedule of their own.
        checkpointer = Checkpointer(run.checkpoint_path, learner, writes=ranks.is_main)
        epoch_steps, first_epoch = (
            self._epoch_steps(training),
            max(run.settings.extended_after, default=0),
        )
        schedule = range(first_epoch * epoch_steps, recipe.epochs * epoch_steps)
        if first_epoch and not checkpointer.state.step:
            checkpointer.continue_from(run.metrics()[:first_epoch])
        state = checkpointer.state
        if state.step:
            note(f"Resuming at step {state.step:,} of {schedule.stop:,}")
        self._compile_if_it_pays(cast(Objective, objective), loader, training, seed)
        if ranks.world_size > 1:  # A user's model may have an output that its loss ignores.
            objective = DistributedDataParallel(objective, find_unused_parameters=bool(self.code))

        def report(step: int, loss: float, **more: Any) -> None:
            lr = recipe.lr_at(step - 1 - schedule.start, len(schedule))
            for callback in callbacks if ranks.is_main else ():
                callback(Progress(run.folder, learner.ema_model, epoch + 1, step, loss, lr, **more))

        with (
            open_callbacks(
                self.config.callbacks, run.folder, runtime.tensorboard and ranks.is_main, state.step
            ) as callbacks,
            deferred_interrupts() as interrupts,  # A signal is only noted, and acted on below.
        ):
            while not state.is_finished(recipe):
                epoch = len(state.history)
                batches = epoch_batches(training, recipe.batch_size, seed, epoch)
                batches = batches[state.step - epoch * epoch_steps :]  # Those not done yet.
                local_batches = loader.read(batch[ranks.part(len(batch))] for batch in batches)
                done = len(training) * (epoch + 1) - sum(map(len, batches))
                title, status = f"Epoch {epoch + 1}/{recipe.epochs}", ""
                losses, read_s = [], time.monotonic()
                model.train()
                with progress(title, len(training) * recipe.epochs, "faces", done) as meter:
                    for count, batch in zip(map(len, batches), local_batches, strict=True):
                        random = np.random.default_rng([seed, epoch, state.step, 1])
                        torch.manual_seed(random.integers(2**62) + ranks.rank)  # Dropout, noise.
                        draws = draw_changes(random, count)[ranks.part(count)]
                        batch = augment(batch, recipe.augmentation, draws)
                        weight = len(batch) / count * ranks.world_size  # Parts may be unequal.
                        losses.append(
                            train_step(
                                learner, objective, batch, weight, recipe, state.step, schedule
                            )
                        )
                        state.step += 1

                        # The ranks' clocks and signals differ, so all act if any one must.
                        is_due = not status or time.monotonic() - read_s >= READ_LOSS_EVERY_S
                        is_unsaved = checkpointer.unsaved_s >= runtime.checkpoint_every_s
                        read, save, stop = ranks.sum([is_due, is_unsaved, len(interrupts)])
                        if read or save or stop or state.step % epoch_steps == 0:
                            means = ranks.sum(torch.stack(losses).tolist()) / ranks.world_size
                            for step, loss in enumerate(
                                means.tolist(), state.step - len(means) + 1
                            ):
                                state.epoch_loss_sum += checkpointer.require_finite("loss", loss)
                                report(step, loss)
                            state.epoch_s += time.monotonic() - read_s
                            losses, read_s, status = (
                                [],
                                time.monotonic(),
                                f"loss {means.mean():.4f}",
                            )
                        if save or stop:
                            checkpointer.save()
                        if stop:  # Leaving the block raises the signal, on every rank.
                            interrupts.append(signal.SIGTERM)
                            return
                        meter.advance(count, status)

                # The end of an epoch: validate, log it, and usually save.
                error_deg = None
                if len(validation):
                    error_deg, state.baseline_error_deg = self._score(
                        learner, checkpointer, validation
                    )
                lr = recipe.lr_at(state.step - 1 - schedule.start, len(schedule))
                ended = Epoch(
                    epoch + 1,
                    state.step,
                    state.epoch_loss_sum / epoch_steps,
                    lr,
                    error_deg,
                    round(state.epoch_s, 3),
                )
                checkpointer.add_epoch(ended, is_last=epoch + 1 == recipe.epochs)
                report(state.step, ended.loss, ends_epoch=True, validation_error_deg=error_deg)
                note(
                    f"{title}: {ended}, {len(training) / max(ended.training_s, 1e-3):,.0f} faces/s"
                )

            if len(state.history) < recipe.epochs:
                note(
                    f"Stopping early, after {counted(recipe.patience, 'epoch')} without a better one."
                )
            self._finish(run, learner, checkpointer, training, validation)

    def _finish(
        self,
        run: Run,
        learner: Learner,
        checkpointer: Checkpointer,
        training: Indices,
        validation: Indices,
    ) -> None:
        """Write the weights of the best epoch on the validation set or, without one, the last."""
        if run.settings.extended_after:  # The earlier weights are about to be replaced.
            checkpointer.save()
        best = checkpointer.state.best_epoch
        learner.ema_model.load_state_dict(checkpointer.best_weights, strict=False)
        errors_deg: tuple[float | None, ...]
        if len(validation):
            errors_deg = best.validation_error_deg, None, checkpointer.state.baseline_error_deg
        else:  # A model that fails on its own training data need not wait for a test.
            sample = training[:: math.ceil(len(training) / MAX_CHECKED_SAMPLES)]
            errors_deg = None, *self._score(learner, checkpointer, sample)
        if self.ranks.is_main:
            run.finish(learner.ema_model.state_dict(), best.epoch, *errors_deg)

    def _score(
        self, learner: Learner, checkpointer: Checkpointer, indices: Indices
    ) -> tuple[float, float]:
        """The EMA model's error on these samples, and the mean baseline's."""
        assert self._loader is not None
        self.ranks.broadcast_buffers(learner.ema_model)
        outputs, labels = predict_samples(
            learner.ema_model.eval(), self.task, self._loader, indices, self.ranks
        )
        error_deg = float(self.task.error_deg(outputs[self.task.label], labels).mean())
        baseline_deg = float(self.task.baseline_error_deg(labels).mean())
        return checkpointer.require_finite("predictions", error_deg), baseline_deg

    def settings(self, split: Split, seed: int) -> Settings:
        """All that decides a run's weights. A run resumes only with the same."""
        chosen = [self.dataset.indices(masks) for masks in (split.training, split.validation)]
        samples = [shards.fingerprint for shards in self.dataset.datasets]
        samples += [hashlib.sha256(indices.tobytes()).hexdigest() for indices in chosen]
        tested = split.test_subjects
        return Settings(
            model=self.init.model,
            model_options=asdict(self.init.config),
            preset=self.dataset.datasets[0].manifest.settings.preset,
            framing=self.dataset.framing,
            recipe_name=self.recipe_name,
            recipe=self.recipe,
            seed=seed,
            head=self.init.head.name,
            init=self.init.weights.name,
            test_subject=tested[0] if len(tested) == 1 else tested or None,
            training_samples=len(chosen[0]),
            validation_samples=len(chosen[1]),
            samples_checksum=digest(samples)[:16],
            task=self.init.config.task,
            code=self.code,
        )

    def _new_run(self, folder: Path, settings: Settings, split: Split) -> Run:
        origins = {
            "shards": ", ".join(str(shards.folder) for shards in self.dataset.datasets),
            "head": self.init.head.location,
            "init": self.init.weights.location,
        }
        if names := plugins.loaded:
            origins["plugins"] = shlex.join(word for name in names for word in ("--plugin", name))
        size_px, lineage = settings.framing.size_px, self.init.lineage + split.lineage()
        cost = known_cost(self.init.config, size_px) if self.code or names else None
        return new_run(
            folder, settings, origins, lineage, overrides=self.config.overrides, cost=cost
        )

    def _announce(self, split: Split) -> None:
        pairs = zip(split.datasets, split.training, strict=True)
        used = dict.fromkeys(str(shards.manifest.dataset) for shards, mask in pairs if mask.any())
        samples = f"{split.training_samples:,} faces of {shortlist(used)}"
        note(f"Training {self.init.model} on {samples}, {split.protocol}")
        recipe = f"Recipe {self.recipe_name}, with {self.recipe}, on {self.hardware}"
        warnings = self.dataset.mismatches() + self.dataset.outdated()
        for line in (*self.init.describe(self.dataset.framing), recipe, *warnings):
            note(line)

    def _write_record(self, run: Run, keep_head: bool) -> None:
        if self.ranks.is_main:
            run.save()
            if keep_head:
                self.init.copy_head(run.folder)
        self.ranks.barrier()
        if not (run.folder / RECORD_NAME).exists():
            raise GazekitError(
                f"Rank {self.ranks.rank} cannot see {run.folder}. Use shared storage."
            )

    def _epoch_steps(self, training: Indices) -> int:
        batches = epoch_batches(training, self.recipe.batch_size, seed=0, epoch=0)
        if len(batches[-1]) < 2 * self.ranks.world_size:
            raise UsageError(
                f"A batch of {len(batches[-1])} gives some of the {self.ranks.world_size} ranks "
                "fewer than 2 faces. Raise --batch-size, which counts all ranks, or use fewer."
            )
        return len(batches)

    def _prepare_loader(self, run: Run, model: Model, indices: Indices) -> BatchLoader:
        if self._loader is None:
            augmentation, runtime, features = self.recipe.augmentation, self.config.runtime, None
            self.dataset.average_eyes = run.is_from_0_1
            # A roll changes the head's pose, so its features could not come from a fixed view.
            if model.frozen_trunk is not None and not augmentation.roll_deg:
                features = FeatureCache(
                    model.frozen_trunk, self.dataset, self.hardware, augmentation.mirror
                )
            self._loader = BatchLoader(
                self.dataset,
                self.hardware.device,
                [self.task.label, *model.inputs],
                whole=True,
                features=features,
                threads=runtime.threads,
                memory_bytes=self.hardware.image_memory_bytes(runtime.memory_gib),
                max_scan_batch=math.ceil(
                    self.recipe.batch_size / self.ranks.world_size / self.recipe.accumulation_steps
                ),
            )
        self._loader.prepare(indices)
        return self._loader

    def _compile_if_it_pays(
        self, objective: Objective, loader: BatchLoader, training: Indices, seed: int
    ) -> None:
        runtime, faces = (
            self.config.runtime,
            len(training) * self.recipe.epochs * self._planned_runs,
        )
        pays = faces >= COMPILE_FROM_FACES and self.hardware.device.type != "mps"
        if pays if runtime.compile == "auto" else runtime.compile:
            first = epoch_batches(training, self.recipe.batch_size, seed, epoch=0)[0]
            (batch,) = loader.read([first[self.ranks.part(len(first))]])
            draws = draw_changes(np.random.default_rng(0), len(batch))
            batch = augment(batch, self.recipe.augmentation, draws)
            batch = micro_batches(batch, self.recipe.accumulation_steps, step=0)[0]
            objective.train().compile_for(batch, runtime.cuda_graphs)
