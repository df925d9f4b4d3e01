"""The face within a box that the user gives."""

import numpy as np

from ..camera import Camera
from ..geometry import FloatArray, facing_direction, unit
from ..images import Image
from ..normalize import Face, normalizing_rotation
from .base import FaceFinder, Landmarks, Square
from .mesh import MARGIN
from .pose import locate
from .search import find_faces

MIN_OVERLAP = 0.25
"""Intersection over union. It is low, as boxes range from the features alone to the whole head."""
BOX_SIDE_MM = 160.0
"""The longer side of the finder's own boxes."""
PROFILE_SHIFT_MM, UPWARD_SHIFT_MM = 25.0, 6.0
"""From a box's middle to the face centre: towards the nose in a full profile, and upwards."""


def face_in_box(
    finder: FaceFinder,
    image: Image,
    camera: Camera,
    box_px: FloatArray,
    head_rotation: FloatArray | None = None,
) -> Face:
    """The face that the finder sees in the box (left, top, right, bottom), or else the box's."""
    landmarks = _best_match(find_faces(finder, image), box_px) or _look_at(finder, image, box_px)
    face = locate(landmarks, camera) if landmarks else None
    return face or _from_box_alone(box_px, camera, head_rotation)


def _look_at(finder: FaceFinder, image: Image, box_px: FloatArray) -> Landmarks | None:
    """The landmark network finds many faces that the detector misses, once it is told where."""
    corners_px = box_px.reshape(2, 2)
    place = Square(corners_px.mean(0), MARGIN * np.ptp(corners_px, axis=0).max())
    rough = finder.landmarks(image, place)
    found = finder.landmarks(image, rough.surroundings) if rough else None
    return _best_match([found], box_px) if found else None


def _best_match(faces: list[Landmarks], box_px: FloatArray) -> Landmarks | None:
    best = max(faces, key=lambda face: _overlap(face.box_px, box_px), default=None)
    return best if best and _overlap(best.box_px, box_px) >= MIN_OVERLAP else None


def _overlap(first_px: FloatArray, second_px: FloatArray) -> float:
    sides_px = np.minimum(first_px[2:], second_px[2:]) - np.maximum(first_px[:2], second_px[:2])
    shared = sides_px.clip(min=0).prod()
    return shared / (sum((box[2:] - box[:2]).prod() for box in (first_px, second_px)) - shared)


def _from_box_alone(box_px: FloatArray, camera: Camera, head_rotation: FloatArray | None) -> Face:
    left, top, right, bottom = box_px
    x, y = (left + right) / 2, (top + bottom) / 2
    points_px = camera.undistort(np.array([[x, y], [left, y], [right, y], [x, top], [x, bottom]]))
    rays = unit(np.column_stack([points_px, np.ones(5)]) @ np.linalg.inv(camera.matrix).T)
    side_rad = np.linalg.norm(rays[[1, 3]] - rays[[2, 4]], axis=1).max()
    right_axis, down_axis, _ = normalizing_rotation(rays[0], np.eye(3))
    sideways = 0 if head_rotation is None else facing_direction(head_rotation) @ right_axis
    shift_mm = PROFILE_SHIFT_MM * sideways * right_axis - UPWARD_SHIFT_MM * down_axis
    return Face(camera, center_mm=rays[0] * BOX_SIDE_MM / side_rad + shift_mm)
