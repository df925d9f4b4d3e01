"""A comparison as CSV, Markdown and LaTeX, in which no text can pass for markup."""

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import fields

from gazedata.pages import Block, Facts, Note, Page, Paragraph, Table
from gazedata.pages.blocks import format_table, format_value, is_best

from ..models.cost import Cost
from .matrix import Matrix
from .results import Benchmark

Sheet = tuple[list[str], list[list[object]]]

_BENCHMARK = ["benchmark", "samples_checksum"]
_INTERVAL, _NO_INTERVAL = ["interval_low_deg", "interval_high_deg"], (None, None)


def _results(benchmarks: Sequence[Benchmark]) -> Sheet:
    plain = ["mean_error_deg", "constant_error_deg", "mae_deg", "seed_sd_deg"]
    plain += ["finished_runs", "planned_runs", "size_px"]
    costs = [field.name for field in fields(Cost)]
    header = [*_BENCHMARK, "name", "subjects", "samples", "seeds", *plain, *_INTERVAL, *costs]
    header += ["failure", "trained_on", "screen_error_mm"]
    return header, [
        [
            *_named(b),
            *(result.name, b.protocol.subjects, b.protocol.samples, len(result.seeds)),
            *(getattr(result, name) for name in plain),
            *(result.interval_deg or _NO_INTERVAL),
            *(getattr(result.cost, name, None) for name in costs),
            *(result.failure, result.trained_on, result.screen_error_mm),
        ]
        for b in benchmarks
        for result in b.results
    ]


def _subjects(benchmarks: Sequence[Benchmark]) -> Sheet:
    return [*_BENCHMARK, "name", "subject", "samples", "mean_error_deg"], [
        [*_named(b), result.name, score.name, score.samples, score.mean_error_deg]
        for b in benchmarks
        for result in b.results
        for score in result.subjects
    ]


def _differences(benchmarks: Sequence[Benchmark]) -> Sheet:
    plain = ["first", "second", "difference_deg", "subjects_where_first_is_lower"]
    return [*_BENCHMARK, *plain, *_INTERVAL], [
        [*_named(b), *(getattr(d, name) for name in plain), *(d.interval_deg or _NO_INTERVAL)]
        for b in benchmarks
        for d in b.differences
    ]


def matrix_sheet(matrices: Sequence[Matrix]) -> Sheet:
    return ["name", "trained_on", "test_set", "mean_error_deg", "seed_sd_deg"], [
        [row.name, row.trained_on, *cell]
        for matrix in matrices
        for row in matrix.rows
        for cell in zip(matrix.columns, row.errors_deg, row.seed_sds_deg, strict=True)
    ]


def _named(benchmark: Benchmark) -> tuple[str, str]:
    return benchmark.protocol.title, benchmark.protocol.samples_checksum


SHEETS = {"results.csv": _results, "subjects.csv": _subjects, "differences.csv": _differences}


WRAPPED_FROM_CHARACTERS, WRAPPED_HEADING_CHARACTERS = 24, 14
# tabulate's own escaping misses brackets, which LaTeX takes for options after a row's end.
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "…": r"\dots{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
    }
    | {
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    }
)

_LATEX_FLOAT = r"""\begin{table*}
\centering\small
\caption{%s}
\sbox0{\begin{tabular}{%s}
\toprule
%s
\midrule
%s
\bottomrule
\end{tabular}}
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\usebox0
\end{table*}
"""


def to_markdown(page: Page) -> str:
    """Without the charts and the faces."""
    parts = [f"# {_markdown(page.title)}", _markdown(page.introduction)]
    for section in page.sections:
        if blocks := list(filter(None, map(_markdown_block, section.blocks))):
            parts += [f"## {_markdown(section.title)}", *blocks] if section.title else blocks
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    match block:
        case Paragraph(text):
            return _markdown(text)
        case Note(text):
            return f"> **Note.** {_markdown(text)}"
        case Facts(values):
            return "\n".join(f"- **{_markdown(k)}:** {_markdown(v)}" for k, v in values.items())
        case Table(caption=caption):
            return f"{_markdown(caption)}\n\n{format_table(block, 'pipe', _markdown)}"
    return ""


def _markdown(value: object) -> str:
    text = re.sub(r"[\\`*_\[\]|#~$]", r"\\\g<0>", html.escape(_one_line(value), quote=False))
    return f"**{text}**" if is_best(value) else text


def to_latex(table: Table, subject: str = "") -> str:
    """A float for booktabs. It will be pasted alone, so its caption names its `subject`."""
    _, *rows = format_table(table, "latex_raw", _latex).splitlines()[2:-2]
    header = " & ".join(map(_latex_heading, table.header, table.is_numeric)) + r" \\"
    columns = "".join(map(_latex_column, zip(*table.rows, strict=True), table.is_numeric))
    caption = _latex(table.caption) + f" Data: {_latex(subject)}." * bool(subject)
    return _LATEX_FLOAT % (caption, columns, header, "\n".join(rows[1:]))


def _latex_heading(text: str, is_numeric: bool) -> str:
    if len(text) < WRAPPED_HEADING_CHARACTERS:
        return _latex(text)
    return rf"\parbox[b]{{5.5em}}{{\ragged{'left' if is_numeric else 'right'} {_latex(text)}}}"


def _latex_column(cells: Sequence[object], is_numeric: bool) -> str:
    is_long = any(len(_one_line(cell)) >= WRAPPED_FROM_CHARACTERS for cell in cells)
    return "r" if is_numeric else "p{11em}" if is_long else "l"


def _latex(value: object) -> str:
    text = re.sub(r"(?<!\S)-(?=\d)", "$-$", _one_line(value).translate(_LATEX))
    return rf"\textbf{{{text}}}" if is_best(value) else text


def _one_line(value: object) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in format_value(value))
