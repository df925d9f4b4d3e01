"""The errors that a person at a screen would meet: in millimetres, and after calibrating."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gazedata.common.errors import GazekitError
from gazedata.faces.builtin import MIN_PX_PER_MM, read_eyes
from gazedata.faces.iris import with_eye_landmarks
from gazedata.geometry import FloatArray, angle_between_deg, mirror_gaze, wrap_rad
from gazedata.normalize import Labels, gaze_in_camera
from gazedata.progress import progress
from gazedata.shards.index import Shards
from gazedata.shards.manifest import Manifest

from ..data.dataset import Indices
from ..inference.calibration import Correction, calibration_cues, pitch_and_yaw_rad
from ..runs.scores import CalibratedScore, ScreenScore

DRAWS = 20
"""Of each person's calibration points: one draw alone is lucky or unlucky."""


def screen_score(
    manifest: Manifest, subjects: Iterable[str], stored: Sequence[Labels], predicted: FloatArray
) -> ScreenScore | None:
    """Of predictions in the shards' own label convention. None if no ray meets a known screen."""
    framing, distances_mm, targets_mm = manifest.settings.framing, [], []
    for subject, labels, prediction in zip(subjects, stored, predicted, strict=True):
        screen = manifest.screens.get(subject)
        if screen and labels.face_center_mm is not None:
            true = gaze_in_camera(labels, framing)
            gazes = np.stack([true, gaze_in_camera(replace(labels, gaze=prediction), framing)])
            target_mm, point_mm = screen.hit_mm(labels.face_center_mm, gazes)
            if np.isfinite(target_mm).all():
                distances_mm.append(np.linalg.norm(point_mm - target_mm))
                targets_mm.append(screen.in_camera_mm(target_mm))
    met_mm = np.array(distances_mm)[np.isfinite(distances_mm)]
    if not len(met_mm):
        return None
    misses = len(distances_mm) - len(met_mm)
    baseline_mm = float(np.linalg.norm(targets_mm - np.mean(targets_mm, axis=0), axis=1).mean())
    errors_mm = float(met_mm.mean()), float(np.median(met_mm))
    return ScreenScore(len(met_mm), *errors_mm, misses, baseline_mm)


def calibrated_score(
    shards: Shards, indices: Indices, predicted: FloatArray, labels: FloatArray, points: int
) -> CalibratedScore:
    samples = shards.read(indices)
    described = ((sample.subject, sample.source, sample.labels.mirrored) for sample in samples)
    subjects, sources, mirrored = map(np.array, zip(*described, strict=True))
    # A fit sees the person as they are, so mirror images are turned back.
    predicted, labels = (
        np.where(mirrored[:, None], mirror_gaze(g), g) for g in (predicted, labels)
    )
    cues, trials = _cues(shards, indices), []
    for subject in np.unique(subjects):
        own = subjects == subject
        own_cues = None if cues is None else cues[own]
        trials += calibration_trials(predicted[own], labels[own], sources[own], points, own_cues)
    if not trials:
        raise GazekitError(
            f"Nobody has more than {points:,} images, so none would be left to score. "
            "Lower --calibration-points."
        )
    table = np.array(trials)
    means = np.average(table[:, 1:], axis=0, weights=table[:, 0])
    return CalibratedScore(points, len(trials) // DRAWS, *means.tolist())


def _cues(shards: Shards, indices: Indices) -> FloatArray | None:
    """None for crops that are too small to show them."""
    framing, cues = shards.manifest.settings.framing, []
    if framing.px_per_mm < MIN_PX_PER_MM:
        return None
    with progress("Measuring eyes", len(indices), "faces") as meter:
        for sample in shards.read(indices):
            crop, labels = sample.image, sample.labels
            if labels.mirrored:
                crop, labels = np.ascontiguousarray(crop[:, ::-1]), labels.mirror(framing.size_px)
            labels = with_eye_landmarks(crop, labels, framing)
            cues.append(calibration_cues(labels, read_eyes(crop, framing, labels.eye_landmarks)))
            meter.advance(1)
    return np.array(cues)


def calibration_trials(
    predicted: FloatArray,
    labels: FloatArray,
    sources: np.ndarray,
    points: int,
    cues: FloatArray | None = None,
) -> list[list[float]]:
    """For each draw of one person's points: the samples scored, then `CalibratedScore`'s means.

    Every sample cut from a point's image, such as its mirror image, is left unscored.
    """
    _, firsts, images = np.unique(sources, return_index=True, return_inverse=True)
    rng, trials = np.random.default_rng(0), []
    for _ in range(DRAWS if len(firsts) > points else 0):
        chosen = rng.choice(len(firsts), points, replace=False)
        rows, scored = firsts[chosen], ~np.isin(images, chosen)
        correct = Correction.fit(
            predicted[rows], labels[rows], None if cues is None else cues[rows]
        )
        truths, both = labels[scored], np.stack([predicted, correct(predicted, cues)])[:, scored]
        biases_rad = wrap_rad(pitch_and_yaw_rad(both) - pitch_and_yaw_rad(truths)).mean(1)
        errors_deg = angle_between_deg(both, truths).mean(1)
        trials.append([scored.sum(), *errors_deg, *np.degrees(np.hypot(*biases_rad.T))])
    return trials
