"""GazeHub's copies of MPIIFaceGaze and Gaze360: `Image/`, and `Label/*.label` with a header."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import numpy as np

from ..camera import VIRTUAL_DISTANCE_MM, Framing
from ..common.errors import GazekitError
from ..geometry import FloatArray, angles_to_gaze, rotation_from_vector
from ..normalize import Labels
from .base import ABSENT_SUBJECT, Crop, Entry, Preset, Skip, Source, make_key
from .download import BadFile, RawStore
from .gaze360 import SPLITS, UNUSED_SPLIT, Gaze360
from .mpiifacegaze import LISTED_SAMPLES, NOT_AS_PUBLISHED, MPIIFaceGaze

VECTOR_LENGTHS = {"2DGaze": 2, "3DHead": 3, "Rmat": 3, "Smat": 3}
"""`2DGaze` has the same signs in both datasets, which `3DGaze` has not."""


class LabelFiles(Source):
    """What GazeHub's datasets have in common."""

    already_cut = is_benchmark = True

    def __init__(self, download: RawStore, files: list[str]) -> None:
        super().__init__(download)
        self.files = files

    def load(self, entry: Entry) -> Crop:
        row = entry.annotation
        vectors = {key: _vector(row, key, entry.place) for key in VECTOR_LENGTHS if key in row}
        side = row.get("WhichEye", "left").lower()
        if side not in ("left", "right"):
            raise BadFile("WhichEye is neither 'left' nor 'right'", entry.place)
        yaw_rad, pitch_rad = vectors["2DGaze"]
        # GazeHub mirrors the head pose wrongly: its yaw becomes zero.
        has_head = "3DHead" in row and side == "left"
        rotation = rotation_from_vector(vectors["Rmat"]) if "Rmat" in row else None
        center_mm = None
        if rotation is not None and "Smat" in row:
            center_mm = rotation[2] * VIRTUAL_DISTANCE_MM / vectors["Smat"][2]
        labels = Labels(
            gaze=angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad),
            head_rotation=rotation_from_vector(vectors["3DHead"]) if has_head else None,
            camera_to_normalized=rotation,
            face_center_mm=center_mm,
            mirrored=side == "right",
        )
        is_jpeg = entry.source.lower().endswith((".jpg", ".jpeg"))
        image = self.download.jpeg(entry.source) if is_jpeg else self.download.photo(entry.source)
        return Crop(image, labels)

    def rows(self, name: str, *needed: str) -> Iterator[tuple[str, dict[str, str]]]:
        lines = self.download.lines(name)
        start = list(itertools.islice(lines, 2))
        if len(start) < 2:
            if PurePosixPath(name).stem == "unused":
                return
            raise BadFile("no rows", name)
        place, first = start[0]
        header = first.split()
        if missing := [column for column in needed if column not in header]:
            raise GazekitError(
                f"{place}: the header has no column {missing[0]}. Of GazeHub's datasets, gazekit "
                "reads the faces of MPIIFaceGaze, Gaze360, EYEDIAP and RT-GENE."
            )
        for place, line in itertools.chain(start[1:], lines):
            fields = line.split()
            if len(fields) != len(header):
                raise BadFile(f"{len(fields)} fields where the header has {len(header)}", place)
            yield place, dict(zip(header, fields, strict=True))


class GazeHub(LabelFiles):
    title, family, licence = "GazeHub", "", ""
    framings: Mapping[Preset, Framing] = {}
    """These four become those of the dataset that the files hold."""
    root_mark = r"Label/(p\d\d|train|val|test|unused)\.label"
    layout = "the folders Image and Label, with files such as p00.label or train.label"

    def __init__(self, download: RawStore) -> None:
        super().__init__(download, download.find(self.root_mark))
        self._is_mpii = PurePosixPath(self.files[0]).name.startswith("p")
        self.follows_evaluation_lists = self._is_mpii and all(
            sum(1 for _ in self.rows(name)) == LISTED_SAMPLES for name in self.files
        )
        original = MPIIFaceGaze if self._is_mpii else Gaze360
        self.title = f"{original.title} (GazeHub)"
        self.family, self.licence = original.family, original.licence
        self.framings = {"benchmark": original.framings["benchmark"]}

    def unread(self) -> list[str]:
        folders = [f"Image/{PurePosixPath(name).stem}" for name in self.files]
        labels = self.download.unused_paths("Label", self.files)
        return labels + self.download.unused_paths("Image", folders)

    def comparability(self, preset: Preset) -> str | None:
        return NOT_AS_PUBLISHED if self._is_mpii and not self.follows_evaluation_lists else None

    def entries(self) -> Iterator[Entry | Skip]:
        for name in self.files:
            group = PurePosixPath(name).stem
            is_present = self.download.has(f"Image/{group}")
            split = next((split for split in SPLITS if split == group), None)
            for place, row in self.rows(
                name, "Face", "2DGaze", "WhichEye" if self._is_mpii else "Origin"
            ):
                source, key = f"Image/{row['Face']}", make_key(row["Face"].rpartition(".")[0])
                subject = group if self._is_mpii else _recording(row["Origin"], place)
                if group == "unused":
                    yield Skip(source, "filtered", UNUSED_SPLIT, place)
                elif not is_present and row["Face"].startswith(f"{group}/"):
                    yield Skip(source, "filtered", ABSENT_SUBJECT, place)
                else:
                    used = {k: row[k] for k in (*VECTOR_LENGTHS, "WhichEye") if k in row}
                    yield Entry(key, source, subject, group, place, used, split=split)


def _recording(origin: str, place: str) -> str:
    if found := re.search(r"(?:^|/)(rec_\d{3})/", origin):
        return found[1]
    raise BadFile("Origin names no Gaze360 recording", place)


def _vector(row: dict[str, str], column: str, place: str) -> FloatArray:
    try:
        return np.array(row[column].split(","), np.float64).reshape(VECTOR_LENGTHS[column])
    except ValueError:
        raise BadFile(f"{column} is not {VECTOR_LENGTHS[column]} numbers", place) from None
