"""The tables of one benchmark, which the page, Markdown, LaTeX and the terminal all show."""

from collections.abc import Mapping, Sequence

from gazedata.pages import Table
from gazedata.pages.blocks import Measure, format_value

from ..tasks import TASKS
from .results import Benchmark, ExperimentResult, Interval

MAX_LISTED_SUBJECTS = 30

TableRow = Mapping[str, object]


def all_tables(benchmark: Benchmark) -> list[Table]:
    makers = (errors, subsets, published, differences, head_ablation, costs, subjects)
    return [table for make in makers for table in make(benchmark)]


def errors(benchmark: Benchmark) -> list[Table]:
    protocol = benchmark.protocol
    has_seeds = any(len(result.seeds) > 1 for result in benchmark.results)
    errors_deg = [result.mean_error_deg for result in benchmark.results]
    best_deg = min(errors_deg) if len(errors_deg) > 1 else None
    rows = [
        {
            "Model": result.name.removesuffix(f", on {result.trained_on}"),
            "Trained on": result.trained_on,
            "Against the baseline": result.failure and "FAILED",
            "Error": Measure(
                result.mean_error_deg, result.seed_sd_deg, result.mean_error_deg == best_deg
            ),
            "95% interval": _span(result.interval_deg),
            "Euler MAE": result.mae_deg,
            **{
                name.title(): result.angle_errors_deg.get(name) for name in ("yaw", "pitch", "roll")
            },
            "Screen, mm": result.screen_error_mm,
            "Seeds": len(result.seeds) if has_seeds else None,
            "Folds": protocol.folds and f"{result.finished_runs} of {result.planned_runs}",
        }
        for result in benchmark.results
    ]
    constant = {"Model": "mean baseline", "Error": benchmark.results[0].constant_error_deg}
    kind = TASKS[protocol.task].error_name
    caption = (
        f"The {kind} {protocol.role} error in degrees: the mean of the "
        f"{'folds' if protocol.leaves_one_out else 'subjects' if protocol.folds else 'samples'}"
        f"{', with a bootstrap interval over subjects' * (protocol.subjects > 1)}."
        f"{' After ± stands the standard deviation over seeds.' * has_seeds}"
    )
    return _table([*rows, constant], caption)


def subsets(benchmark: Benchmark) -> list[Table]:
    rows = [
        {"Model": result.name}
        | {f"{s.name} ({s.samples:,})": s.mean_error_deg for s in result.subsets}
        for result in benchmark.results
        if result.subsets
    ]
    rules = "; ".join(f"{s.name}: {s.definition}" for s in benchmark.results[0].subsets)
    return _table(rows, f"The error in degrees on each subset, with its samples ({rules}).")


def published(benchmark: Benchmark) -> list[Table]:
    measure = "error" if benchmark.protocol.task == "gaze" else "Euler MAE"
    rows = [
        {
            "Method": figure.method,
            f"Published {measure}": figure.error_deg,
            "M parameters": figure.parameters_m,
            "M MACs": figure.multiply_adds_m,
            "Source": figure.source,
        }
        for figure in benchmark.published
    ]
    caption = (
        "Published figures in degrees, none measured with gazekit. Their authors differ in "
        "pretraining and in how they choose the epoch, so this is no ranking."
    )
    return _table(rows, caption)


def differences(benchmark: Benchmark) -> list[Table]:
    count = benchmark.protocol.subjects
    rows = [
        {
            "A": difference.first,
            "B": difference.second,
            "A minus B": difference.difference_deg,
            "95% interval": _span(difference.interval_deg),
            "Subjects favouring A": f"{difference.subjects_where_first_is_lower:,} of {count:,}",
        }
        for difference in benchmark.differences
    ]
    caption = (
        "Differences in degrees, paired by subject. An interval across zero does not tell A from B."
    )
    return _table(rows, caption)


def head_ablation(benchmark: Benchmark) -> list[Table]:
    errors_deg = {result.name: result.mean_error_deg for result in benchmark.results}
    rows = [
        {
            "Model": difference.first,
            "With": errors_deg[difference.first],
            "Without": errors_deg[difference.second],
            "Difference": difference.difference_deg,
            "95% interval": _span(difference.interval_deg),
        }
        for difference in benchmark.differences
        if difference.is_head_ablation
    ]
    return _table(rows, "The error in degrees with and without the head branch, all else equal.")


def costs(benchmark: Benchmark) -> list[Table]:
    rows = [row for result in benchmark.results for row in _cost_rows(result)]
    return _table(rows, "The error in degrees beside the cost of one face.")


def subjects(benchmark: Benchmark) -> list[Table]:
    results = benchmark.results
    if not 1 < benchmark.protocol.subjects <= MAX_LISTED_SUBJECTS:
        return []
    rows = [
        {"Subject": scores[0].name, "Samples": scores[0].samples}
        | {result.name: s.mean_error_deg for result, s in zip(results, scores, strict=True)}
        for scores in zip(*(result.subjects for result in results), strict=True)
    ]
    return _table(rows, "Each subject's error in degrees.")


def _cost_rows(result: ExperimentResult) -> list[TableRow]:
    if (cost := result.cost) is None:
        return []
    whole = {
        "Model": result.name,
        "Error": result.mean_error_deg,
        "Input, px": result.size_px,
        "M parameters": cost.parameters / 1e6,
        "M MACs": round(cost.multiply_adds / 1e6),
    }
    without_trunk = {
        "Model": "… not counting its head trunk",
        "M parameters": cost.parameters_without_head_trunk / 1e6,
        "M MACs": round(cost.multiply_adds_without_head_trunk / 1e6),
    }
    return [whole, without_trunk] if result.has_head_trunk else [whole]


def _table(rows: Sequence[TableRow], caption: str) -> list[Table]:
    """None without rows. The first row names the columns, and an empty column is left out."""
    if not rows:
        return []
    header = [name for name in rows[0] if any(row.get(name) is not None for row in rows)]
    return [Table(header, [[row.get(name) for name in header] for row in rows], caption)]


def _span(interval: Interval | None) -> str | None:
    return None if interval is None else " to ".join(map(format_value, interval))
