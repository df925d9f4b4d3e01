"""The numbers of a comparison. `comparison.json` holds exactly these records."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING

import numpy as np

from gazedata.geometry import FloatArray

from ..models.cost import Cost, known_cost
from ..runs.run import failure
from ..runs.scores import Score
from .experiments import Experiment, Protocol
from .names import distinct_names, training_data
from .published import Published, published_figures

if TYPE_CHECKING:
    from .matrix import Matrix

FEW_SUBJECTS, RESAMPLES = 10, 10_000

Interval = tuple[float, float]


@dataclass(frozen=True)
class ExperimentResult:
    name: str
    folders: tuple[str, ...]
    mean_error_deg: float
    """The mean of the folds or, for single runs, of the samples. Seeds are averaged first."""
    interval_deg: Interval | None
    constant_error_deg: float
    mae_deg: float | None
    seeds: tuple[int, ...]
    seed_errors_deg: dict[int, float]
    """For the seeds that cover every subject."""
    seed_sd_deg: float | None
    finished_runs: int
    planned_runs: int
    """One for each seed and fold."""
    size_px: int
    cost: Cost | None
    """None for an unknown model whose run does not store it."""
    subjects: tuple[Score, ...]
    subsets: tuple[Score, ...]
    failure: str | None
    """A sentence, if the model has not clearly beaten the mean baseline."""
    trained_on: str
    screen_error_mm: float | None
    angle_errors_deg: dict[str, float]
    """For head pose, by the angle's name."""

    @property
    def has_head_trunk(self) -> bool:
        return bool(self.cost and self.cost.parameters_without_head_trunk < self.cost.parameters)


@dataclass(frozen=True)
class Difference:
    """The first's error less the second's, paired by subject."""

    first: str
    second: str
    difference_deg: float
    interval_deg: Interval | None
    subjects_where_first_is_lower: int
    is_head_ablation: bool
    """Whether the second is the first without its head branch, trained the same way."""


@dataclass(frozen=True)
class Benchmark:
    """The results on one set of samples."""

    protocol: Protocol
    notes: tuple[str, ...]
    results: tuple[ExperimentResult, ...]
    differences: tuple[Difference, ...]
    published: tuple[Published, ...]

    @property
    def failures(self) -> list[str]:
        return [f"{result.name}: {result.failure}" for result in self.results if result.failure]


@dataclass(frozen=True)
class Comparison:
    folder: Path
    benchmarks: tuple[Benchmark, ...]
    matrices: tuple["Matrix", ...] = ()
    """One for each task that has several test sets."""


def summarize(experiments: Sequence[Experiment]) -> Benchmark:
    """The experiments share one protocol."""
    results = tuple(map(_result, experiments, distinct_names(experiments)))
    differences = []
    for pair in itertools.combinations(range(len(experiments)), 2):
        one, other = (
            pair[::-1] if _is_head_ablation(experiments[pair[1]], experiments[pair[0]]) else pair
        )
        is_ablation = _is_head_ablation(experiments[one], experiments[other])
        differences.append(_difference(results[one], results[other], experiments[one], is_ablation))
    return Benchmark(
        experiments[0].protocol,
        _notes(experiments, results),
        results,
        tuple(differences),
        published_figures(experiments),
    )


def _result(experiment: Experiment, name: str) -> ExperimentResult:
    scores, settings = [e.scores for e in experiment.evaluations], experiment.run.settings
    subjects = _averaged(score for each in scores for score in each.subjects)
    subjects = tuple(sorted(subjects, key=lambda score: score.name))
    weights, seed_errors_deg = _weights(experiment, subjects), {}
    for seed in experiment.seeds:
        own = [
            s
            for e in experiment.evaluations
            if e.run.settings.seed == seed
            for s in e.scores.subjects
        ]
        if len(own) == len(subjects):
            seed_errors_deg[seed] = fmean(_errors_deg(own), _weights(experiment, own))
    maes_deg = [each.mae_deg for each in scores if each.mae_deg is not None]
    screens_mm = [each.screen.mean_error_mm for each in scores if each.screen]
    error_deg = fmean(_errors_deg(subjects), weights)
    baseline_deg = fmean([score.constant_error_deg for score in subjects], weights)
    return ExperimentResult(
        failure=failure(error_deg, baseline_deg, str(experiment.protocol.dataset)),
        name=name,
        trained_on=training_data(experiment),
        screen_error_mm=fmean(screens_mm) if len(screens_mm) == len(scores) else None,
        angle_errors_deg={
            angle: fmean((each.angle_errors_deg or {})[angle] for each in scores)
            for angle in min((each.angle_errors_deg or {} for each in scores), key=len)
        },
        folders=tuple(map(str, experiment.folders)),
        mean_error_deg=error_deg,
        interval_deg=bootstrap_interval(_errors_deg(subjects), weights),
        constant_error_deg=baseline_deg,
        mae_deg=fmean(maes_deg) if maes_deg else None,
        seeds=tuple(experiment.seeds),
        seed_errors_deg=seed_errors_deg,
        seed_sd_deg=stdev(seed_errors_deg.values()) if len(seed_errors_deg) > 1 else None,
        finished_runs=len(scores),
        planned_runs=experiment.planned_evaluations,
        size_px=settings.framing.size_px,
        cost=experiment.run.record.cost
        or known_cost(settings.known_config, settings.framing.size_px),
        subjects=subjects,
        # The subsets belong to the official split, which folds do not follow.
        subsets=()
        if experiment.protocol.folds
        else _averaged(s for e in scores for s in e.subsets),
    )


def bootstrap_interval(values: FloatArray, weights: FloatArray) -> Interval | None:
    """The 95% interval of a weighted mean over subjects, whose frames are not independent."""
    from scipy.stats import bootstrap  # Slow to import.

    if len(values) < 2:
        return None
    low, high = bootstrap(
        (values, weights),
        lambda values, weights, axis: np.average(values, axis, weights),
        n_resamples=RESAMPLES,
        batch=500,
        paired=True,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def _averaged(scores: Iterable[Score]) -> tuple[Score, ...]:
    """One for each name, with the mean error of its seeds."""
    by_name = defaultdict(list)
    for score in scores:
        by_name[score.name].append(score)
    return tuple(replace(s[0], mean_error_deg=fmean(_errors_deg(s))) for s in by_name.values())


def _errors_deg(scores: Sequence[Score]) -> FloatArray:
    return np.array([score.mean_error_deg for score in scores])


def _weights(experiment: Experiment, subjects: Sequence[Score]) -> FloatArray:
    """The field's rule: folds count equally, and on a fixed split, samples do."""
    return np.array(
        [1 if experiment.protocol.folds else score.samples for score in subjects], float
    )


def _difference(
    first: ExperimentResult, second: ExperimentResult, experiment: Experiment, is_ablation: bool
) -> Difference:
    gaps_deg = _errors_deg(first.subjects) - _errors_deg(second.subjects)
    weights = _weights(experiment, first.subjects)
    return Difference(
        first.name,
        second.name,
        fmean(gaps_deg, weights),
        bootstrap_interval(gaps_deg, weights),
        int((gaps_deg < 0).sum()),
        is_ablation,
    )


def _is_head_ablation(whole: Experiment, ablated: Experiment) -> bool:
    first, second = whole.run.settings, ablated.run.settings
    if not (first.known_config and first.config.head_branch):
        return False
    headless = asdict(first.config.with_head_branch(None))
    return replace(first, head="none", seed=second.seed, model_options=headless) == second


def _notes(
    experiments: Sequence[Experiment], results: Sequence[ExperimentResult]
) -> tuple[str, ...]:
    """A note that does not hold for every experiment names those for which it does."""
    names_by_note = defaultdict(list)
    for experiment, result in zip(experiments, results, strict=True):
        own = [text for evaluation in experiment.evaluations for text in evaluation.scores.notes]
        first = experiment.evaluations[0]
        if first.present_checksum() not in (None, first.scores.shards_checksum):
            own.append(f"This score is out of date: {first.scores.shards} has changed since.")
        if result.finished_runs < result.planned_runs:
            own.append(
                f"The cross-validation is incomplete: {result.finished_runs} of "
                f"{result.planned_runs} folds are finished, and the figures are for those alone."
            )
        for text in dict.fromkeys(own):
            names_by_note[text].append(result.name)
    notes = [
        text if len(names) == len(experiments) else f"{'; '.join(names)}: {text}"
        for text, names in names_by_note.items()
    ]
    if 1 < (count := experiments[0].protocol.subjects) < FEW_SUBJECTS:
        notes.append(f"With only {count} subjects, the bootstrap intervals are too narrow.")
    return tuple(notes)
