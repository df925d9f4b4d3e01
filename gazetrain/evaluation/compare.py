"""Tables and figures across runs: one page, with Markdown, LaTeX, CSV and JSON beside it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import cache_folder, lock_output_dir, write_atomically, write_csv
from gazedata.common.serialization import to_json
from gazedata.faces.builtin import BUILTIN, MIN_PX_PER_MM, builtin_checksum, is_builtin
from gazedata.pages import Chart, Page, write_page
from gazedata.progress import note

from ..config import RuntimeConfig
from ..data.splits import Selection
from ..distributed import Ranks
from ..reports.experiments import Experiment, read_experiments
from ..reports.exports import SHEETS, matrix_sheet, to_latex, to_markdown
from ..reports.matrix import Matrix, make_matrix
from ..reports.pages import comparison_page, unchanged_shards
from ..reports.results import Benchmark, Comparison, summarize
from ..reports.tables import all_tables
from ..runs.builtin import builtin_run, open_model_run
from ..runs.folds import PLAN_NAME
from ..runs.run import FORMAT_VERSION, RunLocation
from ..runs.scores import REPORT_NAME, saved_evaluations
from ..tasks import TASKS
from .evaluate import evaluation_folder, score

JSON_NAME, MARKDOWN_NAME, LATEX_NAME = "comparison.json", "report.md", "tables.tex"
MATRIX_NAME, FIGURES_NAME = "matrix", "figures"
FILE_NAMES = (REPORT_NAME, MARKDOWN_NAME, LATEX_NAME, *SHEETS, JSON_NAME)
_LATEX_HEAD = "% Needs \\usepackage{booktabs}. With graphicx, a wide table is scaled to fit.\n\n"
_FIGURE_FILE = re.compile(
    r"(set-\d+-)?(training-curves|error-by-subject|cumulative-error|error-map|error-against-cost)"
    r"\.(pdf|png)"
)


def compare(
    runs: RunLocation | Sequence[RunLocation],
    out: str | Path,
    *,
    names: Sequence[str] = (),
    builtin: bool = True,
) -> Comparison:
    """Report on cross-validation folders and evaluated runs, into the folder `out`.

    Only results on the very same samples and labels are paired. Several test sets also give a
    matrix, for which the builtin model is scored on each unless `builtin` is false.
    `names` has one for each run's row; an empty one leaves that row to be named by its settings.
    """
    paths, folder = list(map(Path, [runs] if isinstance(runs, RunLocation) else runs)), Path(out)
    if not paths or len(names) not in (0, len(paths)):
        raise UsageError("Name at least one run to compare, and give names for all or for none.")
    if (folder / PLAN_NAME).exists():
        raise GazekitError(f"{folder} holds a cross-validation's own report. Name another --out.")
    paths = [open_model_run(path).folder if is_builtin(path) else path for path in paths]
    # First, so that a wrong run leaves no folder behind.
    groups = read_experiments(paths, dict(zip(paths, names, strict=False)))
    with lock_output_dir(folder, JSON_NAME):
        return _write(groups, folder, builtin, with_figures=True)


def write_comparison(paths: Sequence[Path], folder: Path) -> Comparison:
    """The same without files of the figures, into a folder that the caller has claimed."""
    return _write(read_experiments(paths), folder, builtin=False, with_figures=False)


def _write(
    groups: list[list[Experiment]], folder: Path, builtin: bool, with_figures: bool
) -> Comparison:
    benchmarks = tuple(map(summarize, groups))
    matrices = tuple(_matrices(benchmarks, groups, builtin))
    document = {"format_version": FORMAT_VERSION, "benchmarks": benchmarks, "matrices": matrices}
    # This file marks the folder as ours, so it comes first.
    write_atomically(folder / JSON_NAME, to_json(document, indent=1) + "\n")
    for name, sheet in SHEETS.items():
        write_csv(folder / name, *sheet(benchmarks))
    page = comparison_page(benchmarks, groups, matrices)
    write_atomically(folder / MARKDOWN_NAME, to_markdown(page))
    latex = [to_latex(matrix.table()) for matrix in matrices]
    if matrices or (folder / f"{MATRIX_NAME}.tex").exists():
        write_atomically(folder / f"{MATRIX_NAME}.tex", _LATEX_HEAD + "\n".join(latex))
        write_csv(folder / f"{MATRIX_NAME}.csv", *matrix_sheet(matrices))
    latex += [to_latex(t, b.protocol.title) for b in benchmarks for t in all_tables(b)]
    write_atomically(folder / LATEX_NAME, _LATEX_HEAD + "\n".join(latex))
    write_page(folder / REPORT_NAME, page)
    if with_figures:
        _write_figures(page, folder / FIGURES_NAME, is_numbered=len(benchmarks) > 1)
    return Comparison(folder, benchmarks, matrices)


def _write_figures(page: Page, folder: Path, is_numbered: bool) -> None:
    """Those of an earlier comparison must not pass for this one's."""
    folder.mkdir(exist_ok=True)
    stale, number = {p for p in folder.iterdir() if _FIGURE_FILE.fullmatch(p.name)}, 0
    for section in page.sections:
        charts = [block for block in section.blocks if isinstance(block, Chart) and block.name]
        number += bool(charts)
        for chart in charts:
            for suffix, content in chart.to_files().items():
                path = folder / (f"set-{number}-" * is_numbered + chart.name + suffix)
                write_atomically(path, content)
                stale.discard(path)
    for path in stale:
        path.unlink()


def _matrices(
    benchmarks: Sequence[Benchmark], groups: Sequence[list[Experiment]], builtin: bool
) -> Iterator[Matrix]:
    for task in TASKS:
        own = [n for n, benchmark in enumerate(benchmarks) if benchmark.protocol.task == task]
        if len(own) > 1:
            is_listed = any(e.run.settings.recipe_name == BUILTIN for n in own for e in groups[n])
            is_wanted = builtin and task == "gaze" and not is_listed
            builtin_deg = [_builtin_error_deg(groups[n][0]) if is_wanted else None for n in own]
            yield make_matrix([benchmarks[n] for n in own], [groups[n] for n in own], builtin_deg)


def _builtin_error_deg(experiment: Experiment) -> float | None:
    """On that experiment's samples, if they are still there and large enough. It is cached."""
    scores = experiment.evaluations[0].scores
    if scores.shard_settings.framing.px_per_mm < MIN_PX_PER_MM:
        return None
    try:
        if (shards := unchanged_shards(scores.shards, scores.shards_checksum)) is None:
            raise GazekitError("they have moved or changed.")
        mask = np.isin(np.arange(len(shards)), experiment.predictions["position"])
        selection = Selection(mask, scores.split, "test", [])
        run = builtin_run(cache_folder() / "builtin" / builtin_checksum()[:16])
        place = evaluation_folder(run, shards, selection)
        evaluation = next((each for each in saved_evaluations(run) if each.folder == place), None)
        if evaluation is None:
            note(f"Scoring builtin on {scores.shards}, once. --no-builtin skips that.")
            evaluation, predictions = score(run, shards, selection, RuntimeConfig(), Ranks())
            evaluation.save(predictions)
    except GazekitError as error:
        note(f"builtin is not scored on {scores.shards}: {error}")
        return None
    if experiment.protocol.folds:
        return fmean(subject.mean_error_deg for subject in evaluation.scores.subjects)
    return evaluation.scores.mean_error_deg
