"""The frames that `predict` has finished, kept beside its output so that it can resume.

The file is a digest of the inputs and settings, and then a line a frame at full precision.
"""

import dataclasses
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gazedata.common.files import lock_output_dir, writing
from gazedata.common.serialization import digest
from gazedata.common.workers import library_versions
from gazedata.progress import note

from .media import InputSource
from .predictor import Prediction, Predictor
from .results import FrameResult


class FinishedFrame(NamedTuple):
    result: FrameResult
    tracker_state: Any


class Journal:
    """Gives back an earlier call's frames in their order, then takes new ones.

    Without a file it remembers nothing. What the file holds is dropped only once there is a new
    frame to put in its place, so a call that fails at once loses nothing.
    """

    def __init__(self, file: BinaryIO | None = None, job: str = "") -> None:
        self._file, self._header = file, f"{job}\n".encode()
        self._valid_bytes, self._is_adding = 0, False
        self._next: FinishedFrame | None = None
        if file and file.readline() == self._header:
            self._read_next(file)

    @property
    def has_frames(self) -> bool:
        return self._next is not None

    def recall(self, source: str, frame: int) -> FinishedFrame | None:
        found = self._next
        if not (
            self._file and found and (found.result.source, found.result.frame) == (source, frame)
        ):
            return None
        self._read_next(self._file)
        return found

    def add(self, result: FrameResult, tracker_state: Any = None) -> None:
        if not self._file:
            return
        if not self._is_adding:
            self._next, self._is_adding = None, True
            self._file.seek(self._valid_bytes)
            self._file.truncate()
            self._file.write(b"" if self._valid_bytes else self._header)
        record = [result.source, result.frame, list(map(vars, result.faces)), result.time_s]
        self._file.write(f"{json.dumps([*record, tracker_state], default=_plain)}\n".encode())
        self._file.flush()

    def clear(self) -> None:
        if self._file:
            self._file.truncate(0)

    def _read_next(self, file: BinaryIO) -> None:
        self._valid_bytes, self._next = file.tell(), None
        line = file.readline()
        if line.endswith(b"\n"):  # A kill can tear the last line.
            with suppress(ValueError, TypeError, AttributeError):
                source, frame, faces, time_s, tracker_state = json.loads(line)
                result = FrameResult(source, frame, list(map(_prediction, faces)), time_s)
                self._next = FinishedFrame(result, tracker_state)


@contextmanager
def open_journal(results_file: Path, job: str) -> Iterator[Journal]:
    """The journal is in a hidden folder, which is removed once it holds no frames."""
    folder = results_file.with_name(f".{results_file.name}.gazekit-resume")
    path, is_empty = folder / ".frames.jsonl", False
    try:
        with writing(results_file), lock_output_dir(folder):
            path.touch()
            try:
                with path.open("rb+") as file:
                    journal = Journal(file, job)
                    if journal.has_frames:
                        note(f"Resuming {results_file} after its finished frames")
                    elif path.stat().st_size:
                        note(f"Starting {results_file} over: its inputs or settings have changed")
                    yield journal
            finally:
                is_empty = not path.stat().st_size
    finally:
        if is_empty:  # Windows cannot remove the lock while it is held.
            shutil.rmtree(folder, ignore_errors=True)


def job_digest(predictor: Predictor, media: Sequence[InputSource], max_frames: int | None) -> str:
    """A hash of all that decides the results."""
    settings = vars(predictor) | {"finder": type(predictor.finder).__name__}
    inputs = [(str(item), _version(str(item))) for item in media]
    return digest([json.dumps(settings, default=_plain), inputs, max_frames, library_versions()])


def _version(source: str) -> tuple[int, ...]:
    try:
        status = Path(source).stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _plain(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return repr(value)


def _prediction(fields: dict[str, Any]) -> Prediction:
    values: dict[str, Any] = {
        k: np.array(v) if isinstance(v, list) else v for k, v in fields.items()
    }
    return Prediction(**values)
