"""Which of a folder's samples a new set of shards would lose."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..shards.manifest import Shard
from ..shards.sample import read_key
from ..shards.staging import find_whole, places


class Identity(NamedTuple):
    key: str | None
    """None if its shard is damaged or missing."""
    raw_hash: int | None
    subject: str


def lost_samples(folder: Path, old: Sequence[Shard], new: Sequence[Shard]) -> list[Identity]:
    """The samples of `old` that have no successor of their own in `new`.

    A successor has the same key (its image or label may be edited) or the same raw image (which
    may be renamed). For a sample whose key cannot be read, one of the same subject will do.
    """
    unchanged = {shard.sha256 for shard in new}
    replaced = [(s, find_whole(folder, s)) for s in old if s.sha256 not in unchanged]
    if not replaced:
        return []
    if _share_no_image(old, new):  # Two tables may well use the same file names.
        return list(_identities(replaced))
    new_files = [(s, next(filter(Path.exists, places(folder, s)))) for s in new]
    new_keys = {sample.key for sample in _identities(new_files)}
    gone = [sample for sample in _identities(replaced) if sample.key not in new_keys]
    if not gone:
        return []

    old_keys, earlier = {s.key for s in _identities(replaced)}, {shard.sha256 for shard in old}
    rebuilt = [(shard, path) for shard, path in new_files if shard.sha256 not in earlier]
    added = [sample for sample in _identities(rebuilt) if sample.key not in old_keys]
    by_image = attrgetter("raw_hash")
    gone, added = _unpaired(gone, added, by_image), _unpaired(added, gone, by_image)
    unread = [sample for sample in gone if sample.key is None]
    return [s for s in gone if s.key is not None] + _unpaired(unread, added, attrgetter("subject"))


def _share_no_image(old: Sequence[Shard], new: Sequence[Shard]) -> bool:
    if not (new and all(shard.image_hashes for shard in old)):
        return False
    before, after = (np.concatenate([s.hash_rows[:, 0] for s in shards]) for shards in (old, new))
    return not np.isin(before, after).any()


def _identities(files: Iterable[tuple[Shard, Path | None]]) -> Iterator[Identity]:
    for shard, path in files:
        rows = shard.rows
        unknown: list[None] = [None] * len(rows)
        keys = _keys(path, [0, *rows["end"][:-1].tolist()]) if path else unknown
        hashes = shard.hash_rows[:, 0].tolist() or unknown
        subjects = [shard.groups[number].subject for number in rows["group"].tolist()]
        yield from map(Identity, keys, hashes, subjects)


def _keys(path: Path, starts: list[int]) -> list[str]:
    with path.open("rb", buffering=0) as file:
        return [read_key(file, start) for start in starts]


def _unpaired(
    samples: list[Identity], others: list[Identity], trait: Callable[[Identity], object]
) -> list[Identity]:
    """What is left of `samples` once each of `others` has taken one with the same trait."""
    spare, left = Counter(map(trait, others)), []
    for sample in samples:
        spare[trait(sample)] -= 1
        if spare[trait(sample)] < 0:
            left.append(sample)
    return left
