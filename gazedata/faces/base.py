"""The interface of a face finder, and its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..camera import Camera
from ..geometry import FloatArray, axis_rotation
from ..images import Image
from ..normalize import Labels, View


class Square(NamedTuple):
    """A square region of an image, which may be rotated."""

    center_px: FloatArray
    side_px: float
    clockwise_rad: float = 0.0

    def to_image(self, size_px: int) -> FloatArray:
        """The map (3, 3) from the pixels of its crop to those of the image."""
        matrix = axis_rotation("z", self.clockwise_rad)
        matrix[:2, :2] *= self.side_px / size_px
        matrix[:2, 2] = self.center_px - matrix[:2, :2] @ np.full(2, (size_px - 1) / 2)
        return matrix

    def crop(self, image: Image, size_px: int) -> Image:
        to_crop = np.linalg.inv(self.to_image(size_px)).astype(np.float64)
        # The finder's networks were trained on plain linear warps, and tolerate some aliasing.
        shrink = self.side_px / size_px / 2
        return View(Labels(), Camera(np.eye(3)), to_crop, size_px, shrink).crop(image)


@dataclass(frozen=True, eq=False)
class Landmarks:
    """One face in an image."""

    points_px: FloatArray
    """(6, 2): the four eye corners from image left to right, then the mouth corners."""
    rigid_points_px: FloatArray
    """(N, 3): `pose.RIGID_POINTS`, each with its depth behind the face centre at that scale."""
    box_px: FloatArray
    """Left, top, right, bottom."""
    confidence: float
    """The probability that this is a face, from 0 to 1."""
    search_region: Square
    """Where to look for it in the next frame."""
    track_id: int | None = None

    def covers(self, point_px: FloatArray) -> bool:
        return bool((self.box_px[:2] <= point_px).all() and (point_px <= self.box_px[2:]).all())


class FaceFinder(Protocol):
    def detect(self, image: Image, window: Square) -> Sequence[Square]:
        """The places within `window` that may hold a face, the likeliest first."""

    def likelihood(self, image: Image, window: Square) -> float:
        """A score for the likeliest upright face in `window`."""

    def landmarks(self, image: Image, place: Square) -> Landmarks | None:
        """The face at that place, if there is one."""


def slope_rad(left_px: FloatArray, right_px: FloatArray) -> float:
    return math.atan2(right_px[1] - left_px[1], right_px[0] - left_px[0])
