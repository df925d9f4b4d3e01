"""Names for the rows of a table: the model, and only as much more as tells two rows apart."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gazedata.common.errors import counted

from ...runs.run import default_config
from .entries import Entry


def distinct_names(entries: Sequence[Entry]) -> list[str]:
    options = list(dict.fromkeys(key for entry in entries for key in _changed_options(entry)))
    names = list(map(_model_name, entries))
    for words in zip(*(_traits(entry, options) for entry in entries), strict=True):
        named = list(zip(names, words, strict=True))
        names = [
            f"{name}, {word}" if word and any(n == name and w != word for n, w in named) else name
            for name, word in named
        ]
    return names


def _model_name(entry: Entry) -> str:
    has_lost_head = _changed_options(entry).get("head_trunk") == "none"
    return entry.run.settings.model + ", no head" * has_lost_head


def _changed_options(entry: Entry) -> dict[str, object]:
    settings = entry.run.settings
    default = asdict(default_config(settings.model))
    return {k: value for k, value in settings.model_options.items() if value != default.get(k)}


def _traits(entry: Entry, options: Sequence[str]) -> list[str]:
    """The most telling first, down to those that no two entries share."""
    settings, origins = entry.run.settings, entry.run.record.origins
    changed, recipe = _changed_options(entry), settings.recipe
    head, init = (Path(origins.get(role, "none")).name for role in ("head", "init"))
    return [
        *(f"{key} {changed[key]}" if key in changed else "" for key in options),
        f"{settings.recipe_name} recipe",
        f"{settings.framing.size_px} px",
        f"head {head}",
        "" if init == "none" else f"from {init}",
        " + ".join(map(str, entry.trained_on)),
        counted(recipe.epochs, "epoch") if recipe else "",
        f"batch {recipe.batch_size}" if recipe else "",
        f"rate {recipe.lr:g}" if recipe else "",
        entry.folders[0].resolve().name,
        str(entry.folders[0]),
        entry.evaluations[0].folder.name,
    ]
