"""What the three training commands share: their options, and a TOML file for all the rest."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from gazedata.common.errors import UsageError, unknown_name
from gazedata.common.inputs import read_toml
from gazedata.common.serialization import parse

from ..hardware import Precision
from ..runs.run import Run
from .recipes import Recipe

Record = TypeVar("Record")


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


@dataclass(frozen=True)
class Runtime:
    """How a run is carried out. None of this counts as a setting: a run may resume with other."""

    device: str = "auto"
    precision: Precision = "auto"
    compile: Literal["auto"] | bool = "auto"
    cuda_graphs: bool = False
    threads: int | None = None
    """For decoding."""
    memory_gib: float | None = None
    """For decoded images."""
    checkpoint_every_s: float = 300.0

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= 256:
            raise UsageError("threads must be from 1 to 256.")
        if not (0 <= (self.memory_gib or 0) < 2**20 and self.checkpoint_every_s >= 0):
            raise UsageError("memory_gib and checkpoint_every_s must be 0 or more.")


@dataclass(frozen=True)
class Choices:
    """The user's options, sorted by what they change."""

    recipe_name: str | None
    seed: int
    runtime: Runtime
    recipe: dict[str, Any]
    augmentation: dict[str, Any]
    model: dict[str, Any]
    overrides: tuple[str, ...]
    """The names of the given options that replace a default model, head branch or recipe."""

    def continuing(self, earlier: Run | None) -> Run | None:
        """The earlier run, if its settings may stand in for the defaults.

        They may not once an option is dropped: that asks for another run than the one recorded.
        """
        return earlier if earlier and set(earlier.record.overrides) <= set(self.overrides) else None

    def adjust(self, recipe: Recipe) -> Recipe:
        augmentation = updated(recipe.augmentation, self.augmentation, "[augmentation] key")
        return updated(recipe, self.recipe | {"augmentation": augmentation}, "setting")


def read_options(options: TrainingOptions, **others: object) -> Choices:
    """`others` are options that the caller handles itself."""
    _refuse_unknown(options, TrainingOptions.__annotations__, "option")
    given = {name: value for name, value in options.items() if value is not None}
    config = given.pop("config", {})
    values = dict(config if isinstance(config, Mapping) else read_toml(Path(str(config)))) | given
    runtime_keys, recipe_keys = _names(Runtime), _names(Recipe)
    _refuse_unknown(values, ["recipe", "seed", "model", *recipe_keys, *runtime_keys], "setting")

    tables: dict[str, Any] = {name: values.pop(name, {}) for name in ("augmentation", "model")}
    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise UsageError(f"In the config, {name} is a table: put its keys under [{name}].")
    recipe_name = values.get("recipe")
    overrides = [name for name, value in others.items() if value is not None]
    overrides += [name for name in ("recipe", *recipe_keys) if name in values]
    overrides += [f"{name}.{key}" for name, table in tables.items() for key in table]
    return Choices(
        overrides=tuple(overrides),
        recipe_name=None if recipe_name is None else str(recipe_name).lower(),
        seed=checked_seed(values.get("seed", 0)),
        runtime=updated(Runtime(), {k: values[k] for k in runtime_keys if k in values}, "setting"),
        recipe={key: values[key] for key in recipe_keys if key in values},
        **tables,
    )


def checked_seed(seed: object) -> int:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise UsageError(f"A seed is a whole number from 0 to {2**32 - 1:,}, not {seed!r}.")
    return seed


def updated(record: Record, changes: Mapping[str, Any], what: str) -> Record:
    """A copy of a dataclass with the user's changes, each checked by name and by type."""
    _refuse_unknown(changes, _names(record), what)
    try:
        return parse(type(record), asdict(record) | dict(changes))  # type: ignore[call-overload]
    except ValueError as error:
        raise UsageError(f"Wrong value for the {what} {error}.") from None


def _names(record: Any) -> list[str]:
    return [field.name for field in fields(record)]


def _refuse_unknown(given: Mapping[str, Any], known: Any, what: str) -> None:
    for name in given:
        if name not in known:
            raise unknown_name(what, name, known)
