"""The one training loop, for every model and task. All that is random follows the seed and step."""

import hashlib
import math
import signal
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import digest, require_same
from gazedata.common.signals import deferred_interrupts
from gazedata.progress import note, progress
from gazedata.shards.index import Shards, fetch_shards

from ..batch import FIELDS, Faces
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
from ..runs.run import (
    CHECKPOINT_NAME,
    RECORD_NAME,
    Epoch,
    Run,
    Settings,
    begun_run,
    new_run,
    open_run,
)
from ..tasks import TASKS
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
    steps: int,
) -> Tensor:
    """One optimizer step on this rank's part of a batch. Returns its loss, times `weight`."""
    learner.optimizer.zero_grad()
    loss = objective(batch) * weight
    loss.backward()  # With several ranks, this also averages their gradients.
    for group in learner.optimizer.param_groups:
        group["lr"] = group["scale"] * recipe.lr_at(step, steps)
    learner.optimizer.step()
    if recipe.average:
        learner.update_ema(1 / max(min(step + 1, recipe.average * steps), 1))
    return loss.detach()


class Trainer:
    """Trains runs of one model and recipe. They share its decoded images and cached features."""

    def __init__(
        self,
        datasets: Sequence[Shards],
        init: ModelInit,
        recipe_name: str,
        recipe: Recipe,
        config: TrainConfig,
        ranks: Ranks,
        planned_runs: int = 1,
    ) -> None:
        self.init, self.recipe_name, self.recipe, self.config = init, recipe_name, recipe, config
        self.task, self.ranks, self._planned_runs = TASKS[init.config.task], ranks, planned_runs
        self.hardware = choose_hardware(config.runtime.device, config.runtime.precision, ranks)
        self.dataset = GazeDataset(datasets, datasets[0].manifest.settings.framing)
        self._loader: BatchLoader | None = None

    def fit(self, folder: Path, split: Split, seed: int, keep_head: bool = False) -> Run:
        """Train a run into `folder`, resume it there, or return it if it is finished.

        With `keep_head`, the folder holds a copy of the head-pose run for as long as it needs one.
        """
        settings, ranks = self.settings(split, seed), self.ranks
        with (
            lock_output_dir(folder, RECORD_NAME) if ranks.is_main else nullcontext(),
            handle_out_of_memory("Lower --batch-size, or memory_gib in --config."),
            ranks.handle_dist_errors(),
        ):
            if run := begun_run(folder):
                require_same(folder, run.settings, settings)
            ranks.barrier()
            if run and run.record.result:
                note(f"{folder} is already finished.")
            else:
                lineage = self.init.lineage + split.lineage()
                run = run or new_run(
                    folder, settings, self._origins(), lineage, self.config.overrides
                )
                model = self.init.build(settings.framing.size_px, seed)
                self._begin(run, split, keep_head)
                self._train(
                    run, model, *map(self.dataset.indices, (split.training, split.validation))
                )
            if ranks.is_main:
                (folder / CHECKPOINT_NAME).unlink(missing_ok=True)
                self.init.discard_head_copy(folder)
            ranks.barrier()
        return open_run(folder)

    def _train(self, run: Run, model: Model, training: Indices, validation: Indices) -> None:
        recipe, ranks, seed = self.recipe, self.ranks, run.settings.seed
        epoch_steps = self._epoch_steps(training)
        steps = epoch_steps * recipe.epochs
        loader = self._prepare_loader(run, model, np.concatenate([training, validation]))
        learner = Learner(self.hardware.place(model), recipe)
        objective = Objective(model, recipe.loss, self.hardware)
        replicated = (
            nn.parallel.DistributedDataParallel(objective) if ranks.world_size > 1 else objective
        )

        # Resume: the checkpoint restores the weights, the optimizer, the EMA and the step.
        checkpointer = Checkpointer(run.folder / CHECKPOINT_NAME, learner, writes=ranks.is_main)
        state = checkpointer.state
        if state.step:
            note(f"Resuming at step {state.step:,} of {steps:,}")
        self._compile_if_it_pays(objective, loader, training, seed)

        # A signal is only noted here. The loop acts on it between steps, after saving.
        with deferred_interrupts() as interrupts:
            for epoch in range(len(state.history), recipe.epochs):
                batches = epoch_batches(training, recipe.batch_size, seed, epoch)
                batches = batches[state.step - epoch * epoch_steps :]  # Those not done yet.
                local_batches = loader.read(batch[ranks.part(len(batch))] for batch in batches)
                done = len(training) * (epoch + 1) - sum(map(len, batches))
                losses, read_s, status = [], time.monotonic(), ""
                model.train()
                title = f"Epoch {epoch + 1}/{recipe.epochs}"
                with progress(title, len(training) * recipe.epochs, "faces", done) as meter:
                    for count, batch in zip(map(len, batches), local_batches, strict=True):
                        random = np.random.default_rng([seed, epoch, state.step, 1])
                        torch.manual_seed(random.integers(2**62) + ranks.rank)  # For dropout.
                        draws = draw_changes(random, count)[ranks.part(count)]
                        batch = augment(batch, recipe.augmentation, draws)
                        weight = len(batch) / count * ranks.world_size  # Parts may be unequal.
                        losses.append(
                            train_step(
                                learner, replicated, batch, weight, recipe, state.step, steps
                            )
                        )
                        state.step += 1

                        # The ranks' clocks and signals differ, so they vote on what to do.
                        is_due = not status or time.monotonic() - read_s >= READ_LOSS_EVERY_S
                        is_unsaved = (
                            checkpointer.unsaved_s >= self.config.runtime.checkpoint_every_s
                        )
                        read, save, stop = ranks.sum([is_due, is_unsaved, len(interrupts)])
                        if read or save or stop or state.step % epoch_steps == 0:
                            status = f"loss {self._record_losses(losses, checkpointer):.4f}"
                            state.epoch_s += time.monotonic() - read_s
                            losses, read_s = [], time.monotonic()
                        if save or stop:
                            checkpointer.save()
                        if stop:
                            interrupts.append(signal.SIGTERM)  # In case only another rank got one.
                            return
                        meter.advance(count, status)

                error_deg = baseline_deg = None
                if len(validation):
                    error_deg, baseline_deg = self._score(learner, checkpointer, validation)
                loss, lr = state.epoch_loss_sum / epoch_steps, recipe.lr_at(state.step - 1, steps)
                ended = Epoch(epoch + 1, state.step, loss, lr, error_deg, round(state.epoch_s, 3))
                checkpointer.add_epoch(ended, is_last=epoch + 1 == recipe.epochs)
                note(
                    f"{title}: {ended}, {len(training) / max(ended.training_s, 1e-3):,.0f} faces/s"
                )

            # Keep the best epoch on the validation set or, without one, the last.
            learner.ema_model.load_state_dict(checkpointer.best_weights, strict=False)
            best, training_deg = state.best_epoch, None
            if not len(validation):  # A model that fails on its training data need not be tested.
                sample = training[:: math.ceil(len(training) / MAX_CHECKED_SAMPLES)]
                training_deg, baseline_deg = self._score(learner, checkpointer, sample)
            if ranks.is_main:
                errors_deg = best.validation_error_deg, training_deg, baseline_deg
                run.finish(learner.ema_model.state_dict(), best.epoch, *errors_deg)

    def _record_losses(self, losses: list[Tensor], checkpointer: Checkpointer) -> float:
        """Add these steps' losses to the epoch's, if they are finite, and return their mean."""
        means = self.ranks.sum(torch.stack(losses).tolist()) / self.ranks.world_size
        for loss in means.tolist():  # One by one, so that the sum does not depend on the clock.
            checkpointer.state.epoch_loss_sum += checkpointer.require_finite("loss", loss)
        return float(means.mean())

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
        )

    def _origins(self) -> dict[str, str]:
        shards = ", ".join(str(shards.folder) for shards in self.dataset.datasets)
        return {
            "shards": shards,
            "head": self.init.head.location,
            "init": self.init.weights.location,
        }

    def _begin(self, run: Run, split: Split, keep_head: bool) -> None:
        """Say what will be trained, fetch its data, and write its record."""
        pairs = zip(split.datasets, split.training, strict=True)
        used = dict.fromkeys(str(shards.manifest.dataset) for shards, mask in pairs if mask.any())
        samples = f"{split.training_samples:,} faces of {shortlist(used)}"
        note(f"Training {self.init.model} on {samples}, {split.protocol}")
        recipe = f"Recipe {self.recipe_name}, with {self.recipe}, on {self.hardware}"
        for line in (*self.init.describe(self.dataset.framing), recipe, *self.dataset.mismatches()):
            note(line)
        fetch_shards(split.datasets, list(map(np.logical_or, split.training, split.validation)))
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
            self.dataset.average_eyes = run.has_average_eyes
            # A roll changes the head's pose, so its features could not come from a fixed view.
            if model.frozen_trunk is not None and not augmentation.roll_deg:
                features = FeatureCache(
                    model.frozen_trunk, self.dataset, self.hardware, augmentation.mirror
                )
            self._loader = BatchLoader(
                self.dataset,
                self.hardware.device,
                [self.task.label, *model.inputs],
                optional_fields=list(FIELDS),
                features=features,
                threads=runtime.threads,
                memory_bytes=self.hardware.image_memory_bytes(runtime.memory_gib),
                max_scan_batch=self.recipe.batch_size // self.ranks.world_size,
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
            objective.train().compile_for(batch, runtime.cuda_graphs)
