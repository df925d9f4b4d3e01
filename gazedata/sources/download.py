"""A raw download as it lies on the disk: a folder or a zip, read without changing it.

Copying and unpacking change names: `p01` becomes `P01`, or `p01 (1)`. A name that is absent is
therefore looked for in its other spellings, and is found if there is exactly one.
"""

import functools
import io
import os
import re
import shutil
import stat
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from ..common.errors import GazekitError
from ..images import Jpeg, Photo, decode_photo, jpeg_size_px

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 1024**2
MAX_JPEG_BYTES = 32 * 1024**2
MAX_TEXT_BYTES, MAX_LINES = 48 * 1024**2, 250_000  # Gaze360 has 197,588 frames.
MAX_ROW_CHARACTERS = 10_000
MAX_UNPACKED_BYTES = 8 * 1024**3  # A subject of the normalized MPIIFaceGaze takes 7.2 GB.
MAX_INFLATION = 50
"""A member above `MAX_TEXT_BYTES` may be this many times the size of its whole zip file."""
MAX_ZIP_DEPTH = 16
UNREADABLE, UNDECODABLE = "unreadable file", "undecodable image"
_SEPARATORS = str.maketrans(dict.fromkeys(',;|"', " "))
_ZIP_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
_UNPACK = "Unpack it, and name the unpacked folder."
_COPY_MARK = re.compile(r"( ?\(\d+\)|( -)? copy( \(?\d+\)?)?| \d)(?=(\.\w+)?$)")
_NO_DATA = re.compile(r"(?i)(readme|licen[cs]e).*|.*\.(txt|md|pdf|html?|json|ini|db|py|m)")


class BadFile(GazekitError):
    """One raw file cannot be used. It ends the command unless only one frame depends on it."""

    def __init__(self, reason: str, place: str, detail: str = "") -> None:
        super().__init__(reason, place, detail)
        self.reason, self.place, self.detail = reason, place, detail

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.place}: {self.reason}{detail}. Download or unpack the dataset again."


@dataclass(frozen=True)
class RawStore(ABC):
    """Files below `prefix` in `path`. Names are relative to that, with `/`."""

    path: Path
    prefix: str = ""

    def __str__(self) -> str:
        return str(self.path / self.prefix)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_listings"}

    def subfolder(self, folder: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{self.resolve(folder)}/")

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds, sorted and without hidden files. Folders end in `/`."""
        try:
            listed = self._names(f"{self.prefix}{self.resolve(folder)}/" if folder else self.prefix)
        except OSError as error:
            raise BadFile("unreadable folder", folder or str(self), str(error.strerror)) from None
        return sorted(name for name in listed if not name.startswith((".", "__MACOSX")))

    def resolve(self, name: str) -> str:
        """The path as this download spells it."""
        path = ""
        for part in name.split("/"):
            spellings = self._spellings(path).get(part.lower(), [])
            path = f"{path}/{spellings[0] if len(spellings) == 1 else part}".removeprefix("/")
        return path

    def has(self, name: str) -> bool:
        """Whether that file or folder is listed, if only as a broken link."""
        folder, _, last = self.resolve(name).rpartition("/")
        return last in self._spellings(folder).get(last.lower(), [])

    def find(self, pattern: str) -> list[str]:
        """The paths that match `pattern`: a regular expression for each level, joined by `/`.

        A name that matches only in its `_canonical_name` is returned in that form.
        """
        found = [""]
        for part in pattern.split("/"):
            exact, loose = re.compile(part).fullmatch, re.compile(part, re.IGNORECASE).fullmatch
            found = [
                f"{folder}/{name}".removeprefix("/")
                for folder in found
                for plain, spellings in sorted(self._spellings(self.resolve(folder)).items())
                if loose(plain)
                for name in [*filter(exact, spellings)] or [plain] * (len(spellings) == 1)
            ]
        return found

    def unused_paths(self, folder: str, used: Iterable[str]) -> list[str]:
        """What else a folder holds besides the paths `used`, except documents and scripts."""
        prefix = f"{self.resolve(folder)}/" if folder else ""
        names = (name for name in self.names(folder) if not _NO_DATA.fullmatch(name))
        paths = [prefix + name for name in names]
        taken = set(used)
        taken |= set(map(self.resolve, taken.difference(paths)))
        return [path for path in paths if path.rstrip("/") not in taken]

    def stamp(self, name: str) -> tuple[int, ...] | None:
        """The size and numbers that change with the content, or None for a missing file."""
        if name.startswith("/") or ":" in name or ".." in name.split("/"):
            return None
        try:
            return self._in_any_spelling(self._stamp, name)
        except (OSError, KeyError, ValueError):
            return None

    def read(self, name: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        if self._size_bytes(name) > max_bytes:
            raise BadFile("file too large", name, f"the limit is {max_bytes >> 20} MiB")
        try:
            return self._in_any_spelling(self._read, name)
        except Exception as error:  # zipfile and zlib raise many unrelated kinds.
            raise BadFile(UNREADABLE, name, str(error)) from None

    def jpeg(self, name: str) -> Jpeg:
        content = self.read(name, MAX_JPEG_BYTES)
        try:
            return Jpeg(content, jpeg_size_px(content))
        except ValueError as error:
            raise BadFile(UNDECODABLE, name, str(error)) from None

    def photo(self, name: str) -> Photo:
        """An image in any format."""
        content = self.read(name)
        try:
            return Photo(content, decode_photo(content))
        except ValueError as error:
            raise BadFile(UNDECODABLE, name, str(error)) from None

    def lines(self, name: str) -> Iterator[tuple[str, str]]:
        """The location and the text of each line that is not blank, with `/` for backslashes."""
        text = io.TextIOWrapper(io.BytesIO(self.read(name, MAX_TEXT_BYTES)), "utf-8-sig", "replace")
        for number, ended in enumerate(text, start=1):
            place, line = f"{name}, line {number}", ended.rstrip("\n").replace("\\", "/")
            if number > MAX_LINES:
                raise BadFile("too many lines", name, f"the limit is {MAX_LINES:,}")
            if len(line) > MAX_ROW_CHARACTERS:
                raise BadFile(
                    "row too long", place, f"the limit is {MAX_ROW_CHARACTERS:,} characters"
                )
            if line.strip():
                yield place, line

    def rows(self, name: str) -> Iterator[tuple[str, list[str]]]:
        """The location and the fields of each line that has any."""
        for place, line in self.lines(name):
            if fields := line.translate(_SEPARATORS).split():
                yield place, fields

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file too large to read whole, for seeking in."""
        self._size_bytes(name)
        return self._in_any_spelling(self._open, name)

    def _size_bytes(self, name: str) -> int:
        if stamp := self.stamp(name):
            return stamp[0]
        try:
            with suppress(FileNotFoundError, NotADirectoryError, KeyError, ValueError):
                self._in_any_spelling(self._stamp, name)
        except OSError as error:
            raise BadFile(UNREADABLE, name, str(error.strerror)) from None
        raise BadFile("missing file", name)

    def _in_any_spelling(self, action: Callable[[str], T], name: str) -> T:
        try:
            return action(self.prefix + name)
        except (FileNotFoundError, KeyError):
            return action(self.prefix + self.resolve(name))

    def _spellings(self, folder: str) -> dict[str, list[str]]:
        """A folder's names, by their lower case and by their canonical name."""
        if folder not in self._listings:
            spellings = defaultdict(list)
            with suppress(OSError, ValueError):  # Whatever needs the folder reports this.
                for listed in self._names(f"{self.prefix}{folder}/" if folder else self.prefix):
                    name = listed.rstrip("/")
                    for spelling in {name.lower(), _canonical_name(listed)}:
                        spellings[spelling].append(name)
            self._listings[folder] = spellings
        return self._listings[folder]

    @functools.cached_property
    def _listings(self) -> dict[str, dict[str, list[str]]]:
        return {}

    @abstractmethod
    def _names(self, folder: str) -> list[str]: ...

    @abstractmethod
    def _stamp(self, name: str) -> tuple[int, ...] | None: ...

    @abstractmethod
    def _read(self, name: str) -> bytes: ...

    @abstractmethod
    def _open(self, name: str) -> AbstractContextManager[IO[bytes]]: ...


def _canonical_name(listed: str) -> str:
    """In lower case and without the mark of a copy, and for a folder with `_` between words."""
    name = listed.lower()
    if name.endswith(".jpg"):  # `0001 (1).jpg` may be another image that had the same name.
        return name
    plain = _COPY_MARK.sub("", name.rstrip("/ "))
    return re.sub("[ -]", "_", plain) if name.endswith("/") else plain


class Folder(RawStore):
    def _names(self, folder: str) -> list[str]:
        try:
            with os.scandir(self.path / folder) as entries:
                return [entry.name + "/" * _is_folder(entry) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []

    # Plain strings: building a Path costs more than the system call.
    def _stamp(self, name: str) -> tuple[int, ...] | None:
        status = os.stat(f"{self.path}/{name}")  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device could be read for ever.
            return None
        # Unpacking a repaired file restores its modification time, but not its change time.
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self, name: str) -> bytes:
        with open(f"{self.path}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()

    def _open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return (self.path / name).open("rb")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that cannot be followed is not, and must not hide the names beside it."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


class Archive(RawStore):
    def _names(self, folder: str) -> list[str]:
        return list(self._zip.folders[folder])

    def _stamp(self, name: str) -> tuple[int, ...]:
        member = self._zip.members[name]
        return member.file_size, member.CRC

    def _read(self, name: str) -> bytes:
        archive = self._zip
        with archive.open(name) as file:
            # Without a limit, zipfile inflates up to a GiB if the stated size is false.
            return file.read(archive.members[name].file_size + 1)

    def _open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return nullcontext(self._zip.unpacked(name))

    @property
    def _zip(self) -> "_Zip":
        return _open_zip(self.path, self.path.stat().st_ctime_ns, os.getpid())


class _Zip:
    """An open zip file, and its members by folder."""

    def __init__(self, path: Path) -> None:
        self.file = zipfile.ZipFile(path)
        self.members = {info.filename.replace("\\", "/"): info for info in self.file.infolist()}
        # zipfile inflates the other methods without any bound.
        if {info.compress_type for info in self.members.values()} - _ZIP_METHODS:
            raise GazekitError(f"{path} is not compressed with Deflate. {_UNPACK}")
        self._max_bytes = max(MAX_TEXT_BYTES, MAX_INFLATION * path.stat().st_size)
        self.folders: dict[str, set[str]] = defaultdict(set)
        for member in self.members:
            folder = ""
            for name in re.findall("[^/]+/?", member)[:MAX_ZIP_DEPTH]:
                self.folders[folder].add(name)
                folder += name
        self.unpacked = functools.lru_cache(maxsize=1)(self._unpack)

    def open(self, name: str) -> IO[bytes]:
        if self.members[name].file_size > self._max_bytes:
            raise ValueError(f"it is over {MAX_INFLATION} times as large as the whole zip file")
        return self.file.open(self.members[name])

    def _unpack(self, name: str) -> IO[bytes]:
        """A copy in a temporary file: seeking within a zip would inflate it all again."""
        if self.members[name].file_size > MAX_UNPACKED_BYTES:
            raise BadFile("file too large", name, f"the limit is {MAX_UNPACKED_BYTES >> 30} GiB")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self.open(name) as member:
            shutil.copyfileobj(member, copy)
        return copy


@functools.lru_cache(maxsize=2)
def _open_zip(path: Path, changed_ns: int, process: int) -> _Zip:
    """One handle per process, because forked workers would share its position."""
    try:
        return _Zip(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        if path.suffix.lower() != ".zip":
            raise GazekitError(
                f"{path} is neither a folder nor a zip file. If it is another kind of archive, "
                "unpack it (a .tar.gz with `tar -xf`), and name the unpacked folder."
            ) from None
        raise GazekitError(
            f"{path} is neither a folder nor a whole zip file. Name the unpacked dataset's "
            "folder, or download the zip again."
        ) from None


def open_download(path: Path) -> RawStore:
    if not (path.is_dir() or path.is_file()):
        raise GazekitError(f"{path} does not exist. Name the dataset's folder or its zip file.")
    return Folder(path.absolute()) if path.is_dir() else Archive(path.absolute())
