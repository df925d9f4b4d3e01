"""Counting the samples of shards and measuring their labels, as plain data."""

from dataclasses import dataclass
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray

from ..geometry import FloatArray, angles_deg, head_angles_deg
from ..progress import progress
from ..shards.index import Shards
from ..shards.manifest import OPTIONAL_LABELS, Dataset, Group, ShardSettings, count_samples
from ..sources.base import SplitName
from .label_check import LabelCheck

DIRECTIONS = {"gaze": "gaze", "head": "facing"}
"""The keys' prefixes, and the names that are shown. Elsewhere, head angles are Euler angles."""
ANGLES = ("gaze_pitch", "gaze_yaw", "head_pitch", "head_yaw", "head_roll")
MAX_MEASURED = 200_000
PROGRESS_STEP = 1_000

SampleIndices = NDArray[np.intp]


@dataclass(frozen=True)
class Angles:
    indices: SampleIndices
    """(N,): the samples that were measured."""
    degrees: dict[str, FloatArray]
    """(N,) for each angle that any of them has, with NaN for those that lack it."""


def evenly_spaced(count: int, most: int) -> SampleIndices:
    """Up to `most` indices, evenly spaced over `count`."""
    taken = min(count, most)
    return (2 * np.arange(taken) + 1) * count // (2 * taken)


def measure_angles(shards: Shards) -> Angles:
    """The angles of all samples or, above `MAX_MEASURED`, of an evenly spaced subsample."""
    indices = evenly_spaced(len(shards), MAX_MEASURED)
    gazes, heads = np.full((len(indices), 3), np.nan), np.full((len(indices), 3, 3), np.nan)
    with progress("Reading labels", len(indices), "samples") as meter:
        for row, labels in enumerate(sample.labels for sample in shards.read(indices)):
            if labels.gaze is not None:
                gazes[row] = labels.gaze
            if labels.head_rotation is not None:
                heads[row] = labels.head_rotation
            if (row + 1) % PROGRESS_STEP == 0:
                meter.advance(PROGRESS_STEP)
    degrees = dict(
        zip(ANGLES, np.hstack([angles_deg(gazes), head_angles_deg(heads)]).T, strict=True)
    )
    return Angles(indices, {name: a for name, a in degrees.items() if not np.isnan(a).all()})


@dataclass(frozen=True)
class Range:
    min_deg: float
    p5_deg: float
    median_deg: float
    p95_deg: float
    max_deg: float

    @classmethod
    def of(cls, angles_deg: FloatArray) -> Self:
        return cls(*np.nanpercentile(angles_deg, [0, 5, 50, 95, 100]).tolist())


@dataclass(frozen=True)
class SplitCount:
    split: SplitName | None
    samples: int
    subjects: int
    fewest: int
    median: int
    most: int
    """Like `fewest` and `median`, the samples of one subject."""


@dataclass(frozen=True)
class Inspection:
    """`listed`, `filtered` and `damaged` cover the whole folder, and the rest the chosen shards."""

    folder: str
    dataset: Dataset
    rendered: bool
    settings: ShardSettings
    shards: int
    """Each of them matched its hash."""
    shards_in_folder: int
    size_bytes: int
    samples: int
    subjects: int
    labelled: dict[str, int]
    unturned: int
    """Samples that could not have their roll removed, lacking a head pose and an eye line."""
    listed: int
    filtered: dict[str, int]
    damaged: dict[str, int]
    measured: int
    """The samples behind `ranges`: all of them, or an even subsample."""
    ranges: dict[str, Range]
    by_split: tuple[SplitCount, ...]
    by_subject: tuple[Group, ...]
    label_check: LabelCheck


def summarize(shards: Shards, angles: Angles, label_check: LabelCheck) -> Inspection:
    manifest, counts = shards.manifest, count_samples(shards.groups)
    groups = tuple(Group(*key, counts[key]) for key in sorted(counts, key=lambda key: key[0]))
    can_level = shards.with_label("head_rotation") | shards.with_label("eye_centers_px")
    return Inspection(
        folder=str(shards.folder),
        dataset=manifest.dataset,
        rendered=manifest.dataset.rendering_seed is not None,
        settings=manifest.settings,
        shards=len(shards.shards),
        shards_in_folder=len(manifest.shards),
        size_bytes=sum(shard.size_bytes for shard in shards.shards),
        samples=len(shards),
        subjects=len({group.subject for group in groups}),
        labelled={label: int(shards.with_label(label).sum()) for label in OPTIONAL_LABELS},
        unturned=int((~can_level).sum()) if manifest.unrotated else 0,
        listed=manifest.listed,
        filtered=manifest.filtered,
        damaged=manifest.damaged,
        measured=len(angles.indices),
        ranges={name: Range.of(values) for name, values in angles.degrees.items()},
        by_split=_split_counts(groups),
        by_subject=groups,
        label_check=label_check,
    )


def _split_counts(groups: tuple[Group, ...]) -> tuple[SplitCount, ...]:
    return tuple(
        SplitCount(split, sum(sizes), len(sizes), sizes[0], sizes[len(sizes) // 2], sizes[-1])
        for split in (*get_args(SplitName), None)
        if (sizes := sorted(group.samples for group in groups if group.split == split))
    )
