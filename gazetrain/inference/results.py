"""Predictions as JSON lines, one a frame, or as CSV, one row a face."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gazedata.common.errors import UsageError
from gazedata.common.files import atomic_writer, write_csv
from gazedata.common.ownership import FileKind
from gazedata.geometry import rotation_to_euler

from .predictor import Prediction

SUFFIXES = (".jsonl", ".csv")
DECIMALS = 6
CSV_COLUMNS = {
    "box_px": ("box_left_px", "box_top_px", "box_right_px", "box_bottom_px"),
    "confidence": ("confidence",),
    "gaze": ("gaze_x", "gaze_y", "gaze_z"),
    "pitch_deg": ("pitch_deg",),
    "yaw_deg": ("yaw_deg",),
    "origin_mm": ("origin_x_mm", "origin_y_mm", "origin_z_mm"),
    "head_pitch_deg": ("head_pitch_deg",),
    "head_yaw_deg": ("head_yaw_deg",),
    "head_roll_deg": ("head_roll_deg",),
    "screen_px": ("screen_x_px", "screen_y_px"),
    "eyes": ("eyes",),
    "uncertainty_deg": ("uncertainty_deg",),
    "track_id": ("track_id",),
}
CSV_HEADER = ["source", "frame", "face", *itertools.chain(*CSV_COLUMNS.values()), "time_s"]
# A table to which the user has added a column is the user's.
RESULTS_FILE = FileKind(
    "a file of results from `gazekit predict`",
    rb'\A\{"source": "[^\n]*", "frame": \d+, "faces": \['
    + rb'(\](, "time_s": [^,\n]+)?\}\n|\{"box_px": )|'
    + rf"\Asource,frame,face,box_left_px(,({'|'.join(CSV_HEADER)}|output_\w+))+\n".encode(),
)


@dataclass(frozen=True)
class FrameResult:
    source: str
    frame: int
    """From 0. A photo has one."""
    faces: list[Prediction]
    time_s: float | None = None
    """When a video shows it. None for a photo."""

    def to_json(self) -> str:
        faces, time_s = list(map(_fields, self.faces)), _rounded("time_s", self.time_s)
        return json.dumps(vars(self) | {"faces": faces, "time_s": time_s})


def _fields(face: Prediction) -> dict[str, object]:
    pitch_deg, yaw_deg, roll_deg = np.degrees(rotation_to_euler(face.head_rotation))
    further = {f"output_{name}": value for name, value in face.outputs.items()}
    values = {name: value for name, value in vars(face).items() if name != "outputs"} | further
    values |= {"pitch_deg": face.pitch_deg, "yaw_deg": face.yaw_deg}
    values |= {"head_pitch_deg": pitch_deg, "head_yaw_deg": yaw_deg, "head_roll_deg": roll_deg}
    return {name: _rounded(name, v) for name, v in (dict.fromkeys(CSV_COLUMNS) | values).items()}


def _rounded(name: str, value: Any) -> object:
    decimals = {"px": 1, "mm": 1, "deg": 4}.get(name.rpartition("_")[2], DECIMALS)
    return value if isinstance(value, str | None) else np.round(value, decimals).tolist()


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} must end in {' or '.join(SUFFIXES)}.")


def write_results(path: Path, results: Iterable[FrameResult], outputs: Sequence[str] = ()) -> None:
    """Write each result as it comes. The file takes its name once it is whole.

    `outputs` names the model's further outputs.
    """
    if path.suffix.lower() == ".csv":
        further = [f"output_{name}" for name in outputs if name not in CSV_COLUMNS]
        columns = CSV_COLUMNS | {"time_s": ("time_s",)} | {name: (name,) for name in further}
        rows = (row for result in results for row in _rows(result, columns))
        write_csv(path, CSV_HEADER + further, rows)
        return
    with atomic_writer(path) as file:
        file.writelines(f"{result.to_json()}\n".encode() for result in results)


def _rows(result: FrameResult, columns_of: Mapping[str, Sequence[str]]) -> Iterator[list[object]]:
    """A frame without a face still has a row, with empty cells."""
    for number, fields in enumerate(list(map(_fields, result.faces)) or [{}]):
        row: list[object] = [result.source, result.frame, number if fields else None]
        for name, columns in columns_of.items():
            value = _rounded(name, result.time_s) if name == "time_s" else fields.get(name)
            row += value if isinstance(value, list) else [value] * len(columns)
        yield row
