"""The figures of one benchmark. An experiment has the same colour in all of them."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from gazedata.geometry import FloatArray
from gazedata.pages import COLORS, Chart
from gazedata.pages.charts import COLUMN_WIDTH_IN

from ..runs.run import Run
from ..tasks import TASKS
from .experiments import Experiment
from .results import Benchmark, ExperimentResult
from .tables import MAX_LISTED_SUBJECTS

MAX_BINS, MIN_BIN_SAMPLES, PANELS_A_ROW = 12, 20, 4
_MAP_ANGLES = ("true_pitch_deg", "true_yaw_deg")
_ERROR, _MARKERS = "Error, degrees", "osD^v"


def by_subject(benchmark: Benchmark) -> list[Chart]:
    results, count = benchmark.results, benchmark.protocol.subjects
    height_in = _height_in(results)

    def draw_bars(figure: Figure) -> None:
        axes, width = figure.subplots(), 0.8 / len(results)
        places = np.array([*range(count), count + 0.4])
        for number, result in enumerate(results):
            heights = [*(score.mean_error_deg for score in result.subjects), result.mean_error_deg]
            shifted = places + (number + 0.5) * width - 0.4
            axes.bar(shifted, heights, width, color=_style(number)["color"])
            _draw_interval(axes, shifted[-1], result, "black")
        names = [*(score.name[:24] for score in results[0].subjects), "Mean"]
        is_crowded = max(map(len, names)) * len(names) > 11 * figure.get_figwidth()
        axes.set_xticks(places, names, rotation=90 if is_crowded else 0)
        axes.set_ylabel(_ERROR)
        axes.xaxis.grid(False)
        _legend(figure, results)

    def draw_ranks(figure: Figure) -> None:
        axes = figure.subplots()
        for number, result in enumerate(results):
            errors_deg = sorted(score.mean_error_deg for score in result.subjects)
            axes.plot(np.linspace(0, 100, count), errors_deg, color=_style(number)["color"])
        axes.set(xlabel="Percentile of the subjects", ylabel=_ERROR, ylim=(0, None))
        _legend(figure, results)

    if count > MAX_LISTED_SUBJECTS:
        caption = "The subjects' errors in rising order; subjects.csv names them."
        return [Chart(draw_ranks, caption, name="error-by-subject", column_height_in=height_in)]
    caption = "Each subject's error, and the mean with its 95% interval."
    return (
        [Chart(draw_bars, caption, name="error-by-subject", column_height_in=height_in)]
        if count > 1
        else []
    )


def by_cost(benchmark: Benchmark) -> list[Chart]:
    results = benchmark.results
    measures = {"multiply_adds": "M MACs a face", "parameters": "M parameters"}

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (field, label) in zip(panels, measures.items(), strict=True):
            for number, result in enumerate(results):
                if result.cost is None:
                    continue
                style, error_deg = _style(number), result.mean_error_deg
                whole = getattr(result.cost, field) / 1e6
                if result.has_head_trunk:
                    part = getattr(result.cost, f"{field}_without_head_trunk") / 1e6
                    hollow = style | {"mfc": "none", "ms": 11, "markevery": [0]}
                    axes.plot([part, whole], [error_deg] * 2, ":", **hollow)
                axes.plot(whole, error_deg, ms=7, **style)
                _draw_interval(axes, whole, result, style["color"])
            axes.set(xlabel=label, xscale="log")
            _widen_log_axis(axes)
        panels[0].set_ylabel(_ERROR)
        _legend(figure, results)

    caption = "Error against cost: the lower left is best."
    if any(result.cost and result.interval_deg for result in results):
        caption += " Bars are 95% intervals."
    if any(result.has_head_trunk for result in results):
        caption += " A hollow mark is the same model with its head trunk not counted."
    chart = Chart(draw, caption, name="error-against-cost", column_height_in=_height_in(results))
    return [chart] if sum(bool(result.cost) for result in results) > 1 else []


def by_angle(benchmark: Benchmark, experiments: Sequence[Experiment]) -> list[Chart]:
    angles = TASKS[benchmark.protocol.task].chart_angles
    known = {k: v for k, v in angles.items() if np.isfinite(experiments[0].predictions[k]).any()}
    bins = min(max(benchmark.protocol.samples // MIN_BIN_SAMPLES, 2), MAX_BINS)

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(known), sharey=True)
        for axes, (column, label) in zip(panels, known.items(), strict=True):
            for number, experiment in enumerate(experiments):
                points = binned(
                    experiment.predictions[column], experiment.predictions["error_deg"], bins
                )
                axes.plot(*points.T, ms=3.5, **_style(number))
            axes.set_xlabel(f"{label}, degrees")
        panels[0].set(ylabel=_ERROR, ylim=(0, 1.08 * max(axes.dataLim.ymax for axes in panels)))
        _legend(figure, benchmark.results)

    caption = "Error against the true angles. Each point is the mean of equally many samples."
    return [Chart(draw, caption, (10, 3.2))]


def cumulative(benchmark: Benchmark, experiments: Sequence[Experiment]) -> list[Chart]:
    percents = np.linspace(0, 100, 201)
    curves_deg = [np.percentile(each.predictions["error_deg"], percents) for each in experiments]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for number, curve_deg in enumerate(curves_deg):
            axes.plot(curve_deg, percents, color=_style(number)["color"])
        axes.set(xlabel=_ERROR, ylabel="Samples within it, %", ylim=(0, 100))
        axes.set_xlim(0, max(curve_deg[-3] for curve_deg in curves_deg) + 0.01)
        _legend(figure, benchmark.results)

    caption = "The share of the samples whose error is at most so large."
    height_in = _height_in(benchmark.results)
    return [Chart(draw, caption, (10, 3.2), "cumulative-error", height_in)]


def error_maps(benchmark: Benchmark, experiments: Sequence[Experiment]) -> list[Chart]:
    first, count = experiments[0].predictions, len(experiments)
    cells = int(np.clip(math.sqrt(benchmark.protocol.samples / MIN_BIN_SAMPLES), 3, MAX_BINS))
    edges_deg = [np.histogram_bin_edges(first[name], cells) for name in _MAP_ANGLES]
    maps_deg = []
    for each in (experiment.predictions for experiment in experiments):
        angles_deg = [each[name] for name in _MAP_ANGLES]
        counts, sums = (
            np.histogramdd(angles_deg, edges_deg, weights=w)[0] for w in (None, each["error_deg"])
        )
        maps_deg.append(np.ma.masked_where(counts == 0, sums / counts.clip(min=1)))

    def draw(figure: Figure) -> None:
        panels = _panels(figure, count)
        for axes, map_deg, result in zip(panels, maps_deg, benchmark.results, strict=True):
            most_deg = max(each.max() for each in maps_deg)
            mesh = axes.pcolormesh(*edges_deg[::-1], map_deg, vmin=0, vmax=most_deg, cmap="magma_r")
            axes.set(xlabel="Yaw, degrees", ylabel="Pitch, degrees")
            axes.invert_xaxis()
            axes.grid(False)
            _title(axes, result.name, count)
        figure.colorbar(mesh, ax=panels, label=_ERROR, aspect=30)

    caption = "The mean error in each cell of the true pitch and yaw. Empty cells have no sample."
    size_in = min(4.5 * count, 10), 2.9 * math.ceil(count / PANELS_A_ROW)
    return [Chart(draw, caption, size_in, "error-map", _panels_height_in(count))]


def binned(angles_deg: FloatArray, errors_deg: FloatArray, bins: int) -> FloatArray:
    """Each bin's mean angle and error (bins, 2), leaving out unknown angles."""
    points = np.column_stack([angles_deg, errors_deg])[np.isfinite(angles_deg)]
    ordered = points[np.argsort(points[:, 0], kind="stable")]
    parts = np.array_split(ordered, bins)
    return np.array([part.mean(axis=0) for part in parts if len(part)]).reshape(-1, 2)


def training_curves(groups: Mapping[str, Sequence[Run]]) -> list[Chart]:
    """For each named group of runs, its loss and any validation error by epoch."""
    panels = []
    for number, (name, runs) in enumerate(groups.items()):
        logs = [log for run in runs if (log := run.metrics())]  # Imported runs have none.
        for field, label in (
            ("loss", "Training loss"),
            ("validation_error_deg", "Validation, degrees"),
        ):
            if logs and getattr(logs[0][0], field) is not None:
                curves = [[getattr(epoch, field) for epoch in log] for log in logs]
                panels.append((name, label, curves, _style(number)["color"]))
    columns, rows = min(len(panels), PANELS_A_ROW), math.ceil(len(panels) / PANELS_A_ROW)

    def draw(figure: Figure) -> None:
        places = _panels(figure, len(panels))
        for axes, (name, label, curves, color) in zip(places, panels, strict=True):
            for curve in curves:
                axes.plot(range(1, len(curve) + 1), curve, color=color, alpha=0.3, linewidth=0.7)
            mean = [np.mean(epoch) for epoch in zip(*curves, strict=False)]
            axes.plot(range(1, len(mean) + 1), mean, ".-", color=color, linewidth=1.8)
            axes.set(xlabel="Epoch", ylabel=label, ylim=(0, None))
            _title(axes, name, len(panels))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))

    has_validation = any(label != "Training loss" for _, label, _, _ in panels)
    has_several = any(len(curves) > 1 for _, _, curves, _ in panels)
    caption = (
        f"The training loss{' and the validation error' * has_validation} by epoch."
        + " Thin lines are folds and seeds; the bold one is their mean." * has_several
    )
    size_in, height_in = (min(5 * columns, 10), 2.8 * rows), _panels_height_in(len(panels))
    return [Chart(draw, caption, size_in, "training-curves", height_in)] if panels else []


def _panels(figure: Figure, count: int) -> list[Axes]:
    columns = min(count, 2 if figure.get_figwidth() <= COLUMN_WIDTH_IN else PANELS_A_ROW)
    return [figure.add_subplot(math.ceil(count / columns), columns, n + 1) for n in range(count)]


def _panels_height_in(count: int) -> float:
    return 2.4 if count == 1 else 1.7 * math.ceil(count / 2)


def _title(axes: Axes, name: str, count: int) -> None:
    axes.set_title(textwrap.fill(name, 45 if count == 1 else 22), fontsize="small")


def _height_in(results: Sequence[ExperimentResult]) -> float:
    """Of one panel in a paper's column, below its legend."""
    return 2.1 + 0.13 * sum(math.ceil(len(result.name) / 50) for result in results)


def _style(number: int) -> dict[str, Any]:
    return {"color": COLORS[number % len(COLORS)], "marker": _MARKERS[number % len(_MARKERS)]}


def _legend(figure: Figure, results: Sequence[ExperimentResult]) -> None:
    marks = [Line2D([], [], linestyle="", ms=7, **_style(number)) for number in range(len(results))]
    characters = round(13 * figure.get_figwidth()) + 8
    names = [textwrap.fill(result.name, characters) for result in results]
    columns = max(1, min(len(names), characters // (max(map(len, names)) + 6)))
    figure.legend(marks, names, loc="outside upper left", ncols=columns, handletextpad=0.2)


def _draw_interval(axes: Axes, place: float, result: ExperimentResult, color: str) -> None:
    if result.interval_deg is not None:
        axes.plot([place] * 2, result.interval_deg, "_-", color=color, linewidth=1, ms=5)


def _widen_log_axis(axes: Axes) -> None:
    """Models of nearly one size would leave it without ticks."""
    axes.set_xlim(axes.dataLim.xmin / 1.7, axes.dataLim.xmax * 1.7)
    is_wide = axes.dataLim.xmax > 6 * axes.dataLim.xmin
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_locator(NullLocator())
