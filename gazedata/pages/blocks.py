"""The blocks that make up a page, and its rendering to HTML. Strings are text, never markup."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Self

from ..common.files import write_atomically, writing
from .charts import Chart
from .gallery import Gallery


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Note:
    """A paragraph that must not be missed, such as a caveat."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Named values as a list or, for a few short ones, as a row of large `headline` figures."""

    values: Mapping[str, object]
    headline: bool = False


class Measure(float):
    """A table's number with its standard deviation, if it has one. The best is shown in bold."""

    deviation: float | None
    is_best: bool
    mark: str

    def __new__(
        cls, mean: float, deviation: float | None = None, is_best: bool = False, mark: str = ""
    ) -> Self:
        measure = super().__new__(cls, mean)
        measure.deviation, measure.is_best, measure.mark = deviation, is_best, mark
        return measure


@dataclass(frozen=True)
class Table:
    """Columns of numbers go to the right. A long table scrolls under its header."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    @property
    def is_numeric(self) -> list[bool]:
        """For each column."""
        columns = range(len(self.header))
        return [any(isinstance(row[column], Real) for row in self.rows) for column in columns]


Block = Paragraph | Note | Facts | Table | Chart | Gallery


@dataclass(frozen=True)
class Section:
    """One with no blocks is left out, and one with no title has no heading."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    title: str
    introduction: str
    sections: Sequence[Section]


def format_value(value: object) -> str:
    """A cell or a fact: integers are grouped, floats get two decimals, and None is blank."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Measure) and value.mark:
        return format_value(Measure(value, value.deviation)) + value.mark
    if isinstance(value, Measure) and value.deviation is not None:
        return f"{value:z.2f} ± {value.deviation:.2f}"
    if isinstance(value, Real):
        return f"{value:z.2f}"
    return "" if value is None else str(value)


def is_best(value: object) -> bool:
    return isinstance(value, Measure) and value.is_best


def render_page(page: Page) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        kind=lambda block: type(block).__name__,
        value=format_value,
        is_best=is_best,
    )
    return environment.get_template("page.html").render(page=page)


def write_page(path: str | Path, page: Page) -> None:
    """Write the page whole or not at all, making its folder if need be."""
    file, html = Path(path), render_page(page)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, html)


def format_table(table: Table, style: str, cell_text: Callable[[object], str]) -> str:
    """In one of `tabulate`'s styles, with numbers to the right."""
    from tabulate import tabulate

    rows = [list(map(cell_text, row)) for row in table.rows]
    aligns = ["right" if is_numeric else "left" for is_numeric in table.is_numeric]
    header = list(map(cell_text, table.header))
    return tabulate(rows, header, style, disable_numparse=True, colalign=aligns if rows else None)
