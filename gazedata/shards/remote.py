"""A shard folder on a server, read through a cache that all processes of a machine share.

fsspec does the transfers. Its own caches check no hash and take no lock between processes, so they
are not used. A cached shard is named by its hash: a new upload never changes a running job's files.
"""

import errno
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.errors import GazekitError, counted, missing_extra
from ..common.files import LOCK_NAME, atomic_path, cache_folder, remove_partial_files, writing
from ..common.serialization import digest, load_json
from ..common.workers import available_cores
from ..progress import note
from .local import LocalFolder, for_each, shard_problem
from .manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    read_manifest,
)
from .urls import Url

PARALLEL_DOWNLOADS = 8
QUIET_WAIT_S = 2.0

ATTEMPTS, FIRST_PAUSE_S = 4, 1.0
"""The pause doubles with each attempt."""
TIMEOUT_S = 20.0
"""For connecting, and for each read."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_UPLOAD = "Name a folder that `gazekit normalize` wrote, and upload all of it."


class RemoteFolder:
    def __init__(self, url: Url, offline: bool) -> None:
        self._url, self._offline = url, offline
        self._cache = _caches() / digest(str(url))[:16]
        self._checked: set[str] = set()
        """The names of the shards that this process has verified."""

    def __str__(self) -> str:
        return str(self._url)

    def location(self, pattern: str) -> str:
        return f"{self}/{pattern}".rstrip("/")

    def manifest(self) -> Manifest:
        if self._offline:
            return read_manifest(self._cache)
        downloader = _Downloader(self._url)
        with self._locked(), atomic_path(self._cache / MANIFEST_NAME) as partial:
            downloader.download(MANIFEST_NAME, partial, MAX_MANIFEST_BYTES, lambda path: None)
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
        if not (absent := self._missing_or_damaged(shards)):
            return
        if self._offline:
            raise GazekitError(f"{self}/{absent[0].name} is not in the cache.")
        with self._locked():
            if missing := self._missing_or_damaged(
                absent
            ):  # Another process may have fetched them.
                self._download(missing)

    def _file(self, shard: Shard) -> Path:
        return self._cache / f"{shard.sha256}.tar"

    def _missing_or_damaged(self, shards: Sequence[Shard]) -> list[Shard]:
        def check(shard: Shard) -> None:
            if shard_problem(self._file(shard), shard) is None:
                self._checked.add(shard.name)

        if unchecked := [shard for shard in shards if shard.name not in self._checked]:
            for_each(check, unchecked, f"Checking {self}", available_cores())
        return [shard for shard in unchecked if shard.name not in self._checked]

    def _download(self, shards: list[Shard]) -> None:
        def download(shard: Shard) -> None:
            self._file(shard).unlink(missing_ok=True)
            with atomic_path(self._file(shard)) as partial:
                downloader.download(
                    shard.name, partial, shard.size_bytes, lambda path: shard_problem(path, shard)
                )
            self._checked.add(shard.name)

        size = _megabytes(sum(shard.size_bytes for shard in shards))
        note(f"Fetching {counted(len(shards), 'shard')} ({size}) of {self} into {self._cache}")
        downloader = _Downloader(self._url)
        for_each(download, shards, "Fetching", PARALLEL_DOWNLOADS, downloader.stopped.set)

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


ShardFolder = LocalFolder | RemoteFolder


def fetch_together(wanted: Sequence[tuple[ShardFolder, Sequence[Shard]]]) -> None:
    """Fetch from the remote ones of these folders, if the disk has room for all of it."""
    remote = [(folder, shards) for folder, shards in wanted if isinstance(folder, RemoteFolder)]
    absent_bytes = sum(folder.absent_bytes(shards) for folder, shards in remote)
    if absent_bytes and absent_bytes > (free_bytes := shutil.disk_usage(_caches()).free):
        raise GazekitError(
            f"The shards to fetch take {_megabytes(absent_bytes)}, and {_caches()} has "
            f"{_megabytes(free_bytes)} free. Make room, or set GAZEKIT_CACHE to a larger disk."
        )
    for folder, shards in remote:
        folder.fetch(shards)


def _caches() -> Path:
    return cache_folder() / "shards"


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.2f} MB"


class _Downloader:
    """Downloads files from one folder, with timeouts and retries. It is thread-safe."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._files = folder, _file_system(folder.scheme)
        self.stopped = threading.Event()
        """Set it to end every download that is under way."""

    def download(
        self, name: str, path: Path, max_bytes: int, find_problem: Callable[[Path], str | None]
    ) -> None:
        """Write the file to `path`. `find_problem` says what is wrong with a copy, if anything."""
        import fsspec  # Slow to import.

        def after_chunk(size_bytes: int | None, received_bytes: int) -> None:
            """Raising here is the only way to abort a download in fsspec."""
            if self.stopped.is_set():
                raise InterruptedError
            if received_bytes > max_bytes:
                raise _TooLong

        shown, request = f"{self._folder}/{name}", self._folder.request_for(name)
        path.touch()  # From here on, a PermissionError is the server's.
        for attempt in range(1, ATTEMPTS + 1):
            try:
                callback = fsspec.Callback(hooks={"limit": after_chunk})
                self._files.get_file(request, str(path), callback=callback)
                problem, remedy = find_problem(path), _UPLOAD
            except _TooLong:
                problem, remedy = f"has more than {max_bytes:,} bytes", _UPLOAD
            except Exception as error:  # Each library below fsspec has errors of its own.
                if getattr(error, "errno", None) in _DISK_ERRORS:
                    raise
                _raise_if_permanent(error, shown)
                problem = f"cannot be fetched: {_reason(error)}"
                remedy = "Check the URL and the network, and run the command again."
            if problem is None:
                return
            if attempt == ATTEMPTS or self.stopped.wait(FIRST_PAUSE_S * 2 ** (attempt - 1)):
                raise GazekitError(f"{shown} {problem}, after {attempt} attempts. {remedy}")
            note(f"Trying {shown} again")


class _TooLong(Exception):
    pass


def _file_system(scheme: str) -> Any:
    """A new file system each time, because a cached one would keep old credentials."""
    if scheme != "s3":
        import aiohttp
        import fsspec

        timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        session = {"timeout": timeout, "trust_env": True}  # For HTTPS_PROXY and .netrc.
        # Encoding a query again would break its signature.
        return fsspec.filesystem(
            "http", client_kwargs=session, encoded=True, skip_instance_cache=True
        )
    try:
        import s3fs
    except ImportError as error:
        raise missing_extra("s3", "An s3:// URL", error) from None
    config = {"connect_timeout": TIMEOUT_S, "read_timeout": TIMEOUT_S}
    files = s3fs.S3FileSystem(
        config_kwargs=config | {"retries": {"total_max_attempts": 1}},
        max_concurrency=1,
        skip_instance_cache=True,
    )
    files.retries = 1  # Three layers of retries would multiply.
    return files


def _raise_if_permanent(error: Exception, shown: str) -> None:
    """Raise for an error that a retry would not fix."""
    if isinstance(error, FileNotFoundError):
        raise GazekitError(f"{shown} does not exist. {_UPLOAD}") from None
    is_denied = isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403)
    if is_denied or "Credentials" in type(error).__name__:  # botocore may not be installed.
        raise GazekitError(
            f"{shown} is refused: {_reason(error)}. Check the URL and the credentials."
        ) from None


def _reason(error: Exception) -> str:
    """The error's text without its URLs, which may hold secrets."""
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    return re.sub(r"\S+://\S+|\?\S+", "...", str(error)).rstrip(". ") or type(error).__name__
