"""The page that goes with one evaluation."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gazedata.common.errors import counted
from gazedata.geometry import angles_to_gaze, euler_to_rotation, facing_direction
from gazedata.pages import (
    Block,
    Chart,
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
from gazedata.shards.index import Shards

from ..runs.run import Run
from .scores import REPORT_NAME, Evaluation, Predictions, Score, Scores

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
        Section("Training", [training_chart(run) for run in curves if run.metrics()]),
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


def training_chart(run: Run) -> Chart:
    history = run.metrics()
    epochs = [epoch.epoch for epoch in history]
    curves = {"Training loss": [epoch.loss for epoch in history]}
    if history[0].validation_error_deg is not None:
        curves["Validation error, degrees"] = [e.validation_error_deg or 0 for e in history]

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(curves), squeeze=False)[0]
        for axes, (label, values) in zip(panels, curves.items(), strict=True):
            axes.plot(epochs, values, marker="o", markersize=3)
            axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    caption = f"{run.settings.model}: the weights are those of epoch {run.result.epoch}."
    return Chart(draw, caption, size_in=(10, 2.8))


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
    return tables + [Paragraph(f"{s}.") for s in (scores.screen, scores.calibrated) if s]


def _directions(predictions: Predictions, which: str) -> np.ndarray:
    angles = {
        f"{name}_rad": np.radians(predictions[f"{which}_{name}_deg"])
        for name in ("pitch", "yaw", "roll")
        if f"{which}_{name}_deg" in predictions
    }
    if "roll_rad" in angles:
        return facing_direction(euler_to_rotation(**angles))
    return angles_to_gaze(**angles)
