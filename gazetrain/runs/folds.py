"""A cross-validation folder: `crossval.json`, and a run for each fold in `seed-N/SUBJECT`."""

from dataclasses import dataclass, replace
from pathlib import Path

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
    """One for each fold."""
    settings: Settings


@dataclass(frozen=True)
class CrossValidation:
    folder: Path
    plan: Plan

    def fold_folder(self, seed: int, subject: str) -> Path:
        name = make_key(subject)
        alike = [other for other in self.plan.subjects if make_key(other).lower() == name.lower()]
        if number := alike.index(subject):  # "a b" and "a.b" must not share a folder.
            name += f".{number + 1}"
        return self.folder / f"seed-{seed}" / name

    def finished_runs(self) -> list[Run]:
        """By seed, and then by subject."""
        runs = (open_run(path.parent) for path in self.folder.glob(f"seed-*/*/{RECORD_NAME}"))
        finished = [run for run in runs if run.record.result is not None]
        for run in finished:  # Jobs with different settings may have begun at the same moment.
            require_same(run.folder, _common(run.settings), _common(self.plan.settings))
        return sorted(finished, key=lambda run: (run.settings.seed, run.settings.test_subjects))

    def save(self) -> None:
        """Write the plan, unless the folder holds work that follows another."""
        if any(self.folder.glob("seed-*/*/*.safetensors")):
            require_same(self.folder, open_crossval(self.folder).plan, self.plan)
        write_atomically(self.folder / PLAN_NAME, dump_json(self.plan, FORMAT_VERSION))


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
    return replace(settings, seed=0, test_subject=None, training_samples=0, samples_checksum="")
