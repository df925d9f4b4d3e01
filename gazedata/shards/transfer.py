"""Downloading files from one folder through fsspec, with timeouts and bounded retries."""

import errno
import re
import threading
from collections.abc import Callable
from pathlib import Path

import fsspec

from ..common.errors import GazekitError, missing_extra
from ..progress import note
from .urls import Url

ATTEMPTS, FIRST_PAUSE_S = 4, 1.0
"""The pause doubles with each attempt."""
TIMEOUT_S = 20.0
"""For connecting, and for any silence after that."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_CHECK_ACCESS = "Check the URL and the credentials."
_UPLOAD = "Name a folder that `gazekit normalize` wrote, and upload all of it."


class Transfer:
    """Threads may share one."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._files = folder, _file_system(folder.scheme)
        self.stopped = threading.Event()
        """Set it to end every download that is under way."""

    def download(
        self, name: str, path: Path, max_bytes: int, fault_of: Callable[[Path], str | None]
    ) -> None:
        """Write the file to `path`. `fault_of` says what is wrong with a copy, if anything."""
        shown, request = f"{self._folder}/{name}", self._folder.request_for(name)
        path.touch()  # From here on, a PermissionError is the server's.
        for attempt in range(1, ATTEMPTS + 1):
            try:
                self._files.get_file(request, str(path), callback=_Limit(max_bytes, self.stopped))
                fault, remedy = fault_of(path), _UPLOAD
            except _TooLong:
                fault, remedy = f"has more than {max_bytes:,} bytes", _UPLOAD
            except Exception as error:  # Each library below fsspec has errors of its own.
                if getattr(error, "errno", None) in _DISK_ERRORS:
                    raise
                _refuse_if_lasting(error, shown)
                fault = f"cannot be fetched: {_reason(error)}"
                remedy = "Check the URL and the network, and run the command again."
            if fault is None:
                return
            if attempt == ATTEMPTS or self.stopped.wait(FIRST_PAUSE_S * 2 ** (attempt - 1)):
                raise GazekitError(f"{shown} {fault}, after {attempt} attempts. {remedy}")
            note(f"Trying {shown} again")


class _TooLong(Exception):
    pass


class _Limit(fsspec.Callback):
    """fsspec calls this after each chunk, which is the one chance to end a download."""

    def __init__(self, max_bytes: int, stopped: threading.Event) -> None:
        super().__init__()
        self._max_bytes, self._stopped = max_bytes, stopped

    def call(self, *args: object, **kwargs: object) -> None:
        if self._stopped.is_set():
            raise InterruptedError
        if self.value > self._max_bytes:
            raise _TooLong


def _file_system(scheme: str) -> fsspec.AbstractFileSystem:
    """A new one each time, because a cached one would keep old credentials."""
    if scheme != "s3":
        import aiohttp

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


def _refuse_if_lasting(error: Exception, shown: str) -> None:
    """Raise for an answer that another attempt would not change."""
    if isinstance(error, FileNotFoundError):
        raise GazekitError(f"{shown} does not exist. {_UPLOAD}") from None
    is_denied = isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403)
    if is_denied or "Credentials" in type(error).__name__:  # botocore may not be installed.
        raise GazekitError(f"{shown} is refused: {_reason(error)}. {_CHECK_ACCESS}") from None


def _reason(error: Exception) -> str:
    """The libraries' own texts quote whole URLs, secrets included."""
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    return re.sub(r"\S+://\S+|\?\S+", "...", str(error)).rstrip(". ") or type(error).__name__
