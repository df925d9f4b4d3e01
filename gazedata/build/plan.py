"""Dividing a download's entries into shards."""

import marshal
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self, get_args

import numpy as np

from ..common.errors import GazekitError
from ..sources.base import Entry, Skip, Source, SplitName, make_key

SHARD_ENTRIES = 500
MAX_FRAMES = 2_000_000  # ETH-XGaze has 1,083,492.
_SCALAR_TYPES = {str, bytes, int, float, bool, type(None)}
_SPLITS = (None, *get_args(SplitName))
_STABLE_MARSHAL = 2  # Later versions also record which objects are shared.


@dataclass(frozen=True)
class ShardPlan:
    """One shard's entries, packed: as objects, a million of them would take 400 MB."""

    count: int
    subjects: frozenset[str]
    packed: bytes

    @classmethod
    def of(cls, entries: list[Entry]) -> Self:
        rows = [_to_builtin(tuple(entry), entry.place) for entry in entries]
        packed = zlib.compress(marshal.dumps(rows, _STABLE_MARSHAL), level=1)
        return cls(len(entries), frozenset(entry.subject for entry in entries), packed)

    def entries(self) -> list[Entry]:
        return list(map(Entry._make, marshal.loads(zlib.decompress(self.packed))))


def _to_builtin(value: Any, place: str) -> Any:
    """`value` in types that come back as they were. marshal turns any buffer into plain bytes."""
    kind = type(value)
    if kind in (tuple, list):
        if _SCALAR_TYPES.issuperset(map(type, value)):
            return value
        return kind(
            [item if type(item) in _SCALAR_TYPES else _to_builtin(item, place) for item in value]
        )
    if kind is dict:
        keys, values = _to_builtin([*value], place), _to_builtin([*value.values()], place)
        return dict(zip(keys, values, strict=True))
    if isinstance(value, np.generic) and type(value.item()) in _SCALAR_TYPES:
        return value.item()
    raise GazekitError(
        f"{place}: its entry holds a value of type {kind.__name__}. A source's entries take "
        "numbers, strings, bytes, tuples, lists and dicts: give an array as array.tolist()."
    )


def plan_shards(source: Source) -> tuple[dict[str, ShardPlan], list[Skip]]:
    """Each shard's name and plan, and the frames that the listing alone rules out."""
    shards: dict[str, list[ShardPlan]] = defaultdict(list)
    waiting, skips, keys = defaultdict(list), [], set()
    for count, entry in enumerate(source.entries(), start=1):
        if count > MAX_FRAMES:
            raise GazekitError(
                f"{source.download} lists more than {MAX_FRAMES:,} frames. Normalize it in parts, "
                "each into its own folder, and repeat --shards to train on them all."
            )
        if isinstance(entry, Skip):
            skips.append(entry)
        elif not (isinstance(entry.subject, str) and entry.split in _SPLITS):
            raise GazekitError(
                f"{entry.place}: an entry's subject is a string, and its split is train, val, test "
                f"or None. This one has {entry.subject!r} and {entry.split!r}."
            )
        elif entry.key in keys:
            skips.append(Skip(entry.source, "damaged", "duplicate row", entry.place))
        else:
            keys.add(entry.key)
            waiting[group := make_key(entry.group)].append(entry)
            if len(waiting[group]) == SHARD_ENTRIES:
                shards[group].append(ShardPlan.of(waiting.pop(group)))
    for group, entries in waiting.items():
        shards[group].append(ShardPlan.of(entries))
    plan = {
        f"{group}-{number:06d}.tar": shard
        for group in sorted(shards)
        for number, shard in enumerate(shards[group])
    }
    return plan, skips
