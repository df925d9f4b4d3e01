"""Naming a table's rows, so that a reader sees how they differ."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gazedata.common.errors import counted
from gazedata.faces.builtin import BUILTIN
from gazedata.sources import source_of

from ..config import Recipe
from ..models import find_model
from .experiments import Experiment


def training_data(experiment: Experiment) -> str:
    """What the run itself was trained on. Custom and rendered data get their folders' names."""
    run = experiment.run
    if run.settings.recipe_name == BUILTIN:
        return "rendered faces"
    folders = run.record.short_origins.get("shards", "").split(", ")
    same_task = [d for d in experiment.trained_on if source_of(d.family).task == run.settings.task]
    own = run.record.datasets or same_task or experiment.trained_on
    names = [*dict.fromkeys(map(str, own)), *["unknown data"] * bool(run.record.lineage.unknown)]
    is_vague = any(each.name == "custom" or each.rendering_seed is not None for each in own)
    return " + ".join(names) + f" ({', '.join(folders)})" * (is_vague and folders != [""])


def row_names(experiments: Sequence[Experiment]) -> list[str]:
    """The user's name, or else the model and its settings that differ from another row's.

    Two rows may have the same name if their `training_data` differs.
    """
    chosen = {key for experiment in experiments for key in experiment.run.record.overrides}
    traits, models = [_traits(e, chosen) for e in experiments], list(map(_model_name, experiments))
    names, data = list(models), list(map(training_data, experiments))
    keys = dict.fromkeys(key for each in traits for key in each)
    for key in sorted(keys, key=lambda key: (not key.startswith("model."), key in _PLACES)):
        words = [each.get(key, "") for each in traits]
        rows = list(zip(models, names, data, words, strict=True))
        is_chosen = key in chosen or key in _ALWAYS
        for row, (model, name, own_data, word) in enumerate(rows):
            # A setting that nobody chose follows from the data or the model, and is a last resort.
            rivals = (
                (m == model or key in chosen - {"head"})
                if is_chosen
                else (n, d) == (name, own_data)
                for m, n, d, w in rows
                if w != word
            )
            names[row] += f", {word}" * bool(word and any(rivals))
    return [each.name or name for each, name in zip(experiments, names, strict=True)]


def distinct_names(experiments: Sequence[Experiment]) -> list[str]:
    """With the training data, where the rows differ in it."""
    names, data = row_names(experiments), list(map(training_data, experiments))
    if len(set(data)) > 1:
        rows = zip(experiments, names, data, strict=True)
        names = [each.name or f"{name}, on {own}" for each, name, own in rows]
    return [
        f"{name} ({names[:row].count(name) + 1})" if names.count(name) > 1 else name
        for row, name in enumerate(names)
    ]


_ALWAYS, _PLACES = ("recipe", "size", "init"), ("folder", "path")


def _model_name(experiment: Experiment) -> str:
    settings = experiment.run.settings
    if settings.recipe_name == BUILTIN:
        return BUILTIN
    if settings.known_config is None:
        return settings.model
    has_lost_head = bool(find_model(settings.model).head_branch and not settings.config.head_branch)
    return settings.model + ", no head" * has_lost_head


def _traits(experiment: Experiment, chosen: set[str]) -> dict[str, str]:
    """In words, by their keys in `overrides`. The most telling come first."""
    settings, origins = experiment.run.settings, experiment.run.record.origins
    if settings.recipe_name == BUILTIN:
        return {}
    default = asdict(find_model(settings.model)) if settings.known_config else {}
    if _model_name(experiment) != settings.model:
        default |= asdict(find_model(settings.model).with_head_branch(None))
    options = {
        k: v
        for k, v in settings.model_options.items()
        if v != default.get(k) or f"model.{k}" in chosen
    }
    recipe = asdict(settings.recipe or Recipe(1, 2, 1))
    augmentation = recipe.pop("augmentation")
    head, init = (Path(origins.get(role, "none")).name for role in ("head", "init"))
    words = {f"model.{key}": _setting(key, value) for key, value in options.items()}
    words |= {"recipe": f"{settings.recipe_name} recipe", "size": f"{settings.framing.size_px} px"}
    words |= {"head": "" if head == "none" else f"head branch {head}"}
    words |= {"init": "" if init == "none" else f"from {init}"}
    if settings.recipe:
        words |= {key: _setting(key, value) for key, value in recipe.items()}
        words |= {f"augmentation.{k}": _setting(k, value) for k, value in augmentation.items()}
        words["epochs"] = counted(recipe["epochs"], "epoch")
        words["batch_size"], words["lr"] = (
            f"batch {recipe['batch_size']}",
            f"learning rate {recipe['lr']:g}",
        )
    window = experiment.run.record.shuffle_window
    return words | {
        "window": f"streamed {counted(window, 'shard')} at a time" * bool(window),
        "folder": experiment.folders[0].resolve().name,
        "path": str(experiment.folders[0]),
    }


def _setting(key: str, value: object) -> str:
    if isinstance(value, bool):
        return f"{key} {'on' if value else 'off'}"
    return f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"
