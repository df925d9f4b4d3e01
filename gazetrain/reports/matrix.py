"""The cross-dataset table: a row for each way of training, and a column for each test set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from gazedata.faces.builtin import BUILTIN
from gazedata.pages import Table
from gazedata.pages.blocks import Measure

from ..runs.run import failure
from ..tasks import TASKS
from .experiments import Experiment
from .names import row_names, training_data
from .results import Benchmark, ExperimentResult

FAILED_MARK = "†"


@dataclass(frozen=True)
class MatrixRow:
    name: str
    trained_on: str
    errors_deg: tuple[float | None, ...]
    seed_sds_deg: tuple[float | None, ...]


@dataclass(frozen=True)
class Matrix:
    task: str
    columns: tuple[str, ...]
    test_sets: tuple[str, ...]
    """Each column in full."""
    rows: tuple[MatrixRow, ...]
    """The last is the mean baseline."""

    def table(self) -> Table:
        columns = list(map(self._cells, range(len(self.columns))))
        rows = [
            [row.name, row.trained_on, *(c[n] for c in columns)] for n, row in enumerate(self.rows)
        ]
        has_failure = any(cell and cell.mark for column in columns for cell in column)
        has_seeds = any(sd is not None for row in self.rows for sd in row.seed_sds_deg)
        caption = (
            f"The mean {TASKS[self.task].error_name} error in degrees, on each test set's own "
            f"labels{', with the standard deviation over seeds' * has_seeds}. The lowest is bold. "
        )
        caption += (
            f"{FAILED_MARK} FAILED: not clearly better than the mean baseline. " * has_failure
        )
        caption += " ".join(map("{}: {}.".format, self.columns, self.test_sets))
        return Table(["Model", "Trained on", *self.columns], rows, caption)

    def _cells(self, column: int) -> list[Measure | None]:
        *errors_deg, baseline_deg = (row.errors_deg[column] for row in self.rows)
        cells: list[Measure | None] = []
        for row, error_deg in zip(self.rows, errors_deg, strict=False):
            mark = FAILED_MARK * bool(failure(error_deg, baseline_deg, ""))
            is_best = not mark and error_deg == min(filter(None, errors_deg), default=None)
            sd_deg = row.seed_sds_deg[column]
            cells.append(None if error_deg is None else Measure(error_deg, sd_deg, is_best, mark))
        return [*cells, Measure(baseline_deg or 0)]


def make_matrix(
    benchmarks: Sequence[Benchmark],
    groups: Sequence[Sequence[Experiment]],
    builtin_deg: Sequence[float | None],
) -> Matrix:
    """Of one task. `builtin_deg` has the builtin model's error on each benchmark, where known."""
    firsts: list[Experiment] = []
    cells: dict[tuple[int, int], ExperimentResult] = {}
    for column, (benchmark, experiments) in enumerate(zip(benchmarks, groups, strict=True)):
        for result, experiment in zip(benchmark.results, experiments, strict=True):
            free = (row for row in range(len(firsts)) if (row, column) not in cells)
            row = next((r for r in free if _is_same_row(firsts[r], experiment)), len(firsts))
            firsts += [experiment] * (row == len(firsts))
            cells[row, column] = result
    rows, none = [], (None,) * len(benchmarks)
    for row, (name, first) in enumerate(zip(row_names(firsts), firsts, strict=True)):
        own = [cells.get((row, column)) for column in range(len(benchmarks))]
        errors_deg = tuple(result.mean_error_deg if result else None for result in own)
        sds_deg = tuple(result.seed_sd_deg if result else None for result in own)
        rows.append(MatrixRow(name, training_data(first), errors_deg, sds_deg))
    if any(builtin_deg):
        rows.append(MatrixRow(BUILTIN, "rendered faces", tuple(builtin_deg), none))
    baselines_deg = tuple(benchmark.results[0].constant_error_deg for benchmark in benchmarks)
    rows.append(MatrixRow("mean baseline", "", baselines_deg, none))
    test_sets = tuple(f"{b.protocol.title}, {b.protocol.samples:,} samples" for b in benchmarks)
    return Matrix(benchmarks[0].protocol.task, _column_names(groups), test_sets, tuple(rows))


def _is_same_row(one: Experiment, other: Experiment) -> bool:
    first, second = ((each.name, replace(each.run.settings, seed=0)) for each in (one, other))
    return first == second


def _column_names(groups: Sequence[Sequence[Experiment]]) -> tuple[str, ...]:
    """A public dataset's title, and otherwise the name of the shards' folder."""
    names = []
    for first, *_ in groups:
        dataset, location = first.protocol.dataset, first.evaluations[0].scores.shards
        is_vague = dataset.name == "custom" or dataset.rendering_seed is not None
        names.append(PurePosixPath(location.replace("\\", "/")).name if is_vague else str(dataset))
    return tuple(
        f"{name} ({names[:column].count(name) + 1})" if names.count(name) > 1 else name
        for column, name in enumerate(names)
    )
