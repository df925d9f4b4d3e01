"""A table of the user's own images, and the gaze or head pose in each."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..common.errors import GazekitError, fold_name, shortlist
from ..common.inputs import read_text
from ..geometry import FloatArray, angles_to_gaze, axis_rotation, euler_to_rotation
from ..images import Image
from ..normalize import Face, Labels
from ..screen import Screen
from ..video import frame_picker, is_video_name
from . import workbook

Names = tuple[str, ...]
Line = tuple[str, list[str]]
"""Its location for messages, and its cells."""

MAX_SHEET_BYTES = 256 * 1024**2
MAX_ROWS = 2_000_000
MAX_CELL_CHARACTERS = 4096
MAX_TITLE_LINES = 20
MAX_MAGNITUDE = 1e6
MIN_BOX_PX = 4

TARGET_MM = ("target_x_mm", "target_y_mm", "target_z_mm")
SCREEN_PX, SCREEN_MM = ("screen_x_px", "screen_y_px"), ("screen_x_mm", "screen_y_mm")
ANGLES_DEG, ANGLES_RAD = ("pitch_deg", "yaw_deg"), ("pitch_rad", "yaw_rad")
GAZE_LABELS = (TARGET_MM, SCREEN_PX, SCREEN_MM, ANGLES_DEG, ANGLES_RAD)
EULER = (("head_pitch_deg", "head_yaw_deg"), ("head_pitch_rad", "head_yaw_rad"))
TILT_PAN = (("head_tilt_deg", "head_pan_deg"), ("head_tilt_rad", "head_pan_rad"))
HEAD_ROLLS = (("head_roll_deg",), ("head_roll_rad",))
BOX_PX = ("box_left_px", "box_top_px", "box_right_px", "box_bottom_px")
MOMENTS = ("frame", "time_s")
TEXTS = ("image", "subject", "camera", "screen", "split", "dataset")

_LIMITS = {"pitch_deg": 90, "pitch_rad": 1.571, "deg": 180, "rad": 3.142}
_YES_NO = dict.fromkeys(("yes", "true", "1"), True) | dict.fromkeys(("no", "false", "0", ""), False)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?([1-9]|1\d)[.,]\d{3}")  # No length reaches 20,000.


class LabelRow(NamedTuple):
    """Built-in values only, so that it can be an entry's annotation."""

    place: str
    label: Names
    """One of `GAZE_LABELS`: the columns that `numbers` came from. Empty without a gaze."""
    numbers: tuple[float, ...]
    image: str
    """Like `camera` and `screen`, a path from the table's folder."""
    subject: str = ""
    camera: str = ""
    screen: str = ""
    split: str = ""
    dataset: str = ""
    head_rad: tuple[float, ...] = ()
    """Pitch, yaw and roll, or tilt, pan and roll. Empty without a head pose."""
    head_pans_first: bool = False
    box_px: tuple[float, ...] = ()
    normalized: bool = False
    """Whether the image is a normalized face, with labels in the normalized camera's frame."""
    frame: int | None = None
    time_s: float | None = None
    """Where `image` is a video, one of these says which frame is meant."""

    @property
    def source(self) -> str:
        """The image or, for a video, its name and the place in it."""
        if self.frame is not None:
            return f"{self.image}#frame={self.frame}"
        return self.image if self.time_s is None else f"{self.image}#t={self.time_s}"

    def video_frame(self, folder: Path) -> Image:
        """Raises ValueError if the video has no such frame."""
        picker = frame_picker(folder / self.image)
        return picker.image(
            picker.number_at(self.time_s or 0) if self.frame is None else self.frame
        )

    @property
    def needs_screen(self) -> bool:
        return self.label in (SCREEN_PX, SCREEN_MM)

    @property
    def has_target(self) -> bool:
        return self.label == TARGET_MM or self.needs_screen

    @property
    def head_rotation(self) -> FloatArray | None:
        if not self.head_rad:
            return None
        up_rad, left_rad, roll_rad = self.head_rad
        if self.head_pans_first:
            tilted = euler_to_rotation(pitch_rad=up_rad, yaw_rad=0, roll_rad=roll_rad)
            return axis_rotation("y", left_rad) @ tilted
        return euler_to_rotation(pitch_rad=up_rad, yaw_rad=left_rad, roll_rad=roll_rad)

    def labelled(self, face: Face, screen: Screen | None) -> Face:
        """The face that was found in this row's image, with its gaze."""
        if self.has_target:
            return replace(face, gaze=self._target_mm(screen) - face.position_mm)
        return replace(face, gaze=self._direction())

    def crop_labels(self) -> Labels:
        """The labels of a face that is already normalized."""
        return Labels(gaze=self._direction(), head_rotation=self.head_rotation)

    def _direction(self) -> FloatArray | None:
        if not self.label:
            return None
        pitch_rad, yaw_rad = map(_radians, self.label, self.numbers)
        return angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad)

    def _target_mm(self, screen: Screen | None) -> FloatArray:
        numbers = np.array(self.numbers)
        if self.label == TARGET_MM:
            return numbers
        assert screen is not None
        return screen.in_camera_mm(numbers * (screen.mm_per_px if self.label == SCREEN_PX else 1))


def read_label_table(path: Path, *, needs_camera_gaze: bool = True) -> list[LabelRow]:
    """Every row, or an error that names the first wrong line.

    Without `needs_camera_gaze`, a row may have only a head pose, or be a normalized face.
    """
    is_workbook = path.suffix.lower() in workbook.SUFFIXES
    all_lines, delimiter = (_workbook_lines(path), ",") if is_workbook else _text_lines(path)
    lines = ((place, cells) for place, cells in all_lines if any(cells))
    columns = _Columns.of(*next(lines), needs_camera_gaze)
    rows: list[LabelRow] = []
    lengths = _DecimalMarkCheck()
    for place, line in lines:
        if len(rows) == MAX_ROWS:
            raise GazekitError(f"{path} is above the limit of {MAX_ROWS:,} rows. Split it.")
        cells = columns.named(place, line)
        rows.append(_row(place, cells, columns))
        lengths.add(place, (cells[name] for name in columns.lengths))
    if not rows:
        raise GazekitError(f"{path} has no rows below its header. Add one for each image.")
    lengths.refuse_thousands(delimiter)
    if needs_camera_gaze and (row := next((row for row in rows if row.normalized), None)):
        raise GazekitError(
            f"{row.place}: the face is already normalized. List images as the camera took them."
        )
    return rows


def _text_lines(path: Path) -> tuple[Iterator[Line], str]:
    """The lines from the header on, and their separator."""
    text = read_text(path, MAX_SHEET_BYTES)
    for number, line in enumerate(text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], start=1):
        for delimiter in ",;\t":
            if _is_header(line.split(delimiter)):
                return _csv_lines(path, text, delimiter, number), delimiter
    raise _no_header(path)


def _csv_lines(path: Path, text: str, delimiter: str, first: int) -> Iterator[Line]:
    *_, table = text.split("\n", first - 1)
    reader = csv.reader(io.StringIO(table), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path.name}, line {first}"
    try:
        for line in reader:
            yield place, [cell.strip() for cell in line]
            place = f"{path.name}, line {first + reader.line_num}"
    except csv.Error as error:
        raise GazekitError(f"{place}: {error}. Check its quotation marks.") from None


def _workbook_lines(path: Path) -> Iterator[Line]:
    """The rows from the header on, of the one sheet that has a header."""
    tables = {
        name: rows
        for name, rows in workbook.read_workbook(path).items()
        if any(map(_is_header, rows[:MAX_TITLE_LINES]))
    }
    if not tables:
        raise _no_header(path)
    if len(tables) > 1:
        raise GazekitError(
            f"{path} lists images on several sheets: {shortlist(tables)}. Put them all on one."
        )
    (rows,) = tables.values()
    for number, row in itertools.dropwhile(lambda x: not _is_header(x[1]), enumerate(rows, 1)):
        yield f"{path.name}, row {number}", [cell.strip() for cell in row]


def _is_header(cells: list[str]) -> bool:
    names = list(filter(None, map(_column_name, cells)))
    return bool({"image", "video"} & set(names)) and len(names) > 1


def _no_header(path: Path) -> GazekitError:
    return GazekitError(
        f"{path} has no header with a column named image. A table is a CSV or .xlsx file that "
        "begins with a line such as image,subject,pitch_deg,yaw_deg."
    )


def _column_name(typed: str) -> str:
    """`Target X (mm)` is `target_x_mm`."""
    return "_".join(re.findall(r"[^\W_]+", typed.lower()))


@dataclass(frozen=True)
class _Columns:
    count: int
    positions: dict[str, int]
    """Of the columns that are read."""
    gaze: Names
    head: Names
    """Two angles, then the roll if there is one."""
    box: Names
    needs_gaze: bool

    @classmethod
    def of(cls, place: str, header: list[str], needs_gaze: bool) -> Self:
        names = list(map(_column_name, header))
        if "image" not in names:
            names[names.index("video")] = "image"
        gaze = _choose(place, names, "gaze label", GAZE_LABELS)
        head = _choose(place, names, "head pose", EULER + TILT_PAN)
        if not gaze and (needs_gaze or not head):
            others = "" if needs_gaze else f" Or give a head pose: {_listed(EULER + TILT_PAN)}."
            raise GazekitError(
                f"{place}: the header has no gaze label among {_shown(names)}. Give one of "
                f"these, with its unit: {_listed(GAZE_LABELS)}.{others}"
            )
        if head:
            head += _choose(place, names, "head roll", HEAD_ROLLS)
        box = _choose(place, names, "face box", (BOX_PX,))
        used = [name for name in (*TEXTS, "normalized", *gaze, *head, *box) if name in names]
        for name in used:
            if names.count(name) > 1:
                raise GazekitError(f"{place}: two columns are named {name}. Remove one.")
        while not names[-1]:
            names.pop()
        used += [name for name in MOMENTS if names.count(name) == 1]
        positions = {name: names.index(name) for name in used}
        return cls(len(names), positions, gaze, head, box, needs_gaze)

    @property
    def lengths(self) -> Names:
        return self.box if self.gaze in (ANGLES_DEG, ANGLES_RAD) else self.gaze + self.box

    def named(self, place: str, line: list[str]) -> dict[str, str]:
        if any(line[self.count :]):
            raise GazekitError(
                f"{place}: {len(line)} cells where the header has {self.count}. Put quotes "
                "around any cell that holds the separator, such as a number with a decimal comma."
            )
        cells = {name: line[i] if i < len(line) else "" for name, i in self.positions.items()}
        for name, cell in cells.items():
            if len(cell) > MAX_CELL_CHARACTERS:
                raise GazekitError(
                    f"{place}: {name} is above the limit of {MAX_CELL_CHARACTERS:,} characters. "
                    "Check its quotation marks."
                )
        return cells


def _choose(place: str, names: list[str], what: str, kinds: tuple[Names, ...]) -> Names:
    """The one of `kinds` whose columns are all there, or () if the header has no part of any."""
    present = set(names)
    whole = [kind for kind in kinds if present.issuperset(kind)]
    if len(whole) > 1:
        raise GazekitError(
            f"{place}: the header has more than one {what}. Keep one of these: {_listed(whole)}."
        )
    if not whole and (begun := [kind for kind in kinds if present.intersection(kind)]):
        raise GazekitError(
            f"{place}: the header has only part of a {what} among {_shown(names)}. Give all of "
            f"{_listed(begun)}, or rename the column."
        )
    return whole[0] if whole else ()


def _listed(kinds: Iterable[Names]) -> str:
    return "; ".join(map(", ".join, kinds))


def _shown(names: list[str]) -> str:
    return shortlist((name[:40] for name in names if name), 12)


class _DecimalMarkCheck:
    """1,234 may be a thousand or one. The other lengths must show which mark is the decimal."""

    def __init__(self) -> None:
        self._marks: set[str] = set()
        self._first_ambiguous: dict[str, tuple[str, str]] = {}

    def add(self, place: str, cells: Iterable[str]) -> None:
        for cell in cells:
            if _MAYBE_THOUSANDS.fullmatch(cell):
                self._first_ambiguous.setdefault(cell[-4], (place, cell))
            else:
                self._marks.update(mark for mark in ".," if mark in cell)

    def refuse_thousands(self, delimiter: str) -> None:
        decimal = self._marks or ({"."} if delimiter == "," else set())
        for mark, (place, cell) in self._first_ambiguous.items():
            if decimal != {mark}:
                raise GazekitError(
                    f"{place}: {cell} could be a decimal or have a thousands separator. Write "
                    f"{cell[:-4]}{cell[-3:]}, or give the decimal a fourth digit: {cell}0."
                )


def _row(place: str, cells: dict[str, str], columns: _Columns) -> LabelRow:
    def filled(names: Names) -> Names:
        return names if any(cells[name] for name in names) else ()

    def numbers(names: Names) -> tuple[float, ...]:
        return tuple(_number(place, name, cells[name]) for name in names)

    texts: dict[str, Any] = {name: cells.get(name, "") for name in TEXTS}
    for name in ("image", "camera", "screen"):
        texts[name] = texts[name].replace("\\", "/").removeprefix("./")
    for name in ("subject", "split", "dataset"):
        texts[name] = fold_name(texts[name])
    if not texts["image"]:
        raise GazekitError(f"{place}: the image is empty. Fill it in, or remove the row.")

    # Of two labels, one may be left empty.
    head = filled(columns.head) if columns.gaze else columns.head
    gaze = filled(columns.gaze) if head and not columns.needs_gaze else columns.gaze
    return LabelRow(
        place,
        gaze,
        numbers(gaze),
        head_rad=(*map(_radians, head, numbers(head)), 0.0)[:3] if head else (),
        head_pans_first=head[:2] in TILT_PAN,
        box_px=_checked_box(place, numbers(filled(columns.box))),
        normalized=_yes_or_no(place, "normalized", cells.get("normalized", "")),
        **texts | (_moment(place, cells) if is_video_name(texts["image"]) else {}),
    )


def _moment(place: str, cells: dict[str, str]) -> dict[str, Any]:
    """The frame's number if there is one, as that is exact, and otherwise its time."""
    if cell := cells.get("frame"):
        if not re.fullmatch(r"[0-9]{1,9}([.,]0{1,2})?", cell):
            raise GazekitError(f"{place}: frame is {cell[:40]!r}. Write a whole number from 0.")
        return {"frame": int(float(cell.replace(",", ".")))}
    if cell := cells.get("time_s"):
        return {"time_s": _number(place, "time_s", cell)}
    raise GazekitError(
        f"{place}: {cells['image']} is a video. Say which frame is meant, in one column named "
        "frame (from 0) or time_s."
    )


def _number(place: str, column: str, cell: str) -> float:
    text = cell.replace("\N{MINUS SIGN}", "-")
    limit = _LIMITS.get(column) or _LIMITS.get(column.rpartition("_")[2], MAX_MAGNITUDE)
    if _NUMBER.fullmatch(text) and abs(number := float(text.replace(",", "."))) <= limit:
        return number
    raise GazekitError(
        f"{place}: {column} is {cell[:40]!r}. Write a plain number from -{limit:.7g} to "
        f"{limit:.7g}, with no unit or thousands separator, or remove the row."
    )


def _radians(column: str, angle: float) -> float:
    return math.radians(angle) if column.endswith("_deg") else angle


def _checked_box(place: str, box_px: tuple[float, ...]) -> tuple[float, ...]:
    if box_px and min(box_px[2] - box_px[0], box_px[3] - box_px[1]) < MIN_BOX_PX:
        raise GazekitError(
            f"{place}: the box is {box_px[2] - box_px[0]:g} by {box_px[3] - box_px[1]:g} pixels. "
            "Give its left, top, right and bottom edges in pixels, not a size or fractions."
        )
    return box_px


def _yes_or_no(place: str, column: str, cell: str) -> bool:
    if cell.lower() not in _YES_NO:
        raise GazekitError(f"{place}: {column} is {cell[:40]!r}. Write yes or no.")
    return _YES_NO[cell.lower()]
