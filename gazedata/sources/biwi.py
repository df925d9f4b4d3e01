"""The BIWI Kinect Head Pose Database (Fanelli et al., 2013), from its colour images."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..camera import Camera, Framing
from ..faces.finders import default_finder
from ..faces.search import BOX_SIDE_MM, face_in_box
from ..geometry import FloatArray, facing_direction
from .base import Entry, Frame, Preset, Source, make_key, require_finite
from .download import BadFile

RECORDED_AGAIN = {"15": "03", "18": "05", "21": "02", "22": "07"}
"""Each of these sequences shows the person of an earlier one."""
FACE_AHEAD_MM = 60.0
"""Roughly, from the head's centre. The face finder then places the crop."""


class Biwi(Source):
    title, family, task = "BIWI", "biwi", "head-pose"
    licence = "non-commercial use, such as university research and education"
    framings: Mapping[Preset, Framing] = {
        "normalized": Framing(),
        "benchmark": Framing(width_mm=220.0, remove_roll=False),
    }
    finds_faces = True
    root_mark = r"\d\d/rgb\.cal"
    layout = "the folders 01 to 24, with rgb.cal, frame_00003_rgb.png and frame_00003_pose.txt"

    def entries(self) -> Iterator[Entry]:
        for folder in self.download.find(r"\d\d"):
            files = self.download.find(rf"{folder}/frame_\d+_(rgb\.png|pose\.txt)")
            for stem in dict.fromkeys(name.rpartition("_")[0] for name in files):
                needs = f"{stem}_pose.txt", f"{folder}/rgb.cal"
                subject = RECORDED_AGAIN.get(folder, folder)
                yield Entry(
                    make_key(stem), f"{stem}_rgb.png", subject, folder, needs[0], None, needs
                )

    def load(self, entry: Entry) -> Frame:
        """Poses are in the depth camera's frame, and `rgb.cal` leads to the colour camera's."""
        pose, calibration = self._numbers(entry.needs[0], 12), self._numbers(entry.needs[1], 25)
        stored, to_color = pose[:9].reshape(3, 3), calibration[13:22].reshape(3, 3)
        head, camera = to_color @ stored, Camera(calibration[:9].reshape(3, 3))
        if not np.allclose(head @ head.T, np.eye(3), atol=0.01):
            raise BadFile("not a rotation", entry.place)
        center_mm = to_color @ pose[9:] + calibration[22:] + FACE_AHEAD_MM * facing_direction(head)
        if center_mm[2] < BOX_SIDE_MM:
            raise BadFile("face behind the camera", entry.place)
        box_px = camera.project(center_mm + np.outer([-0.5, 0.5], [BOX_SIDE_MM, BOX_SIDE_MM, 0]))
        photo = self.download.photo(entry.source)
        face = face_in_box(default_finder(), photo.pixels, camera, box_px.ravel(), head)
        if self.preset != "benchmark":
            return Frame(photo, replace(face, head_rotation=head))
        # Published tables score the stored rotation on a plain crop.
        center_px = camera.project(face.position_mm[None])[0]
        aimed = Camera.aimed_at(center_px, camera.matrix[0, 0] / face.position_mm[2])
        return Frame(photo, replace(face, camera=aimed, center_mm=None, head_rotation=stored))

    def _numbers(self, name: str, count: int) -> FloatArray:
        words = [word for _, fields in self.download.rows(name) for word in fields]
        try:
            numbers = np.array(words[:count], np.float64).reshape(count)
        except ValueError:
            raise BadFile(f"not {count} numbers", name) from None
        require_finite(name, numbers)
        return numbers
