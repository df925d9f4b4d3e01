"""A shard folder on a local disk: finding, verifying and reading its tar files.

During a rebuild, a shard may be under a hidden, staged name that includes its hash (see `writer`),
so readers look under both names.
"""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..common.errors import GazekitError
from ..common.files import sha256_of
from ..common.workers import available_cores, map_ahead
from ..progress import progress
from .manifest import REBUILD, Manifest, Shard, read_manifest

STAGED_PREFIX = ".staged-"

Stamp = tuple[int, ...]


def staged_path(path: Path, sha256: str) -> Path:
    return path.with_name(f"{STAGED_PREFIX}{path.stem}-{sha256[:16]}")


def candidate_paths(folder: Path, shard: Shard) -> tuple[Path, Path]:
    """The shard's staged path, and its final one."""
    return staged_path(folder / shard.name, shard.sha256), folder / shard.name


def find_intact(folder: Path, shard: Shard) -> Path | None:
    paths = candidate_paths(folder, shard)
    return next((path for path in paths if not shard_problem(path, shard)), None)


def shard_problem(path: Path, shard: Shard) -> str | None:
    """How the file differs from the manifest, or None if it does not."""
    if not path.is_file():
        return "is missing"
    if (size_bytes := path.stat().st_size) != shard.size_bytes:
        return f"has {size_bytes:,} bytes where the manifest says {shard.size_bytes:,}"
    return None if sha256_of(path) == shard.sha256 else "does not match its hash in the manifest"


class LocalFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._accepted: dict[str, tuple[Path, Stamp]] = {}
        """By name, where each shard was found, and that file's stamp at the time."""

    def __str__(self) -> str:
        return str(self._folder)

    def location(self, pattern: str) -> str:
        """A path that opens these shards again from any working folder."""
        return str(self._folder.absolute() / pattern)

    def manifest(self) -> Manifest:
        if not self._folder.exists():
            raise GazekitError(
                f"{self} does not exist. Name a folder that `gazekit normalize` wrote."
            )
        return read_manifest(self._folder)

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        """Bytes of exactly the shard that the manifest describes, even during a rebuild."""
        # No file stays open: there may be thousands, and `normalize` must be able to replace them.
        if accepted := self._accepted.get(shard.name):
            with suppress(FileNotFoundError), accepted[0].open("rb", buffering=0) as file:
                file.seek(start)
                content = file.read(stop - start)
                if _stamp(os.fstat(file.fileno())) == accepted[1]:
                    return content
        return self._check_and_read(shard, start, stop)

    def _check_and_read(self, shard: Shard, start: int, stop: int) -> bytes:
        """A file that was touched, moved or written again may still have the same bytes."""
        for path in filter(Path.is_file, candidate_paths(self._folder, shard)):
            with suppress(FileNotFoundError), path.open("rb") as file:
                stamp = _stamp(os.fstat(file.fileno()))
                if hashlib.file_digest(file, "sha256").hexdigest() == shard.sha256:
                    self._accepted[shard.name] = path, stamp
                    file.seek(start)
                    return file.read(stop - start)
        raise GazekitError(
            f"{self._folder / shard.name} is no longer the shard that the manifest described when "
            "the folder was opened: it was rebuilt, changed or removed. Start again once nothing "
            "writes to the folder."
        )

    def verify(self, shards: Sequence[Shard]) -> None:
        """Check every hash: a truncated or altered tar can be read without any error."""
        with (
            ThreadPoolExecutor(threads := available_cores()) as pool,
            progress(f"Checking {self}", len(shards), "shards") as meter,
        ):
            for _ in map_ahead(pool, self._verify, shards, 2 * threads):
                meter.advance(1)

    def trust(self, shards: Sequence[Shard]) -> None:
        """Accept the files as they are now, unhashed. A later change is still noticed."""
        for shard in shards:
            for path in filter(Path.is_file, candidate_paths(self._folder, shard)):
                if (status := path.stat()).st_size == shard.size_bytes:
                    self._accepted.setdefault(shard.name, (path, _stamp(status)))

    def _verify(self, shard: Shard) -> None:
        for path in candidate_paths(self._folder, shard):
            stamp = _stamp(path.stat()) if path.exists() else ()
            if not (problem := shard_problem(path, shard)):
                self._accepted[shard.name] = path, stamp
                return
        raise GazekitError(f"{path} {problem}. {REBUILD}")


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
