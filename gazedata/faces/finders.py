"""The face finders that `--landmarker` chooses from."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import cv2
import numpy as np

from ..common.errors import GazekitError, missing_extra, unknown_name
from ..geometry import FloatArray, axis_rotation
from ..images import Image
from .base import FaceFinder, Landmarks, Square, slope_rad
from .pose import RIGID_POINTS
from .tflite import Network
from .weights import DETECTOR, MESH

DETECTOR_PX, MESH_PX = 128, 192
MARGIN = 1.5
"""FaceMesh looks at a square of this many times the face."""
SIX_POINTS = [33, 133, 362, 263, 61, 291]
MIN_DETECTOR_LOGIT, MIN_MESH_LOGIT = 0.0, 0.0
MIN_FACE_PX = 16
MIN_CONTRAST = 1.0
"""In grey levels. A window with less is blank."""
SAME_FACE_OVERLAP = 0.3

FAN_SIX_POINTS = [36, 39, 42, 45, 48, 54]


def _anchors_px(cells: int, each: int) -> FloatArray:
    rows, columns = np.divmod(np.arange(cells * cells).repeat(each), cells)
    return (np.column_stack([columns, rows]) + 0.5) * DETECTOR_PX / cells


_ANCHORS_PX = np.concatenate([_anchors_px(16, 2), _anchors_px(8, 6)])


class MeshFinder:
    """The default finder: Google's BlazeFace and FaceMesh. Threads may share it."""

    def __init__(self) -> None:
        self._detector = Network(DETECTOR, ["regressors", "classificators"], darkest=-1)
        self._mesh = Network(MESH, ["conv2d_21", "conv2d_31"])

    def detect(self, image: Image, window: Square) -> list[Square]:
        crop = window.crop(image, DETECTOR_PX)
        if cv2.meanStdDev(crop)[1].max() < MIN_CONTRAST:
            return []
        found, logits = self._detector(crop)
        likely = np.flatnonzero(logits > MIN_DETECTOR_LOGIT)
        sizes_px = found[likely, 2:4]
        # The box's centre and the two eyes.
        points_px = found[likely].reshape(-1, 8, 2)[:, [0, 2, 3]] + _ANCHORS_PX[likely, None]
        boxes = np.column_stack([points_px[:, 0] - sizes_px / 2, sizes_px]).tolist()
        places = []
        for i in cv2.dnn.NMSBoxes(boxes, _sigmoid(logits[likely]).tolist(), 0, SAME_FACE_OVERLAP):
            center_px, *eyes_px = in_image(points_px[i], window, DETECTOR_PX)
            side_px = MARGIN * sizes_px[i].max() * window.side_px / DETECTOR_PX
            places.append(Square(center_px, float(side_px), slope_rad(*eyes_px)))
        return places

    def likelihood(self, image: Image, window: Square) -> float:
        return float(self._detector(window.crop(image, DETECTOR_PX))[1].max())

    def landmarks(self, image: Image, place: Square) -> Landmarks | None:
        if place.side_px < MARGIN * MIN_FACE_PX:
            return None
        found, logit = self._mesh(place.crop(image, MESH_PX))
        if logit < MIN_MESH_LOGIT:
            return None
        mesh = found.reshape(-1, 3).astype(np.float64)
        mesh_px = in_image(mesh[:, :2], place, MESH_PX)
        depths_px = (mesh[:, 2] - mesh[SIX_POINTS, 2].mean()) * place.side_px / MESH_PX
        return Landmarks(
            points_px=mesh_px[SIX_POINTS],
            rigid_points_px=np.column_stack([mesh_px, depths_px])[RIGID_POINTS],
            box_px=np.concatenate([mesh_px.min(0), mesh_px.max(0)]),
            confidence=float(_sigmoid(logit.astype(np.float64))),
            search_region=_search_region(mesh_px),
        )


class FanFinder(MeshFinder):
    """face-alignment's network (Bulat and Tzimiropoulos, 2017) for the six landmarks.

    It gives no confidence and no depths, so those still come from FaceMesh.
    """

    def __init__(self) -> None:
        try:
            import face_alignment
        except ImportError as error:
            raise missing_extra("fan", "--landmarker fan", error) from None
        super().__init__()
        try:
            self._fan = face_alignment.FaceAlignment(
                face_alignment.LandmarksType.TWO_D,
                device="cpu",
                face_detector="folder",  # The one that loads nothing: the boxes are given.
                flip_input=False,
                compile=False,  # Compiling takes minutes on a CPU, and gains nothing.
            )
        except (OSError, RuntimeError) as error:
            raise GazekitError(
                f"face-alignment cannot load its weights: {error}. It downloads them from its "
                "author's site; let it, or leave out --landmarker fan."
            ) from None

    def landmarks(self, image: Image, place: Square) -> Landmarks | None:
        found = super().landmarks(image, place)
        if found is None:
            return None
        (points_px,) = self._fan.get_landmarks_from_image(image, [found.box_px])
        return replace(found, points_px=np.asarray(points_px, np.float64)[FAN_SIX_POINTS])


FINDERS: dict[str, Callable[[], FaceFinder]] = {"mesh": MeshFinder, "fan": FanFinder}


default_finder = cache(MeshFinder)


def open_finder(name: str = "mesh") -> FaceFinder:
    if name not in FINDERS:
        raise unknown_name("landmarker", name, FINDERS)
    return FINDERS[name]()


def in_image(points_px: FloatArray, square: Square, size_px: int) -> FloatArray:
    """The networks measure from a pixel's corner, and OpenCV from its centre."""
    matrix = square.to_image(size_px)
    return (points_px - 0.5) @ matrix[:2, :2].T + matrix[:2, 2]


def _search_region(mesh_px: FloatArray) -> Square:
    roll_rad = slope_rad(mesh_px[SIX_POINTS[0]], mesh_px[SIX_POINTS[3]])
    rotation = axis_rotation("z", roll_rad)[:2, :2]
    level_px = mesh_px @ rotation
    low_px, high_px = level_px.min(0), level_px.max(0)
    return Square(rotation @ (low_px + high_px) / 2, MARGIN * (high_px - low_px).max(), roll_rad)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2
