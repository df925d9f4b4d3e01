"""Setting up a run and seeing it through. Runs of one `Trainer` share its decoded images."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from gazedata.common.errors import GazekitError, shortlist
from gazedata.common.files import lock_output_dir
from gazedata.common.serialization import differences, digest, require_same
from gazedata.progress import note
from gazedata.shards.index import Shards, fetch_shards

from ..data.corpus import Corpus, Positions
from ..data.features import HeadFeatures
from ..data.reader import Reader
from ..data.splits import Split
from ..hardware import choose_hardware, explaining_memory
from ..models.base import Model
from ..ranks import Ranks
from ..runs.run import (
    CHECKPOINT_NAME,
    RECORD_NAME,
    WEIGHTS_NAME,
    Run,
    Settings,
    begun_run,
    new_run,
    open_run,
)
from ..tasks import TASKS
from .ledger import Ledger
from .loop import Loop
from .options import Choices
from .recipes import Recipe
from .start import HEAD_COPY_NAME, Start, identity, location
from .step import Learner

HOST_MEMORY_GIB, GPU_MEMORY_SHARE = 2.0, 0.4
"""The default budget for decoded images."""
COMPILE_FROM_FACES = {"cuda": 500_000, "cpu": 500_000}
"""Shorter work does not repay the minutes that compiling takes."""


class Trainer:
    def __init__(
        self,
        parts: Sequence[Shards],
        start: Start,
        recipe_name: str,
        recipe: Recipe,
        choices: Choices,
        ranks: Ranks,
        planned_runs: int = 1,
    ) -> None:
        self.start, self._recipe_name, self._recipe = start, recipe_name, recipe
        runtime, self._overrides = choices.runtime, choices.overrides
        self._runtime, self._planned_runs = runtime, planned_runs
        self._hardware = choose_hardware(runtime.device, runtime.precision, ranks)
        self._corpus = Corpus(parts, parts[0].manifest.settings.framing)
        self._reader: Reader | None = None
        self._features: HeadFeatures | None = None

    def settings(self, split: Split, seed: int) -> Settings:
        chosen = [self._corpus.positions(masks) for masks in (split.training, split.validation)]
        samples = [part.fingerprint for part in self._corpus.parts]
        samples += [hashlib.sha256(positions.tobytes()).hexdigest() for positions in chosen]
        tested = split.test_subjects
        return Settings(
            model=self.start.model,
            model_options=asdict(self.start.config),
            preset=self._corpus.parts[0].manifest.settings.preset,
            framing=self._corpus.framing,
            recipe_name=self._recipe_name,
            recipe=self._recipe,
            seed=seed,
            head=identity(self.start.head),
            init=identity(self.start.init),
            test_subject=tested[0] if len(tested) == 1 else tested or None,
            training_samples=len(chosen[0]),
            validation_samples=len(chosen[1]),
            samples_checksum=digest(samples)[:16],
        )

    def fit(self, folder: Path, split: Split, seed: int, keep_head: bool = False) -> Run:
        """Train a run into `folder`, resume it there, or return it if it is finished.

        With `keep_head`, the folder holds a copy of the head-pose run for as long as it needs one.
        """
        settings, ranks = self.settings(split, seed), self._hardware.ranks
        with (
            lock_output_dir(folder, RECORD_NAME) if ranks.is_first else nullcontext(),
            explaining_memory("Lower --batch-size, or memory_gib in --config."),
            ranks.explaining_losses(),
        ):
            if run := begun_run(folder):
                require_same(folder, run.settings, settings)
            ranks.wait()
            if run is not None and run.record.result is not None:
                note(f"{folder} is already finished.")
            else:
                lineage = self.start.lineage + split.lineage()
                run = run or new_run(folder, settings, self._origins(), lineage, self._overrides)
                self._train(run, split, keep_head)
            if ranks.is_first:
                (folder / CHECKPOINT_NAME).unlink(missing_ok=True)
                (folder / HEAD_COPY_NAME / WEIGHTS_NAME).unlink(missing_ok=True)
            ranks.wait()
        return open_run(folder)

    def _train(self, run: Run, split: Split, keep_head: bool) -> None:
        settings, task, ranks = run.settings, TASKS[run.settings.task], self._hardware.ranks
        model = self.start.build(settings.framing.size_px, settings.seed)
        self._announce(settings, split)
        fetch_shards(split.parts, list(map(np.logical_or, split.training, split.validation)))
        if ranks.is_first:
            run.save()
            if keep_head:
                self.start.keep_head(run.folder)
        ranks.wait()
        if not (run.folder / RECORD_NAME).exists():
            raise GazekitError(f"Rank {ranks.rank} cannot see {run.folder}. Use shared storage.")

        training, validation = map(self._corpus.positions, (split.training, split.validation))
        needed = np.concatenate([training, validation])
        if model.needs_eye_centers:
            self._corpus.require_eye_centers(needed)
        reader = self._prepare_reader(model, task.label, needed)
        learner = Learner(model, task, self._recipe, self._hardware)
        loop = Loop(
            learner,
            Ledger(run.folder, learner, writes=ranks.is_first),
            task,
            self._recipe,
            settings.seed,
            reader,
            training,
            validation,
            ranks,
            self._runtime.checkpoint_every_s,
        )
        if self._should_compile(len(training) * self._recipe.epochs * self._planned_runs):
            loop.compile(self._runtime.cuda_graphs)
        loop.complete(run)

    def _prepare_reader(self, model: Model, label: str, needed: Positions) -> Reader:
        if self._reader is None:
            augmentation = self._recipe.augmentation
            # A roll changes the head's pose, so its features could not come from a fixed view.
            if model.frozen_trunk is not None and not augmentation.roll_deg:
                self._features = HeadFeatures(
                    model.frozen_trunk, self._corpus, self._hardware, augmentation.mirror
                )
            self._reader = Reader(
                self._corpus,
                label,
                self._hardware.device,
                head_features=self._features,
                threads=self._runtime.threads,
                memory_bytes=self._memory_bytes(),
                max_scan_batch=self._recipe.batch_size // self._hardware.ranks.size,
            )
        if self._features:
            self._features.prepare(needed)
        return self._reader

    def _memory_bytes(self) -> int:
        device, gib = self._hardware.device, self._runtime.memory_gib
        if gib is None and device.type == "cuda":
            return int(GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0])
        return int((HOST_MEMORY_GIB if gib is None else gib) * 2**30)

    def _should_compile(self, faces: int) -> bool:
        if self._runtime.compile != "auto":
            return self._runtime.compile
        return faces >= COMPILE_FROM_FACES.get(self._hardware.device.type, float("inf"))

    def _origins(self) -> dict[str, str]:
        return {
            "shards": ", ".join(str(part.folder) for part in self._corpus.parts),
            "head": location(self.start.head),
            "init": location(self.start.init),
        }

    def _announce(self, settings: Settings, split: Split) -> None:
        used = (part for part, mask in zip(split.parts, split.training, strict=True) if mask.any())
        datasets = shortlist(dict.fromkeys(str(part.manifest.dataset) for part in used))
        note(
            f"Training {settings.model} on {settings.training_samples:,} faces of {datasets}, "
            f"{split.protocol}"
        )
        origins = {"Head branch": self.start.head, "Starting weights": self.start.init}
        for role, origin in origins.items():
            if origin != "none":
                note(f"{role}: {location(origin)}")
            earlier = origin.settings.framing if isinstance(origin, Run) else settings.framing
            template = "{name} {first} and now gets {second}"
            if found := list(differences(earlier, settings.framing, template)):
                note(f"  It was trained with {'; '.join(found)}.")
        note(f"Recipe {self._recipe_name}, with {self._recipe}, on {self._hardware}")
        for mismatch in self._corpus.mismatches():
            note(mismatch)
