"""The numbers of a comparison. `comparison.json` holds exactly these records."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from gazedata.geometry import FloatArray

from ...models.cost import Cost, model_cost
from ...runs.run import failure
from ..scores import Score
from .bootstrap import Interval, bootstrap_interval
from .entries import Entry, Protocol
from .names import distinct_names
from .published import Published, published_figures

FEW_SUBJECTS = 10


@dataclass(frozen=True)
class Result:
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
    cost: Cost
    subjects: tuple[Score, ...]
    subsets: tuple[Score, ...]
    failure: str | None
    """A sentence, if the model has not clearly beaten the mean baseline."""

    @property
    def has_head_trunk(self) -> bool:
        return self.cost.parameters_without_head_trunk < self.cost.parameters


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
    results: tuple[Result, ...]
    differences: tuple[Difference, ...]
    published: tuple[Published, ...]

    @property
    def failures(self) -> list[str]:
        return [f"{result.name}: {result.failure}" for result in self.results if result.failure]


@dataclass(frozen=True)
class Comparison:
    folder: Path
    benchmarks: tuple[Benchmark, ...]


def summarize(entries: Sequence[Entry]) -> Benchmark:
    """The entries share one protocol."""
    results = tuple(map(_result, entries, distinct_names(entries)))
    differences = []
    for pair in itertools.combinations(range(len(entries)), 2):
        one, other = pair[::-1] if _is_head_ablation(entries[pair[1]], entries[pair[0]]) else pair
        is_ablation = _is_head_ablation(entries[one], entries[other])
        differences.append(_difference(results[one], results[other], entries[one], is_ablation))
    return Benchmark(
        entries[0].protocol,
        _notes(entries, results),
        results,
        tuple(differences),
        published_figures(entries),
    )


def _result(entry: Entry, name: str) -> Result:
    scores, settings = [e.scores for e in entry.evaluations], entry.run.settings
    subjects = _averaged(score for each in scores for score in each.subjects)
    subjects = tuple(sorted(subjects, key=lambda score: score.name))
    weights, seed_errors_deg = _weights(entry, subjects), {}
    for seed in entry.seeds:
        own = [
            s for e in entry.evaluations if e.run.settings.seed == seed for s in e.scores.subjects
        ]
        if len(own) == len(subjects):
            seed_errors_deg[seed] = fmean(_errors_deg(own), _weights(entry, own))
    maes_deg = [each.mae_deg for each in scores if each.mae_deg is not None]
    error_deg = fmean(_errors_deg(subjects), weights)
    baseline_deg = fmean([score.constant_error_deg for score in subjects], weights)
    return Result(
        failure=failure(error_deg, baseline_deg, str(entry.protocol.dataset)),
        name=name,
        folders=tuple(map(str, entry.folders)),
        mean_error_deg=error_deg,
        interval_deg=bootstrap_interval(_errors_deg(subjects), weights),
        constant_error_deg=baseline_deg,
        mae_deg=fmean(maes_deg) if maes_deg else None,
        seeds=tuple(entry.seeds),
        seed_errors_deg=seed_errors_deg,
        seed_sd_deg=stdev(seed_errors_deg.values()) if len(seed_errors_deg) > 1 else None,
        finished_runs=len(scores),
        planned_runs=entry.planned_evaluations,
        size_px=settings.framing.size_px,
        cost=model_cost(settings.config, settings.framing.size_px),
        subjects=subjects,
        # The subsets belong to the official split, which folds do not follow.
        subsets=() if entry.protocol.folds else _averaged(s for e in scores for s in e.subsets),
    )


def _averaged(scores: Iterable[Score]) -> tuple[Score, ...]:
    """One for each name, with the mean error of its seeds."""
    by_name = defaultdict(list)
    for score in scores:
        by_name[score.name].append(score)
    return tuple(replace(s[0], mean_error_deg=fmean(_errors_deg(s))) for s in by_name.values())


def _errors_deg(scores: Sequence[Score]) -> FloatArray:
    return np.array([score.mean_error_deg for score in scores])


def _weights(entry: Entry, subjects: Sequence[Score]) -> FloatArray:
    """The field's rule: folds count equally, and on a fixed split, samples do."""
    return np.array([1 if entry.protocol.folds else score.samples for score in subjects], float)


def _difference(first: Result, second: Result, entry: Entry, is_ablation: bool) -> Difference:
    gaps_deg = _errors_deg(first.subjects) - _errors_deg(second.subjects)
    weights = _weights(entry, first.subjects)
    return Difference(
        first.name,
        second.name,
        fmean(gaps_deg, weights),
        bootstrap_interval(gaps_deg, weights),
        int((gaps_deg < 0).sum()),
        is_ablation,
    )


def _is_head_ablation(whole: Entry, ablated: Entry) -> bool:
    first, second = whole.run.settings, ablated.run.settings
    head_options = {
        "head_trunk": "none",
        "finetune_head": second.model_options.get("finetune_head"),
    }
    headless = replace(
        first, head="none", seed=second.seed, model_options=first.model_options | head_options
    )
    return first.model_options.get("head_trunk", "none") != "none" and headless == second


def _notes(entries: Sequence[Entry], results: Sequence[Result]) -> tuple[str, ...]:
    """A note that does not hold for every entry names those for which it does."""
    names_by_note = defaultdict(list)
    for entry, result in zip(entries, results, strict=True):
        own = [text for evaluation in entry.evaluations for text in evaluation.scores.notes]
        first = entry.evaluations[0]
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
        text if len(names) == len(entries) else f"{'; '.join(names)}: {text}"
        for text, names in names_by_note.items()
    ]
    if 1 < (count := entries[0].protocol.subjects) < FEW_SUBJECTS:
        notes.append(f"With only {count} subjects, the bootstrap intervals are too narrow.")
    return tuple(notes)
