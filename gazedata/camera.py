"""The real camera that saw a face, and the virtual one that frames it."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np

from .common.errors import UsageError
from .geometry import FloatArray

MIN_SIZE_PX, MAX_SIZE_PX = 32, 1024
VIRTUAL_DISTANCE_MM = 600.0

MAX_CALIBRATION_NUMBER = 1e9
MAX_PIXEL_ASPECT = 1.5
MAX_SKEW, MAX_TANGENTIAL = 0.05, 0.1
MAX_DISTORTION = 0.3
"""How far a lens may move a point, as a fraction of its distance from the principal point."""

USUAL_FOV_DEG = 65.0
"""Across an image's longer side: that of MPIIFaceGaze's laptop cameras."""
MIN_FOV_DEG, MAX_FOV_DEG = 1, 150
MAX_FISHEYE_FOV_DEG = 450
"""A circular image may fill only half of the frame's longer side."""
MAX_OFF_CENTER = 0.1
"""A principal point further than this fraction of a side from the middle is for another size."""

LEFT_EYE_MM = (-33.2, -22.9)
"""From the face centre to the eye on the image's left, in MPIIGaze's generic face."""
STRIDE_PX = 32
"""Gaze models take crops whose side is a multiple of this."""


@dataclass(frozen=True)
class Camera:
    """OpenCV's model: a 3x3 matrix, and distortion coefficients if the lens has any."""

    matrix: FloatArray
    distortion: FloatArray | None = None
    fisheye: bool = False
    """Whether the coefficients are the four of `cv2.fisheye`, and not the pinhole model's."""

    @classmethod
    def checked(cls, matrix: FloatArray, distortion: FloatArray, fisheye: bool = False) -> Self:
        """From the numbers of a calibration file. Implausible ones raise ValueError."""
        if matrix[2, :2].any():  # MATLAB's own calibration stores the transpose.
            matrix = matrix.T
        (focal_x, skew, _), (zero, focal_y, _), last_row = matrix.tolist()
        is_pinhole = min(focal_x, focal_y) > 0 and zero == 0 and last_row == [0, 0, 1]
        is_bounded = np.abs([*matrix.flat, *distortion]).max() < MAX_CALIBRATION_NUMBER
        counts = (4,) if fisheye else (4, 5, 8, 12, 14)
        if not (is_pinhole and is_bounded and len(distortion) in counts):
            raise ValueError("not an OpenCV camera calibration")
        if max(focal_x / focal_y, focal_y / focal_x) > MAX_PIXEL_ASPECT:
            raise ValueError(f"no camera has focal lengths of both {focal_x:g} and {focal_y:g} px")
        if abs(skew) > MAX_SKEW * focal_x:
            raise ValueError(f"no camera has a skew of {skew:g}")
        camera = cls(np.ascontiguousarray(matrix), distortion, fisheye)
        if not camera._has_real_lens():
            raise ValueError(f"no lens has the distortion coefficients {distortion.tolist()}")
        return camera

    def _has_real_lens(self) -> bool:
        """Checked on a circle well within the image, as good fits may diverge in the corners."""
        assert self.distortion is not None
        if not self.fisheye and np.abs(self.distortion[2:4]).max() > MAX_TANGENTIAL:
            return False
        center_px, around_rad = self.matrix[:2, 2], np.arange(8) * np.pi / 4
        radius = np.clip(center_px.min() / self.matrix[0, 0], 0.01, 0.7)
        circle = np.column_stack([radius * np.cos(around_rad), radius * np.sin(around_rad)])
        rays = np.column_stack([circle, np.ones(8)])
        ideal_px = replace(self, distortion=0 * self.distortion).project(rays)
        moved_px = np.linalg.norm(self.project(rays) - ideal_px, axis=1)
        return bool((moved_px < MAX_DISTORTION * np.hypot(*(ideal_px - center_px).T)).all())

    @classmethod
    def aimed_at(cls, center_px: FloatArray, px_per_mm: float) -> Self:
        """For an image without intrinsics: a camera whose axis meets the face at 600 mm.

        Normalizing then rotates about z alone. Any other camera would rotate the label wrongly.
        """
        focal_px = px_per_mm * VIRTUAL_DISTANCE_MM
        return cls(np.array([[focal_px, 0, center_px[0]], [0, focal_px, center_px[1]], [0, 0, 1]]))

    def project(self, points_mm: FloatArray) -> FloatArray:
        """Where the image shows points (N, 3) of the camera's frame."""
        project = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        lens, zero = np.zeros(4) if self.distortion is None else self.distortion, np.zeros((3, 1))
        points_px, _ = project(points_mm[:, None], zero, zero, self.matrix, lens)
        return np.asarray(points_px, np.float64).reshape(-1, 2)

    def undistort(self, points_px: FloatArray) -> FloatArray:
        """Where a perfect pinhole camera would have put the points (N, 2)."""
        if self.distortion is None:
            return points_px
        undistort = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
        points_px = np.ascontiguousarray(points_px[:, None], np.float64)
        moved = undistort(points_px, self.matrix, self.distortion, P=self.matrix)
        return np.asarray(moved, np.float64).reshape(-1, 2)

    def rays(self, points_px: FloatArray) -> FloatArray:
        """The directions (N, 3) of pixels (N, 2), each with z = 1."""
        homogeneous = np.column_stack([self.undistort(points_px), np.ones(len(points_px))])
        return homogeneous @ np.linalg.inv(self.matrix).T


@dataclass(frozen=True)
class Framing:
    """How a face is cropped and labelled. Both shards and runs store it."""

    size_px: int = 224
    width_mm: float = 140.0
    """How much of the face a crop shows. 140 mm is a focal length of 960 at 600 mm and 224 px."""
    below_center_mm: float = 0.0
    """How far the crop's centre lies below the mean of the eye and mouth corners."""
    remove_roll: bool = True
    correct_lens: bool = True
    gaze_labels: Literal["2018", "2014"] = "2018"
    """Zhang et al. 2018 only rotate the gaze; Sugano et al. 2014 also scale it by distance."""

    def __post_init__(self) -> None:
        if not MIN_SIZE_PX <= self.size_px <= MAX_SIZE_PX:
            raise UsageError(
                f"The size must be from {MIN_SIZE_PX} to {MAX_SIZE_PX} pixels, not {self.size_px}."
            )
        if not (0 < self.width_mm < math.inf and math.isfinite(self.below_center_mm)):
            raise ValueError("a framing's lengths must be finite, and its width positive")

    def contrast(self, trained: "Framing") -> str:
        """How these crops differ from those that a model was trained on. Empty if they do not."""
        pairs = zip(self._in_words(), trained._in_words(), strict=True)
        if not (different := [(own, other) for own, other in pairs if own != other]):
            return ""
        own, other = map(", ".join, zip(*different, strict=True))
        return f"These crops have {own}; the model was trained on {other}."

    def _in_words(self) -> list[str]:
        return [
            f"{self.size_px} px",
            f"{self.width_mm:g} mm of the face",
            f"a centre {self.below_center_mm:g} mm below the face's",
            f"the roll {'removed' if self.remove_roll else 'kept'}",
            f"{'a' if self.correct_lens else 'no'} lens correction",
            f"{self.gaze_labels} labels",
        ]

    @property
    def px_per_mm(self) -> float:
        return self.size_px / self.width_mm

    def to_px(self, from_face_center_mm: FloatArray) -> FloatArray:
        """Points (..., 2) in the plane of the face centre, as points in the crop."""
        from_crop_center_mm = from_face_center_mm - [0, self.below_center_mm]
        return from_crop_center_mm * self.px_per_mm + self.size_px / 2

    @property
    def average_eyes_px(self) -> FloatArray:
        """(2, 2): the eye centres of an average, frontal face."""
        return self.to_px(np.array(LEFT_EYE_MM) * [[1, 1], [-1, 1]])

    @property
    def camera(self) -> Camera:
        """The virtual camera, which looks at the crop's centre from 600 mm."""
        return Camera.aimed_at(np.full(2, self.size_px / 2), self.px_per_mm)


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
        """The camera for images of this size. Another aspect ratio raises ValueError."""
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


Intrinsics = FieldOfView | CalibratedCamera
