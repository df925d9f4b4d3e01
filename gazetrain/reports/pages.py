"""The HTML pages: of one evaluation, and of a comparison."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from gazedata.common.errors import GazekitError, counted
from gazedata.pages import (
    Block,
    Facts,
    Gallery,
    Note,
    Page,
    Paragraph,
    Portrait,
    Section,
    Table,
    write_page,
)
from gazedata.shards.index import Shards, open_shards

from ..runs.run import Run
from ..runs.scores import REPORT_NAME, Evaluation, Predictions, Score, Scores
from ..tasks import GAZE, HEAD_POSE
from . import charts, tables
from .experiments import Experiment
from .matrix import Matrix
from .published import LITERATURE
from .results import RESAMPLES, Benchmark, ExperimentResult

GALLERY_FACES = 12
MAX_SUBJECT_ROWS = 200


def write_report(evaluation: Evaluation, predictions: Predictions, shards: Shards) -> None:
    run = evaluation.run
    page = Page(
        f"Evaluation of {run.folder.absolute().name}",
        f"{run.settings.model} on {evaluation.description}.",
        sections(evaluation, predictions, shards, [run]),
    )
    write_page(evaluation.folder / REPORT_NAME, page)


def sections(
    evaluation: Evaluation, predictions: Predictions, shards: Shards, curves: Sequence[Run]
) -> list[Section]:
    """The scores, the faces, and the training curves of the runs `curves`."""
    scores, count = evaluation.scores, len(predictions["key"])
    evenly = np.linspace(0, count - 1, min(GALLERY_FACES, count)).round().astype(int)
    worst = np.argsort(-predictions["error_deg"], kind="stable")[:GALLERY_FACES]
    typical_faces, worst_faces = (portraits(predictions, rows, shards) for rows in (evenly, worst))
    caption = "Evenly spaced through the scored samples, whatever their error."
    failures = [Note(scores.failure)] if scores.failure else []
    return [
        Section("", [*failures, Facts(_headline(scores), headline=True), *map(Note, scores.notes)]),
        Section("Predicted against true", [Gallery(typical_faces, caption)]),
        Section("Training", charts.training_curves({_kept_epoch(run): [run] for run in curves})),
        Section("Errors in degrees", _tables(scores)),
        Section("The largest errors", [Gallery(worst_faces)]),
        Section("The run", [Facts(run_facts(evaluation.run))]),
    ]


def portraits(predictions: Predictions, rows: np.ndarray, shards: Shards) -> list[Portrait]:
    """Those rows' faces, with arrows for the gaze or, in head pose, for where the nose points."""
    true, predicted = (_directions(predictions, which) for which in ("true", "predicted"))
    faces = []
    for row in rows:
        sample = shards[int(predictions["position"][row])]
        caption = f"{predictions['error_deg'][row]:.1f}° off\n{sample.key}"
        arrows = {"true": true[row], "predicted": predicted[row]}
        faces.append(Portrait(sample.jpeg, caption, arrows, None, sample.labels.eye_centers_px))
    return faces


def _kept_epoch(run: Run) -> str:
    return f"{run.settings.model}: epoch {run.result.epoch} is kept"


def run_facts(run: Run) -> dict[str, object]:
    settings, lineage, recipe = run.settings, run.record.lineage, run.settings.recipe
    seen = [
        f"{exposure.role} on {exposure.dataset}"
        + ("" if exposure.all_but else f" ({counted(len(exposure.subjects), 'subject')})")
        for exposure in lineage.exposures
    ]
    return {
        "Model": settings.model,
        "Options": ", ".join(f"{name} = {value}" for name, value in settings.model_options.items()),
        "Recipe": f"{settings.recipe_name}, with {recipe}" if recipe else settings.recipe_name,
        "Seed": str(settings.seed),
        "Input": f"{settings.framing.size_px} px, preset {settings.preset}",
        "Starting points": ", ".join(f"{k}: {v}" for k, v in run.record.origins.items()),
        "Data seen": "; ".join([*seen, *(f"unknown, through {name}" for name in lineage.unknown)]),
        "Terms": "; ".join(lineage.licences) or "none inherited",
    }


def _headline(scores: Scores) -> dict[str, object]:
    figures = {
        f"Mean {scores.role} error": scores.mean_error_deg,
        "Mean baseline": scores.constant_error_deg,
    }
    if scores.mae_deg is not None:
        figures["Euler MAE"] = scores.mae_deg
    figures |= {name.title(): value for name, value in (scores.angle_errors_deg or {}).items()}
    degrees: dict[str, object] = {name: f"{value:.2f}°" for name, value in figures.items()}
    return degrees | {"Samples": scores.samples, "Subjects": len(scores.subjects)}


def _tables(scores: Scores) -> list[Block]:
    def row(score: Score) -> list[object]:
        return [score.name, score.samples, score.mean_error_deg, score.constant_error_deg]

    columns, subjects, caption = ["Samples", "Error", "Mean baseline"], scores.subjects, ""
    if len(subjects) > MAX_SUBJECT_ROWS:
        subjects = tuple(sorted(subjects, key=lambda s: -s.mean_error_deg)[:MAX_SUBJECT_ROWS])
        caption = f"The {MAX_SUBJECT_ROWS} subjects with the largest errors; scores.json has all."
    tables: list[Block] = [Table(["Subject", *columns], list(map(row, subjects)), caption)]
    if scores.subsets:
        rows = [[*row(subset), subset.definition] for subset in scores.subsets]
        tables.insert(0, Table(["Subset", *columns, "Definition"], rows))
    return tables + [
        Paragraph(f"{s}.") for s in (scores.screen, scores.calibrated, scores.uncertainty) if s
    ]


def _directions(predictions: Predictions, which: str) -> np.ndarray:
    task = HEAD_POSE if f"{which}_roll_deg" in predictions else GAZE
    angles = {
        f"{name}_rad": np.radians(predictions[f"{which}_{name}_deg"])
        for name in ("pitch", "yaw", "roll")
        if f"{which}_{name}_deg" in predictions
    }
    return task.direction(**angles)


WORST_FACES = 6
APART = (
    "These results differ in their samples, labels, preset or protocol. Each set has its own "
    "tables, and figures from different sets must not be compared."
)

ShardFinder = Callable[[str, str], Shards | None]


def comparison_page(
    benchmarks: Sequence[Benchmark],
    groups: Sequence[Sequence[Experiment]],
    matrices: Sequence[Matrix],
) -> Page:
    find = functools.cache(unchanged_shards)  # Checking shards reads all their bytes.
    parts = [_sections(*pair, find) for pair in zip(benchmarks, groups, strict=True)]
    names = [result.name for benchmark in benchmarks for result in benchmark.results]
    title = f"Results of {names[0]}" if len(set(names)) == 1 else "Comparison of models"
    if len(benchmarks) == 1:
        return Page(title, f"On {benchmarks[0].protocol.title}.", parts[0])
    sections = [
        Section("Across datasets", [m.table() for m in matrices]),
        Section("", [Note(APART)]),
    ]
    for number, (benchmark, own) in enumerate(zip(benchmarks, parts, strict=True), start=1):
        blocks = [block for section in own for block in section.blocks]
        sections.append(Section(f"Set {number}: {benchmark.protocol.title}", blocks))
    return Page(title, f"On {len(benchmarks)} sets of samples.", sections)


def _sections(
    benchmark: Benchmark, experiments: Sequence[Experiment], find: ShardFinder
) -> list[Section]:
    named = list(zip(benchmark.results, experiments, strict=True))
    errors = [*tables.errors(benchmark), *tables.subsets(benchmark), *_published(benchmark)]
    runs = {result.name: [e.run for e in each.evaluations] for result, each in named}
    headline = Facts(_benchmark_headline(benchmark), headline=True)
    return [
        Section("", [*map(Note, benchmark.failures), headline, *map(Note, benchmark.notes)]),
        Section("Errors", [*errors, *charts.cumulative(benchmark, experiments)]),
        Section("Differences", [*tables.head_ablation(benchmark), *tables.differences(benchmark)]),
        Section("Subjects", [*charts.by_subject(benchmark), *tables.subjects(benchmark)]),
        Section("Cost", [*tables.costs(benchmark), *charts.by_cost(benchmark)]),
        Section(
            "Angles",
            [*charts.by_angle(benchmark, experiments), *charts.error_maps(benchmark, experiments)],
        ),
        Section("Training", charts.training_curves(runs)),
        Section("The largest errors", [_worst_faces(*pair, find) for pair in named]),
        Section("Protocol", [Facts(_protocol_facts(benchmark))]),
        Section("Runs", [_runs_table(named)]),
    ]


def _benchmark_headline(benchmark: Benchmark) -> dict[str, object]:
    protocol, best = benchmark.protocol, min(benchmark.results, key=lambda r: r.mean_error_deg)
    label = f"Lowest: {best.name}" if len(benchmark.results) > 1 else f"Mean {protocol.role} error"
    return {
        label: f"{best.mean_error_deg:.2f}°",
        "Mean baseline": f"{best.constant_error_deg:.2f}°",
        **{name.title(): f"{value:.2f}°" for name, value in best.angle_errors_deg.items()},
        "Subjects": protocol.subjects,
        "Samples": protocol.samples,
    }


def _published(benchmark: Benchmark) -> Sequence[Block]:
    dataset = benchmark.protocol.dataset
    literature = LITERATURE.get(dataset.family)
    if benchmark.published or literature is None or dataset.rendering_seed is not None:
        return tables.published(benchmark)
    return [Paragraph(f"Published figures are left out. They need: {literature.protocol}.")]


def _worst_faces(result: ExperimentResult, experiment: Experiment, find: ShardFinder) -> Block:
    places = dict.fromkeys(
        (e.scores.shards, e.scores.shards_checksum) for e in experiment.evaluations
    )
    shards = next(filter(None, (find(*place) for place in places)), None)
    order = np.argsort(-experiment.predictions["error_deg"], kind="stable")
    _, firsts = np.unique(
        experiment.predictions["key"][order], return_index=True
    )  # Once, of all seeds.
    rows = order[np.sort(firsts)[:WORST_FACES]]
    if shards is not None:
        with suppress(GazekitError):  # A remote shard may have left the cache.
            faces = portraits(experiment.predictions, rows, shards)
            return Gallery(faces, f"The worst of {result.name}.")
    location = experiment.evaluations[0].scores.shards
    return Paragraph(f"No faces for {result.name}: {location} has moved or changed.")


def unchanged_shards(location: str, checksum: str) -> Shards | None:
    try:
        shards = open_shards(location, offline=True)  # A recorded URL has no credentials.
    except (GazekitError, OSError):
        return None
    return shards if shards.fingerprint == checksum else None


def _protocol_facts(benchmark: Benchmark) -> dict[str, object]:
    protocol = benchmark.protocol
    if protocol.folds:
        scoring = "Each subject is scored by a run that was neither trained nor validated on them."
    elif protocol.role == "validation":
        scoring = "These subjects were not trained on, but they selected the checkpoint."
    else:
        scoring = "These subjects were neither trained on nor used to choose the epoch."
    if protocol.dataset.rendering_seed is None:
        terms = f"{protocol.dataset.licence}. The HTML page shows faces from the dataset."
    else:
        terms = "The faces are rendered, and show nobody."
    scope = ", within each fold" if protocol.folds else ""
    return {
        "Data": protocol.title,
        "Samples": f"{protocol.samples:,}, with the checksum {protocol.samples_checksum}",
        "Scoring": scoring,
        "Intervals": f"Percentiles of {RESAMPLES:,} seeded resamplings of the subjects, after "
        "averaging each subject's seeds. They show the luck of who was scored, not of training.",
        "Mean baseline": f"Always predicts the mean of the scored labels{scope}.",
        "Terms": terms,
    }


def _runs_table(named: Sequence[tuple[ExperimentResult, Experiment]]) -> Table:
    columns = [_experiment_facts(*pair) for pair in named]
    rows = [[fact, *(column[fact] for column in columns)] for fact in columns[0]]
    return Table(["", *(result.name for result, _ in named)], rows, "How each was trained.")


def _experiment_facts(result: ExperimentResult, experiment: Experiment) -> dict[str, object]:
    errors_deg = result.seed_errors_deg
    seeds = (f"{s} ({errors_deg[s]:.2f}°)" if s in errors_deg else str(s) for s in result.seeds)
    facts = {"Folder": ", ".join(result.folders)} | run_facts(experiment.run)
    return facts | {"Seed": ", ".join(seeds)}
