"""face-alignment's network (Bulat and Tzimiropoulos, 2017) for the six landmarks."""

from dataclasses import replace

import numpy as np

from ..common.errors import GazekitError, missing_extra
from ..images import Image
from .base import Landmarks, Square
from .mesh import MeshFinder

SIX_POINTS = [36, 39, 42, 45, 48, 54]


class FanFinder(MeshFinder):
    """It neither tells a face from none nor gives depths, so those stay with the default finder."""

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
        return replace(found, points_px=np.asarray(points_px, np.float64)[SIX_POINTS])
