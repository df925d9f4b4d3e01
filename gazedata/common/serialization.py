"""Frozen dataclasses to JSON and back, and the differences between two of them."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from .errors import GazekitError, UsageError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 2 * 1024**3
MAX_NAMED_DIFFERENCES = 6


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=_fields)


def _fields(record: Any) -> dict[str, object]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def digest(value: object) -> str:
    """The SHA-256 of `value` as JSON."""
    return hashlib.sha256(to_json(value).encode()).hexdigest()


def parse(kind: type[T], data: object) -> T:
    """Build a `kind` from plain data, checking every type. Raises ValueError naming the field."""
    from pydantic import ValidationError  # Slow to import, and a first `normalize` never parses.

    try:
        return _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


@functools.cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def dump_json(record: object, format_version: int) -> str:
    """The text of a document that `load_json` reads: a version, a checksum, and the record."""
    head = {"format_version": format_version, "checksum": digest(record)}
    return to_json(head | _fields(record), indent=1) + "\n"


def load_json(kind: type[T], path: Path, format_version: int, remedy: str) -> T:
    """Read what `dump_json` wrote. Refuse a newer format version, or a wrong checksum."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise ValueError("it is larger than 2 GiB")
        data = parse(dict, json.loads(path.read_bytes()))
        version = data.pop("format_version", None)
        if isinstance(version, int) and version > format_version:
            raise GazekitError(
                f"{path} has format version {version}, and this gazekit reads up to "
                f"{format_version}. Upgrade gazekit."
            )
        if version != format_version or data.pop("checksum", None) != digest(data):
            raise ValueError("it does not match its checksum")
        return parse(kind, data)
    except (ValueError, UsageError, RecursionError) as error:
        raise GazekitError(f"{path} is damaged: {error}. {remedy}") from None


def require_same(folder: Path, earlier: object, now: object) -> None:
    """Refuse to continue in `folder` with settings other than those it was started with."""
    if found := list(differences(earlier, now, "{name} was {first}, and is now {second}")):
        named, rest = found[:MAX_NAMED_DIFFERENCES], len(found[MAX_NAMED_DIFFERENCES:])
        more = f"; and {rest} more" if rest else ""
        raise GazekitError(
            f"{folder} was made with other settings: {'; '.join(named)}{more}. "
            "Use the same settings, or name another output folder."
        )


def differences(first: object, second: object, template: str) -> Iterator[str]:
    """Fill in `template` with the name and both values of each field that differs."""

    def compare(name: str, one: Any, other: Any) -> Iterator[str]:
        if isinstance(one, dict) and isinstance(other, dict):
            for key in one | other:
                yield from compare(key, one.get(key), other.get(key))
        elif one != other:
            yield template.format(name=name, first=_brief(one), second=_brief(other))

    return compare("", json.loads(to_json(first)), json.loads(to_json(second)))


def _brief(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
