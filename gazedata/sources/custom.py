"""The user's own images, listed in a table. Their faces are found as `predict` finds them."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from ..camera import Camera, Framing
from ..common.errors import GazekitError, UsageError, shortlist
from ..faces import FaceFinder
from ..faces.finders import default_finder
from ..faces.search import NoMainFace, face_in_box, main_face
from ..images import Image, Photo, mirror_box, mirror_image
from ..normalize import Face
from ..progress import note
from ..screen import Screen
from .base import Crop, Entry, Filtered, Frame, Preset, Source, SplitName, make_key
from .download import UNDECODABLE, BadFile, Folder
from .label_table import LabelRow, read_label_table
from .rig import Rig, choose_intrinsics, read_screen

SPLITS: dict[str, SplitName] = {"train": "train", "val": "val", "validation": "val", "test": "test"}


class Custom(Source):
    title = "custom data"
    family = "custom"
    licence = "its owner's terms"
    framings: Mapping[Preset, Framing] = {"normalized": Framing()}
    root_mark = r"(?!)"  # Its table is always named, and never searched for.
    layout = "a CSV or .xlsx table"

    def __init__(
        self,
        table: Path,
        camera: str | Path | None = None,
        fov_deg: float | None = None,
        screen: str | Path | None = None,
        mirrored: bool | None = None,
    ) -> None:
        """`camera`, `fov_deg` and `screen` apply to the rows that name none of their own."""
        super().__init__(_UnrestrictedFolder(table.parent.absolute()))
        self._rows = rows = read_label_table(table, needs_camera_gaze=False)
        self._mirrored = bool(mirrored)
        _check_subjects(rows)
        _note_pan_and_tilt(rows)
        if name := _dataset_name(table, rows):
            self.title, self.family = f"{self.title} ({name})", f"{self.family}/{name}"
        self.already_cut = any(row.normalized for row in rows)
        if self.already_cut:
            _check_normalized(rows, has_rig=any(x is not None for x in (camera, fov_deg, screen)))
        default = Rig(
            choose_intrinsics(camera, fov_deg), read_screen(Path(screen)) if screen else None
        )
        self._rigs = default.for_rows(rows, table.parent)
        self.finds_faces = not self.already_cut

    def __getstate__(self) -> dict[str, object]:
        """The source is sent with every shard, whose entries hold all that `load` needs."""
        return {name: value for name, value in vars(self).items() if name not in ("_rows", "_rigs")}

    def screens(self) -> dict[str, Screen]:
        return _screens_by_subject(self._rows, self._rigs)

    def entries(self) -> Iterator[Entry]:
        # With its rig in the annotation, a shard is rebuilt when the camera or screen changes.
        rigs = {names: rig.to_builtins() for names, rig in self._rigs.items()}
        boxes: dict[str, dict[tuple[float, ...], int]] = defaultdict(dict)
        for row in self._rows:
            # Number the boxes of an image, so that correcting a box keeps its key.
            number = boxes[row.source].setdefault(row.box_px, len(boxes[row.source]))
            key, split = _key(row.source, number), SPLITS.get(row.split)
            annotation = tuple(row), rigs[row.camera, row.screen], self._mirrored
            needs = () if row.source == row.image else (row.image,)
            yield Entry(
                key, row.source, row.subject, row.subject, row.place, annotation, needs, split
            )

    def load(self, entry: Entry) -> Frame | Crop:
        fields, rig_fields, mirrored = entry.annotation
        row, rig = LabelRow._make(fields), Rig.from_builtins(rig_fields)
        is_photo = row.source == row.image
        photo = self.download.photo(row.image) if is_photo else self._video_frame(row)
        photo = replace(photo, mirrored=mirrored)
        if row.normalized:
            return Crop(photo, row.crop_labels())
        try:
            camera = rig.intrinsics.camera(*photo.size_px)
        except ValueError as error:
            raise BadFile("not from that camera", entry.source, str(error)) from None
        try:
            face = find_row_face(default_finder(), row, photo.pixels, camera, mirrored)
        except NoMainFace as reason:
            raise Filtered(str(reason)) from None
        return Frame(photo, row.labelled(face, rig.screen))

    def _video_frame(self, row: LabelRow) -> Photo:
        if self.download.stamp(row.image) is None:
            self.download.read(row.image)  # Raises the error that a missing image gets.
        try:
            image = row.video_frame(self.download.path)
        except (GazekitError, ValueError) as error:
            raise BadFile(UNDECODABLE, row.source, str(error)) from None
        content = cv2.imencode(".bmp", image[..., ::-1])[1].tobytes()
        return Photo(content, image)


def _key(image: str, face_number: int) -> str:
    """With a hash, because a/b.png and a_b.png would otherwise get the same key."""
    name = f"{image}-{hashlib.sha256(image.encode()).hexdigest()[:8]}"
    return make_key(f"{name}-{face_number}" if face_number else name)


def find_row_face(
    finder: FaceFinder, row: LabelRow, image: Image, camera: Camera, mirrored: bool
) -> Face:
    """The row's face, with its head-pose label in place of the landmarks' estimate.

    A `mirrored` image is flipped first, and the row's box with it.
    """
    head_rotation, box_px = row.head_rotation, np.array(row.box_px)
    image = mirror_image(image) if mirrored else image
    if row.box_px:
        box_px = mirror_box(box_px, image.shape[1]) if mirrored else box_px
        face = face_in_box(finder, image, camera, box_px, head_rotation)
    else:
        face = main_face(finder, image, camera)
    return face if head_rotation is None else replace(face, head_rotation=head_rotation)


@dataclass(frozen=True)
class _UnrestrictedFolder(Folder):
    """The user's own table may name files outside its folder, unlike a download's annotations."""

    def stamp(self, name: str) -> tuple[int, ...] | None:
        path = self.path / name
        try:
            return Folder(path.parent)._stamp(path.name)
        except (OSError, ValueError):
            return None

    def _read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


def _check_subjects(rows: list[LabelRow]) -> None:
    firsts: dict[str, LabelRow] = {}
    has_splits = any(row.split for row in rows)
    for row in rows:
        if not row.subject:
            raise GazekitError(
                f"{row.place}: no subject. Name each image's person in a column named subject, "
                "so that nobody is both trained and tested on."
            )
        if has_splits and row.split not in SPLITS:
            raise GazekitError(
                f"{row.place}: the split is {row.split!r}. Write train, val or test."
            )
        first = firsts.setdefault(row.subject, row)
        if SPLITS.get(first.split) != SPLITS.get(row.split):
            raise GazekitError(
                f"{row.place}: {row.subject} is in {row.split} here, and in {first.split} at "
                f"{first.place}. Keep each person in one split."
            )


def _note_pan_and_tilt(rows: list[LabelRow]) -> None:
    """Measured Euler angles have some roll. Without any, they may be a pan and a tilt."""
    angles_rad = [row.head_rad for row in rows if row.head_rad and not row.head_pans_first]
    is_oblique = any(abs(pitch * yaw) > math.radians(30) ** 2 for pitch, yaw, _ in angles_rad)
    if is_oblique and not any(roll for *_, roll in angles_rad):
        note(
            "The head's pitch and yaw are read as Euler angles with no roll. If they say where the "
            "nose points, name the columns head_tilt_deg and head_pan_deg."
        )


def _check_normalized(rows: list[LabelRow], has_rig: bool) -> None:
    if has_rig:
        raise UsageError(
            "The table's faces are already normalized. Leave out --camera, --fov and --screen."
        )
    for row in rows:
        if not row.normalized:
            raise GazekitError(
                f"{row.place}: other rows are normalized, and this one is not. Write yes in every "
                "row, or give each kind a table of its own."
            )
        if row.has_target or row.box_px or row.camera or row.screen:
            raise GazekitError(
                f"{row.place}: a normalized face has no target, box, camera or screen. Give only "
                "its angles in the normalized camera's frame, such as pitch_deg and yaw_deg."
            )


def _dataset_name(table: Path, rows: list[LabelRow]) -> str:
    names = sorted({row.dataset for row in rows} - {""})
    if len(names) > 1:
        raise GazekitError(
            f"{table} names several datasets: {shortlist(names)}. Give each a table of its own."
        )
    return "".join(names)


def _screens_by_subject(
    rows: list[LabelRow], rigs: dict[tuple[str, str], Rig]
) -> dict[str, Screen]:
    """Only for subjects whose rows all have the same screen."""
    seen: dict[str, set[Screen | None]] = {}
    for row in rows:
        seen.setdefault(row.subject, set()).add(rigs[row.camera, row.screen].screen)
    return {
        who: screen for who, found in seen.items() if len(found) == 1 and (screen := found.pop())
    }
