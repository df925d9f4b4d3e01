"""The errors that gazekit raises on purpose. Each says what is wrong, where, and what to do."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable

# Controls, line separators, the marks that reorder text, and bytes that were not valid in a name.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class GazekitError(Exception):
    """A failure that the user can fix. The command line prints it and exits with 1."""


class UsageError(GazekitError):
    """A wrong call: an unknown name or a value out of range. The command line exits with 2."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the likeliest correction."""
    choices = list(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"Unknown {what} {name!r}.{hint} Choose from: {shortlist(choices, 24)}.")


def match_name(what: str, typed: str, known: Collection[str]) -> str:
    """The one of `known` that the user means, whatever the letter case and the hyphens."""
    for name in known:
        if _plain(name) == _plain(typed):
            return name
    raise unknown_name(what, typed, known)


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def missing_extra(extra: str, purpose: str, error: ImportError) -> GazekitError:
    """The error for an optional dependency that cannot be imported."""
    return GazekitError(
        f"{purpose} needs gazekit's {extra} extra ({error}). In gazekit's folder, run: "
        f'pip install ".[{extra}]"'
    )


def printable(text: str) -> str:
    """Write control characters as Python's escapes, so that a name cannot act on a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_message(message: str) -> str:
    """The same, but a message may have blank lines around it and indented lines within."""
    parts = re.split(r"(\A\n+|\n+\Z|\n(?=  ))", message)
    return "".join(part if index % 2 else printable(part) for index, part in enumerate(parts))


def counted(count: int, noun: str) -> str:
    """Such as "1 subject" and "3,456 subjects"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortlist(names: Iterable[str], limit: int = 8) -> str:
    """Join names with commas, and count those beyond `limit`."""
    listed = list(names)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def fold_name(typed: str) -> str:
    """Remove letter case and invisible characters, so that Anna and anna are one subject."""
    spaced = " ".join(unicodedata.normalize("NFKC", typed).casefold().split())
    return "".join(filter(str.isprintable, spaced))
