"""From answers and labels to per-sample columns and their means."""

import numpy as np

from gazedata.geometry import (
    EulerAngles,
    FloatArray,
    GazeAngles,
    gaze_to_angles,
    rotation_to_euler,
    wrap_rad,
)
from gazedata.normalize import Labels

from .scores import Predictions, Score

FRONT_SUBSETS_DEG = {"front 180": 90, "front-facing": 20}


def angle_columns(prefix: str, values: FloatArray) -> Predictions:
    """Named angles of gaze vectors (N, 3), or Euler angles of head rotations (N, 3, 3)."""
    angles: GazeAngles | EulerAngles
    angles = gaze_to_angles(values) if values.ndim == 2 else rotation_to_euler(values)
    return {
        f"{prefix}_{name.removesuffix('_rad')}_deg": np.degrees(angle_rad)
        for name, angle_rad in angles._asdict().items()
    }


def euler_mae_deg(first: FloatArray, second: FloatArray) -> float:
    """The head-pose field's measure: the mean absolute difference of the three Euler angles."""
    difference_rad = np.stack(rotation_to_euler(first)) - np.stack(rotation_to_euler(second))
    return float(np.degrees(np.abs(wrap_rad(difference_rad)).mean()))


def unturned_gaze(labels: Labels) -> FloatArray:
    """The gaze before normalizing, or NaN."""
    if labels.gaze is None:
        return np.full(3, np.nan)
    rotation = labels.camera_to_normalized
    return labels.gaze if rotation is None else labels.gaze @ rotation


def by_subject(subjects: np.ndarray, errors: FloatArray, constant: FloatArray) -> tuple[Score, ...]:
    names, numbers, counts = np.unique(subjects, return_inverse=True, return_counts=True)
    means = ((np.bincount(numbers, values) / counts).tolist() for values in (errors, constant))
    return tuple(map(Score, names.tolist(), counts.tolist(), *means))


def gaze360_subsets(
    unturned_gazes: FloatArray, errors: FloatArray, constant: FloatArray
) -> tuple[Score, ...]:
    """The field's subsets. They go by the dataset's own yaw, so both presets count the same."""
    yaw_deg = np.abs(np.degrees(gaze_to_angles(unturned_gazes).yaw_rad))
    subsets = [("all", np.ones(len(errors), bool), "every frame with a face")]
    for name, most_deg in FRONT_SUBSETS_DEG.items():
        subsets.append((name, yaw_deg <= most_deg, f"gaze yaw within {most_deg} degrees"))
    return tuple(
        Score(name, int(mask.sum()), float(errors[mask].mean()), float(constant[mask].mean()), rule)
        for name, mask, rule in subsets
        if mask.any()
    )
