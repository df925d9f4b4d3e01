"""The inspection as a page."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator

from ..geometry import FloatArray
from ..pages import Block, Chart, Facts, Gallery, Note, Page, Paragraph, Portrait, Section
from ..shards.index import Shards
from ..shards.sample import Sample
from .label_check import CheckedLabels
from .label_report import label_blocks
from .summary import DIRECTIONS, Angles, Inspection, evenly_spaced
from .tables import angle_name, count_tables, describe_subsample, facts, range_table

SHEET_FACES = 24
FACES_PER_EXTREME = 3
MAX_LISTED_SUBJECTS = 200
MIN_SPAN_DEG = 0.5
"""An angle that varies less, such as a removed roll, has no extremes worth showing."""

_AXIS_LIMITS_DEG = (15, 30, 45, 60, 90, 120, 180)
_CELLS_DEG = (1, 1.5, 2.5, 3, 5, 7.5, 15)
"""Each divides every limit."""
_SHADES = LinearSegmentedColormap.from_list("samples", ["#c3daf2", "#3f83c9", "#0a1f4d"])


def inspection_page(
    found: Inspection, shards: Shards, angles: Angles, checked: CheckedLabels
) -> Page:
    return Page(
        f"Shards of {found.dataset}",
        "What these shards hold, with the labels drawn on the faces. Before training, check that "
        "arrows follow the eyes and that axes follow the head.",
        [
            Section("", list(_overview(found))),
            Section("Label check", list(label_blocks(checked, shards))),
            Section("Contact sheet", [_contact_sheet(shards, angles)]),
            Section("Distributions", list(_distributions(found, angles))),
            Section("Extremes", list(_extremes(found, shards, angles))),
            Section("Counts", count_tables(found, MAX_LISTED_SUBJECTS)),
        ],
    )


def _overview(found: Inspection) -> Iterator[Block]:
    figures = {
        "Samples": found.samples,
        "Subjects": found.subjects,
        "Filtered frames": sum(found.filtered.values()),
        "Damaged frames": sum(found.damaged.values()),
    }
    yield Facts(figures, headline=True)
    yield Facts({name: text for name, text in facts(found).items() if name not in figures})
    if found.rendered:
        yield Note("These faces are rendered. Errors on them say nothing about real accuracy.")
    else:
        yield Note("This page holds images from the dataset, so its licence covers the page too.")


def _contact_sheet(shards: Shards, angles: Angles) -> Gallery:
    portraits = []
    for row in evenly_spaced(len(angles.indices), SHEET_FACES):
        sample = shards[angles.indices[row]]
        at = {name: a[row] for name, a in angles.degrees.items() if not np.isnan(a[row])}
        lines = [
            f"{name} {_in_words(pitch_deg=at[f'{part}_pitch'], yaw_deg=at[f'{part}_yaw'])}"
            for part, name in DIRECTIONS.items()
            if f"{part}_yaw" in at
        ]
        portraits.append(_portrait(sample, sample.key, *lines))
    return Gallery(portraits, "Evenly spaced samples, by key. Left and right are the image's.")


def _in_words(*, pitch_deg: float, yaw_deg: float) -> str:
    vertical, sideways = "down" if pitch_deg < 0 else "up", "right" if yaw_deg < 0 else "left"
    return f"{abs(pitch_deg):.0f}° {vertical}, {abs(yaw_deg):.0f}° {sideways}"


def _distributions(found: Inspection, angles: Angles) -> Iterator[Block]:
    if found.ranges:
        yield direction_maps(angles)
        yield range_table(found)
    if "head_roll" in found.ranges:
        yield Paragraph(
            "Facing pitch and yaw give the direction of the nose, as for a gaze. Facing roll is "
            "the clockwise rotation about that direction. They are not the head's Euler angles."
        )


def _extremes(found: Inspection, shards: Shards, angles: Angles) -> Iterator[Block]:
    portraits = []
    for name, values_deg in angles.degrees.items():
        rows = np.argsort(values_deg)[: np.count_nonzero(~np.isnan(values_deg))]  # NaN sorts last.
        if np.ptp(values_deg[rows]) < MIN_SPAN_DEG:
            continue
        if len(rows) > 2 * FACES_PER_EXTREME:
            rows = np.r_[rows[:FACES_PER_EXTREME], rows[-FACES_PER_EXTREME:]]
        for row in rows:
            sample = shards[angles.indices[row]]
            title = f"{angle_name(name)} {values_deg[row]:+z.1f}°"
            portraits.append(_portrait(sample, title, sample.key))
    if portraits:
        caption = f"The lowest and highest of each angle, over {describe_subsample(found)}."
        yield Gallery(portraits, caption)


def _portrait(sample: Sample, *caption: str) -> Portrait:
    labels = sample.labels
    gazes = {} if labels.gaze is None else {"gaze": labels.gaze}
    return Portrait(
        sample.jpeg, "\n".join(caption), gazes, labels.head_rotation, labels.eye_centers_px
    )


def direction_maps(angles: Angles) -> Chart:
    caption = "The number of samples in each cell. Up and left on a map are up and left in a crop."
    return Chart(partial(_draw, angles), caption, size_in=(11, 4.4))


def _draw(angles: Angles, figure: Figure) -> None:
    parts = [part for part in DIRECTIONS if f"{part}_yaw" in angles.degrees]
    pitches_deg = np.array([angles.degrees[f"{part}_pitch"] for part in parts])
    yaws_deg = np.array([angles.degrees[f"{part}_yaw"] for part in parts])
    edges_deg = _cell_edges_deg(pitches_deg, yaws_deg)  # Shared, so that the maps compare.
    panels = figure.subplots(1, len(parts), squeeze=False)[0]
    for axes, part, pitch_deg, yaw_deg in zip(panels, parts, pitches_deg, yaws_deg, strict=True):
        _draw_map(axes, np.histogram2d(pitch_deg, yaw_deg, edges_deg)[0], *edges_deg)
        axes.set_title(f"{DIRECTIONS[part].capitalize()} direction")


def _cell_edges_deg(pitches_deg: FloatArray, yaws_deg: FloatArray) -> list[FloatArray]:
    high_deg = _axis_limit_deg(pitches_deg)
    wide_deg = max(_axis_limit_deg(yaws_deg), high_deg)
    # Few samples get large cells, so that the counts still show a shape.
    wanted_deg = 2 * wide_deg / np.clip(1.5 * np.sqrt(yaws_deg.shape[1]), 24, 72)
    cell_deg = min(_CELLS_DEG, key=lambda size: abs(size - wanted_deg))
    return [np.linspace(-r, r, round(2 * r / cell_deg) + 1) for r in (high_deg, wide_deg)]


def _axis_limit_deg(angles_deg: FloatArray) -> int:
    return next(limit for limit in _AXIS_LIMITS_DEG if limit >= np.nanmax(np.abs(angles_deg)))


def _draw_map(axes: Axes, counts: FloatArray, pitch_deg: FloatArray, yaw_deg: FloatArray) -> None:
    """`counts` lie between the edges `pitch_deg` and `yaw_deg`."""
    filled, norm = np.ma.masked_equal(counts, 0), PowerNorm(0.6, 1, max(counts.max(), 2))
    cells = axes.pcolormesh(yaw_deg, pitch_deg, filled, cmap=_SHADES, norm=norm, rasterized=True)
    bar = axes.inset_axes((1.03, 0, 0.025, 1))
    axes.figure.colorbar(cells, bar, ticks=MaxNLocator(5, integer=True))
    axes.set(xlabel="yaw, degrees (positive is left)", ylabel="pitch, degrees (positive is up)")
    axes.set(aspect="equal", anchor="W")
    axes.invert_xaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MultipleLocator(15 * np.ceil(yaw_deg[-1] / 60)))
