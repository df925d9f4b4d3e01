"""Recognizing gazekit's own files by their content. A name proves nothing: users choose it too."""

import re
from dataclasses import dataclass
from pathlib import Path

from .errors import UsageError

END_BYTES = 64 * 1024
SYNTH_MARKER_NAME = "gazekit-synth.json"


@dataclass(frozen=True)
class FileKind:
    """The files that gazekit writes for one purpose."""

    description: str
    signature: bytes
    """A regular expression that is found in the first and last `END_BYTES` of each."""

    def matches(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(END_BYTES)
            file.seek(max(path.stat().st_size - END_BYTES, len(head)))
            return re.search(self.signature, head + file.read(END_BYTES), re.DOTALL) is not None


def require_replaceable(path: Path, kind: FileKind) -> None:
    """Refuse an output file that exists, unless it is empty or gazekit wrote it as a `kind`."""
    is_free = not (path.exists() or path.is_symlink()) or (
        path.is_file() and not path.stat().st_size
    )
    if not (is_free or kind.matches(path)):
        raise UsageError(
            f"{path} exists, and is not {kind.description}, so it is not replaced. "
            "Choose another name, or delete it yourself."
        )


_VERSIONED = rb'\A\{\s*"format_version": \d+,\s*'
_WITH_CHECKSUM = _VERSIONED + rb'"checksum": "[0-9a-f]{64}",\s*'

CALIBRATION = FileKind("a calibration from `gazekit calibrate`", _WITH_CHECKSUM + b'"correction": ')
INSPECTION_REPORT = FileKind(
    "a report from `gazekit inspect`",
    rb"\A\s*<!doctype html>.{,200}default-src 'none'; img-src data:.{,400}<title>Shards of ",
)

_MARKER_SIGNATURES = {
    ".journal.jsonl": rb"\A[0-9a-f]{64} \{",
    "commands.txt": rb"\Agazekit synth \w+ [^\n]*raw.(heads|training|unseen)'? --subjects \d+ ",
    "comparison.json": _VERSIONED + rb'"benchmarks": \[',
    SYNTH_MARKER_NAME: rb'\A\{"dataset": "\w+", "seed": \d+, [^\n]*"finished": (true|false)',
}


def is_marker(path: Path) -> bool:
    """Whether gazekit wrote this marker of an output folder. Most are from `dump_json`."""
    return FileKind("a marker", _MARKER_SIGNATURES.get(path.name, _WITH_CHECKSUM)).matches(path)
