"""Reading the files that a user names, each within a size limit."""

import io
from pathlib import Path

from .errors import GazekitError


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """A file that the user names."""
    if not path.is_file():
        raise GazekitError(f"{path} is not a file. Check its name.")
    if path.stat().st_size > max_bytes:
        raise GazekitError(f"{path} is above the limit of {max_bytes >> 20:,} MiB. Check its name.")
    return path.read_bytes()


def read_text(path: Path, max_bytes: int = 1024**2) -> str:
    """The same in UTF-8, with any line endings."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, max_bytes)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise GazekitError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
