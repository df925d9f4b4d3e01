"""Writing files so that a crash or a second command never leaves a wrong one behind."""

import codecs
import csv
import glob
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import GazekitError, UsageError, printable
from .ownership import is_marker

LOCK_NAME = ".lock"
_PARTIAL_SUFFIX = ".gazekit-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error if the disk is full or read-only."""
    try:
        yield
    except OSError as error:
        raise GazekitError(
            f"Cannot write {path}: {error.strerror}. Fix that and run the command again."
        ) from error


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the name `path` only once it is complete and on the disk."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def atomic_path(path: Path, suffix: str = "") -> Iterator[Path]:
    """The same for a library that opens the file itself, and may need a certain `suffix`."""
    partial = partial_path(path, suffix)
    with writing(path):
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def partial_path(path: Path, suffix: str = "") -> Path:
    """A new hidden name. It is random, as process ids repeat across a cluster's machines."""
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}{_PARTIAL_SUFFIX}{suffix}")


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left. The caller must hold the folder's lock."""
    for leftover in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def remove_partial_versions(path: Path) -> None:
    """The same for one file. The caller must be its only writer."""
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 12}{_PARTIAL_SUFFIX}*"):
        leftover.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def write_numbered(path: Path, text: str) -> Path:
    """Replace nothing: use the first of NAME, NAME-2 and so on that is free or holds that text."""
    for number in itertools.count(1):
        candidate = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
        if not (candidate.exists() or candidate.is_symlink()):
            write_atomically(candidate, text)
            break
        if candidate.is_file() and candidate.read_bytes() == text.encode():
            break
    return candidate


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table in which no text has a control character or looks like a formula."""
    with atomic_writer(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "replace"), lineterminator="\n")
        writer.writerow(map(_escape_cell, header))
        writer.writerows(map(_escape_cell, row) for row in rows)


def _escape_cell(cell: object) -> object:
    """Prefix formulas with a quote. Text that starts with one gets another, to be reversible."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.startswith(("=", "+", "-", "@", "'")) + printable(cell)


@contextmanager
def lock_output_dir(folder: Path, *markers: str, wait_s: float = 0) -> Iterator[None]:
    """Lock `folder` for one writer. It must be new, empty, or hold gazekit's own `markers`."""
    from filelock import FileLock, Timeout  # Slow to import, and worker processes never lock.

    if folder.is_file():
        raise GazekitError(f"{folder} is a file. Name a folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    if names and not any(is_marker(folder / marker) for marker in markers):
        raise GazekitError(
            f"{folder} holds files that this command did not write, such as {min(names)}. "
            "Name a new or empty folder."
        )
    lock = FileLock(folder / LOCK_NAME, timeout=wait_s)
    try:
        lock.acquire()
    except Timeout:
        raise GazekitError(
            f"Another gazekit command is writing to {folder}. Wait for it, or name another folder."
        ) from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def require_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse outputs that would replace an input, a folder or each other."""
    sources, taken = {path.resolve() for path in inputs}, set()
    for output in outputs:
        resolved = output.resolve()
        if resolved in sources or resolved in taken:
            what = "an input" if resolved in sources else "another output"
            raise UsageError(f"Writing {output} would replace {what}. Choose another name.")
        if output.exists() and not output.is_file():
            raise UsageError(f"{output} is not a plain file. Name a file to write.")
        taken.add(resolved)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """$GAZEKIT_CACHE, or `gazekit` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gazekit"
    return Path(os.environ.get("GAZEKIT_CACHE") or default)
