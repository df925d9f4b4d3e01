"""Scoring a run: every allowed sample exactly once."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.geometry import FloatArray
from gazedata.normalize import Labels, gaze_as
from gazedata.progress import note
from gazedata.shards.index import Shards, fetch_shards, open_shards
from gazedata.shards.manifest import REBUILD

from ..data.corpus import Corpus, Positions
from ..data.features import HeadFeatures
from ..data.reader import Reader
from ..hardware import Precision, choose_hardware, explaining_memory
from ..models import folded
from ..ranks import Ranks, join_ranks
from ..runs.run import Run, RunLocation, open_run
from ..tasks import TASKS
from ..training.options import Runtime, updated
from . import metrics
from .in_use import calibrated_score, screen_score
from .protocol import Selection, select
from .report import write_report
from .scores import EVALUATIONS_NAME, TEXT_COLUMNS, Evaluation, Predictions, Score, Scores


def evaluate(
    run: RunLocation,
    shards: str | Path,
    *,
    split: str | None = None,
    calibration_points: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Evaluation:
    """Score a run on the people in `shards` whom it has not been trained on.

    `split` is by default the official test split, where there is one. The scores, the per-sample
    predictions and a report are written to a folder below the run's `evaluations`.
    With `calibration_points`, it also gives the error after fitting to so many of each person's.
    The model runs in float32. Its frozen head trunk runs as in training, through the feature
    cache, unless `precision` is "float32".
    """
    finished = run if isinstance(run, Run) else open_run(run)
    opened = open_shards(shards)
    label = TASKS[finished.settings.task].label
    if calibration_points is not None and (calibration_points < 1 or label != "gaze"):
        raise UsageError("--calibration-points takes a number from 1 up, and a gaze model.")
    if not os.access(finished.folder, os.W_OK):
        raise GazekitError(
            f"{finished.folder} is read-only, and scores are kept in their run. Evaluate a copy."
        )
    selection = select(opened, label, finished.record.lineage, split)
    runtime = updated(Runtime(), {"device": device, "precision": precision}, "option")
    ranks = join_ranks()
    with ranks.explaining_losses():
        evaluation, predictions = score(
            finished, opened, selection, runtime, ranks, calibration_points
        )
    if ranks.is_first:
        evaluation.save(predictions)
        write_report(evaluation, predictions, opened)
    return evaluation


def score(
    run: Run,
    shards: Shards,
    selection: Selection,
    runtime: Runtime,
    ranks: Ranks,
    points: int | None = None,
) -> tuple[Evaluation, Predictions]:
    task, corpus = TASKS[run.settings.task], Corpus([shards], run.settings.framing)
    positions = corpus.positions([selection.mask])
    fetch_shards([shards], [selection.mask])
    notes = _notes(run, corpus, selection)
    for text in notes:
        note(text)
    answers = _predict(run, corpus, positions, runtime, ranks)
    predictions, stored = _describe(shards, positions)
    _check_counts(shards, selection, predictions)
    labels = np.array([getattr(each, task.label) for each in stored])
    is_gaze, dataset = run.settings.task == "gaze", shards.manifest.dataset
    framing = shards.manifest.settings.framing
    if is_gaze and framing.gaze_labels != run.settings.framing.gaze_labels:
        # A benchmark's labels never change, or two models on it could not be compared.
        predicted = (replace(each, gaze=gaze) for each, gaze in zip(stored, answers, strict=True))
        answers = np.array([gaze_as(each, run.settings.framing, framing) for each in predicted])

    constant = np.broadcast_to(task.mean(labels), labels.shape)
    errors_deg, constant_deg = task.error_deg(answers, labels), task.error_deg(constant, labels)
    predictions["error_deg"] = errors_deg
    predictions |= metrics.angle_columns("true", labels)
    predictions |= metrics.angle_columns("predicted", answers)
    if is_gaze:
        unknown = np.full((3, 3), np.nan)
        heads = [unknown if each.head_rotation is None else each.head_rotation for each in stored]
        predictions |= metrics.angle_columns("head", np.array(heads))
    subsets: tuple[Score, ...] = ()
    if is_gaze and dataset.family == "gaze360":
        unturned_gazes = np.array(list(map(metrics.unturned_gaze, stored)))
        subsets = metrics.gaze360_subsets(unturned_gazes, errors_deg, constant_deg)
    scores = Scores(
        samples=len(positions),
        mean_error_deg=float(errors_deg.mean()),
        constant_error_deg=float(constant_deg.mean()),
        mae_deg=None if is_gaze else metrics.euler_mae_deg(answers, labels),
        constant_mae_deg=None if is_gaze else metrics.euler_mae_deg(constant, labels),
        role=selection.role,
        split=selection.split,
        subsets=subsets,
        subjects=metrics.by_subject(predictions["subject"], errors_deg, constant_deg),
        left_out_subjects=tuple(selection.left_out),
        notes=tuple(notes),
        framing_matches=not corpus.mismatches(),
        dataset=dataset,
        shard_settings=shards.manifest.settings,
        shards=shards.location,
        shards_checksum=shards.fingerprint,
        weights_checksum=run.result.weights_checksum,
        screen=screen_score(shards, positions, answers) if is_gaze else None,
        gaze_labels=framing.gaze_labels if is_gaze else None,
        calibrated=calibrated_score(shards, positions, answers, labels, points) if points else None,
    )
    return Evaluation(run, evaluation_folder(run, shards, selection), scores), predictions


def evaluation_folder(run: Run, shards: Shards, selection: Selection) -> Path:
    """One for each set of samples, so that evaluations never overwrite each other."""
    samples = hashlib.sha256(shards.fingerprint.encode() + selection.mask.tobytes()).hexdigest()
    dataset = "".join(filter(str.isalnum, shards.manifest.dataset.name))
    return run.folder / EVALUATIONS_NAME / f"{dataset}-{selection.role}-{samples[:8]}"


def _predict(
    run: Run, corpus: Corpus, positions: Positions, runtime: Runtime, ranks: Ranks
) -> FloatArray:
    task, model, features = TASKS[run.settings.task], run.load_model(), None
    # A run of format 1 may have been trained on placeholders, and is scored as it was trained.
    dataset = corpus.parts[0].manifest.dataset
    if model.needs_eye_centers and (
        "fixed_eyes" in run.settings.model_options
        or all(exposure.dataset != dataset for exposure in run.record.lineage.exposures)
    ):
        corpus.require_eye_centers(positions)
    with explaining_memory("Free some, or use another --device."):
        if model.frozen_trunk is not None and runtime.precision != "float32":
            hardware = choose_hardware(runtime.device, runtime.precision, ranks, training=False)
            features = HeadFeatures(model.frozen_trunk, corpus, hardware, mirror=False)
            features.prepare(positions)
        hardware = choose_hardware(runtime.device, "float32", ranks, training=False)
        model = hardware.place(folded(model, corpus.framing.size_px))
        reader = Reader(corpus, task.label, hardware.device, head_features=features)
        answers, _ = task.predict(model, reader, positions, ranks, "Evaluating")
    if not np.isfinite(answers).all():
        raise GazekitError(f"{run.folder} gives non-finite answers. Train again with a lower --lr.")
    return answers


def _describe(shards: Shards, positions: Positions) -> tuple[Predictions, list[Labels]]:
    """Each sample's names, and its labels as the shards hold them."""
    samples = map(shards.__getitem__, positions.tolist())
    *names, labels = zip(*((s.key, s.subject, s.source, s.labels) for s in samples), strict=True)
    columns = dict(zip(TEXT_COLUMNS, map(np.array, names), strict=True))
    return columns | {"position": positions}, list(labels)


def _check_counts(shards: Shards, selection: Selection, predictions: Predictions) -> None:
    """What was read must be what the manifest promised: those people, and each sample once."""
    found = (sorted(set(predictions["subject"])), len(set(predictions["key"])))
    if found != (shards.subjects(selection.mask), selection.mask.sum()):
        raise GazekitError(f"The samples in {shards.folder} do not match its manifest. {REBUILD}")


def _notes(run: Run, corpus: Corpus, selection: Selection) -> list[str]:
    notes = corpus.mismatches()
    if selection.left_out:
        notes.append(
            f"Left out, as the weights have seen them: {shortlist(selection.left_out, 5)}."
        )
    if selection.role == "validation":
        notes.append("This is a validation score: these people chose the epoch.")
    if unknown := run.record.lineage.unknown:
        notes.append(
            f"The training data of {shortlist(unknown)} is unknown, and may include these people."
        )
    if corpus.parts[0].manifest.dataset.rendering_seed is not None:
        notes.append("The faces are rendered: this says nothing of the accuracy on real people.")
    return notes
