"""The model, head branch and recipe for options that the user has left out.

A run that has begun keeps those that it recorded, whatever the defaults have become since.
"""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from gazedata.common.errors import GazekitError, UsageError, unknown_name
from gazedata.common.plugins import code_checksums
from gazedata.faces.builtin import BUILTIN, is_builtin
from gazedata.progress import note
from gazedata.shards.index import Shards
from gazedata.sources import source_of

from ..batch import FIELDS
from ..config import Recipe, TrainConfig
from ..models import BUILTIN_MODEL, LOSSES, all_models, is_own_model
from ..runs.run import RECORD_NAME, Run, RunLocation, open_run
from .model_init import HEAD_COPY_NAME, ModelInit, WeightSource, choose_init

PAPER_MODEL, CUSTOM_DATA_MODEL = "three-branch", BUILTIN_MODEL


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
        known = all_models()  # This also loads the plugins' losses and fields.
        model = model if model is None or model in known else model.lower()
        if is_builtin(init):
            if model not in (None, BUILTIN_MODEL):
                raise UsageError(f"--init {BUILTIN} is an {BUILTIN_MODEL}. Leave out --model.")
            model, init = BUILTIN_MODEL, None
        if earlier and model in (None, earlier.settings.model):
            model = earlier.settings.model
            if model not in known and not is_own_model(model):
                earlier.ask_for_plugins(model)
            # A plugin's options are the user's own settings, and no default.
            recorded = earlier.settings.config if is_own_model(model) else None
            if head is None or str(head) == earlier.record.origins.get("head"):
                head = self._recorded_head(earlier) or head
        elif model is None and init in (None, "none", "imagenet"):
            model = PAPER_MODEL
            if not self._is_benchmark and (head or init or config.recipe_name or config.model):
                note(
                    f"With these options, the model is {model}. On custom data, "
                    f"--model {CUSTOM_DATA_MODEL} measures better."
                )
            elif not self._is_benchmark:
                model = CUSTOM_DATA_MODEL
                note(
                    f"Using {model}, from the {BUILTIN} weights, which measures best on custom "
                    f"data. For the paper's model, pass --model {PAPER_MODEL}."
                )
        return choose_init(model, head, init, config.model, self._datasets, recorded)

    def code(self, init: ModelInit, recipe: Recipe) -> dict[str, str]:
        """The hashes of the user's own model, loss and fields."""
        if self._earlier and self._earlier.is_from_0_1:
            return {}
        readers = (field.read for field in FIELDS.values())
        return code_checksums([type(init.config), LOSSES.get(recipe.loss, Recipe), *readers])

    def recipe(self, init: ModelInit) -> tuple[str, Recipe]:
        """With its name, and with the user's changes."""
        config, earlier = self._config, self._earlier and self._earlier.settings
        if earlier and earlier.recipe and config.recipe_name in (None, earlier.recipe_name):
            if self._earlier and earlier.recipe.loss not in ("auto", "own", *LOSSES):
                self._earlier.ask_for_plugins(f"the loss {earlier.recipe.loss}")
            return earlier.recipe_name, _checked(config.adjust(earlier.recipe), init)
        recipes = {k.lower(): v for k, v in init.config.recipes(self._dataset.family).items()}
        name = config.recipe_name or next(iter(recipes))
        if name not in recipes:
            raise unknown_name("recipe", name, recipes)
        return name, _checked(config.adjust(recipes[name]), init)

    def with_enough_steps(self, init: ModelInit, name: str, recipe: Recipe, samples: int) -> Recipe:
        """For so many training samples. A recorded recipe stays, and so does a published one."""
        is_published = name == "paper" and (self._config.recipe_name or self._is_benchmark)
        if self._earlier or is_published or init.config.task != "gaze":
            return recipe
        adapted = recipe.for_samples(samples, fixed=self._config.recipe)
        if adapted != recipe:
            note(f"{samples:,} faces are few, so the recipe is adapted to give more steps.")
        return adapted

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
    if recipe.loss not in ("own", "auto") and init.config.task != "gaze":
        raise UsageError("A head-pose model brings its own loss. Take loss out of the config.")
    if recipe.uncertainty and init.config.task != "gaze":
        raise UsageError("Only a gaze model can learn its uncertainty. Take that setting out.")
    if recipe.loss not in ("auto", "own", *LOSSES):
        raise unknown_name("loss", recipe.loss, ("auto", "own", *LOSSES))
    if isinstance(loss := LOSSES.get(recipe.loss), nn.Module) and list(loss.parameters()):
        raise UsageError(
            f"The loss {recipe.loss} has parameters, which would never learn. Put them into the "
            "model, and the loss into its own_loss."
        )
    return recipe
