"""From the folders that the user names to experiments, grouped by what they were scored on."""

import hashlib
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from gazedata.common.errors import GazekitError, counted
from gazedata.shards.manifest import Dataset
from gazedata.sources import has_two_gaze_conventions

from ..config import Recipe
from ..models import find_model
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


def read_experiments(paths: Iterable[Path]) -> list[list[Experiment]]:
    """A list for each protocol, in the order given. Seeds of one setting are one experiment."""
    groups: dict[Protocol, list[Experiment]] = {}
    for path in {path.resolve(): path for path in paths}.values():
        for experiment in _experiments_in(path):
            group = groups.setdefault(experiment.protocol, [])
            twin = next((n for n, e in enumerate(group) if _differ_by_seed(e, experiment)), None)
            if twin is None:
                group.append(experiment)
            else:
                first = group[twin]
                evaluations = first.evaluations + experiment.evaluations
                folders = first.folders + experiment.folders
                group[twin] = _experiment(
                    folders, evaluations, first.protocol.folds, first.protocol.planned_subjects
                )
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
        return [_experiment((path,), [evaluation], None, None) for evaluation in evaluations]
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
    return first == second and set(one.seeds).isdisjoint(other.seeds)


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


def distinct_names(experiments: Sequence[Experiment]) -> list[str]:
    options = list(
        dict.fromkeys(key for experiment in experiments for key in _changed_options(experiment))
    )
    names = list(map(_model_name, experiments))
    for words in zip(*(_traits(experiment, options) for experiment in experiments), strict=True):
        named = list(zip(names, words, strict=True))
        names = [
            f"{name}, {word}" if word and any(n == name and w != word for n, w in named) else name
            for name, word in named
        ]
    return names


def _model_name(experiment: Experiment) -> str:
    settings = experiment.run.settings
    if settings.known_config is None:
        return settings.model
    has_lost_head = bool(find_model(settings.model).head_branch and not settings.config.head_branch)
    return settings.model + ", no head" * has_lost_head


def _changed_options(experiment: Experiment) -> dict[str, object]:
    settings = experiment.run.settings
    default = asdict(find_model(settings.model)) if settings.known_config else {}
    return {k: value for k, value in settings.model_options.items() if value != default.get(k)}


def _recipe_values(recipe: Recipe | None) -> dict[str, object]:
    """Every key that `--set` can change. Imported weights have those of any recipe."""
    values = asdict(recipe or Recipe(1, 2, 1))
    augmentation = values.pop("augmentation")
    return values | augmentation


def _traits(experiment: Experiment, options: Sequence[str]) -> list[str]:
    """The most telling first, down to those that no two experiments share."""
    settings, origins = experiment.run.settings, experiment.run.record.origins
    changed, recipe = _changed_options(experiment), settings.recipe
    head, init = (Path(origins.get(role, "none")).name for role in ("head", "init"))
    return [
        *(f"{key} {changed[key]}" if key in changed else "" for key in options),
        f"{settings.recipe_name} recipe",
        f"{settings.framing.size_px} px",
        f"head {head}",
        "" if init == "none" else f"from {init}",
        " + ".join(map(str, experiment.trained_on)),
        counted(recipe.epochs, "epoch") if recipe else "",
        f"batch {recipe.batch_size}" if recipe else "",
        f"learning rate {recipe.lr:g}" if recipe else "",
        *(f"{key} {value}" for key, value in _recipe_values(recipe).items()),
        experiment.folders[0].resolve().name,
        str(experiment.folders[0]),
        experiment.evaluations[0].folder.name,
    ]
