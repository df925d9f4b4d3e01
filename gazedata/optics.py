"""What is known of the user's camera: a calibration file, or only a field of view."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .camera import Camera
from .errors import UsageError

USUAL_FOV_DEG = 65.0
"""Across an image's longer side: that of MPIIFaceGaze's laptop cameras."""
MIN_FOV_DEG, MAX_FOV_DEG = 1, 150
MAX_FISHEYE_FOV_DEG = 450
"""A circular image may fill only half of the frame's longer side."""
MAX_OFF_CENTER = 0.1
"""A principal point further than this fraction of a side from the middle is for another size."""


@dataclass(frozen=True)
class FieldOfView:
    """A perfect lens that sees this many degrees across an image's longer side."""

    degrees: float = USUAL_FOV_DEG

    def __post_init__(self) -> None:
        if not MIN_FOV_DEG <= self.degrees <= MAX_FOV_DEG:
            raise UsageError(
                f"The field of view is from {MIN_FOV_DEG} to {MAX_FOV_DEG} degrees, "
                f"not {self.degrees:g}."
            )

    def camera(self, width_px: int, height_px: int) -> Camera:
        focal_px = max(width_px, height_px) / 2 / math.tan(math.radians(self.degrees) / 2)
        x_px, y_px = (width_px - 1) / 2, (height_px - 1) / 2
        return Camera(np.array([[focal_px, 0, x_px], [0, focal_px, y_px], [0, 0, 1]]))


@dataclass(frozen=True)
class CalibratedCamera:
    calibrated: Camera
    size_px: tuple[int, int] | None = None
    """The width and height at which it was calibrated, if the file says."""

    def camera(self, width_px: int, height_px: int) -> Camera:
        """For images of this size. One of another shape raises ValueError."""
        matrix = self.calibrated.matrix.copy()
        if self.size_px is None:
            fits = np.abs(matrix[:2, 2] / (width_px, height_px) - 0.5).max() <= MAX_OFF_CENTER
            made_for = f"about {2 * matrix[0, 2]:.0f}x{2 * matrix[1, 2]:.0f}"
        else:
            scale = width_px / self.size_px[0]
            matrix[:2] *= scale
            matrix[:2, 2] += (scale - 1) / 2  # Pixels are numbered by their centres.
            fits = abs(self.size_px[1] * scale - height_px) <= 1
            made_for = "{}x{}".format(*self.size_px)
        if not fits:
            raise ValueError(
                f"it is {width_px}x{height_px}, and the camera was calibrated at {made_for}"
            )
        camera = replace(self.calibrated, matrix=matrix)
        fov_deg = field_of_view_deg(camera, max(width_px, height_px))
        if not MIN_FOV_DEG <= fov_deg <= (MAX_FISHEYE_FOV_DEG if camera.fisheye else MAX_FOV_DEG):
            raise ValueError(
                f"a focal length of {matrix[0, 0]:g} px gives it {fov_deg:.0f} degrees"
            )
        return camera


def field_of_view_deg(camera: Camera, side_px: float) -> float:
    """Across that many pixels, if the lens had no distortion."""
    half = side_px / 2 / camera.matrix[0, 0]
    return 2 * math.degrees(half if camera.fisheye else math.atan(half))


Optics = FieldOfView | CalibratedCamera
