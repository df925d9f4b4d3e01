"""The Columbia Gaze Data Set (Smith et al., 2013), whose labels are in the files' names."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..camera import FieldOfView, Framing
from ..faces.finders import default_finder
from ..faces.search import NoMainFace, main_face
from ..geometry import angles_to_gaze
from ..normalize import normalizing_rotation
from .base import Entry, Filtered, Frame, Preset, Source, make_key

_NAME = r"(\d{4})_2m_(-?\d+)P_(-?\d+)V_(-?\d+)H\.jpg"
FIELD_OF_VIEW = FieldOfView(15)
"""An 85 mm lens on a sensor 22.3 mm wide."""


class Columbia(Source):
    title, family = "Columbia Gaze", "columbia"
    licence = "non-commercial use only, with a citation of Smith et al. (2013)"
    framings: Mapping[Preset, Framing] = {"normalized": Framing()}
    is_benchmark = finds_faces = True
    root_mark = rf"\d{{4}}/(?i:{_NAME})"
    layout = "a folder for each person, with files such as 0001/0001_2m_-15P_10V_5H.jpg"

    def unread(self) -> list[str]:
        folders, used = self.download.find(r"\d{4}"), self.download.find(self.root_mark)
        within = (path for name in folders for path in self.download.unused_paths(name, used))
        return [*self.download.unused_paths("", folders), *within]

    def entries(self) -> Iterator[Entry]:
        for image in self.download.find(self.root_mark):
            match = re.search(_NAME, image, re.IGNORECASE)
            assert match is not None
            subject, _, up_deg, right_deg = match.groups()
            key, angles_deg = make_key(match[0][:-4]), (int(up_deg), -int(right_deg))
            yield Entry(key, image, subject, subject, image, angles_deg)

    def load(self, entry: Entry) -> Frame:
        """The name's head angle is nominal, so the head pose comes from the landmarks."""
        photo = self.download.photo(entry.source)
        try:
            face = main_face(default_finder(), photo.pixels, FIELD_OF_VIEW.camera(*photo.size_px))
        except NoMainFace as reason:
            raise Filtered(str(reason)) from None
        pitch_rad, yaw_rad = map(math.radians, entry.annotation)
        # Zero is a look into the camera, wherever in the image the face is.
        aim = normalizing_rotation(face.position_mm, np.eye(3))
        gaze = angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad) @ aim
        return Frame(photo, replace(face, gaze=gaze))
