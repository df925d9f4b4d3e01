"""Folders of files that can be made again, from which the least recently used are evicted."""

import functools
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

from .errors import GazekitError, UsageError
from .files import cache_folder

LIMIT_VARIABLE = "GAZEKIT_CACHE_GB"
ENLARGE = f"Raise {LIMIT_VARIABLE}, or set GAZEKIT_CACHE to a larger disk."
ABANDONED_AFTER_S = 24 * 3600
_OWN_NAME = re.compile(r"\.?[0-9a-f]{64}(\.tar)?(?P<partial>\.\w+\.gazekit-partial)?")


@dataclass(eq=False)
class Hold:
    """This process evicts no file while a reference to its hold exists."""

    path: Path
    size_bytes: int


class Cache:
    def __init__(self, folder: Path, limit_gb: float | None) -> None:
        self.folder, self._holds, self._lock = folder, WeakSet[Hold](), threading.Lock()
        self._allowance_bytes = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GazekitError(
                f"Cannot make {error.filename}: {error.strerror}. Set GAZEKIT_CACHE to a folder "
                "that you can write to."
            ) from None
        room_bytes = shutil.disk_usage(folder).free + sum(s.st_size for _, s in self._files())
        self.limit_bytes = int(min(limit_gb * 1e9, room_bytes) if limit_gb else room_bytes / 2)

    def hold(self, path: Path, size_bytes: int = 0) -> Hold:
        with self._lock:
            self._holds.add(hold := Hold(path, size_bytes))
        return hold

    def make_room(self, new: Hold) -> None:
        """For a file that is about to be written. Held files stay, even above the limit."""
        self.folder.mkdir(parents=True, exist_ok=True)  # Users may delete it at any time.
        with self._lock:
            self._allowance_bytes -= new.size_bytes
            if self._allowance_bytes >= 0:
                return
            # Listing a large cache is slow, so room is made for more than one file.
            self._allowance_bytes = self.limit_bytes // 100
            files, held = dict(self._files()), {hold.path: hold.size_bytes for hold in self._holds}
            sizes = (
                held
                | {new.path: new.size_bytes}
                | {path: status.st_size for path, status in files.items()}
            )
            excess_bytes = sum(sizes.values()) + self._allowance_bytes - self.limit_bytes
            for path in sorted(files.keys() - held, key=lambda path: files[path].st_atime_ns):
                if excess_bytes > 0:
                    excess_bytes -= sizes[path]
                    with suppress(OSError):
                        path.unlink()

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        """Only gazekit's own, as the user may keep data there too. None is still being written."""
        for path in self.folder.rglob("*"):
            if name := _OWN_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    if not name["partial"] or time.time() - status.st_ctime > ABANDONED_AFTER_S:
                        yield path, status


def open_cache(name: str) -> Cache:
    """Its limit is $GAZEKIT_CACHE_GB, or else half of the disk space that it could take."""
    return _cache(cache_folder() / name, os.environ.get(LIMIT_VARIABLE, ""), os.getpid())


@functools.cache
def _cache(folder: Path, limit: str, owner: int) -> Cache:
    with suppress(ValueError):
        if not limit or 0 < float(limit) < math.inf:
            return Cache(folder, float(limit) if limit else None)
    raise UsageError(f"{LIMIT_VARIABLE} is {limit!r}. Write a number of gigabytes, such as 50.")
