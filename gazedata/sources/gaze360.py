"""Gaze360: `metadata.mat`, and head crops under `imgs/<recording>/head/<person>/<frame>.jpg`."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..camera import Camera, Framing
from ..geometry import FloatArray
from ..normalize import Face
from .base import (
    ABSENT_SUBJECT,
    Entry,
    Frame,
    GazeSubset,
    Preset,
    Skip,
    Source,
    SplitName,
    make_key,
)
from .download import BadFile
from .matlab import MatlabFile

METADATA = "metadata.mat"
INDEX_KEYS = ("recording", "person_identity", "frame", "split")
BOX_KEYS = tuple(f"person_{part}_bbox" for part in ("head", "face", "eye_left", "eye_right"))
SPLITS: tuple[SplitName | None, ...] = ("train", "val", "test", None)
UNUSED_SPLIT = "the unused split"
FACE_BOX_MM, FACE_BOX_BELOW_CENTER_MM = 150.0, 12.0
"""What the dataset's face detector boxes, on average."""
MIN_EYE_LINE_MM = 30.0
"""Half the usual distance: past 60 degrees sideways, the eye line says little of the roll."""
TO_CAMERA_AXES = np.array([-1.0, -1.0, 1.0])
"""Gaze360's x points to the image's left and its y up. Its z is already the line of sight."""


class Gaze360(Source):
    title = "Gaze360"
    family = "gaze360"
    is_benchmark = True
    gaze_subsets = (
        GazeSubset("all", 180, "every frame with a face"),
        GazeSubset("front 180", 90, "gaze yaw within 90 degrees"),
        GazeSubset("front-facing", 20, "gaze yaw within 20 degrees"),
    )
    licence = "Gaze360 licence: research only, no redistribution, no commercial use of models"
    framings: Mapping[Preset, Framing] = {
        "normalized": Framing(width_mm=FACE_BOX_MM, below_center_mm=FACE_BOX_BELOW_CENTER_MM),
        "benchmark": Framing(
            width_mm=FACE_BOX_MM, below_center_mm=FACE_BOX_BELOW_CENTER_MM, remove_roll=False
        ),
    }
    root_mark = r"metadata\.mat"
    layout = "metadata.mat and the folder imgs"

    def unread(self) -> list[str]:
        recordings = MatlabFile(self.download, METADATA, "recordings").texts("recordings")
        return self.download.unused_paths("imgs", (f"imgs/{name}" for name in recordings))

    def entries(self) -> Iterator[Entry | Skip]:
        recordings, indices, numbers = self._read_metadata()
        has_face = (numbers[:, 4:8] != -1).any(axis=1).tolist()
        present = {name for name in recordings if self.download.has(f"imgs/{name}")}
        for row, (recording, person, frame, split_index) in enumerate(indices.tolist()):
            subject, split = recordings[recording], SPLITS[split_index]
            stem = f"{person:06d}/{frame:06d}"
            source, place = f"imgs/{subject}/head/{stem}.jpg", f"{METADATA}, row {row + 1}"
            if split is None:
                yield Skip(source, "filtered", UNUSED_SPLIT, place)
            elif not has_face[row]:
                yield Skip(source, "filtered", "no face", place)
            elif subject not in present:
                yield Skip(source, "filtered", ABSENT_SUBJECT, place)
            else:
                key = make_key(f"{subject}/{stem}")
                yield Entry(key, source, subject, split, place, numbers[row].tobytes(), split=split)

    def load(self, entry: Entry) -> Frame:
        jpeg, numbers = self.download.jpeg(entry.source), np.frombuffer(entry.annotation)
        head, boxes, gaze = numbers[:4], numbers[4:16].reshape(3, 4), numbers[16:]
        if min(*head[2:], *boxes[0, 2:]) <= 0:
            raise BadFile("empty box", entry.place)

        # Boxes are fractions of the full frame, which is not square: measure only in crop pixels.
        to_px = np.array(jpeg.size_px) / head[2:]
        centers_px = (boxes[:, :2] + boxes[:, 2:] / 2 - head[:2]) * to_px - 0.5
        px_per_mm = (boxes[0, 2:] * to_px).max() / FACE_BOX_MM
        eyes_px = centers_px[1:] if centers_px[1, 0] < centers_px[2, 0] else centers_px[:0:-1]
        across_mm = (eyes_px[1, 0] - eyes_px[0, 0]) / px_per_mm
        has_eye_line = boxes[1:, 2:].min() > 0 and across_mm >= MIN_EYE_LINE_MM
        face = Face(
            Camera.aimed_at(centers_px[0], px_per_mm),
            gaze=gaze * TO_CAMERA_AXES,
            eye_centers_px=eyes_px if has_eye_line else None,
        )
        return Frame(jpeg, face)

    def _read_metadata(self) -> tuple[list[str], np.ndarray, FloatArray]:
        """The recordings' names, `INDEX_KEYS` as (N, 4), and the boxes and the gaze as (N, 19)."""
        file = MatlabFile(self.download, METADATA, "recordings", "gaze_dir", *INDEX_KEYS, *BOX_KEYS)
        recordings = file.texts("recordings")
        columns = [file.numbers(key, -1) for key in INDEX_KEYS]
        blocks = [*(file.numbers(key, -1, 4) for key in BOX_KEYS), file.numbers("gaze_dir", -1, 3)]
        if len({len(values) for values in columns + blocks}) != 1:
            raise BadFile("its variables differ in length", METADATA)
        indices = np.stack(columns, axis=1)
        limits = (len(recordings), 10**6, 10**6, len(SPLITS))
        valid = (indices >= 0) & (indices < limits) & (indices == np.floor(indices))
        if not valid.all():
            row, column = np.argwhere(~valid)[0]
            raise BadFile(f"{INDEX_KEYS[column]} is out of range", f"{METADATA}, row {row + 1}")
        return recordings, indices.astype(np.int64), np.concatenate(blocks, axis=1)
