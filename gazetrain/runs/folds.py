"""A cross-validation folder: `crossval.json`, and a run for each fold in `seed-N/FOLD`."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically
from gazedata.common.serialization import dump_json, load_json, require_same
from gazedata.shards.manifest import Dataset
from gazedata.sources.base import make_key

from .run import FORMAT_VERSION, RECORD_NAME, Run, Settings, begun_run, open_run

PLAN_NAME = "crossval.json"


@dataclass(frozen=True)
class Plan:
    """What all folds have in common, whichever command trains them."""

    dataset: Dataset
    shards_checksum: str
    """Of the shards that are scored."""
    subjects: tuple[str, ...]
    settings: Settings
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The subjects of each fold. Empty if each subject is a fold."""

    @property
    def folds(self) -> dict[str, tuple[str, ...]]:
        return self.groups or {subject: (subject,) for subject in self.subjects}


@dataclass(frozen=True)
class CrossValidation:
    folder: Path
    plan: Plan

    def fold_folder(self, seed: int, fold: str) -> Path:
        name = make_key(fold)
        alike = [other for other in self.plan.folds if make_key(other).lower() == name.lower()]
        if number := alike.index(fold):  # "a b" and "a.b" must not share a folder.
            name += f".{number + 1}"
        return self.folder / f"seed-{seed}" / name

    def finished_runs(self) -> list[Run]:
        """By seed, and then by subject."""
        planned = self.plan.settings
        finished = [run for run in self._runs() if run.record.result]
        for run in finished:  # Jobs with different settings may have begun at the same moment.
            require_same(
                run.folder, _common(run.settings).with_epochs_of(planned), _common(planned)
            )
        if finished and (most := max(run.settings.epochs for run in finished)) < planned.epochs:
            raise GazekitError(
                f"{self.folder} is on its way from {most} epochs to {planned.epochs}. Finish that, "
                f"or repeat its command with --epochs {most} to have the earlier results again."
            )
        finished = [run for run in finished if run.settings.epochs == planned.epochs]
        return sorted(finished, key=lambda run: (run.settings.seed, run.settings.test_subjects))

    def save(self) -> None:
        """Write the plan, unless the folder holds work that follows another. Epochs may rise."""
        if begun := [run for run in self._runs() if begun_run(run.folder)]:
            earlier, now = open_crossval(self.folder).plan, self.plan.settings
            if all(run.settings.epochs <= now.epochs for run in begun):
                earlier = replace(earlier, settings=earlier.settings.with_epochs_of(now))
            require_same(self.folder, earlier, self.plan)
        write_atomically(self.folder / PLAN_NAME, dump_json(self.plan, FORMAT_VERSION))

    def _runs(self) -> list[Run]:
        return [open_run(path.parent) for path in self.folder.glob(f"seed-*/*/{RECORD_NAME}")]


def open_crossval(folder: str | Path) -> CrossValidation:
    remedy = "Restore it from a copy, or cross-validate into a new folder."
    plan = load_json(Plan, Path(folder) / PLAN_NAME, FORMAT_VERSION, remedy)
    return CrossValidation(Path(folder), plan)


def begun_fold(folder: Path) -> Run | None:
    """Any fold that has made progress. Its settings are those of all."""
    runs = (begun_run(path.parent) for path in sorted(folder.glob(f"seed-*/*/{RECORD_NAME}")))
    return next(filter(None, runs), None)


def _common(settings: Settings) -> Settings:
    """Without what differs from fold to fold."""
    return replace(
        settings,
        seed=0,
        test_subject=None,
        training_samples=0,
        validation_samples=0,
        samples_checksum="",
    )
