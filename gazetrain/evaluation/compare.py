"""Tables and figures across runs: one page, with Markdown, LaTeX, CSV and JSON beside it."""

from collections.abc import Sequence
from pathlib import Path

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import lock_output_dir, write_atomically, write_csv
from gazedata.common.serialization import to_json
from gazedata.pages import write_page

from ..reports.experiments import Experiment, read_experiments
from ..reports.exports import SHEETS, to_latex, to_markdown
from ..reports.pages import comparison_page
from ..reports.results import Comparison, summarize
from ..reports.tables import all_tables
from ..runs.folds import PLAN_NAME
from ..runs.run import FORMAT_VERSION, RunLocation
from ..runs.scores import REPORT_NAME

JSON_NAME, MARKDOWN_NAME, LATEX_NAME = "comparison.json", "report.md", "tables.tex"
FILE_NAMES = (REPORT_NAME, MARKDOWN_NAME, LATEX_NAME, *SHEETS, JSON_NAME)


def compare(runs: RunLocation | Sequence[RunLocation], out: str | Path) -> Comparison:
    """Report on cross-validation folders and evaluated runs, into the folder `out`.

    Only results on the very same samples and labels share a table, or are paired.
    """
    paths, folder = [runs] if isinstance(runs, RunLocation) else runs, Path(out)
    if not paths:
        raise UsageError("Name at least one run to compare.")
    if (folder / PLAN_NAME).exists():
        raise GazekitError(f"{folder} holds a cross-validation's own report. Name another --out.")
    groups = read_experiments(
        map(Path, paths)
    )  # First, so that a wrong run leaves no folder behind.
    with lock_output_dir(folder, JSON_NAME):
        return _write(groups, folder)


def write_comparison(paths: Sequence[Path], folder: Path) -> Comparison:
    """The same, into a folder that the caller has claimed."""
    return _write(read_experiments(paths), folder)


def _write(groups: list[list[Experiment]], folder: Path) -> Comparison:
    benchmarks = tuple(map(summarize, groups))
    document = {"format_version": FORMAT_VERSION, "benchmarks": benchmarks}
    # This file marks the folder as ours, so it comes first.
    write_atomically(folder / JSON_NAME, to_json(document, indent=1) + "\n")
    for name, sheet in SHEETS.items():
        write_csv(folder / name, *sheet(benchmarks))
    page = comparison_page(benchmarks, groups)
    write_atomically(folder / MARKDOWN_NAME, to_markdown(page))
    latex = (to_latex(t, b.protocol.title) for b in benchmarks for t in all_tables(b))
    write_atomically(folder / LATEX_NAME, "% Needs \\usepackage{booktabs}.\n\n" + "\n".join(latex))
    write_page(folder / REPORT_NAME, page)
    return Comparison(folder, benchmarks)
