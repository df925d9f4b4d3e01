"""What `normalize` has finished in a folder, so that it can resume and rebuild only what changed.

It stands apart from the manifest because it depends on the raw files' modification times.
"""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import GazekitError
from ..common.files import write_atomically, writing
from ..common.serialization import digest, parse, require_same, to_json
from ..shards.manifest import JOURNAL_NAME, MANIFEST_NAME, Dataset, Settings, Shard, read_manifest
from ..sources.base import Skip


@dataclass(frozen=True)
class Outcome:
    """What became of the entries of one shard."""

    name: str
    inputs: str
    """A hash of all that went in."""
    shard: Shard | None
    """None if every entry was skipped."""
    skips: tuple[Skip, ...]


@dataclass(frozen=True)
class Header:
    dataset: Dataset
    settings: Settings
    files: tuple[str, ...]
    """The shards that gazekit may have written here, and so may delete."""


class Journal:
    """A header and then one outcome a line, each with its checksum. A torn line is ignored.

    Until a command succeeds, a name keeps all its outcomes, the oldest first.
    """

    def __init__(self, folder: Path, dataset: Dataset, settings: Settings) -> None:
        """Read what is there, refusing a folder that was begun with other settings."""
        self._path = folder / JOURNAL_NAME
        self._dataset, self._settings = dataset, settings
        self.outcomes: list[Outcome] = []
        self.files: set[str] = set()
        self.manifest = read_manifest(folder) if (folder / MANIFEST_NAME).exists() else None
        if earlier := self._read():
            began = _choices(earlier.dataset, earlier.settings)
            require_same(folder, began, _choices(dataset, settings))
            self.files = {*earlier.files, *(o.name for o in self.outcomes if o.shard)}

    def held(self) -> tuple[Shard, ...]:
        """The folder's shards: the manifest's, or else the first that each name had."""
        if self.manifest:
            return self.manifest.shards
        return tuple({o.name: o.shard for o in reversed(self.outcomes) if o.shard}.values())[::-1]

    def rewrite(self, files: Iterable[str], outcomes: Iterable[Outcome]) -> None:
        """Own just `files` from now on, and keep just `outcomes`."""
        self.files, self.outcomes = set(files), list(outcomes)
        header = Header(self._dataset, self._settings, tuple(sorted(self.files)))
        write_atomically(self._path, "".join(map(_line, [header, *self.outcomes])))

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(_line(outcome))

    def _read(self) -> Header | None:
        lines = self._path.read_bytes().splitlines() if self._path.is_file() else []
        for line in lines[1:]:
            with contextlib.suppress(ValueError, RecursionError):
                self.outcomes.append(parse(Outcome, _record(line)))
        if manifest := self.manifest:
            # The journal must know these too, in case the manifest is lost.
            known = {outcome.shard for outcome in self.outcomes}
            self.outcomes[:0] = [Outcome(s.name, "", s, ()) for s in self.held() if s not in known]
            return Header(manifest.dataset, manifest.settings, ())
        try:
            return parse(Header, _record(lines[0])) if lines else None
        except (ValueError, RecursionError):
            raise GazekitError(f"{self._path} is damaged. Name a new output folder.") from None


def _choices(dataset: Dataset, settings: Settings) -> dict[str, object]:
    choices = {"dataset": dataset.name, "seed": dataset.rendering_seed} | vars(settings)
    if dataset.already_cut:  # There it describes the download, and is no option.
        del choices["evaluation_lists"]
    return choices


def _line(record: object) -> str:
    return f"{digest(record)} {to_json(record)}\n"


def _record(line: bytes) -> object:
    checksum, _, text = line.decode().partition(" ")
    record = json.loads(text)
    if digest(record) != checksum:
        raise ValueError("the line does not match its checksum")
    return record
