"""What an output folder holds: to resume, to rebuild only what changed, and to lose nothing.

The journal is separate from the manifest because it depends on the raw files' modification times.
"""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from ..common.errors import GazekitError
from ..common.files import write_atomically, writing
from ..common.serialization import digest, parse, require_same, to_json
from ..shards.local import candidate_paths, find_intact
from ..shards.manifest import (
    JOURNAL_NAME,
    MANIFEST_NAME,
    Dataset,
    Shard,
    ShardSettings,
    label_bit,
    read_manifest,
)
from ..shards.sample import read_key
from ..sources.base import Skip

_GIVEN_LABELS = label_bit("gaze") | label_bit("head_rotation")


@dataclass(frozen=True)
class Outcome:
    """The result of one shard's job."""

    name: str
    inputs: str
    """A hash of its entries, its raw files' stamps and the library versions."""
    shard: Shard | None
    """None if every entry was skipped."""
    skips: tuple[Skip, ...]


@dataclass(frozen=True)
class JournalHeader:
    dataset: Dataset
    settings: ShardSettings
    files: tuple[str, ...]
    """The shards that gazekit may have written here, and so may delete."""


class Journal:
    """A header and then one outcome per line, each with its checksum. A partial line is ignored.

    Until a command succeeds, a name keeps all its outcomes, the oldest first.
    """

    def __init__(self, folder: Path, dataset: Dataset, settings: ShardSettings) -> None:
        """Read what is there, refusing a folder that was started with other settings."""
        self._path = folder / JOURNAL_NAME
        self._dataset, self._settings = dataset, settings
        self.outcomes: list[Outcome] = []
        self.files: set[str] = set()
        self.manifest = read_manifest(folder) if (folder / MANIFEST_NAME).exists() else None
        if earlier := self._read():
            began = _options(earlier.dataset, earlier.settings)
            require_same(folder, began, _options(dataset, settings))
            self.files = {*earlier.files, *(o.name for o in self.outcomes if o.shard)}

    def current_shards(self) -> tuple[Shard, ...]:
        """The folder's shards: the manifest's, or else the first that each name had."""
        if self.manifest:
            return self.manifest.shards
        return tuple({o.name: o.shard for o in reversed(self.outcomes) if o.shard}.values())[::-1]

    def rewrite(self, files: Iterable[str], outcomes: Iterable[Outcome]) -> None:
        """Replace the journal with one that lists only `files` and `outcomes`."""
        self.files, self.outcomes = set(files), list(outcomes)
        header = JournalHeader(self._dataset, self._settings, tuple(sorted(self.files)))
        write_atomically(self._path, "".join(map(_format_line, [header, *self.outcomes])))

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(_format_line(outcome))

    def _read(self) -> JournalHeader | None:
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        for line in lines[1:]:
            with contextlib.suppress(ValueError, RecursionError):
                self.outcomes.append(parse(Outcome, _parse_line(line)))
        if manifest := self.manifest:
            # The journal must know these too, in case the manifest is lost.
            known = {outcome.shard for outcome in self.outcomes}
            self.outcomes[:0] = [
                Outcome(s.name, "", s, ()) for s in self.current_shards() if s not in known
            ]
            return JournalHeader(manifest.dataset, manifest.settings, ())
        try:
            return parse(JournalHeader, _parse_line(lines[0])) if lines else None
        except (ValueError, RecursionError):
            raise GazekitError(f"{self._path} is damaged. Name a new output folder.") from None


def _options(dataset: Dataset, settings: ShardSettings) -> dict[str, object]:
    choices = {"dataset": dataset.name, "seed": dataset.rendering_seed} | vars(settings)
    if dataset.already_cut:  # Then it describes the download, and is not an option.
        del choices["evaluation_lists"]
    return choices


def _format_line(record: object) -> str:
    return f"{digest(record)} {to_json(record)}\n"


def _parse_line(line: bytes) -> object:
    checksum, _, text = line.decode().partition(" ")
    record = json.loads(text)
    if digest(record) != checksum:
        raise ValueError("the line does not match its checksum")
    return record


class SampleId(NamedTuple):
    key: str | None
    """None if its shard is damaged or missing."""
    raw_hash: int | None
    subject: str
    labels: int
    """A bit for each optional label that it has."""


def lost_samples(folder: Path, old: Sequence[Shard], new: Sequence[Shard]) -> list[SampleId]:
    """The samples of `old` that have no match in `new`. A new sample matches at most one.

    A match has the same key or the same raw image (which may be renamed), and every label. If a
    sample's key cannot be read, any added sample of its subject is a match.
    """
    unchanged = {shard.sha256 for shard in new}
    replaced = [(s, find_intact(folder, s)) for s in old if s.sha256 not in unchanged]
    if not replaced:
        return []
    new_files = [(s, next(filter(Path.exists, candidate_paths(folder, s)))) for s in new]
    successors = _successors(old, _sample_ids(replaced), _sample_ids(new_files))
    gone = [sample for sample in _sample_ids(replaced) if sample.key not in successors]
    if not gone:
        return []

    old_keys, earlier = {s.key for s in _sample_ids(replaced)}, {shard.sha256 for shard in old}
    rebuilt = [(shard, path) for shard, path in new_files if shard.sha256 not in earlier]
    added = [sample for sample in _sample_ids(rebuilt) if sample.key not in old_keys]
    by_image = attrgetter("raw_hash", "labels")
    gone, added = _unpaired(gone, added, by_image), _unpaired(added, gone, by_image)
    unread = [sample for sample in gone if sample.key is None]
    return [s for s in gone if s.key is not None] + _unpaired(unread, added, attrgetter("subject"))


def _successors(
    shards: Sequence[Shard], old: Iterable[SampleId], new: Iterable[SampleId]
) -> set[str | None]:
    """The keys of the old samples that a new one of the same key replaces.

    Two tables may well use the same file names. So another image counts as an edit only if its
    subject stays the same, and keeps at least half of their images.
    """
    by_key = {sample.key: sample for sample in new}
    kept: set[str | None] = set()
    edited: dict[str, list[str | None]] = defaultdict(list)
    for sample in old:
        successor = by_key.get(sample.key)
        if successor is None or sample.labels & ~successor.labels & _GIVEN_LABELS:
            continue
        if sample.raw_hash == successor.raw_hash:
            kept.add(sample.key)
        elif sample.subject == successor.subject:
            # Version 0.1.0 stored no hash, so nothing says that the image is another.
            (kept.add if sample.raw_hash is None else edited[sample.subject].append)(sample.key)
    counts: Counter[str] = Counter()
    for group in (group for shard in shards for group in shard.groups):
        counts[group.subject] += group.samples
    return kept.union(*(keys for name, keys in edited.items() if 2 * len(keys) <= counts[name] + 1))


def _sample_ids(files: Iterable[tuple[Shard, Path | None]]) -> Iterator[SampleId]:
    for shard, path in files:
        rows = shard.rows
        unknown: list[None] = [None] * len(rows)
        keys = _keys(path, [0, *rows["end"][:-1].tolist()]) if path else unknown
        hashes = shard.hash_rows[:, 0].tolist() or unknown
        subjects = [shard.groups[number].subject for number in rows["group"].tolist()]
        yield from map(SampleId, keys, hashes, subjects, rows["labels"].tolist())


def _keys(path: Path, starts: list[int]) -> list[str]:
    with path.open("rb", buffering=0) as file:
        return [read_key(file, start) for start in starts]


def _unpaired(
    samples: list[SampleId], others: list[SampleId], key: Callable[[SampleId], object]
) -> list[SampleId]:
    """The `samples` that remain after each of `others` is paired with one of the same `key`."""
    spare, left = Counter(map(key, others)), []
    for sample in samples:
        spare[key(sample)] -= 1
        if spare[key(sample)] < 0:
            left.append(sample)
    return left
