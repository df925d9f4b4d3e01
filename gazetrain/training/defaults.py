"""The model, head branch and recipe for options that the user has left out.

A run that has begun keeps those that it recorded, whatever the defaults have become since.
"""

from collections.abc import Sequence
from pathlib import Path

from gazedata.common.errors import GazekitError, UsageError, unknown_name
from gazedata.progress import note
from gazedata.shards.index import Shards
from gazedata.sources import source_of

from ..config import Recipe, TrainConfig
from ..models import LOSSES
from ..runs.run import RECORD_NAME, Run, RunLocation, open_run
from .model_init import HEAD_COPY_NAME, ModelInit, WeightSource, choose_init

PAPER_MODEL, CUSTOM_DATA_MODEL = "three-branch", "eye-band"


class Defaults:
    """For training on `datasets` into `folder`, where the run `earlier` may have begun."""

    def __init__(
        self, datasets: Sequence[Shards], config: TrainConfig, folder: Path, earlier: Run | None
    ) -> None:
        self._datasets, self._config, self._folder = datasets, config, folder
        self._dataset = datasets[0].manifest.dataset
        self._is_benchmark = source_of(self._dataset.family).is_benchmark
        # Dropping an option asks for another run than the recorded one.
        drops_option = earlier and not set(earlier.record.overrides) <= set(config.overrides)
        self._earlier = None if drops_option else earlier

    def model_init(
        self, model: str | None, head: RunLocation | None, init: RunLocation | None
    ) -> ModelInit:
        config, earlier, recorded = self._config, self._earlier, None
        model = model and model.lower()
        if earlier and model in (None, earlier.settings.model):
            model, recorded = earlier.settings.model, earlier.settings.config
            head = self._recorded_head(earlier) if head is None else head
        elif model is None and init in (None, "none", "imagenet"):
            model = PAPER_MODEL
            if not (self._is_benchmark or head or init or config.recipe_name or config.model):
                model = CUSTOM_DATA_MODEL
                note(
                    f"Using {model} and its strong recipe, which measure best on custom data. It "
                    f"needs no head branch. For the paper's model, pass --model {PAPER_MODEL}."
                )
        return choose_init(model, head, init, config.model, self._datasets, recorded)

    def recipe(self, init: ModelInit, samples: int) -> tuple[str, Recipe]:
        """A recipe for so many training samples, and its name."""
        config, earlier = self._config, self._earlier and self._earlier.settings
        if earlier and earlier.recipe and config.recipe_name in (None, earlier.recipe_name):
            return earlier.recipe_name, _checked(config.adjust(earlier.recipe), init)
        recipes = init.config.recipes(self._dataset.family)
        name = config.recipe_name or next(iter(recipes))
        if name not in recipes:
            raise unknown_name("recipe", name, recipes)
        recipe = _checked(config.adjust(recipes[name]), init)
        if init.config.task != "gaze" or (
            name == "paper" and (config.recipe_name or self._is_benchmark)
        ):
            return name, recipe
        adapted = recipe.for_samples(samples, fixed=config.recipe)
        if adapted != recipe:
            note(f"{samples:,} faces are few, so the recipe is adapted to give more steps.")
        return name, adapted

    def _recorded_head(self, earlier: Run) -> RunLocation | None:
        recorded, origin = earlier.settings.head, earlier.record.origins.get("head", "")
        if recorded == "none":
            return None  # It has no head branch, or that came with --init.
        if recorded == "imagenet":
            return recorded
        for folder in (self._folder / HEAD_COPY_NAME, Path(origin)):
            run = open_run(folder) if (folder / RECORD_NAME).is_file() else None
            if run and run.record.result and WeightSource.of_run(run).name == recorded:
                return run
        raise GazekitError(
            f"{earlier.folder} was begun with the head branch in {origin}, which has changed or "
            "gone. Name a copy of that run with --head, or train into another folder."
        )


def _checked(recipe: Recipe, init: ModelInit) -> Recipe:
    if recipe.loss != "own" and init.config.task != "gaze":
        raise UsageError("A head-pose model brings its own loss. Take loss out of the config.")
    if recipe.loss not in ("own", *LOSSES):
        raise unknown_name("loss", recipe.loss, ("own", *LOSSES))
    return recipe
