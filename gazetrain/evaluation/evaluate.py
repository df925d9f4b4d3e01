"""Scoring a run: every allowed sample exactly once."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.geometry import FloatArray
from gazedata.normalize import Labels, gaze_as
from gazedata.progress import note, progress
from gazedata.shards.index import Shards, open_shards
from gazedata.shards.manifest import REBUILD
from gazedata.sources import source_of

from ..batch import UNCERTAINTY
from ..config import Precision, RuntimeConfig, updated
from ..data.dataset import GazeDataset, Indices
from ..data.feature_cache import FeatureCache
from ..data.loader import BatchLoader
from ..data.splits import Selection, select
from ..distributed import Ranks, is_first_on_node, join_ranks
from ..hardware import choose_hardware, handle_out_of_memory
from ..models import folded
from ..models.base import Model
from ..reports.pages import write_report
from ..runs.builtin import open_model_run
from ..runs.run import Run, RunLocation
from ..runs.scores import EVALUATIONS_NAME, TEXT_COLUMNS, Evaluation, Predictions, Scores
from ..tasks import GAZE, TASKS, Task
from . import metrics
from .screen_metrics import calibrated_score, screen_score


def evaluate(
    run: RunLocation,
    shards: str | Path,
    *,
    split: str | None = None,
    calibration_points: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Evaluation:
    """Score a run on the people in `shards` it has not been trained on.

    `split` is by default the official test split, where there is one. The scores, the per-sample
    predictions and a report are written to a folder below the run's `evaluations`. The run
    "builtin" is first written to `runs/builtin`.
    With `calibration_points`, it also gives the error after fitting to so many of each person's.
    The model runs in float32. Its frozen head trunk runs as in training, through the feature
    cache, unless `precision` is "float32".
    """
    opened = open_shards(shards, verify=is_first_on_node())
    finished = open_model_run(run)
    label = TASKS[finished.settings.task].label
    if calibration_points is not None and (calibration_points < 1 or label != "gaze"):
        raise UsageError("--calibration-points takes a number from 1 up, and a gaze model.")
    if not os.access(finished.folder, os.W_OK):
        raise GazekitError(
            f"{finished.folder} is read-only, and scores are kept in their run. Evaluate a copy."
        )
    selection = select(opened, label, finished.record.lineage, split)
    runtime = updated(RuntimeConfig(), {"device": device, "precision": precision}, "option")
    ranks = join_ranks()
    with ranks.handle_dist_errors():
        evaluation, predictions = score(
            finished, opened, selection, runtime, ranks, calibration_points
        )
    if ranks.is_main:
        evaluation.save(predictions)
        write_report(evaluation, predictions, opened)
    return evaluation


def score(
    run: Run,
    shards: Shards,
    selection: Selection,
    runtime: RuntimeConfig,
    ranks: Ranks,
    points: int | None = None,
) -> tuple[Evaluation, Predictions]:
    task, dataset = TASKS[run.settings.task], GazeDataset([shards], run.settings.framing)
    indices, framing = dataset.indices([selection.mask]), shards.manifest.settings.framing
    notes = _notes(run, dataset, selection)
    for text in notes:
        note(text)
    outputs = _run_model(run, dataset, indices, runtime, ranks)
    columns, stored = _describe(shards, indices)
    _check_counts(shards, selection, columns)
    predicted, labels = outputs.pop(task.label), np.array([getattr(s, task.label) for s in stored])
    is_gaze = task is GAZE
    if is_gaze and framing.gaze_labels != dataset.framing.gaze_labels:
        # A benchmark's labels never change, or two models on it could not be compared.
        as_labels = (replace(each, gaze=gaze) for each, gaze in zip(stored, predicted, strict=True))
        predicted = np.array([gaze_as(each, dataset.framing, framing) for each in as_labels])

    errors_deg, baseline_deg = task.error_deg(predicted, labels), task.baseline_error_deg(labels)
    columns |= {"error_deg": errors_deg} | task.columns("true", labels)
    columns |= task.columns("predicted", predicted)
    columns |= metrics.head_columns(stored) if is_gaze else {}
    if (uncertainties_deg := outputs.pop(UNCERTAINTY, None)) is not None:
        columns[UNCERTAINTY] = uncertainties_deg
    columns |= {f"output_{name}": values for name, values in outputs.items()}
    subsets = source_of(shards.manifest.dataset.family).gaze_subsets if is_gaze else ()
    scores = Scores(
        samples=len(indices),
        mean_error_deg=float(errors_deg.mean()),
        constant_error_deg=float(baseline_deg.mean()),
        mae_deg=None if is_gaze else metrics.euler_mae_deg(predicted, labels),
        constant_mae_deg=None
        if is_gaze
        else metrics.euler_mae_deg(task.mean(labels)[None], labels),
        angle_errors_deg=None if is_gaze else metrics.euler_errors_deg(predicted, labels),
        role=selection.role,
        split=selection.split,
        subsets=metrics.by_subset(subsets, stored, errors_deg, baseline_deg),
        subjects=metrics.by_subject(columns["subject"], errors_deg, baseline_deg),
        left_out_subjects=tuple(selection.left_out),
        notes=tuple(notes),
        framing_matches=not dataset.mismatches(),
        dataset=shards.manifest.dataset,
        shard_settings=shards.manifest.settings,
        shards=shards.location,
        shards_checksum=shards.fingerprint,
        weights_checksum=run.result.weights_checksum,
        screen=screen_score(shards.manifest, columns["subject"], stored, predicted)
        if is_gaze
        else None,
        calibrated=calibrated_score(shards, indices, predicted, labels, points) if points else None,
        gaze_labels=framing.gaze_labels if is_gaze else None,
        uncertainty=None
        if uncertainties_deg is None
        else metrics.uncertainty_score(uncertainties_deg, errors_deg),
    )
    return Evaluation(run, evaluation_folder(run, shards, selection), scores), columns


@torch.no_grad()
def predict_samples(
    model: Model, task: Task, loader: BatchLoader, indices: Indices, ranks: Ranks
) -> tuple[dict[str, FloatArray], FloatArray]:
    """The named outputs of a model in eval mode, and the labels. Each rank computes a part."""
    part, batches = ranks.part(len(indices)), []
    own = indices[part] if len(indices[part]) else indices[:1]  # To learn the outputs' shapes.
    with progress("Evaluating", len(own), "faces") as meter:
        for batch in loader.scan(own):
            outputs = model.outputs(batch.only(model.inputs))
            batches.append([*outputs.values(), getattr(batch, task.label)])
            meter.advance(len(batch))
    gathered = []
    for tensors in zip(*batches, strict=True):
        values = np.zeros((len(indices), *tensors[0].shape[1:]))
        values[part] = torch.cat(tensors).cpu().double().numpy()
        gathered.append(ranks.sum(values))
    return dict(zip(outputs, gathered, strict=False)), gathered[-1]


def evaluation_folder(run: Run, shards: Shards, selection: Selection) -> Path:
    """One for each set of samples, so that evaluations never overwrite each other."""
    samples = hashlib.sha256(shards.fingerprint.encode() + selection.mask.tobytes()).hexdigest()
    dataset = "".join(filter(str.isalnum, shards.manifest.dataset.name))
    return run.folder / EVALUATIONS_NAME / f"{dataset}-{selection.role}-{samples[:8]}"


def _run_model(
    run: Run, dataset: GazeDataset, indices: Indices, runtime: RuntimeConfig, ranks: Ranks
) -> dict[str, FloatArray]:
    task, model, features = TASKS[run.settings.task], run.load_model(), None
    trained_on = {exposure.dataset for exposure in run.record.lineage.exposures}
    dataset.average_eyes = run.is_from_0_1 and dataset.datasets[0].manifest.dataset in trained_on
    with handle_out_of_memory("Free some, or use another --device."):
        if model.frozen_trunk is not None and runtime.precision != "float32":
            hardware = choose_hardware(runtime.device, runtime.precision, ranks, training=False)
            features = FeatureCache(model.frozen_trunk, dataset, hardware, mirror=False)
        hardware = choose_hardware(runtime.device, "float32", ranks, training=False)
        loader = BatchLoader(
            dataset, hardware.device, [task.label, *model.inputs], features=features
        )
        loader.prepare(indices)
        model = hardware.place(folded(model, dataset.framing.size_px))
        outputs, _ = predict_samples(model, task, loader, indices, ranks)
    if not np.isfinite(outputs[task.label]).all():
        raise GazekitError(
            f"{run.folder} predicts non-finite values. Train again with a lower --lr."
        )
    return outputs


def _describe(shards: Shards, indices: Indices) -> tuple[Predictions, list[Labels]]:
    """Each sample's names, and its labels as the shards hold them."""
    samples = shards.read(indices)
    *names, labels = zip(*((s.key, s.subject, s.source, s.labels) for s in samples), strict=True)
    columns = dict(zip(TEXT_COLUMNS, map(np.array, names), strict=True))
    return columns | {"position": indices}, list(labels)


def _check_counts(shards: Shards, selection: Selection, predictions: Predictions) -> None:
    """What was read must be what the manifest promised: those people, and each sample once."""
    found = (sorted(set(predictions["subject"])), len(set(predictions["key"])))
    if found != (shards.subjects(selection.mask), selection.mask.sum()):
        raise GazekitError(f"The samples in {shards.folder} do not match its manifest. {REBUILD}")


def _notes(run: Run, dataset: GazeDataset, selection: Selection) -> list[str]:
    notes = dataset.mismatches() + dataset.outdated()
    if selection.left_out:
        notes.append(
            f"Left out, as the weights have seen them: {shortlist(selection.left_out, 5)}."
        )
    if selection.role == "validation":
        notes.append("This is the validation set, which selected the checkpoint.")
    if not run.record.lineage.recognizes_images(dataset.datasets[0]):
        notes.append(
            "This run or these shards are from gazekit 0.1.0, so the leak guard can match their "
            "subjects only by name. Normalize and train again to have it match images too."
        )
    if unknown := run.record.lineage.unknown:
        notes.append(
            f"The training data of {shortlist(unknown)} is unknown, and may include these people."
        )
    if dataset.datasets[0].manifest.dataset.rendering_seed is not None:
        notes.append("The faces are rendered: this says nothing of the accuracy on real people.")
    return notes
