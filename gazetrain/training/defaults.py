"""The model, head branch and recipe for options that the user has left out.

A run that has begun keeps those that it recorded, whatever the defaults have become since.
"""

from collections.abc import Sequence
from pathlib import Path

from gazedata.common.errors import GazekitError
from gazedata.progress import note
from gazedata.shards.index import Shards

from ..runs.run import RECORD_NAME, Run, RunLocation, open_run
from .options import Choices
from .recipes import Recipe, gaze_recipe
from .start import Start, gaze_start, identity

PAPER_MODEL, CUSTOM_DATA_MODEL = "three-branch", "eye-band"


def gaze_start_for(
    parts: Sequence[Shards],
    model: str | None,
    head: RunLocation | None,
    init: RunLocation | None,
    choices: Choices,
    earlier: Run | None,
    head_copy: Path,
) -> Start:
    if earlier and (model or earlier.settings.model).lower() == earlier.settings.model:
        head = _recorded_head(earlier, head_copy) if head is None else head
        settings = earlier.settings
        return gaze_start(settings.model, head, init, choices.model, parts, settings.config)
    if model is None and init in (None, "none"):
        model = PAPER_MODEL
        if _is_custom(parts) and not (head or init or choices.recipe_name or choices.model):
            model = CUSTOM_DATA_MODEL
            note(
                f"Using {model} and its strong recipe, which measure best on custom data. It needs "
                f"no head branch. For the paper's model, pass --model {PAPER_MODEL}."
            )
    return gaze_start(model, head, init, choices.model, parts)


def gaze_recipe_for(
    parts: Sequence[Shards], start: Start, choices: Choices, earlier: Run | None, samples: int
) -> tuple[str, Recipe]:
    """A recipe for so many training samples, and its name. The first of `parts` decides it."""
    name = choices.recipe_name
    if earlier and earlier.settings.recipe and name in (None, earlier.settings.recipe_name):
        return earlier.settings.recipe_name, choices.adjust(earlier.settings.recipe)
    name = name or ("strong" if start.model == CUSTOM_DATA_MODEL else "paper")
    recipe = choices.adjust(gaze_recipe(name, start.model, parts[0].manifest.dataset.family))
    follows_paper = name == "paper" and (choices.recipe_name or not _is_custom(parts))
    adapted = recipe if follows_paper else recipe.for_samples(samples, fixed=choices.recipe)
    if adapted != recipe:
        note(f"{samples:,} faces are few, so the recipe is adapted to give more steps.")
    return name, adapted


def _is_custom(parts: Sequence[Shards]) -> bool:
    return parts[0].manifest.dataset.name == "custom"


def _recorded_head(earlier: Run, head_copy: Path) -> RunLocation | None:
    recorded, origin = earlier.settings.head, earlier.record.origins.get("head", "")
    if recorded == "none" and earlier.settings.model_options.get("head_trunk") != "none":
        return None  # The head branch, if there is one, came with --init.
    if recorded in ("none", "imagenet"):
        return recorded
    for folder in (head_copy, Path(origin)):
        run = open_run(folder) if (folder / RECORD_NAME).is_file() else None
        if run and run.record.result and identity(run) == recorded:
            return run
    raise GazekitError(
        f"{earlier.folder} was begun with the head branch in {origin}, which has changed or gone. "
        "Name a copy of that run with --head, or train into another folder."
    )
