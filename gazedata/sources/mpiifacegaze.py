"""MPIIFaceGaze: `pXX/pXX.txt`, `pXX/dayNN/NNNN.jpg` and `pXX/Calibration/Camera.mat`."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from ..camera import Framing
from ..common.errors import GazekitError
from ..geometry import rotation_from_vector
from ..normalize import Face
from ..progress import note
from ..screen import Screen
from .base import Entry, Frame, Preset, Skip, Source, make_key, require_finite
from .download import BadFile, RawStore
from .rig import POSE_FILE, read_camera, read_monitor

FIELD_COUNT = 28
# Among a row's 26 numbers, which lie between the image's path and the eye's side.
EYE_CORNERS, HEAD_ROTATION = slice(2, 10), slice(14, 17)
FACE_CENTER, TARGET = slice(20, 23), slice(23, 26)
LISTS_IN_MPIIGAZE = "Evaluation Subset/sample list for eye image"
LISTED_SAMPLES = 3_000
NOT_AS_PUBLISHED = (
    f"Published tables use the benchmark preset and {LISTED_SAMPLES:,} listed samples a person, "
    "unlike these shards. To compare with them, normalize the original MPIIFaceGaze into another "
    f"folder with --preset benchmark --evaluation-lists 'MPIIGaze/{LISTS_IN_MPIIGAZE}'."
)


class MPIIFaceGaze(Source):
    title = "MPIIFaceGaze"
    family = "mpiigaze"
    is_benchmark = True
    licence = "CC BY-NC-SA 4.0: non-commercial scientific use only"
    framings: Mapping[Preset, Framing] = {
        "normalized": Framing(),
        "benchmark": Framing(correct_lens=False, gaze_labels="2014"),
    }
    root_mark = r"p\d\d/p\d\d\.txt"
    layout = "the folders p00 to p14, with p00/p00.txt and so on"

    def __init__(self, download: RawStore, evaluation_lists: RawStore | None = None) -> None:
        super().__init__(download)
        self._lists = evaluation_lists
        self.follows_evaluation_lists = evaluation_lists is not None
        subjects = download.find(r"p\d\d")
        self._cameras = {s: read_camera(download, _camera_file(s)) for s in subjects}

    def screens(self) -> dict[str, Screen]:
        """Only the error in millimetres needs them, so a download may lack their files."""
        screens: dict[str, Screen] = {}
        for subject in self._cameras:
            folder = self.download.subfolder(f"{subject}/Calibration")
            try:
                screens |= {subject: read_monitor(folder)} if folder.stamp(POSE_FILE) else {}
            except BadFile as bad:
                note(f"{subject}/Calibration/{bad.place}: {bad.reason}, so its screen is unknown.")
        return screens

    def unread(self) -> list[str]:
        return self.download.unused_paths("", self._cameras)

    def comparability(self, preset: Preset) -> str | None:
        return None if preset == "benchmark" and self.follows_evaluation_lists else NOT_AS_PUBLISHED

    def entries(self) -> Iterator[Entry | Skip]:
        for subject in self._cameras:
            rows = list(self._rows(subject))
            if not rows:
                raise BadFile("no rows", f"{subject}/{subject}.txt")
            yield from rows if self._lists is None else _as_listed(rows, subject, self._lists)

    def load(self, entry: Entry) -> Frame:
        numbers = np.frombuffer(entry.annotation)
        require_finite(entry.place, numbers)
        corners_px = numbers[EYE_CORNERS].reshape(2, 2, 2)
        face = Face(
            camera=self._cameras[entry.subject],
            center_mm=numbers[FACE_CENTER],
            head_rotation=rotation_from_vector(numbers[HEAD_ROTATION]),
            gaze=numbers[TARGET] - numbers[FACE_CENTER],
            eye_centers_px=(corners_px[:, 0] + corners_px[:, 1]) / 2,
        )
        return Frame(self.download.jpeg(entry.source), face)

    def _rows(self, subject: str) -> Iterator[Entry]:
        needs = (_camera_file(subject),)
        for place, fields in self.download.rows(f"{subject}/{subject}.txt"):
            # Not a skip: a file that was truncated here has lost an unknown number of rows.
            if len(fields) != FIELD_COUNT:
                raise GazekitError(
                    f"{place}: {len(fields)} fields where MPIIFaceGaze has {FIELD_COUNT}. "
                    "The download may be truncated or edited; unpack it again."
                )
            try:
                numbers = np.array(fields[1:-1], np.float64).tobytes()
            except ValueError as error:
                raise BadFile("a field is not a number", place, str(error)) from None
            source = _image_path(subject, fields[0])
            key = make_key(source.rpartition(".")[0])
            yield Entry(key, source, subject, subject, place, numbers, needs)


def _camera_file(subject: str) -> str:
    return f"{subject}/Calibration/Camera.mat"


def _image_path(subject: str, field: str) -> str:
    return f"{subject}/{field.lower()}"  # The dataset's file names are all in lower case.


def _as_listed(rows: list[Entry], subject: str, lists: RawStore) -> Iterator[Entry | Skip]:
    """MPIIGaze's 3,000 samples of one person: a `right` line is mirrored, a repeated one stays."""
    by_source: dict[str, Entry] = {}
    for row in rows:
        if by_source.setdefault(row.source, row) is not row:
            yield Skip(row.source, "damaged", "duplicate row", row.place)

    seen: Counter[tuple[str, str]] = Counter()
    for place, fields in _list_lines(lists, subject):
        source, side = _image_path(subject, fields[0]), fields[1].lower()
        seen[source, side] += 1
        if listed := by_source.get(source):
            repeat = f"_{seen[source, side]}" if seen[source, side] > 1 else ""
            key = make_key(f"{listed.key}_{side}{repeat}")
            yield listed._replace(key=key, mirrored=side == "right")
        else:
            yield Skip(source, "damaged", "listed but not annotated", place)

    for source, row in by_source.items():
        if not seen[source, "left"] + seen[source, "right"]:
            yield Skip(source, "filtered", "not in the evaluation list", row.place)


def _list_lines(lists: RawStore, subject: str) -> Iterator[tuple[str, list[str]]]:
    name = f"{subject}.txt"
    places = (name, f"{LISTS_IN_MPIIGAZE}/{name}", f"MPIIGaze/{LISTS_IN_MPIIGAZE}/{name}")
    found = next(filter(lists.stamp, places), None)
    if found is None:
        raise GazekitError(
            f"{lists} has no evaluation list {name}. The lists come with MPIIGaze, "
            f"in its folder '{LISTS_IN_MPIIGAZE}'."
        )
    rows = list(lists.rows(found))
    if not rows:
        raise BadFile("no rows", f"evaluation list {found}")
    for place, fields in rows:
        if len(fields) != 2 or fields[1].lower() not in ("left", "right"):
            raise BadFile("not an image and 'left' or 'right'", f"evaluation list {place}")
        yield f"evaluation list {place}", fields
