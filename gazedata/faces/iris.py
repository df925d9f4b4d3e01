"""Iris and lid landmarks in a normalized face, from Google's iris network."""

from dataclasses import replace
from functools import cache

import numpy as np

from ..camera import Framing
from ..geometry import FloatArray, facing_direction
from ..images import Image
from ..normalize import Labels
from .base import Square, slope_rad
from .finders import default_finder, in_image
from .search import face_in_crop
from .tflite import Network
from .weights import IRIS

IRIS_PX, SIDE_MM = 64, 64.0
_CORNERS, _LID_MIDDLES = [0, 8], [12, 4]


def with_eye_landmarks(crop: Image, labels: Labels, framing: Framing) -> Labels:
    """Measure `Labels.eye_landmarks`. Eye centres or a head pose that it lacks are found first."""
    eyes_px, head = labels.eye_centers_px, labels.head_rotation
    if (eyes_px is None or head is None) and (
        face := face_in_crop(default_finder(), crop, framing)
    ):
        eyes_px, head = face.eye_centers_px, face.head_rotation
    eyes_px = framing.average_eyes_px if eyes_px is None else eyes_px
    nose = np.zeros(2) if head is None else facing_direction(head)[:2]
    places = (Square(px, SIDE_MM * framing.px_per_mm, slope_rad(*eyes_px)) for px in eyes_px)
    landmarks = [
        [*_offsets_px(crop, place, is_mirrored) / framing.px_per_mm, nose]
        for place, is_mirrored in zip(places, (False, True), strict=True)
    ]
    return replace(labels, eye_landmarks=np.array(landmarks))


def _offsets_px(image: Image, place: Square, is_mirrored: bool) -> FloatArray:
    """(3, 2): from the middle of the corners to the iris, the upper lid and the lower lid."""
    crop = place.crop(image, IRIS_PX)
    # The network knows only the eye on the image's left.
    found = _network()(crop[:, ::-1] if is_mirrored else crop)
    iris, contour = (points.reshape(-1, 3)[:, :2].astype(float) for points in found)
    points = np.vstack([contour[_CORNERS].mean(0), iris[0], contour[_LID_MIDDLES]])
    points_px = in_image(points * (-1 if is_mirrored else 1, 1), place, IRIS_PX)
    return points_px[1:] - points_px[0]


@cache
def _network() -> Network:
    return Network(IRIS, ["output_iris", "output_eyes_contours_and_brows"])
