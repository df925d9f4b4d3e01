"""Reading any sample of a shard folder directly, through the manifest's offset index."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np
from braceexpand import braceexpand
from numpy.typing import ArrayLike, NDArray

from ..common.errors import GazekitError, UsageError, fold_name, unknown_name
from ..common.serialization import digest
from ..sources.base import SplitName
from .local import LocalFolder
from .manifest import REBUILD, Manifest, Shard, label_bit
from .prefetch import PlacedShard, fetch_all, prefetch
from .remote import RemoteFolder, ShardFolder
from .sample import Sample, content_hash
from .urls import parse_location

Mask = NDArray[np.bool_]

MAX_PATTERN_NAMES = 100_000


class Shards:
    """The samples of one shard folder, or of some of its tar files, as a sequence."""

    def __init__(
        self, folder: ShardFolder, manifest: Manifest, shards: Iterable[Shard], pattern: str = ""
    ) -> None:
        self.location = folder.location(pattern)
        """The path or URL that opens these samples again."""
        self.folder, self.manifest, self.shards = folder, manifest, tuple(shards)
        self.groups = [group for shard in self.shards for group in shard.groups]
        rows = [shard.rows for shard in self.shards]
        self._rows = np.concatenate(rows)
        self._shard_of = np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, rows)))
        first_group = np.cumsum([0, *(len(shard.groups) for shard in self.shards)], dtype=np.int32)
        self._group_of = first_group[self._shard_of] + self._rows["group"]

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Sample]:
        return self.read(np.arange(len(self)))

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        try:
            return Sample.from_tar(self.tar_bytes(index, index))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise GazekitError(
                f"{self.folder}/{self.shards[self._shard_of[index]].name} cannot be read at byte "
                f"{self._start(index)}: {error}. {REBUILD}"
            ) from None

    def tar_bytes(self, first: int, last: int) -> bytes:
        """The part of one shard from the sample `first` through the sample `last`."""
        shard = self.shards[self._shard_of[first]]
        return self.folder.read(shard, self._start(first), int(self._rows["end"][last]))

    def _start(self, index: int) -> int:
        follows = index > 0 and self._shard_of[index - 1] == self._shard_of[index]
        return int(self._rows["end"][index - 1]) if follows else 0

    def read(self, indices: ArrayLike) -> Iterator[Sample]:
        """These samples in this order, for which remote shards are downloaded ahead."""
        order = np.asarray(indices, np.int64)
        with closing(prefetch(self.placed(), self._shard_of[order].tolist())) as ready:
            for index, _ in zip(order.tolist(), ready, strict=True):
                yield self[index]

    @property
    def is_remote(self) -> bool:
        return isinstance(self.folder, RemoteFolder)

    @property
    def fingerprint(self) -> str:
        """A hash of every byte of these samples."""
        return digest([shard.sha256 for shard in self.shards])

    @cached_property
    def image_hashes(self) -> NDArray[np.uint64]:
        """(N, 2): a hash of each sample's raw image, and one of its crop. The two are comparable.

        Shards without stored hashes are read, and give the crop's hash in both columns.
        """
        hashes = np.empty((len(self), 2), np.uint64)
        is_stored = np.array([bool(shard.image_hashes) for shard in self.shards])[self._shard_of]
        if is_stored.any():
            hashes[is_stored] = np.concatenate([shard.hash_rows for shard in self.shards])
        crops = [content_hash(sample.jpeg) for sample in self.read(np.flatnonzero(~is_stored))]
        hashes[~is_stored] = np.array(crops, np.uint64)[:, None]
        return hashes

    @cached_property
    def subject_of(self) -> NDArray[np.object_]:
        """(N,): each sample's subject."""
        return np.array([group.subject for group in self.groups], object)[self._group_of]

    def subject_named(self, typed: str) -> str | None:
        """The folder's subject of that name, or else the only one that differs by letter case."""
        names = self._spellings.get(fold_name(typed), set())
        if typed in names:
            return typed
        return next(iter(names)) if len(names) == 1 else None

    @cached_property
    def _spellings(self) -> dict[str, set[str]]:
        spellings = defaultdict(set)
        for subject, _ in self.manifest.counts():
            spellings[fold_name(subject)].add(subject)
        return spellings

    def of_subjects(self, subjects: str | Iterable[str]) -> Mask:
        """The samples of one subject or several. A name that the folder lacks is an error."""
        names = [subjects] if isinstance(subjects, str) else list(subjects)
        for name in names:
            if self.subject_named(str(name)) is None:
                known = sorted({subject for subject, _ in self.manifest.counts()})
                raise unknown_name("subject", str(name), known)
        return self.among_subjects(map(str, names))

    def among_subjects(self, names: str | Iterable[str]) -> Mask:
        """Like `of_subjects`, for names that may be absent."""
        wanted = set(map(self.subject_named, [names] if isinstance(names, str) else names))
        return np.array([group.subject in wanted for group in self.groups])[self._group_of]

    def of_split(self, split: str | None) -> Mask:
        if split is not None and split not in get_args(SplitName):
            raise unknown_name("split", split, get_args(SplitName))
        return np.array([group.split == split for group in self.groups])[self._group_of]

    def with_label(self, label: str) -> Mask:
        return self._rows["labels"] & label_bit(label) != 0

    def subjects(self, mask: Mask | None = None) -> list[str]:
        """The sorted subjects of all samples, or of those in `mask`."""
        groups = self._group_of if mask is None else self._group_of[mask]
        return sorted({self.groups[number].subject for number in np.unique(groups)})

    def placed(self, mask: Mask | None = None) -> list[PlacedShard]:
        """All shards or those that contain these samples, each with its folder."""
        numbers = range(len(self.shards)) if mask is None else np.unique(self._shard_of[mask])
        return [(self.folder, self.shards[number]) for number in numbers]


def fetch_shards(parts: Sequence[Shards], masks: Sequence[Mask] | None = None) -> None:
    """Download in parallel the remote shards that hold these samples, by default all.

    They must fit in the cache. Without this, each is downloaded when it is first read.
    """
    needed = map(Shards.placed, parts, masks) if masks else map(Shards.placed, parts)
    fetch_all([shard for shards in needed for shard in shards])


def open_shards(location: str | Path, *, verify: bool = True, offline: bool = False) -> Shards:
    """Open a folder that `normalize` wrote, or tar files in one by glob or brace pattern.

    `verify` checks every hash of a local folder now. From an https://, http:// or s3:// URL, only
    the manifest is read now, and each shard is always checked before its first use. With
    `offline`, a URL is served from the cache alone.
    """
    place = parse_location(location)
    looks_like_pattern = place.name.endswith(".tar") or bool({*"*?[{"} & {*place.name})
    is_pattern = looks_like_pattern and not (isinstance(place, Path) and place.is_dir())
    place, pattern = (place.parent, place.name) if is_pattern else (place, "")
    folder = LocalFolder(place) if isinstance(place, Path) else RemoteFolder(place, offline)
    manifest = folder.manifest()
    if not manifest.shards:
        raise GazekitError(f"{folder} has no shards. {REBUILD}")
    chosen = _matching(manifest.shards, folder, pattern) if pattern else manifest.shards
    if isinstance(folder, LocalFolder):
        (folder.verify if verify else folder.trust)(chosen)
    return Shards(folder, manifest, chosen, pattern)


def _matching(shards: tuple[Shard, ...], folder: ShardFolder, pattern: str) -> tuple[Shard, ...]:
    if not _max_expansions(pattern) <= MAX_PATTERN_NAMES:
        raise UsageError(
            f"The braces in {folder}/{pattern} stand for more than {MAX_PATTERN_NAMES:,} names. "
            "Narrow them, or use *."
        )
    try:
        globs = dict.fromkeys(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        raise UsageError(f"The braces in {folder}/{pattern} do not pair up.") from None
    names = {shard.name for shard in shards}
    chosen: set[str] = set()
    for glob in globs:
        matches = [glob] if glob in names else fnmatch.filter(names, glob)
        if not matches:
            raise GazekitError(
                f"No shard in {folder} matches {glob}. Their names are like {min(names)}."
            )
        chosen.update(matches)
    return tuple(shard for shard in shards if shard.name in chosen)


def _max_expansions(pattern: str) -> float:
    """An upper bound, because `braceexpand` builds whole ranges before it gives the first name."""
    count = 1.0
    while inner := re.search(r"\{([^{}]*)\}", pattern):
        if ends := re.fullmatch(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(\.\.-?\d+)?", inner[1]):
            first, last = (ord(end) if end.isalpha() else float(end) for end in ends.group(1, 2))
            count *= abs(last - first) + 1
        else:
            count *= inner[1].count(",") + 1
        pattern = pattern[: inner.start()] + pattern[inner.end() :]
    return count
