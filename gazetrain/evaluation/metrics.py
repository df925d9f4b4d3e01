"""From predictions and labels to per-sample columns and their means."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from gazedata.geometry import FloatArray, gaze_to_angles, rotation_to_euler, wrap_rad
from gazedata.normalize import Labels
from gazedata.sources.base import GazeSubset

from ..batch import read_fields
from ..runs.scores import Predictions, Score, UncertaintyScore
from ..tasks import HEAD_POSE


def head_columns(faces: Sequence[Labels]) -> Predictions:
    """The Euler angles of the heads, with NaN where they are unknown."""
    rotations = read_fields(faces, (), optional=["head_rotation"])["head_rotation"]
    return HEAD_POSE.columns("head", rotations.astype(np.float64))


def euler_errors_deg(first: FloatArray, second: FloatArray) -> dict[str, float]:
    """The head-pose field's measure: the mean absolute difference of each Euler angle."""
    difference_rad = np.stack(rotation_to_euler(first)) - np.stack(rotation_to_euler(second))
    pitch, yaw, roll = np.degrees(np.abs(wrap_rad(difference_rad)).mean(1)).tolist()
    return {"yaw": yaw, "pitch": pitch, "roll": roll}


def euler_mae_deg(first: FloatArray, second: FloatArray) -> float:
    return fmean(euler_errors_deg(first, second).values())


def by_subject(subjects: np.ndarray, errors: FloatArray, baseline: FloatArray) -> tuple[Score, ...]:
    names, numbers, counts = np.unique(subjects, return_inverse=True, return_counts=True)
    means = ((np.bincount(numbers, values) / counts).tolist() for values in (errors, baseline))
    return tuple(map(Score, names.tolist(), counts.tolist(), *means))


def by_subset(
    subsets: Sequence[GazeSubset], faces: Sequence[Labels], errors: FloatArray, baseline: FloatArray
) -> tuple[Score, ...]:
    """Subsets go by the gaze before normalizing, so that every preset counts the same samples."""
    if not subsets:
        return ()
    gazes = [
        face.gaze if face.camera_to_normalized is None else face.gaze @ face.camera_to_normalized
        for face in faces
        if face.gaze is not None
    ]
    yaw_deg = np.abs(np.degrees(gaze_to_angles(np.array(gazes)).yaw_rad))
    return tuple(
        Score(name, int(mask.sum()), float(errors[mask].mean()), float(baseline[mask].mean()), rule)
        for name, max_yaw_deg, rule in subsets
        if (mask := yaw_deg <= max_yaw_deg).any()
    )


def uncertainty_score(uncertainties_deg: FloatArray, errors_deg: FloatArray) -> UncertaintyScore:
    ordered_deg, fifth = errors_deg[np.argsort(uncertainties_deg)], math.ceil(len(errors_deg) / 5)
    return UncertaintyScore(
        float(np.median(uncertainties_deg)),
        float(np.mean(errors_deg <= uncertainties_deg)),
        float(ordered_deg[:fifth].mean()),
        float(ordered_deg[-fifth:].mean()),
    )
