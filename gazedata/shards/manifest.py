"""`manifest.json`: what a shard folder holds. It is written last, so it also means "finished"."""

import base64
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..camera import Framing
from ..common.errors import GazekitError
from ..common.serialization import load_json
from ..screen import Screen
from ..sources.base import Preset, SplitName

FORMAT_VERSION = 1
MANIFEST_NAME, SKIPPED_NAME, JOURNAL_NAME = "manifest.json", "skipped.csv", ".journal.jsonl"
REBUILD = "Run the `gazekit normalize` command that made it again."
MAX_MANIFEST_BYTES = 128 * 1024**2  # ETH-XGaze's million samples take 35 MB.

OPTIONAL_LABELS = ("gaze", "head_rotation", "eye_centers_px")
INDEX_ROW = np.dtype([("end", "<u4"), ("group", "<u2"), ("labels", "u1")])
"""A sample's end in its tar, its index in `Shard.groups`, and a bit for each optional label."""
HASH_ROW = np.dtype((">u8", 2))
"""The `content_hash` of a sample's raw image, and that of its crop."""


@dataclass(frozen=True)
class Dataset:
    """Where samples came from."""

    name: str
    title: str
    family: str
    licence: str
    rendering_seed: int | None
    """None for real data."""
    already_cut: bool = False
    """Whether the download held normalized faces, which gazekit at most resized."""

    def __str__(self) -> str:
        return self.title if self.rendering_seed is None else f"rendered {self.title}"

    def has_people_of(self, other: "Dataset") -> bool:
        """Whether a subject's name may mean the same person in both.

        The family `custom` may be any `custom/NAME`, but two such names differ.
        """
        one, another = f"{self.family}/", f"{other.family}/"
        related = one.startswith(another) or another.startswith(one)
        return related and self.rendering_seed == other.rendering_seed


@dataclass(frozen=True)
class ShardSettings:
    """The options that determine the shards' bytes, besides the raw files."""

    preset: Preset
    framing: Framing
    evaluation_lists: bool = False


@dataclass(frozen=True)
class Group:
    subject: str
    split: SplitName | None
    samples: int


@dataclass(frozen=True)
class Shard:
    name: str
    size_bytes: int
    sha256: str
    groups: tuple[Group, ...]
    index: str
    """One `INDEX_ROW` per sample, in base64."""
    image_hashes: str = ""
    """One `HASH_ROW` per sample, in base64. gazekit 0.1 wrote none."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+\.tar", self.name):
            raise ValueError(f"{self.name!r} is not a shard's name")
        if not re.fullmatch("[0-9a-f]{64}", self.sha256):  # It names a cached file.
            raise ValueError(f"the hash of {self.name} is not a SHA-256")
        rows = self.rows
        counts = np.bincount(rows["group"], minlength=len(self.groups))
        bounds = np.concatenate([[0], rows["end"], [self.size_bytes]])
        is_ordered = len(rows) and (bounds[:-1] < bounds[1:]).all()
        if not is_ordered or counts.tolist() != [group.samples for group in self.groups]:
            raise ValueError(f"the index of {self.name} does not match its counts and its size")
        if self.image_hashes and len(self.hash_rows) != len(rows):
            raise ValueError(f"the image hashes of {self.name} do not match its counts")

    @property
    def samples(self) -> int:
        return sum(group.samples for group in self.groups)

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.index), INDEX_ROW)

    @property
    def hash_rows(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.image_hashes), HASH_ROW)


@dataclass(frozen=True)
class Manifest:
    dataset: Dataset
    settings: ShardSettings
    versions: dict[str, str]
    listed: int
    kept: int
    filtered: dict[str, int]
    damaged: dict[str, int]
    """Like `filtered`, the number of skipped frames by reason."""
    labelled: dict[str, int]
    """How many kept samples have each optional label."""
    shards: tuple[Shard, ...]
    screens: dict[str, Screen] = field(default_factory=dict)
    """By subject, where the dataset gives them."""

    def __post_init__(self) -> None:
        if len({shard.name for shard in self.shards}) < len(self.shards):
            raise ValueError("a shard is listed twice")
        skipped = sum(self.filtered.values()) + sum(self.damaged.values())
        adds_up = self.counts().total() == self.kept == self.listed - skipped
        if not adds_up or self.labelled.keys() != set(OPTIONAL_LABELS):
            raise ValueError("its counts do not add up")

    @property
    def unrotated(self) -> int:
        """How many samples could not have their roll removed, lacking a head pose and eye line."""
        if self.dataset.already_cut or not self.settings.framing.remove_roll:
            return 0
        return self.kept - max(self.labelled["head_rotation"], self.labelled["eye_centers_px"])

    def counts(self) -> Counter[tuple[str, SplitName | None]]:
        """Samples by subject and split."""
        return count_samples(group for shard in self.shards for group in shard.groups)


def count_samples(groups: Iterable[Group]) -> Counter[tuple[str, SplitName | None]]:
    counts: Counter[tuple[str, SplitName | None]] = Counter()
    for group in groups:
        counts[group.subject, group.split] += group.samples
    return counts


def check_manifest_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MANIFEST_BYTES:
        raise GazekitError(
            f"{path} is above the limit of {MAX_MANIFEST_BYTES >> 20} MiB. "
            "Normalize the dataset in parts, each into its own folder."
        )


def label_bit(label: str) -> int:
    return 1 << OPTIONAL_LABELS.index(label)


def read_manifest(folder: Path) -> Manifest:
    if (path := folder / MANIFEST_NAME).is_file():
        check_manifest_size(path, path.stat().st_size)
        return load_json(Manifest, path, FORMAT_VERSION, f"Delete it. {REBUILD}")
    if (folder / JOURNAL_NAME).exists():
        raise GazekitError(f"{folder} is unfinished: it has no {MANIFEST_NAME}. {REBUILD}")
    raise GazekitError(
        f"{folder} is not a shard folder: it has no {MANIFEST_NAME}. "
        "Make one with `gazekit normalize DATASET RAW OUT`."
    )
