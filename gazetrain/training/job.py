"""Around the trainer: each run's settings and folder, and what several runs share."""

import hashlib
import math
import shlex
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np

from gazedata.common import plugins
from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import digest
from gazedata.inspection.label_check import require_plausible_labels
from gazedata.progress import note
from gazedata.shards.index import Shards

from ..batch import trial_arrays
from ..config import Recipe, TrainConfig
from ..data.dataset import GazeDataset, Indices
from ..data.feature_cache import FeatureCache
from ..data.loader import BatchLoader
from ..data.splits import Split
from ..distributed import Ranks
from ..hardware import choose_hardware, handle_out_of_memory
from ..models.base import Model
from ..models.cost import known_cost
from ..runs.run import RECORD_NAME, Run, Settings, begun_run, new_run, open_run
from ..tasks import GAZE, TASKS
from .model_init import ModelInit
from .trainer import Trainer

COMPILE_FROM_FACES = 500_000
"""Shorter work does not repay the minutes that compiling takes."""


class TrainingJob:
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

    def check_labels(self) -> None:
        if self.task is GAZE and not self.config.runtime.trust_labels:
            for shards in self.dataset.datasets:
                require_plausible_labels(shards)

    def fit(self, folder: Path, split: Split, seed: int, keep_head: bool = False) -> Run:
        """Train a run into `folder`, resume or extend it there, or return it if it is finished.

        With `keep_head`, the folder holds a copy of the head-pose run for as long as it needs one.
        """
        settings, ranks = self.settings(split, seed), self.ranks
        training, validation = map(self.dataset.indices, (split.training, split.validation))
        if self.recipe.needs_validation and not len(validation):
            name = "patience" if self.recipe.patience else "uncertainty"
            raise UsageError(f"{name} needs a validation set, and this run is {split.protocol}.")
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
                if earlier and earlier.record.result:  # It stays finished until it is so again.
                    model = earlier.model_to_extend(run.checkpoint_path)
                else:
                    model = self.init.build(settings.framing.size_px, seed)
                    self._write_record(run, keep_head)
                loader = self._prepare_loader(run, model, np.concatenate([training, validation]))
                trainer = Trainer(
                    run, model, loader, training, validation, self.config, self.hardware, ranks
                )
                trainer.fit(compile=self._should_compile(len(training)))
                if ranks.is_main:
                    run.discard_checkpoints()
            if ranks.is_main:
                run.checkpoint_path.unlink(missing_ok=True)
                self.init.discard_head_copy(folder)
            ranks.barrier()
        return open_run(folder)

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
        more = {"overrides": self.config.overrides, "cost": cost, "datasets": split.trained_on}
        return new_run(folder, settings, origins, lineage, **more)

    def _announce(self, split: Split) -> None:
        used = dict.fromkeys(map(str, split.trained_on))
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

    def _prepare_loader(self, run: Run, model: Model, indices: Indices) -> BatchLoader:
        if self._loader is None:
            augmentation, runtime, features = self.recipe.augmentation, self.config.runtime, None
            self.dataset.average_eyes = run.is_from_0_1
            # A roll changes the head's pose, so its features could not come from a fixed view.
            if model.frozen_trunk is not None and not augmentation.roll_deg:
                features = FeatureCache(
                    model.frozen_trunk, self.dataset, self.hardware, augmentation.mirror
                )
            if "head_dropout" in self.config.augmentation and not features:
                note("head_dropout has no effect here, as no head features are cached.")
            trial_arrays(1, self.dataset.framing.size_px, model.inputs)  # Checks their names.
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
        if 1 < self.ranks.world_size <= self.recipe.epochs and not self.dataset.is_remote:
            self._loader.preload(indices)
        return self._loader

    def _should_compile(self, training_samples: int) -> bool:
        if self.config.runtime.compile != "auto":
            return self.config.runtime.compile
        faces = training_samples * self.recipe.epochs * self._planned_runs
        return faces >= COMPILE_FROM_FACES and self.hardware.device.type != "mps"
