"""What a user can set for training: the recipe, the run-time settings, and how they are given."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, TypeVar

from gazedata.common.errors import UsageError, counted, unknown_name
from gazedata.common.inputs import read_toml
from gazedata.common.serialization import parse
from gazedata.progress import note

Dataclass = TypeVar("Dataclass")
Precision = Literal["auto", "float32", "bfloat16"]

MAX_EPOCHS, MAX_BATCH = 100_000, 65_536
MIN_STEPS, MIN_BATCH, MAX_ADDED_EPOCHS = 1000, 16, 100
_MAX_AUGMENTATION = {"shift": 0.5, "zoom": 0.5, "stretch": 0.5, "roll_deg": 180}
_MAX_AUGMENTATION |= dict.fromkeys(["color", "blur", "light", "glare", "noise", "head_dropout"], 1)


@dataclass(frozen=True)
class Augmentation:
    """Each amount is the largest change, either way. Zero switches it off."""

    mirror: bool = False
    shift: float = 0.0
    """As a fraction of the crop's side."""
    zoom: float = 0.0
    roll_deg: float = 0.0
    color: float = 0.0
    """Brightness, contrast and saturation, and a third as much of each channel's gain."""
    blur: float = 0.0
    """The fraction of the faces that are blurred."""
    light: float = 0.0
    """The logarithm of the gamma, and of a gain that varies smoothly across the face."""
    stretch: float = 0.0
    """A change of height alone, which stands for other shapes of face and eye."""
    glare: float = 0.0
    """Bright patches, as from glasses. Like `noise`, it is a fraction of white."""
    noise: float = 0.0
    head_dropout: float = 0.0
    """The fraction of the faces whose cached head features are zeroed."""

    def __post_init__(self) -> None:
        for name, most in _MAX_AUGMENTATION.items():
            if not 0 <= getattr(self, name) <= most:
                raise UsageError(f"The augmentation's {name} must be from 0 to {most}.")


REAL_FACES = Augmentation(mirror=True, shift=0.02, zoom=0.08, color=0.2, blur=0.5, light=0.3)
"""The shift and the zoom exceed the face finder's scatter, so that live crops are nothing new."""


@dataclass(frozen=True)
class Recipe:
    """How to train. Points in time are fractions of the run, so they scale with `epochs`."""

    epochs: int
    batch_size: int
    lr: float
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.0
    loss: str = "auto"
    """A name in `LOSSES`, or "own" for the model's. "auto" is that if it has one, else "l1"."""
    warmup: float = 0.0
    decay: Literal["none", "steps", "cosine"] = "none"
    decay_start: float = 1.0
    decay_every: float = 1.0
    decay_factor: float = 1.0
    """With "steps", `lr` is multiplied by this at `decay_start`, and every `decay_every`."""
    average: float = 0.0
    """The saved model is a moving average (EMA) of the weights over this fraction of the run."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The first of `betas` is SGD's momentum."""
    accumulation_steps: int = 1
    """Each batch goes through the model in so many parts, to save memory."""
    clip_norm: float = 0.0
    """The largest norm of the gradient, or 0 for no clipping."""
    patience: int = 0
    """Stop after so many epochs without a lower validation error, or 0 for never."""
    data_fraction: float = 1.0
    """Of each training subject's samples."""
    uncertainty: bool = False
    """Whether the model also learns to give `uncertainty_deg`, after its last epoch."""

    def __post_init__(self) -> None:
        rules = {
            f"epochs must be from 1 to {MAX_EPOCHS:,}": 1 <= self.epochs <= MAX_EPOCHS,
            f"batch_size must be from 2 to {MAX_BATCH:,}": 2 <= self.batch_size <= MAX_BATCH,
            "lr must be above 0": 0 < self.lr < math.inf,
            "betas must be at least 0 and below 1": all(0 <= beta < 1 for beta in self.betas),
            "decay_every must be above 0": self.decay_every > 0,
            "accumulation_steps must be at least 1": self.accumulation_steps >= 1,
            "clip_norm and patience must be 0 or more": self.clip_norm >= 0 and self.patience >= 0,
            "data_fraction must be above 0 and at most 1": 0 < self.data_fraction <= 1,
        }
        for name in ("weight_decay", "warmup", "decay_start", "decay_factor", "average"):
            rules[f"{name} must be from 0 to 1"] = 0 <= getattr(self, name) <= 1
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UsageError(f"The recipe's {broken[0]}.")

    def __str__(self) -> str:
        return (
            f"{counted(self.epochs, 'epoch')}, batch {self.batch_size}, learning rate {self.lr:g}"
        )

    @property
    def needs_validation(self) -> bool:
        return self.patience > 0 or self.uncertainty

    def stepped(self, warmup: float, start: float, every: float, factor: float) -> Self:
        """With a step schedule that is stated in epochs, as papers do."""
        return replace(
            self,
            warmup=warmup / self.epochs,
            decay="steps",
            decay_start=start / self.epochs,
            decay_every=every / self.epochs,
            decay_factor=factor,
        )

    def strengthened(self) -> Self:
        """The "strong" form of a paper's recipe: the same steps, put to better use."""
        loss = "auto" if self.loss == "auto" else "angular"
        return replace(self, loss=loss, decay="cosine", average=0.05, augmentation=REAL_FACES)

    def for_samples(self, samples: int, fixed: Collection[str] = ()) -> Self:
        """With enough steps for a small set: by smaller batches first, then by more epochs."""
        batch_size, epochs = self.batch_size, self.epochs
        if "batch_size" not in fixed:
            while batch_size >= 2 * MIN_BATCH and samples * epochs < MIN_STEPS * batch_size:
                batch_size //= 2
        if "epochs" not in fixed:
            needed = math.ceil(MIN_STEPS / math.ceil(samples / batch_size))
            epochs = max(epochs, min(needed, MAX_ADDED_EPOCHS))
        return replace(self, batch_size=batch_size, epochs=epochs)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 0."""
        done = (step + 0.5) / steps
        if done < self.warmup:
            return self.lr * done / self.warmup
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
        if self.decay == "steps" and done >= self.decay_start:
            decays = 1 + (done - self.decay_start) // self.decay_every
            return self.lr * self.decay_factor**decays
        return self.lr


@dataclass(frozen=True)
class RuntimeConfig:
    """How a run is carried out. These may change when it resumes."""

    device: str = "auto"
    precision: Precision = "auto"
    compile: Literal["auto"] | bool = "auto"
    cuda_graphs: bool = False
    threads: int | None = None
    """For decoding."""
    memory_gib: float | None = None
    """For decoded images."""
    checkpoint_every_s: float = 300.0
    tensorboard: bool = True
    trust_labels: bool = False

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= 256:
            raise UsageError("threads must be from 1 to 256.")
        if not (0 <= (self.memory_gib or 0) < 2**20 and self.checkpoint_every_s >= 0):
            raise UsageError("memory_gib and checkpoint_every_s must be 0 or more.")


class TrainingOptions(TypedDict, total=False):
    """Keyword arguments of `train`, `pretrain_head` and `crossval`. They win over `config`."""

    recipe: str | None
    epochs: int | None
    batch_size: int | None
    lr: float | None
    seed: int | None
    device: str | None
    config: str | Path | Mapping[str, Any] | None
    """A TOML file, or its content as a dictionary."""
    set: Mapping[str, Any] | None
    """Keys of `config` that win over it, such as {"augmentation.mirror": True}."""
    trust_labels: bool | None
    """Go on although the images contradict the labels."""
    callbacks: Sequence[Callable[[Any], object]] | None
    """Each is called with a `Progress` for every step and every epoch."""


@dataclass(frozen=True)
class TrainConfig:
    """The user's options, sorted by what they change."""

    recipe_name: str | None
    seed: int
    runtime: RuntimeConfig
    recipe: dict[str, Any]
    augmentation: dict[str, Any]
    model: dict[str, Any]
    overrides: tuple[str, ...]
    """The names of the given options that replace a default model, head branch or recipe."""
    callbacks: tuple[Callable[[Any], object], ...] = ()

    @classmethod
    def of(cls, options: TrainingOptions, **others: object) -> Self:
        """`others` are options that the caller handles itself."""
        _refuse_unknown(options, TrainingOptions.__annotations__, "option")
        given: dict[str, Any] = {
            name: value for name, value in options.items() if value is not None
        }
        config, callbacks = given.pop("config", {}), given.pop("callbacks", ())
        if not isinstance(config, Mapping):
            config = read_toml(Path(config), invalid=UsageError)
        values = dict(config)
        for key, value in given.pop("set", {}).items():
            table, _, name = key.rpartition(".")
            values |= {table: {**_table(values, table), name: value}} if table else {name: value}
        values |= given
        runtime_keys, recipe_keys = _names(RuntimeConfig), _names(Recipe)
        _refuse_unknown(values, ["recipe", "seed", "model", *recipe_keys, *runtime_keys], "setting")

        tables: dict[str, Any] = {name: _table(values, name) for name in ("augmentation", "model")}
        recipe_keys.remove("augmentation")
        overrides = [name for name, value in others.items() if value is not None]
        overrides += [name for name in ("recipe", *recipe_keys) if name in values]
        overrides += [f"{name}.{key}" for name, table in tables.items() for key in table]
        runtime = {key: values[key] for key in runtime_keys if key in values}
        return cls(
            recipe_name=str(values["recipe"]).lower() if "recipe" in values else None,
            seed=checked_seed(values.get("seed", 0)),
            runtime=updated(RuntimeConfig(), runtime, "setting"),
            recipe={key: values[key] for key in recipe_keys if key in values},
            overrides=tuple(overrides),
            callbacks=(callbacks,) if callable(callbacks) else tuple(callbacks),
            **tables,
        )

    def adjust(self, recipe: Recipe) -> Recipe:
        augmentation = updated(recipe.augmentation, self.augmentation, "[augmentation] key")
        recipe = updated(recipe, self.recipe | {"augmentation": augmentation}, "setting")
        has_steps = recipe.decay == "steps" and recipe.decay_factor < 1 and recipe.decay_start < 1
        asks_for_steps = any(key.startswith("decay_") for key in self.recipe)
        if not has_steps and (asks_for_steps or self.recipe.get("decay") == "steps"):
            note(
                "The learning rate will not fall in steps: that takes decay = steps, and both "
                "decay_start and decay_factor below 1."
            )
        return recipe


def checked_seed(seed: object) -> int:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"A seed is a whole number from 0 to {2**32 - 1:,}, not {seed!r}.")
    return seed


def updated(instance: Dataclass, changes: Mapping[str, Any], what: str) -> Dataclass:
    """A copy of a dataclass with the user's changes, each checked by name and by type."""
    _refuse_unknown(changes, _names(instance), what)
    try:
        return parse(type(instance), asdict(instance) | dict(changes))  # type: ignore[call-overload]
    except ValueError as error:
        raise UsageError(f"Wrong value for the {what} {error}.") from None


def _table(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(table := values.get(name, {}), Mapping):
        raise UsageError(f"In the config, {name} is a table: put its keys under [{name}].")
    return table


def _names(instance: Any) -> list[str]:
    return [each.name for each in fields(instance)]


def _refuse_unknown(given: Mapping[str, Any], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(what, name, known)
