"""A table of the user's own pictures, and where the person in each was looking."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .errors import GazekitError, shortlist
from .geometry import FloatArray, angles_to_gaze
from .inputs import read_text
from .normalize import Face
from .screen import Screen

MAX_SHEET_BYTES = 256 * 1024**2
MAX_TITLE_LINES = 20
MAX_MAGNITUDE = 1e6
TARGET_MM = ("target_x_mm", "target_y_mm", "target_z_mm")
SCREEN_PX, SCREEN_MM = ("screen_x_px", "screen_y_px"), ("screen_x_mm", "screen_y_mm")
ANGLES_DEG, ANGLES_RAD = ("pitch_deg", "yaw_deg"), ("pitch_rad", "yaw_rad")
LABELS = (TARGET_MM, SCREEN_PX, SCREEN_MM, ANGLES_DEG, ANGLES_RAD)
TEXTS = ("image", "subject", "camera", "screen", "split", "dataset")
_LIMITS = {"pitch_deg": 90, "yaw_deg": 180, "pitch_rad": 1.571, "yaw_rad": 3.142}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?([1-9]|1\d)[.,]\d{3}")  # No length reaches 20,000.


class Row(NamedTuple):
    place: str
    label: tuple[str, ...]
    """One of `LABELS`: the columns that `numbers` came from."""
    numbers: tuple[float, ...]
    image: str
    """Like `camera` and `screen`, a path from the table's folder."""
    subject: str = ""
    camera: str = ""
    screen: str = ""
    split: str = ""
    dataset: str = ""

    @property
    def needs_screen(self) -> bool:
        return self.label in (SCREEN_PX, SCREEN_MM)

    def labelled(self, face: Face, screen: Screen | None) -> Face:
        """The face that was found in this row's picture, with its gaze."""
        numbers = np.array(self.numbers)
        if self.label in (ANGLES_DEG, ANGLES_RAD):
            pitch_rad, yaw_rad = np.radians(numbers) if self.label == ANGLES_DEG else numbers
            return replace(face, gaze=angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad))
        return replace(face, gaze=self._target_mm(numbers, screen) - face.position_mm)

    def _target_mm(self, numbers: FloatArray, screen: Screen | None) -> FloatArray:
        if self.label == TARGET_MM:
            return numbers
        assert screen is not None
        return screen.in_camera_mm(numbers * (screen.mm_per_px if self.label == SCREEN_PX else 1))


def read_sheet(path: Path) -> list[Row]:
    """Every row, or an error that names the first line at fault."""
    text = read_text(path, MAX_SHEET_BYTES)
    delimiter, header_line = _find_header(path, text)
    (place, header), *lines = _lines(path, text, delimiter, header_line)
    columns = _Columns.of(place, header)
    if not lines:
        raise GazekitError(f"{path} has no rows below its header. Add one for each picture.")
    cells = [(place, columns.named(place, line)) for place, line in lines]
    rows = [_row(place, row, columns.label) for place, row in cells]
    if columns.label not in (ANGLES_DEG, ANGLES_RAD):
        _refuse_thousands([(at, row[k]) for at, row in cells for k in columns.label], delimiter)
    return rows


@dataclass(frozen=True)
class _Columns:
    names: list[str]
    label: tuple[str, ...]

    @classmethod
    def of(cls, place: str, header: list[str]) -> "_Columns":
        names = list(map(_column_name, header))
        labels = [label for label in LABELS if set(label) <= set(names)]
        if len(labels) != 1:
            raise GazekitError(
                f"{place}: the header has {'more than one' if labels else 'no'} gaze label among "
                f"{shortlist(filter(None, names), 12)}. Give exactly one of these, with its unit: "
                + "; ".join(map(", ".join, labels or LABELS))
                + "."
            )
        for name in (*TEXTS, *labels[0]):
            if names.count(name) > 1:
                raise GazekitError(f"{place}: two columns are named {name}. Remove one.")
        while not names[-1]:
            names.pop()
        return cls(names, labels[0])

    def named(self, place: str, line: list[str]) -> dict[str, str]:
        if any(line[len(self.names) :]):
            raise GazekitError(
                f"{place}: {len(line)} cells where the header has {len(self.names)}. Put quotes "
                "around any cell that holds the separator, such as a number with a decimal comma."
            )
        return dict.fromkeys(self.names, "") | dict(zip(self.names, line, strict=False))


def _column_name(typed: str) -> str:
    """`Target X (mm)` is `target_x_mm`."""
    return "_".join(re.findall(r"[^\W_]+", typed.lower()))


def _find_header(path: Path, text: str) -> tuple[str, int]:
    """The separator and the number of the first line that names an image column among others."""
    for number, line in zip(range(1, MAX_TITLE_LINES + 1), io.StringIO(text), strict=False):
        for delimiter in ",;\t":
            names = list(map(_column_name, line.split(delimiter)))
            if "image" in names and len(list(filter(None, names))) > 1:
                return delimiter, number
    raise GazekitError(
        f"{path} has no header with a column named image. Begin it with a line such as "
        "image,subject,pitch_deg,yaw_deg."
    )


def _lines(path: Path, text: str, delimiter: str, first: int) -> Iterator[tuple[str, list[str]]]:
    *_, table = text.split("\n", first - 1)
    reader = csv.reader(io.StringIO(table), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path.name}, line {first}"
    try:
        for line in reader:
            if any(cells := [cell.strip() for cell in line]):
                yield place, cells
            place = f"{path.name}, line {first + reader.line_num}"
    except csv.Error as error:
        raise GazekitError(f"{place}: {error}. Check its quotation marks.") from None


def _refuse_thousands(cells: list[tuple[str, str]], delimiter: str) -> None:
    """1,234 may be a thousand or one. The other numbers must show which mark is the decimal."""
    marks = {m for _, cell in cells if not _MAYBE_THOUSANDS.fullmatch(cell) for m in cell} & {*".,"}
    decimal = marks or ({"."} if delimiter == "," else set())
    for place, cell in cells:
        if _MAYBE_THOUSANDS.fullmatch(cell) and decimal != {cell[-4]}:
            raise GazekitError(
                f"{place}: {cell} could be a decimal or have a thousands separator. Write "
                f"{cell[:-4]}{cell[-3:]}, or give the decimal a fourth digit: {cell}0."
            )


def _row(place: str, cells: dict[str, str], label: tuple[str, ...]) -> Row:
    texts = {name: cells.get(name, "") for name in TEXTS}
    for name in ("image", "camera", "screen"):
        texts[name] = texts[name].replace("\\", "/").removeprefix("./")
    for name in ("subject", "split", "dataset"):
        texts[name] = _plain_name(texts[name])
    if not texts["image"]:
        raise GazekitError(f"{place}: the image is empty. Fill it in, or remove the row.")
    return Row(place, label, tuple(_number(place, name, cells[name]) for name in label), **texts)


def _plain_name(typed: str) -> str:
    """Without case or invisible marks: Anna and anna must not land in two splits."""
    spaced = " ".join(unicodedata.normalize("NFKC", typed).casefold().split())
    return "".join(filter(str.isprintable, spaced))


def _number(place: str, column: str, cell: str) -> float:
    text, limit = cell.replace("\N{MINUS SIGN}", "-"), _LIMITS.get(column, MAX_MAGNITUDE)
    if _NUMBER.fullmatch(text) and abs(number := float(text.replace(",", "."))) <= limit:
        return number
    raise GazekitError(
        f"{place}: {column} is {cell[:40]!r}. Write a plain number from -{limit:.7g} to "
        f"{limit:.7g}, with no unit or thousands separator, or remove the row."
    )
