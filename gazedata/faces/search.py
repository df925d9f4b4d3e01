"""Finding every face in an image."""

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
TILE_FRACTIONS, FINE_TILE_FRACTIONS = (1 / 2, 1 / 4), (1 / 8, 1 / 16)
"""Of the image's longer side. A detector misses faces under a tenth of what it looks at."""
SURELY_FOUND = 0.19
"""Of a window's side: the smallest search region whose face the detector does not miss."""
TILE_STEP = 2 / 3
MIN_TILE_PX, MIN_FINE_TILE_PX = 256, 230
TURNS_RAD = (0, math.pi, math.pi / 2, -math.pi / 2)
UNUSUAL_CONFIDENCE = 0.995
"""For fine tiles and turned windows, which are many and seldom hold a face."""
SURE_CONFIDENCE, SURE_LIKELIHOOD = 1 - 1e-8, 1.9
"""Both networks often accept a face that is upside down, but never this surely."""

MIN_OVERLAP = 0.25
"""Intersection over union. It is low, as boxes range from the features alone to the whole head."""
BOX_SIDE_MM = 160.0
"""The longer side of the finder's own boxes."""
PROFILE_SHIFT_MM, UPWARD_SHIFT_MM = 25.0, 6.0
"""From a box's middle to the face centre: towards the nose in a full profile, and upwards."""
CROP_PADDING_MM, CROP_BOX_BELOW_MM = 50.0, 5.0
"""A normalized crop cuts off the forehead and the chin, which the finder expects to see."""


def find_faces(finder: FaceFinder, image: Image, min_share: float = 0) -> list[Landmarks]:
    """The faces in an RGB image, the largest first.

    Fine tiles and other orientations take long, so they are searched only where the faces found
    so far are small or none. Faces under `min_share` of the largest one's size may be missed.
    """
    faces: list[Landmarks] = []
    for turn_rad in TURNS_RAD:
        for fraction in (1, *TILE_FRACTIONS, *FINE_TILE_FRACTIONS):
            sides_px = [face.search_region.side_px for face in faces] or [0]
            if min_share * max(sides_px) > SURELY_FOUND * 2 * fraction * max(image.shape[:2]):
                break  # The last windows, which were twice as large, have shown all such faces.
            windows = _tiles(image, fraction, turn_rad, min(sides_px))
            faces = search_windows(finder, image, windows, faces)
        if any(math.cos(face.search_region.clockwise_rad - turn_rad) > 0.5 for face in faces):
            break
    return sorted(faces, key=lambda face: -face.search_region.side_px)


class NoMainFace(Exception):
    """The image has no face, or it is unclear which of its faces the label belongs to."""


def main_face(finder: FaceFinder, image: Image, camera: Camera) -> Face:
    """The only face, or one that is clearly the largest."""
    found = find_faces(finder, image, 1 / MAIN_FACE_SIZE_RATIO)
    face = locate(found[0], camera) if found else None
    if face is None:
        raise NoMainFace("no face")
    first_px, *others_px = (landmarks.search_region.side_px for landmarks in found)
    if first_px < MAIN_FACE_SIZE_RATIO * max(others_px, default=0):
        raise NoMainFace("several faces of similar size")
    return face


def all_windows(image: Image, turn_rad: float = 0, face_px: float = 0) -> list[Square]:
    """The whole image, then tiles down to those that suit a face of that size."""
    fractions = (1, *TILE_FRACTIONS, *FINE_TILE_FRACTIONS)
    return [tile for each in fractions for tile in _tiles(image, each, turn_rad, face_px)]


def _tiles(image: Image, fraction: float, turn_rad: float, face_px: float) -> list[Square]:
    size_px = np.array(image.shape[1::-1], np.float64)
    middle_px, side_px = (size_px - 1) / 2, fraction * size_px.max()
    is_fine = fraction in FINE_TILE_FRACTIONS
    if fraction < 1 and side_px < (max(MIN_FINE_TILE_PX, face_px) if is_fine else MIN_TILE_PX):
        return []
    steps = [
        np.linspace(-spare / 2, spare / 2, math.ceil(spare / side_px / TILE_STEP) + 1)
        for spare in (size_px - side_px).clip(min=0)
    ]
    return [Square(middle_px + step, side_px, turn_rad) for step in itertools.product(*steps)]


def search_windows(
    finder: FaceFinder, image: Image, windows: Iterable[Square], known: Sequence[Landmarks]
) -> list[Landmarks]:
    """The `known` faces, and then the others in these windows."""
    faces, min_tile_px = list(known), min(TILE_FRACTIONS) * max(image.shape[:2])
    for window in windows:
        # The middle of a tile is what it alone shows whole.
        corners_px = window.center_px + np.array([[-0.25], [0.25]]) * window.side_px
        if any(
            all(map(face.covers, corners_px)) and face.search_region.side_px > window.side_px
            for face in faces
        ):
            continue
        for place in finder.detect(image, window):
            if len(faces) < MAX_FACES and not any(face.covers(place.center_px) for face in faces):
                found = _upright_landmarks(finder, image, place)
                is_usual = not window.clockwise_rad and window.side_px >= min_tile_px
                if found and (is_usual or found.confidence >= UNUSUAL_CONFIDENCE):
                    add_new(faces, found)
    return faces


def _upright_landmarks(finder: FaceFinder, image: Image, place: Square) -> Landmarks | None:
    found = _refined_landmarks(finder, image, place)
    if found is None or found.confidence >= SURE_CONFIDENCE:
        return found
    window = found.search_region._replace(side_px=1.3 * found.search_region.side_px)
    flipped = window._replace(clockwise_rad=window.clockwise_rad + math.pi)
    upright = finder.likelihood(image, window)
    if upright >= SURE_LIKELIHOOD or upright >= finder.likelihood(image, flipped):
        return found
    places = [each for each in finder.detect(image, flipped) if found.covers(each.center_px)]
    turned = _refined_landmarks(finder, image, places[0]) if places else None
    return turned if turned and turned.confidence >= UNUSUAL_CONFIDENCE else None


def _refined_landmarks(finder: FaceFinder, image: Image, place: Square) -> Landmarks | None:
    """Two passes, so that a photo gets the same crop as a tracked video frame."""
    rough = finder.landmarks(image, place)
    return finder.landmarks(image, rough.search_region) if rough else None


def add_new(faces: list[Landmarks], new: Landmarks | None) -> None:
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
