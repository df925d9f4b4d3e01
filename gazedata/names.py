"""Comparing names that people typed."""

import unicodedata


def fold_name(typed: str) -> str:
    """Without case or invisible marks: Anna and anna must not land in two splits."""
    spaced = " ".join(unicodedata.normalize("NFKC", typed).casefold().split())
    return "".join(filter(str.isprintable, spaced))
