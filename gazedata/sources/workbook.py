"""The cells of an Excel workbook (.xlsx), as text."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.parsers import expat

from ..common.errors import GazekitError
from ..common.inputs import read_zip

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES = 64 * 1024**2
MAX_CELLS = 3_000_000
MAX_XML_ELEMENTS = 2 * MAX_CELLS
MAX_TEXT_CHARACTERS = 200_000_000
_REFERENCE = re.compile(r"([A-Z]*)(\d*)")


def read_workbook(path: Path) -> dict[str, list[list[str]]]:
    """Each sheet's rows from the first, by the sheet's name. A formula gives its saved value."""
    from python_calamine import CalamineWorkbook

    content = read_zip(path, MAX_UNPACKED_BYTES)
    try:
        _Extent().check(zipfile.ZipFile(content))
        content.seek(0)
        book = CalamineWorkbook.from_filelike(content)
        with warnings.catch_warnings(action="ignore"):  # About merged cells, which we do not use.
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
        return {
            name: list(_texts(sheet.to_python(skip_empty_area=False)))
            for name, sheet in sheets.items()
        }
    except Exception as error:  # The zip, XML and workbook readers have no common error type.
        raise GazekitError(f"Cannot read {path}: {error}. Save the table as a CSV file.") from None


def _texts(rows: list[list]) -> Iterator[list[str]]:
    for row in rows:
        # Excel stores every number as a float, and subject 7 is not "7.0".
        yield [repr(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in row]


class _Extent:
    """Bounds calamine's memory beforehand, as it aborts the process when it runs out.

    It fills in every cell up to the furthest one, and copies a shared text into each that uses it.
    """

    def __init__(self) -> None:
        self._elements = self._earlier_cells = self._shared = self._longest = self._length = 0
        self._row = self._column = self._rows = self._columns = 0

    def check(self, archive: zipfile.ZipFile) -> None:
        for member in archive.infolist():
            if member.filename.lower().endswith(".xml"):
                parser = expat.ParserCreate()
                parser.buffer_text = True
                parser.StartElementHandler, parser.CharacterDataHandler = self._start, self._text
                with archive.open(member) as file:
                    parser.ParseFile(file)
                self._earlier_cells += self._rows * self._columns
                self._row = self._rows = self._columns = self._length = 0
        if self._shared * self._longest > MAX_TEXT_CHARACTERS:
            raise ValueError(f"it has {self._shared:,} texts of up to {self._longest:,} characters")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        self._elements += 1
        if tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
        elif tag == "c":
            self._move_to(attributes.get("r", ""))
            self._shared += attributes.get("t") == "s"
            self._length = 0
        elif tag == "si":
            self._length = 0
        elif tag in ("v", "is"):  # A cell that is only formatted has no value, and costs nothing.
            self._rows, self._columns = max(self._rows, self._row), max(self._columns, self._column)
        cells = self._earlier_cells + self._rows * self._columns
        if cells > MAX_CELLS or self._elements > MAX_XML_ELEMENTS:
            raise ValueError(f"its sheets span more than the limit of {MAX_CELLS:,} cells")

    def _move_to(self, reference: str) -> None:
        """To a cell such as AB12, or else to the next one."""
        if not (match := _REFERENCE.fullmatch(reference.upper()[:16])):
            raise ValueError(f"{reference[:16]!r} is not a cell")
        column = 0
        for letter in match[1]:
            column = 26 * column + ord(letter) - ord("A") + 1
        self._row, self._column = int(match[2] or self._row), column or self._column + 1

    def _text(self, text: str) -> None:
        self._length += len(text)
        self._longest = max(self._longest, self._length)
