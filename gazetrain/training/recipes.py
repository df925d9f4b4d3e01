"""How to train: the papers' recipes, and our own."""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from gazedata.common.errors import UsageError, counted, unknown_name

from ..data.augment import Augmentation

MAX_EPOCHS, MAX_BATCH = 100_000, 65_536
MIN_STEPS, MIN_BATCH, MAX_ADDED_EPOCHS = 1000, 16, 100


@dataclass(frozen=True)
class Recipe:
    """AdamW and its schedule. Points in time are shares of the run, so they scale with `epochs`."""

    epochs: int
    batch_size: int
    lr: float
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.0
    loss: Literal["l1", "l2", "angular", "own"] = "l1"
    """On pitch and yaw, on the angle to the true gaze, or the one that the model brings."""
    warmup: float = 0.0
    decay: Literal["none", "steps", "cosine"] = "none"
    decay_start: float = 1.0
    decay_every: float = 1.0
    decay_factor: float = 1.0
    """With "steps", the rate is multiplied by this at `decay_start`, and every `decay_every`."""
    average: float = 0.0
    """The model is a moving average of the weights over about this share of the run."""
    augmentation: Augmentation = field(default_factory=Augmentation)

    def __post_init__(self) -> None:
        rules = {
            f"epochs must be from 1 to {MAX_EPOCHS:,}": 1 <= self.epochs <= MAX_EPOCHS,
            f"batch_size must be from 2 to {MAX_BATCH:,}": 2 <= self.batch_size <= MAX_BATCH,
            "lr must be above 0": 0 < self.lr < math.inf,
            "betas must be at least 0 and below 1": all(0 <= beta < 1 for beta in self.betas),
            "decay_every must be above 0": self.decay_every > 0,
        }
        for name in ("weight_decay", "warmup", "decay_start", "decay_factor", "average"):
            rules[f"{name} must be from 0 to 1"] = 0 <= getattr(self, name) <= 1
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UsageError(f"The recipe's {broken[0]}.")

    def __str__(self) -> str:
        return (
            f"{counted(self.epochs, 'epoch')}, batch {self.batch_size}, learning rate {self.lr:g}"
        )

    def for_samples(self, samples: int, fixed: Container[str] = ()) -> Self:
        """With enough steps for a small set: by smaller batches first, then by more epochs."""
        batch_size, epochs = self.batch_size, self.epochs
        while (
            "batch_size" not in fixed
            and batch_size >= 2 * MIN_BATCH
            and samples * epochs < MIN_STEPS * batch_size
        ):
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


def _stepped(recipe: Recipe, warmup: float, start: float, every: float, factor: float) -> Recipe:
    """Add a schedule that a paper states in epochs."""
    return replace(
        recipe,
        warmup=warmup / recipe.epochs,
        decay="steps",
        decay_start=start / recipe.epochs,
        decay_every=every / recipe.epochs,
        decay_factor=factor,
    )


_SLOW_BETAS = (0.9, 0.999)

# By the start of the model's name, then by the dataset's family. None stands for any other.
_PUBLISHED: dict[str, dict[str | None, Recipe]] = {
    "gazetr": {
        None: _stepped(Recipe(80, 512, 5e-4), warmup=5, start=65, every=60, factor=0.5),
        "gaze360": _stepped(Recipe(80, 256, 5e-4, _SLOW_BETAS), 5, 65, 60, 0.5),
        "eth-xgaze": _stepped(Recipe(50, 512, 5e-4, _SLOW_BETAS), 3, 13, 10, 0.5),
    },
    # A tenth every 8,000 steps, which is 12.2 epochs of an MPIIFaceGaze fold.
    "dilated-net": {None: _stepped(Recipe(100, 64, 1e-3, loss="l2"), 0, 12.2, 12.2, 0.1)},
    "l2cs": {None: Recipe(50, 16, 1e-5, _SLOW_BETAS, loss="own")},
    "": {
        None: _stepped(Recipe(18, 64, 2e-4, weight_decay=0.01), 2, 14, 18, 0.5),
        "gaze360": _stepped(Recipe(80, 100, 1e-4, weight_decay=0.01), 0, 1, 1, 0.97),
    },
}

HEAD_RECIPES = {
    "rotation": Recipe(
        epochs=20,
        batch_size=16,
        lr=2e-3,
        weight_decay=0.01,
        loss="own",
        warmup=0.1,
        decay="cosine",
        augmentation=Augmentation(mirror=True, shift=0.02, zoom=0.05, roll_deg=15, color=0.1),
    ),
    "hopenet": Recipe(
        epochs=25,
        batch_size=128,
        lr=1e-5,
        betas=_SLOW_BETAS,
        loss="own",
        augmentation=Augmentation(mirror=True, shift=0.033, zoom=0.08, blur=0.05),
    ),
}


def gaze_recipe(name: str, model: str, family: str) -> Recipe:
    """The recipe "paper" or "strong", for a model on a family of datasets."""
    by_family = next(recipes for start, recipes in _PUBLISHED.items() if model.startswith(start))
    paper = by_family.get(family, by_family[None])
    recipes = {"paper": paper, "strong": _strong(paper, by_family is _PUBLISHED[""])}
    if model == "eye-band":
        recipes["strong"] = _EYE_BAND
    if name not in recipes:
        raise unknown_name("recipe", name, recipes)
    return recipes[name]


_REAL_FACES = Augmentation(mirror=True, shift=0.02, zoom=0.08, color=0.2, blur=0.5, light=0.3)
"""The shift and the zoom exceed the face finder's scatter, so live crops look like the stored."""

_EYE_BAND = Recipe(
    epochs=12,
    batch_size=16,
    lr=3e-4,
    weight_decay=0.01,
    loss="own",
    warmup=0.1,
    decay="cosine",
    augmentation=replace(_REAL_FACES, roll_deg=10),
)


def _strong(paper: Recipe, is_mobile_former: bool) -> Recipe:
    """The paper's steps, put to better use."""
    return replace(
        paper,
        lr=10 * paper.lr if is_mobile_former else paper.lr,  # Measured only for that family.
        loss="angular",
        decay="cosine",
        average=0.05,
        augmentation=_REAL_FACES,
    )
