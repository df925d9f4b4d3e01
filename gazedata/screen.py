"""A flat screen in the camera's frame, and where a gaze ray meets it."""

import json
import math
from dataclasses import dataclass

import numpy as np

from .geometry import FloatArray, rotation_from_vector

MAX_LENGTH = 1e6
MIN_SIDE_MM, MIN_CORNER_MM, MAX_DISTANCE_MM = 25, 3, 20_000
MIN_PIXEL_MM, MAX_PIXEL_MM = 0.04, 20
MAX_PIXEL_ASPECT = 1.4  # A 4:3 resolution stretched over a 16:9 panel has 1.33.
MAX_CAMERA_ANGLE_DEG = 95
"""Between the directions in which the camera and the screen face."""
Vector = tuple[float, float, float]


@dataclass(frozen=True)
class Screen:
    """Points on it run right and down from its top left corner, as its user sees them."""

    width_mm: float
    height_mm: float
    width_px: int
    height_px: int
    corner_mm: Vector
    """The top left corner, in the camera's frame."""
    rotation_rad: Vector = (0.0, math.pi, 0.0)
    """Screen to camera, as a Rodrigues vector. By default the camera looks straight out of it."""

    def __post_init__(self) -> None:
        sizes = (self.width_mm, self.height_mm, self.width_px, self.height_px)
        numbers = (*sizes, *self.corner_mm, *self.rotation_rad)
        if not (all(abs(number) < MAX_LENGTH for number in numbers) and min(sizes) >= 1):
            raise ValueError(
                f"its numbers must be finite, and its sizes from 1 to {MAX_LENGTH:,.0f}"
            )

    def check_possible(self) -> None:
        """Raise ValueError for numbers that no real set-up has, such as those in other units."""
        size = f"{self.width_mm:g} x {self.height_mm:g} mm"
        sides_mm, (low, high) = (self.width_mm, self.height_mm), sorted(self.mm_per_px)
        if not (min(sides_mm) >= MIN_SIDE_MM and max(sides_mm) <= MAX_DISTANCE_MM):
            raise ValueError(f"no screen is {size}")
        if not (low >= MIN_PIXEL_MM and high <= min(MAX_PIXEL_MM, low * MAX_PIXEL_ASPECT)):
            raise ValueError(f"no screen of {size} has {self.width_px} x {self.height_px} pixels")
        distance_mm = math.hypot(*self.corner_mm)
        if distance_mm and not MIN_CORNER_MM <= distance_mm <= MAX_DISTANCE_MM:
            raise ValueError(f"corner_mm is {distance_mm:g} mm from the camera")
        if math.hypot(*self.rotation_rad) > 2 * math.pi:
            raise ValueError("rotation_rad is more than a full turn: write radians, not degrees")
        if self._rotation[2, 2] > math.cos(math.radians(180 - MAX_CAMERA_ANGLE_DEG)):
            raise ValueError(
                "rotation_rad points the camera away from the screen's user: for one that looks "
                "straight out of the screen, write [0, 3.14159, 0]"
            )

    @property
    def mm_per_px(self) -> FloatArray:
        return np.array([self.width_mm / self.width_px, self.height_mm / self.height_px])

    def in_camera_mm(self, points_mm: FloatArray) -> FloatArray:
        """Points on the screen (..., 2) as points in the camera's frame (..., 3)."""
        return points_mm @ self._rotation[:, :2].T + self.corner_mm

    def hit_mm(self, origins_mm: FloatArray, gazes: FloatArray) -> FloatArray:
        """Where rays (..., 3) meet its plane (..., 2), even off the screen. NaN if they miss."""
        start_mm, along = (origins_mm - self.corner_mm) @ self._rotation, gazes @ self._rotation
        approach = np.where(start_mm[..., 2:] * along[..., 2:] < 0, along[..., 2:], np.nan)
        return start_mm[..., :2] - start_mm[..., 2:] / approach * along[..., :2]

    def to_toml(self) -> str:
        return "".join(f"{name} = {json.dumps(value)}\n" for name, value in vars(self).items())

    def hit_px(self, origin_mm: FloatArray, gaze: FloatArray) -> FloatArray | None:
        """The same for one ray, in pixels. None if it misses."""
        point_px = self.hit_mm(origin_mm, gaze) / self.mm_per_px
        return point_px if np.isfinite(point_px).all() else None

    @property
    def _rotation(self) -> FloatArray:
        return rotation_from_vector(np.array(self.rotation_rad, np.float64))
