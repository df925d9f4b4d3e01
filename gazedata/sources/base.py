"""The interface of a raw format: it lists entries, and loads a frame or a crop for each."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from ..camera import Framing
from ..common.errors import shortlist
from ..images import Image, Jpeg, Photo
from ..normalize import Face, Labels
from ..screen import Screen
from .download import BadFile, RawStore

Preset = Literal["normalized", "benchmark"]
SplitName = Literal["train", "val", "test"]

ABSENT_SUBJECT = "its folder is not in this download"
MAX_MAGNITUDE = 1e9
MAX_NAMED = 30
MAX_KEY_LENGTH = 90  # A plain tar header holds 100 characters.
_UNSAFE_IN_KEY = re.compile(r"[^A-Za-z0-9_-]")


class Entry(NamedTuple):
    """One frame that the dataset lists, not yet opened."""

    key: str
    source: str
    """The image's path below the dataset's folder."""
    subject: str
    group: str
    """Entries of one group share shards, which are named after it."""
    place: str
    """The file and line of its annotation, for messages."""
    annotation: Any = None
    """Built-in values for `Source.load`, and no arrays. A shard is rebuilt when it changes."""
    needs: tuple[str, ...] = ()
    """The files that `Source.load` reads. A shard is rebuilt when they change, too."""
    split: SplitName | None = None
    mirrored: bool = False
    """Whether to flip a `Frame` after it is cropped."""


class Frame(NamedTuple):
    """An image as the camera took it, and the face to crop from it."""

    jpeg: Jpeg | Photo
    face: Face


class Crop(NamedTuple):
    """A square face that the dataset has already normalized. At most, it is resized."""

    image: Jpeg | Photo | Image
    labels: Labels


@dataclass(frozen=True)
class Skip:
    """A frame left out: filtered by the dataset's own rule, or damaged."""

    source: str
    kind: Literal["filtered", "damaged"]
    reason: str
    place: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}" + (f" ({self.detail})" if self.detail else "")


class Filtered(Exception):
    """The dataset's own rule leaves this frame out, for the reason given."""


class GazeSubset(NamedTuple):
    """Test samples that published tables score apart, by their gaze before normalizing."""

    name: str
    max_yaw_deg: float
    definition: str


class Source(ABC):
    """One raw format. It hides the format's quirks, and is sent to the worker processes."""

    title: str
    family: str
    """Sources of one family show the same people under the same names."""
    licence: str
    framings: Mapping[Preset, Framing]
    """The presets that it offers, the default first."""
    task: ClassVar[str] = "gaze"
    """What its labels are for."""
    is_benchmark: ClassVar[bool] = False
    """Whether papers report on it, so that it gets the paper's model and recipe by default."""
    gaze_subsets: ClassVar[tuple[GazeSubset, ...]] = ()
    already_cut = False
    """Whether `load` returns a `Crop`."""
    finds_faces = False
    """Whether `load` uses the face finder."""
    published_folds: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The subjects of each fold, where tables do not leave one person out."""
    preset: Preset = "normalized"
    """The one that is being made."""
    follows_evaluation_lists = False
    root_mark: ClassVar[str]
    """A pattern for `RawStore.find` that matches only in the dataset's own folder."""
    layout: ClassVar[str]
    """What that folder holds, in words."""

    def __init__(self, download: RawStore) -> None:
        self.download = download

    @classmethod
    def is_root(cls, folder: RawStore) -> bool:
        return bool(folder.find(cls.root_mark))

    def screens(self) -> dict[str, Screen]:
        """The screen that each subject looked at, where that is known."""
        return {}

    def unread(self) -> list[str]:
        """The files and folders of the download that may hold data, and that `entries` omits."""
        return []

    def listing_notes(self) -> Iterator[str]:
        """Notes for the user about data that is present but not read, or expected but absent."""
        if unread := self.unread():
            yield (
                f"not read: {shortlist(unread, MAX_NAMED)}. {self.title} has {self.layout}, "
                "each once. Rename or unpack what belongs to it."
            )

    def comparability(self, preset: Preset) -> str | None:
        """How shards of this preset differ from those behind published tables, if they do."""
        if "benchmark" not in self.framings or preset == "benchmark":
            return None
        return (
            f"Published tables do not use the {preset} preset. To compare with them, normalize "
            "into another folder with --preset benchmark."
        )

    @abstractmethod
    def entries(self) -> Iterator[Entry | Skip]:
        """Every listed frame, in a fixed order."""

    @abstractmethod
    def load(self, entry: Entry) -> Frame | Crop:
        """Read one entry. May raise `Filtered` or `BadFile`."""


def require_finite(place: str, *arrays: Any) -> None:
    """Refuse numbers that are not finite, or large enough to overflow later. None is ignored."""
    numbers = np.concatenate([values for values in arrays if values is not None], axis=None)
    if not np.abs(numbers).max() < MAX_MAGNITUDE:
        raise BadFile("non-finite number", place)


def make_key(name: str) -> str:
    """A sample key: free of dots and spaces, and short enough for a plain tar header."""
    key = _UNSAFE_IN_KEY.sub("_", name)
    if len(key) <= MAX_KEY_LENGTH and name.isascii():
        return key
    tail = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
    return f"{key[: MAX_KEY_LENGTH - len(tail) - 1]}_{tail}"
