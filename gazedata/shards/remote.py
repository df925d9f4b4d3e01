"""A shard folder on a server, read through a cache that all processes of a machine share.

fsspec does the transfers. Its own caches check no hash and take no lock between processes, so they
are not used. A cached shard is named by its hash: a new upload never changes a running job's files.
"""

import errno
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..common.cache import ENLARGE, Cache, Hold, open_cache
from ..common.errors import GazekitError, missing_extra
from ..common.files import atomic_path, cache_folder, remove_partial_versions, writing
from ..common.serialization import digest, load_json
from ..progress import note
from .local import LocalFolder, shard_problem
from .manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    read_manifest,
)
from .urls import Url

HASHED_MTIME_S = 1_000_000_000
ATTEMPTS, FIRST_PAUSE_S = 4, 1.0
"""The pause doubles with each attempt."""
TIMEOUT_S = 20.0
"""For connecting, and for each read."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_UPLOAD = "Name a folder that `gazekit normalize` wrote, and upload all of it."


class DownloadError(GazekitError):
    pass


def shard_cache() -> Cache:
    return open_cache("shards")


class RemoteFolder:
    def __init__(self, url: Url, offline: bool) -> None:
        self._url, self._offline = url, offline
        self._cache = cache_folder() / "shards" / digest(str(url))[:16]
        self._checked: set[str] = set()
        """The names of the shards that this process has found whole."""
        self._downloaders: dict[int, _Downloader] = {}
        """By process, since connections do not survive a fork."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_downloaders": {}}

    def __str__(self) -> str:
        return str(self._url)

    def location(self, pattern: str) -> str:
        return f"{self}/{pattern}".rstrip("/")

    def manifest(self) -> Manifest:
        if self._offline:
            return read_manifest(self._cache)
        path = self._cache / MANIFEST_NAME
        with self._sole_writer(path), atomic_path(path) as partial:
            self._downloader().download(MANIFEST_NAME, partial, MAX_MANIFEST_BYTES, lambda _: None)
            try:
                return load_json(Manifest, partial, FORMAT_VERSION, "Upload it again.")
            except GazekitError as error:
                shown = f"{self}/{MANIFEST_NAME}"
                raise GazekitError(str(error).replace(str(partial), shown)) from None

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        holds = []
        while True:
            if shard.name not in self._checked:
                holds.append(self.hold(shard))
                self.fetch(shard)
            try:
                with self._file(shard).open("rb", buffering=0) as file:
                    file.seek(start)
                    return file.read(stop - start)
            except FileNotFoundError:  # It has been evicted.
                self._checked.discard(shard.name)

    def hold(self, shard: Shard) -> Hold:
        return shard_cache().hold(self._file(shard), shard.size_bytes)

    def fetch(self, shard: Shard, stopped: threading.Event | None = None) -> None:
        """Bring it into the cache, unless it is there. Setting `stopped` aborts the download."""
        hold = self.hold(shard)
        if not _is_marked(hold.path, shard):
            with self._sole_writer(hold.path):  # Another process may get there first.
                if not _is_marked(hold.path, shard) and shard_problem(hold.path, shard):
                    self._download(shard, hold, stopped)
                _mark(hold.path)
        _mark(hold.path)
        self._checked.add(shard.name)

    def _file(self, shard: Shard) -> Path:
        return self._cache / f"{shard.sha256}.tar"

    def _download(self, shard: Shard, hold: Hold, stopped: threading.Event | None) -> None:
        if self._offline:
            raise GazekitError(f"{self}/{shard.name} is not in the cache.")
        if shard.size_bytes > (cache := shard_cache()).limit_bytes:
            raise GazekitError(
                f"{self}/{shard.name} takes {megabytes(shard.size_bytes)}, and the cache is "
                f"limited to {megabytes(cache.limit_bytes)}. {ENLARGE}"
            )
        _note_once(f"Fetching shards of {self} into {self._cache}")
        hold.path.unlink(missing_ok=True)
        cache.make_room(hold)
        with atomic_path(hold.path) as partial:
            self._downloader().download(
                shard.name, partial, shard.size_bytes, lambda p: shard_problem(p, shard), stopped
            )

    def _downloader(self) -> "_Downloader":
        if os.getpid() not in self._downloaders:
            self._downloaders[os.getpid()] = _Downloader(self._url)
        return self._downloaders[os.getpid()]

    @contextmanager
    def _sole_writer(self, path: Path) -> Iterator[None]:
        from filelock import FileLock

        # Lock files cannot be deleted safely, so files share a bounded number of them.
        lock_path = cache_folder() / "locks" / digest(str(path))[:3]
        with writing(self._cache):
            for folder in (self._cache, lock_path.parent):
                folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_path):
            remove_partial_versions(path)
            yield


ShardFolder = LocalFolder | RemoteFolder
_note_once = functools.cache(note)


def _mark(path: Path) -> None:
    """As hashed, and as just used. Any write changes the time, so each node hashes a shard once."""
    with suppress(OSError):
        os.utime(path, (time.time(), HASHED_MTIME_S))


def _is_marked(path: Path, shard: Shard) -> bool:
    with suppress(FileNotFoundError):
        status = path.stat()
        return (status.st_size, status.st_mtime) == (shard.size_bytes, HASHED_MTIME_S)
    return False


def megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.2f} MB"


class _Downloader:
    """Downloads files from one folder, with timeouts and retries. It is thread-safe."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._files = folder, _file_system(folder.scheme)

    def download(
        self,
        name: str,
        path: Path,
        max_bytes: int,
        find_problem: Callable[[Path], str | None],
        stopped: threading.Event | None = None,
    ) -> None:
        """Write the file to `path`. `find_problem` says what is wrong with a copy, if anything."""
        import fsspec  # Slow to import.

        stopped = stopped or threading.Event()

        def after_chunk(size_bytes: int | None, received_bytes: int) -> None:
            """Raising here is the only way to abort a download in fsspec."""
            if stopped.is_set():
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
            if attempt == ATTEMPTS or stopped.wait(FIRST_PAUSE_S * 2 ** (attempt - 1)):
                raise DownloadError(f"{shown} {problem}, after {attempt} attempts. {remedy}")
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
        raise DownloadError(f"{shown} does not exist. {_UPLOAD}") from None
    is_denied = isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403)
    if is_denied or "Credentials" in type(error).__name__:  # botocore may not be installed.
        raise DownloadError(
            f"{shown} is refused: {_reason(error)}. Check the URL and the credentials."
        ) from None


def _reason(error: Exception) -> str:
    """The error's text without its URLs, which may hold secrets."""
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    return re.sub(r"\S+://\S+|\?\S+", "...", str(error)).rstrip(". ") or type(error).__name__
