"""A shard folder on a server, read through a cache that all processes of a machine share.

A cached shard is named by its hash, so a new upload never changes a file under a running job.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import GazekitError, counted
from ..common.files import LOCK_NAME, atomic_path, cache_folder, remove_partial_files, writing
from ..common.serialization import digest, load_json
from ..common.workers import available_cores
from ..progress import note
from .manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    read_manifest,
)
from .staging import shard_fault
from .store import Store, for_each
from .urls import Url

PARALLEL_DOWNLOADS = 8
QUIET_WAIT_S = 2.0


class RemoteFolder(Store):
    def __init__(self, url: Url, offline: bool) -> None:
        self._url, self._offline = url, offline
        self._cache = _caches() / digest(str(url))[:16]
        self._checked: set[str] = set()
        """The names of the shards that this process has found whole."""

    def __str__(self) -> str:
        return str(self._url)

    def location(self, pattern: str) -> str:
        return f"{self}/{pattern}".rstrip("/")

    def manifest(self) -> Manifest:
        if self._offline:
            return read_manifest(self._cache)
        from .transfer import Transfer

        transfer = Transfer(self._url)
        with self._locked(), atomic_path(self._cache / MANIFEST_NAME) as partial:
            transfer.download(MANIFEST_NAME, partial, MAX_MANIFEST_BYTES, lambda path: None)
            try:
                return load_json(Manifest, partial, FORMAT_VERSION, "Upload it again.")
            except GazekitError as error:
                shown = f"{self}/{MANIFEST_NAME}"
                raise GazekitError(str(error).replace(str(partial), shown)) from None

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        if shard.name not in self._checked:
            fetch_together([(self, [shard])])
        with self._file(shard).open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(stop - start)

    def absent_bytes(self, shards: Sequence[Shard]) -> int:
        return sum(shard.size_bytes for shard in shards if not self._file(shard).exists())

    def fetch(self, shards: Sequence[Shard]) -> None:
        if not (doubtful := self._not_whole(shards)):
            return
        if self._offline:
            raise GazekitError(f"{self}/{doubtful[0].name} is not in the cache.")
        with self._locked():
            if missing := self._not_whole(doubtful):  # Another process may have brought them.
                self._download(missing)

    def _file(self, shard: Shard) -> Path:
        return self._cache / f"{shard.sha256}.tar"

    def _not_whole(self, shards: Sequence[Shard]) -> list[Shard]:
        def check(shard: Shard) -> None:
            if shard_fault(self._file(shard), shard) is None:
                self._checked.add(shard.name)

        if unchecked := [shard for shard in shards if shard.name not in self._checked]:
            for_each(check, unchecked, f"Checking {self}", available_cores())
        return [shard for shard in unchecked if shard.name not in self._checked]

    def _download(self, shards: list[Shard]) -> None:
        from .transfer import Transfer

        def download(shard: Shard) -> None:
            self._file(shard).unlink(missing_ok=True)
            with atomic_path(self._file(shard)) as partial:
                transfer.download(
                    shard.name, partial, shard.size_bytes, lambda path: shard_fault(path, shard)
                )
            self._checked.add(shard.name)

        size = _megabytes(sum(shard.size_bytes for shard in shards))
        note(f"Fetching {counted(len(shards), 'shard')} ({size}) of {self} into {self._cache}")
        transfer = Transfer(self._url)
        for_each(download, shards, "Fetching", PARALLEL_DOWNLOADS, transfer.stopped.set)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """One process downloads, and the others then find its files."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._cache / LOCK_NAME)
        with writing(self._cache):
            self._cache.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=QUIET_WAIT_S)
            except Timeout:
                note(f"Waiting for another process, which is fetching {self}")
                lock.acquire()
        try:
            remove_partial_files(self._cache)
            yield
        finally:
            lock.release()


def fetch_together(wanted: Sequence[tuple[Store, Sequence[Shard]]]) -> None:
    """Fetch from several folders, if the disk has room for all of it."""
    absent_bytes = sum(store.absent_bytes(shards) for store, shards in wanted)
    if absent_bytes and absent_bytes > (free_bytes := shutil.disk_usage(_caches()).free):
        raise GazekitError(
            f"The shards to fetch take {_megabytes(absent_bytes)}, and {_caches()} has "
            f"{_megabytes(free_bytes)} free. Make room, or set GAZEKIT_CACHE to a larger disk."
        )
    for store, shards in wanted:
        store.fetch(shards)


def _caches() -> Path:
    return cache_folder() / "shards"


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.2f} MB"
