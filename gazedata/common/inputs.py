"""Reading the files that a user names, each within a size limit."""

import io
import math
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from .errors import GazekitError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""What Excel and Windows editors save. Among more code pages, a short file would be misread."""
MAX_TOML_BYTES = 64 * 1024
MAX_TOML_LINE_CHARACTERS = 1000  # tomllib's memory grows with the square of a dotted key's length.


def read_bytes(path: Path, max_bytes: int) -> bytes:
    if not path.is_file():
        raise GazekitError(f"{path} is not a file. Check its name.")
    if path.stat().st_size > max_bytes:
        raise GazekitError(f"{path} is above the limit of {_size(max_bytes)}. Check its name.")
    return path.read_bytes()


def read_text(path: Path, max_bytes: int = 1024**2) -> str:
    """The text in the first of `ENCODINGS` that fits, with any line endings."""
    from charset_normalizer import from_bytes

    content = read_bytes(path, max_bytes)
    fits = from_bytes(
        content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(fits, key=lambda fit: ENCODINGS.index(fit.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise GazekitError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as plain text in UTF-8 "
            '(in a spreadsheet, as "CSV UTF-8").'
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, invalid: type[GazekitError] = GazekitError) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES)
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > MAX_TOML_LINE_CHARACTERS:
            raise GazekitError(
                f"{path}, line {number} is above the limit of {MAX_TOML_LINE_CHARACTERS:,} "
                "characters. Split it."
            )
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path} is not valid TOML: {error}.") from None


def read_zip(path: Path, max_bytes: int) -> io.BytesIO:
    """A zip file, such as .xlsx or .npz, whose members unpack to at most `max_bytes` in all."""
    content = io.BytesIO(read_bytes(path, max_bytes))
    try:
        members = zipfile.ZipFile(content).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise GazekitError(f"{path} is damaged: {error}. Save it again.") from None
    # zipfile stops at a member's stated size only with these two methods.
    if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise GazekitError(f"{path} has an unusual compression. Save it again.")
    if sum(member.file_size for member in members) > max_bytes:
        raise GazekitError(
            f"{path} unpacks to more than the limit of {_size(max_bytes)}. Save it with less in "
            "it, or as text."
        )
    content.seek(0)
    return content


def _size(count_bytes: int) -> str:
    return f"{count_bytes >> 20:,} MiB" if count_bytes >> 20 else f"{count_bytes >> 10} KiB"
