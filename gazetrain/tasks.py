"""What a model can learn. A task owns its label, its metrics and its result columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gazedata import geometry
from gazedata.geometry import FloatArray


@dataclass(frozen=True)
class Task:
    label: str
    """The batch field that holds the truth, and the output that predicts it."""
    error_name: str
    error_deg: Callable[[FloatArray, FloatArray], FloatArray]
    mean: Callable[[FloatArray], FloatArray]
    """Of many labels: what the mean baseline predicts."""
    angles_rad: Callable[[FloatArray], geometry.GazeAngles | geometry.EulerAngles]
    direction: Callable[..., FloatArray]
    """For drawing: from those angles, by name, to a vector."""
    chart_angles: dict[str, str]
    """The result columns against which reports plot the error, with their titles."""

    def baseline_error_deg(self, labels: FloatArray) -> FloatArray:
        return self.error_deg(np.broadcast_to(self.mean(labels), labels.shape), labels)

    def columns(self, prefix: str, values: FloatArray) -> dict[str, FloatArray]:
        """Labels or predictions as named angles, such as `true_yaw_deg`."""
        return {
            f"{prefix}_{name.removesuffix('_rad')}_deg": np.degrees(angle_rad)
            for name, angle_rad in self.angles_rad(values)._asdict().items()
        }


def _mean_rotation(rotations: FloatArray) -> FloatArray:
    from scipy.spatial.transform import Rotation  # Slow to import.

    return np.asarray(Rotation.from_matrix(rotations).mean().as_matrix())


GAZE = Task(
    label="gaze",
    error_name="angular",
    error_deg=geometry.angle_between_deg,
    mean=lambda gazes: geometry.unit(gazes.mean(0)),
    angles_rad=geometry.gaze_to_angles,
    direction=geometry.angles_to_gaze,
    chart_angles={
        "true_yaw_deg": "Gaze yaw",
        "true_pitch_deg": "Gaze pitch",
        "head_yaw_deg": "Head yaw",
        "head_pitch_deg": "Head pitch",
    },
)
HEAD_POSE = Task(
    label="head_rotation",
    error_name="geodesic",
    error_deg=geometry.rotation_between_deg,
    mean=_mean_rotation,
    angles_rad=geometry.rotation_to_euler,
    direction=lambda **angles: geometry.facing_direction(geometry.euler_to_rotation(**angles)),
    chart_angles={"true_yaw_deg": "Yaw", "true_pitch_deg": "Pitch", "true_roll_deg": "Roll"},
)
TASKS = {"gaze": GAZE, "head-pose": HEAD_POSE}
