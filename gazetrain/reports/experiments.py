"""From the folders that the user names to experiments, grouped by what they were scored on."""

import hashlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from gazedata.common.errors import GazekitError
from gazedata.shards.manifest import Dataset
from gazedata.sources import has_two_gaze_conventions

from ..runs.folds import PLAN_NAME, open_crossval
from ..runs.run import RECORD_NAME, Run, open_run
from ..runs.scores import Evaluation, Predictions, current_evaluations, saved_evaluations


@dataclass(frozen=True)
class Protocol:
    """What was scored, and how. Results may be set side by side only if all of it is equal."""

    task: str
    dataset: Dataset
    preset: str
    evaluation_lists: bool
    gaze_labels: str | None
    """The convention, for the datasets that have two."""
    split: str | None
    role: Literal["test", "validation"]
    folds: int | None
    """How many make up the whole cross-validation. None for single runs."""
    subjects: int
    samples: int
    samples_checksum: str
    """Of the keys and the labels, so it does not depend on the size of the crops."""
    planned_subjects: int | None = None
    """Of the whole cross-validation."""

    @property
    def leaves_one_out(self) -> bool:
        return self.folds is not None and self.folds == self.planned_subjects

    @property
    def title(self) -> str:
        is_incomplete = self.subjects < (self.planned_subjects or 0)
        unit = "folds" if self.leaves_one_out else "subjects"
        parts = [
            str(self.dataset),
            self.task == "head-pose" and "head pose",
            self.split and f"{self.split} split",
            f"preset {self.preset}",
            self.gaze_labels and f"{self.gaze_labels} labels",
            self.evaluation_lists and "evaluation lists",
            self.folds
            and (
                "leave one person out" if self.leaves_one_out else f"{self.folds} folds by subject"
            ),
            self.role == "validation" and "validation",
            is_incomplete and f"incomplete: {self.subjects} of {self.planned_subjects} {unit}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


@dataclass(frozen=True)
class Experiment:
    """One way of training, with an evaluation for each seed and fold."""

    folders: tuple[Path, ...]
    evaluations: tuple[Evaluation, ...]
    predictions: Predictions
    """Those of all the evaluations, end to end."""
    protocol: Protocol
    name: str = ""
    """The user's own, if they gave one."""

    @property
    def run(self) -> Run:
        """The first, which stands for all."""
        return self.evaluations[0].run

    @property
    def seeds(self) -> list[int]:
        return sorted({evaluation.run.settings.seed for evaluation in self.evaluations})

    @property
    def planned_evaluations(self) -> int:
        return len(self.seeds) * (self.protocol.folds or 1)

    @property
    def trained_on(self) -> list[Dataset]:
        """Through the head branch and the starting weights too."""
        exposures = self.run.record.lineage.exposures
        return list(dict.fromkeys(e.dataset for e in exposures if e.role == "trained"))


def read_experiments(
    paths: Iterable[Path], names: Mapping[Path, str] | None = None
) -> list[list[Experiment]]:
    """A list for each protocol, in the order given. Seeds of one setting are one experiment."""
    groups: dict[Protocol, list[Experiment]] = {}
    for path in {path.resolve(): path for path in paths}.values():
        for unnamed in _experiments_in(path):
            experiment = replace(unnamed, name=(names or {}).get(path, ""))
            group = groups.setdefault(experiment.protocol, [])
            twin = next((n for n, e in enumerate(group) if _differ_by_seed(e, experiment)), None)
            if twin is None:
                group.append(experiment)
            else:
                first = group[twin]
                evaluations = first.evaluations + experiment.evaluations
                folders = first.folders + experiment.folders
                plan = first.protocol.folds, first.protocol.planned_subjects
                merged = _experiment(folders, evaluations, *plan)
                group[twin] = replace(merged, name=first.name or experiment.name)
    return list(groups.values())


def _experiments_in(path: Path) -> list[Experiment]:
    if (path / PLAN_NAME).is_file():
        study = open_crossval(path)
        scored = (fold_evaluation(run, study.plan.shards_checksum) for run in study.finished_runs())
        if folds := [evaluation for evaluation in scored if evaluation is not None]:
            return [_experiment((path,), folds, len(study.plan.folds), len(study.plan.subjects))]
        raise GazekitError(
            f"{path} has no finished fold. Run its `gazekit crossval` command again."
        )
    if not (path / RECORD_NAME).is_file():
        raise GazekitError(
            f"{path} is neither a run nor a cross-validation: it has no {RECORD_NAME} or "
            f"{PLAN_NAME}. Name the output folder of `gazekit train` or `gazekit crossval`."
        )
    run = open_run(path)
    _ = run.result  # Refuses an unfinished run.
    if evaluations := current_evaluations(run):
        each = (_experiment((path,), [evaluation], None, None) for evaluation in evaluations)
        return list({experiment.protocol: experiment for experiment in each}.values())
    raise GazekitError(
        f"{path} has not been evaluated. First run: "
        f"gazekit evaluate {shlex.quote(str(path))} --shards SHARDS"
    )


def fold_evaluation(run: Run, shards_checksum: str) -> Evaluation | None:
    """The one on the fold's own subject: the user may have scored its run on other data too."""
    own = (
        evaluation
        for evaluation in saved_evaluations(run)
        if evaluation.scores.shards_checksum == shards_checksum
        and tuple(score.name for score in evaluation.scores.subjects) == run.settings.test_subjects
    )
    return next(own, None)


def _differ_by_seed(one: Experiment, other: Experiment) -> bool:
    first, second = (
        (replace(e.run.settings, seed=0), e.evaluations[0].scores.shards_checksum)
        for e in (one, other)
    )
    is_named_apart = one.name and other.name and one.name != other.name
    return first == second and not is_named_apart and set(one.seeds).isdisjoint(other.seeds)


def _experiment(
    folders: tuple[Path, ...],
    evaluations: Sequence[Evaluation],
    folds: int | None,
    subjects: int | None,
) -> Experiment:
    parts = [evaluation.predictions() for evaluation in evaluations]
    columns = [name for name in parts[0] if all(name in part for part in parts)]
    predictions = {name: np.concatenate([part[name] for part in parts]) for name in columns}
    keys, rows = np.unique(predictions["key"], return_index=True)
    sha256 = hashlib.sha256("\n".join(keys).encode())
    for name in ("true_pitch_deg", "true_yaw_deg"):
        sha256.update((predictions[name][rows] + 0.0).tobytes())  # The sum turns -0 into 0.

    settings, scores = evaluations[0].run.settings, evaluations[0].scores
    gaze_labels = scores.gaze_labels or settings.framing.gaze_labels
    has_conventions = settings.task == "gaze" and has_two_gaze_conventions(scores.dataset.family)
    splits = {evaluation.scores.split for evaluation in evaluations}
    protocol = Protocol(
        task=settings.task,
        dataset=scores.dataset,
        preset=scores.shard_settings.preset,
        evaluation_lists=scores.shard_settings.evaluation_lists,
        gaze_labels=gaze_labels if has_conventions else None,
        split=scores.split if len(splits) == 1 else None,
        role=scores.role,
        folds=folds,
        planned_subjects=subjects,
        subjects=len(np.unique(predictions["subject"])),
        samples=len(keys),
        samples_checksum=sha256.hexdigest()[:16],
    )
    return Experiment(folders, tuple(evaluations), predictions, protocol)
