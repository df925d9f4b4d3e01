"""Which model a run trains, and the weights that it starts from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError
from gazedata.shards.index import Shards

from ..config import updated
from ..models import HEAD_POSE_MODEL, find_model
from ..models.base import Model, ModelConfig, Pretrained
from ..models.resnet import imagenet
from ..models.weights import strip_prefix
from ..runs.lineage import Lineage
from ..runs.run import RECORD_NAME, WEIGHTS_NAME, Run, RunLocation, open_run, trainable

DEFAULT_HEAD_RUN = Path("runs/head")
HEAD_COPY_NAME = "head-branch"
"""Where a run or a cross-validation keeps the head-pose run that it began with."""


@dataclass(frozen=True)
class WeightSource:
    """A finished run, pretrained weights or, by default, nothing."""

    name: str = "none"
    """It does not depend on where the weights lie."""
    lineage: Lineage = field(default_factory=Lineage)
    load: Callable[[Any], object] = lambda module: None
    run: Run | None = None

    @classmethod
    def of_pretrained(cls, weights: Pretrained) -> Self:
        return cls(weights.name, Lineage(licences=(weights.terms,)), weights.load)

    @classmethod
    def of_run(cls, run: Run, prefix: str = "") -> Self:
        """Of its weights, only those below `prefix`."""

        def load(module: nn.Module) -> None:
            weights = strip_prefix(prefix, trainable(run.weights()))
            ours, theirs = (
                {k: t.shape for k, t in w.items()} for w in (module.state_dict(), weights)
            )
            if misfits := sorted(k for k in ours | theirs if ours.get(k) != theirs.get(k)):
                raise GazekitError(
                    f"The weights of {run.folder} do not fit this model: {misfits[0]} differs. Use "
                    f"that run's model options, on faces of {run.settings.framing.size_px} px."
                )
            module.load_state_dict(weights)

        return cls(f"weights {run.result.weights_checksum[:16]}", run.record.lineage, load, run)

    @property
    def location(self) -> str:
        return str(self.run.folder) if self.run else self.name


@dataclass(frozen=True)
class ModelInit:
    model: str
    config: ModelConfig
    weights: WeightSource
    head: WeightSource = field(default_factory=WeightSource)
    """For the head branch, if that does not come with `weights`."""

    @property
    def lineage(self) -> Lineage:
        return self.weights.lineage + self.head.lineage

    def build(self, size_px: int, seed: int) -> Model:
        torch.manual_seed(seed)
        model = self.config.build(size_px)
        self.weights.load(model)
        self.head.load(model.head_branch)
        return model

    def describe(self, framing: Framing) -> Iterator[str]:
        for role, source in {"Head branch": self.head, "Starting weights": self.weights}.items():
            if source.name != "none":
                yield f"{role}: {source.location}"
            if source.run and source.run.result.failure:
                yield f"  That run {source.run.result.failure}"
            earlier = source.run.settings.framing if source.run else framing
            if contrast := framing.contrast(earlier):
                yield f"  {contrast}"

    def copy_head(self, folder: Path) -> None:
        """With a copy of the head-pose run, `folder` resumes whatever becomes of that run."""
        if self.head.run:
            self.head.run.copy_to(folder / HEAD_COPY_NAME)

    def discard_head_copy(self, folder: Path) -> None:
        """A finished run holds those weights itself, and needs only their record."""
        (folder / HEAD_COPY_NAME / WEIGHTS_NAME).unlink(missing_ok=True)


def choose_init(
    model: str | None,
    head: RunLocation | None,
    init: RunLocation | None,
    options: Mapping[str, Any],
    datasets: Sequence[Shards],
    recorded: ModelConfig | None = None,
) -> ModelInit:
    """Without `model`, `init` must be a gaze run. `recorded` replaces the default options."""
    run = None if init in (None, "none", "imagenet") else _finished_run(init, model, "--init")
    name = run.settings.model if run else str(model)
    default = recorded or (run.settings.config if run else find_model(name).for_shards(datasets))
    config = updated(default, options, "[model] key")
    if run:
        weights = WeightSource.of_run(run)
    elif config.pretrained and init != "none":
        weights = WeightSource.of_pretrained(config.pretrained)
    elif init == "imagenet":
        raise UsageError(
            "--init takes a gaze run. For an ImageNet head branch, use --head imagenet."
        )
    else:
        weights = WeightSource()

    if config.head_branch is None and head not in (None, "none"):
        raise UsageError(f"This {name} has no head branch. Leave out --head.")
    if config.head_branch is None or (head is None and run):
        return ModelInit(name, config, weights)
    if head is None:
        is_there = (DEFAULT_HEAD_RUN / RECORD_NAME).exists()
        head = (
            DEFAULT_HEAD_RUN
            if is_there and open_run(DEFAULT_HEAD_RUN).record.result
            else "imagenet"
        )
    if head == "none":
        return ModelInit(name, config.with_head_branch(None), weights)
    if head == "imagenet":
        return ModelInit(name, config, weights, WeightSource.of_pretrained(imagenet()))
    branch = _finished_run(head, HEAD_POSE_MODEL, "--head")
    trunk = branch.settings.model_options["trunk"]
    if config.head_branch not in (trunk, default.head_branch):
        raise UsageError(f"{branch.folder} has a {trunk}. Take the head's trunk out of the config.")
    return ModelInit(
        name, config.with_head_branch(trunk), weights, WeightSource.of_run(branch, "trunk.")
    )


def _finished_run(location: RunLocation | None, model: str | None, option: str) -> Run:
    """Of `model` or, if that is None, of any gaze model."""
    run = open_run(location or "")
    found = run.settings.model
    if found != model and (model is not None or run.settings.task != "gaze"):
        raise UsageError(
            f"{option} needs a {model or 'gaze'} run, and {run.folder} is a {found} run."
        )
    _ = run.result  # Refuses an unfinished run.
    return run
