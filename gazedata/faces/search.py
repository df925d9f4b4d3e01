"""Finding every face in an image, and tracking faces through a video."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from ..camera import Camera, Framing
from ..geometry import FloatArray, facing_direction, unit
from ..images import Image
from ..normalize import Face, normalizing_rotation
from .base import FaceFinder, Landmarks, Square
from .finders import MARGIN
from .pose import locate

MAX_FACES = 100
MAIN_FACE_SIZE_RATIO = 1.5
TILE_FRACTIONS = (1 / 2, 1 / 4)
"""Of the image's longer side. A detector misses faces under a tenth of what it looks at."""
TILE_STEP = 2 / 3
MIN_TILE_PX = 256
SEARCH_INTERVAL_FRAMES = 4
"""While faces are tracked, one window is searched for new faces once in this many frames."""

MIN_OVERLAP = 0.25
"""Intersection over union. It is low, as boxes range from the features alone to the whole head."""
BOX_SIDE_MM = 160.0
"""The longer side of the finder's own boxes."""
PROFILE_SHIFT_MM, UPWARD_SHIFT_MM = 25.0, 6.0
"""From a box's middle to the face centre: towards the nose in a full profile, and upwards."""
CROP_PADDING_MM, CROP_BOX_BELOW_MM = 50.0, 5.0
"""A normalized crop cuts off the forehead and the chin, which the finder expects to see."""


def find_faces(finder: FaceFinder, image: Image) -> list[Landmarks]:
    """The faces in an RGB image, the largest first."""
    faces = _search(finder, image, _windows(image), [])
    return sorted(faces, key=lambda face: -face.search_region.side_px)


class NoMainFace(Exception):
    """The image has no face, or it is unclear which of its faces the label belongs to."""


def main_face(finder: FaceFinder, image: Image, camera: Camera) -> Face:
    """The only face, or one that is clearly the largest."""
    found = find_faces(finder, image)
    face = locate(found[0], camera) if found else None
    if face is None:
        raise NoMainFace("no face")
    first_px, *others_px = (landmarks.search_region.side_px for landmarks in found)
    if first_px < MAIN_FACE_SIZE_RATIO * max(others_px, default=0):
        raise NoMainFace("several faces of similar size")
    return face


class Tracker:
    """Call it with each frame of one video. Faces keep their order for as long as they are seen."""

    def __init__(self, finder: FaceFinder) -> None:
        self._finder = finder
        self._faces: list[Landmarks] = []
        self._frames = self._looks = 0

    def __call__(self, image: Image) -> list[Landmarks]:
        tracked: list[Landmarks] = []
        for earlier in self._faces:
            _add(tracked, self._finder.landmarks(image, earlier.search_region))
        if not self._frames:
            self._faces = find_faces(self._finder, image)
        else:
            windows = self._windows_to_search(image, len(tracked))
            self._faces = _search(self._finder, image, windows, tracked)
        self._frames += 1
        return list(self._faces)

    def _windows_to_search(self, image: Image, tracked: int) -> list[Square]:
        """All windows when a face is lost. Otherwise a few per frame, so that no frame is slow."""
        if tracked < len(self._faces):
            return _windows(image)
        if tracked and self._frames % SEARCH_INTERVAL_FRAMES:
            return []
        whole, *tiles = _windows(image)
        cycle = [window for tile in tiles for window in (whole, tile)] or [whole]
        count = 1 if tracked else min(2, len(cycle))
        self._looks += count
        return [cycle[(self._looks + n) % len(cycle)] for n in range(count)]


def _windows(image: Image) -> list[Square]:
    """The whole image, then overlapping tiles for the small faces."""
    size_px = np.array(image.shape[1::-1], np.float64)
    middle_px = (size_px - 1) / 2
    windows = [Square(middle_px, size_px.max())]
    for side_px in size_px.max() * np.array(TILE_FRACTIONS):
        if side_px >= MIN_TILE_PX:
            steps = [
                np.linspace(-spare / 2, spare / 2, math.ceil(spare / side_px / TILE_STEP) + 1)
                for spare in (size_px - side_px).clip(min=0)
            ]
            windows += [Square(middle_px + step, side_px) for step in itertools.product(*steps)]
    return windows


def _search(
    finder: FaceFinder, image: Image, windows: Iterable[Square], known: Sequence[Landmarks]
) -> list[Landmarks]:
    faces = list(known)
    for place in (place for window in windows for place in finder.detect(image, window)):
        is_new = len(faces) < MAX_FACES and not any(face.covers(place.center_px) for face in faces)
        if is_new:
            _add(faces, _refined_landmarks(finder, image, place))
    return faces


def _refined_landmarks(finder: FaceFinder, image: Image, place: Square) -> Landmarks | None:
    """Two passes, so that a photo gets the same crop as a tracked video frame."""
    rough = finder.landmarks(image, place)
    return finder.landmarks(image, rough.search_region) if rough else None


def _add(faces: list[Landmarks], new: Landmarks | None) -> None:
    if new and not any(face.covers(new.search_region.center_px) for face in faces):
        faces.append(new)


def face_in_box(
    finder: FaceFinder,
    image: Image,
    camera: Camera,
    box_px: FloatArray,
    head_rotation: FloatArray | None = None,
) -> Face:
    """The face that the finder sees in the box (left, top, right, bottom), or else the box's."""
    landmarks = _best_match(find_faces(finder, image), box_px)
    landmarks = landmarks or _landmarks_in_box(finder, image, box_px)
    face = locate(landmarks, camera) if landmarks else None
    return face or _from_box_alone(box_px, camera, head_rotation)


def face_in_crop(finder: FaceFinder, crop: Image, framing: Framing) -> Face | None:
    """The face in a normalized crop, in the frame of the camera that took that crop."""
    pad_px = round(CROP_PADDING_MM * framing.px_per_mm)
    padded = cv2.copyMakeBorder(crop, pad_px, pad_px, pad_px, pad_px, cv2.BORDER_REPLICATE)
    center_px = framing.to_px(np.array([0, CROP_BOX_BELOW_MM])) + pad_px
    found = finder.landmarks(padded, Square(center_px, MARGIN * BOX_SIDE_MM * framing.px_per_mm))
    if found is None:
        return None
    rigid_px = found.rigid_points_px - [pad_px, pad_px, 0]
    unpadded = replace(found, points_px=found.points_px - pad_px, rigid_points_px=rigid_px)
    return locate(unpadded, framing.camera)


def _landmarks_in_box(finder: FaceFinder, image: Image, box_px: FloatArray) -> Landmarks | None:
    """The landmark network finds many faces that the detector misses, once it is told where."""
    corners_px = box_px.reshape(2, 2)
    place = Square(corners_px.mean(0), MARGIN * np.ptp(corners_px, axis=0).max())
    found = _refined_landmarks(finder, image, place)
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
    rays = unit(camera.rays(np.array([[x, y], [left, y], [right, y], [x, top], [x, bottom]])))
    side_rad = np.linalg.norm(rays[[1, 3]] - rays[[2, 4]], axis=1).max()
    right_axis, down_axis, _ = normalizing_rotation(rays[0], np.eye(3))
    sideways = 0 if head_rotation is None else facing_direction(head_rotation) @ right_axis
    shift_mm = PROFILE_SHIFT_MM * sideways * right_axis - UPWARD_SHIFT_MM * down_axis
    return Face(camera, center_mm=rays[0] * BOX_SIDE_MM / side_rad + shift_mm)
