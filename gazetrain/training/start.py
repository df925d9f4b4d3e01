"""Which model a run trains, and the weights that it starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from gazedata.common.errors import GazekitError, UsageError, unknown_name
from gazedata.shards.index import Shards

from ..models import MODELS
from ..models.base import Model, ModelConfig
from ..models.head_pose import HeadPoseConfig
from ..models.imagenet import imagenet_weights
from ..models.resnet import ResNet
from ..models.three_branch import ThreeBranchConfig
from ..runs.lineage import Lineage
from ..runs.run import HEAD_POSE_MODEL, RECORD_NAME, Run, RunLocation, open_run
from ..runs.weights import below
from .options import updated

DEFAULT_HEAD_RUN = Path("runs/head")
HEAD_COPY_NAME = "head-branch"
"""Where a run or a cross-validation keeps the head-pose run that it began with."""
IMAGENET = Lineage(
    licences=("ImageNet weights from timm: Apache-2.0; ImageNet itself is for research only",)
)

Origin = Run | Literal["imagenet", "none"]


@dataclass(frozen=True)
class Start:
    model: str
    config: ModelConfig
    init: Origin
    """Where the model's weights come from. ImageNet has them only for its trunk."""
    head: Origin = "none"
    """Where the head branch's trunk comes from, if not from `init`."""

    @property
    def lineage(self) -> Lineage:
        lineages = (_lineage(origin) for origin in (self.init, self.head))
        return sum(lineages, Lineage())

    def keep_head(self, folder: Path) -> None:
        """Copy the head-pose run into `folder`, which then resumes whatever becomes of that run."""
        if isinstance(self.head, Run):
            self.head.copy_to(folder / HEAD_COPY_NAME)

    def build(self, size_px: int, seed: int) -> Model:
        torch.manual_seed(seed)
        model = self.config.build(size_px)
        if isinstance(self.init, Run):
            _load_all(model, self.init)
        trunk = getattr(model, "trunk", None)
        if isinstance(trunk, ResNet) and isinstance(self.head, Run):
            trunk.load_state_dict(below("trunk.", self.head.weights()))
        elif isinstance(trunk, ResNet) and "imagenet" in (self.init, self.head):
            weights = imagenet_weights(trunk.name)
            trunk.load_state_dict({name: weights[name] for name in trunk.state_dict()})
        return model


def identity(origin: Origin) -> str:
    """A name for the weights that does not depend on where they lie."""
    return f"weights {origin.result.weights_checksum[:16]}" if isinstance(origin, Run) else origin


def location(origin: Origin) -> str:
    return str(origin.folder) if isinstance(origin, Run) else origin


def head_pose_start(
    trunk: str | None, init: RunLocation, recipe_name: str, options: Mapping[str, Any]
) -> Start:
    origin = _origin(init, HEAD_POSE_MODEL, "--init")
    config = origin.settings.config if isinstance(origin, Run) else HeadPoseConfig()
    changes = {"output": "hopenet"} if recipe_name == "hopenet" else {}
    changes |= dict(options) | ({"trunk": trunk} if trunk else {})
    config = updated(config, changes, "[model] key")
    if origin == "none" and getattr(config, "output") == "hopenet":  # noqa: B009
        raise UsageError(
            "Hopenet keeps its stem and its batch statistics fixed, so it cannot start from "
            "random weights. Leave out --init none, or use the default recipe."
        )
    return Start(HEAD_POSE_MODEL, config, origin)


def gaze_start(
    model: str | None,
    head: RunLocation | None,
    init: RunLocation | None,
    options: Mapping[str, Any],
    parts: Sequence[Shards],
    recorded: ModelConfig | None = None,
) -> Start:
    """Without `model`, `init` must be a run. `recorded` replaces the default options."""
    name = model and model.lower()
    if name is not None and name not in MODELS:
        raise unknown_name("model", name, MODELS)
    origin = _origin(init or "none", name, "--init")
    if origin == "imagenet":
        raise UsageError(
            "--init takes a gaze run. For an ImageNet head branch, use --head imagenet."
        )
    if isinstance(origin, Run):
        name, config = origin.settings.model, origin.settings.config
    else:
        assert name is not None
        config = MODELS[name].for_shards(parts)
        origin = "imagenet" if config.starts_from_imagenet and init is None else "none"
    config = updated(recorded or config, options, "[model] key")

    if not isinstance(config, ThreeBranchConfig) or config.head_trunk == "none":
        if head not in (None, "none"):
            raise UsageError(f"This {name} has no head branch. Leave out --head.")
        return Start(name, config, origin)
    if head is None and isinstance(origin, Run):
        return Start(name, config, origin)
    branch = _default_head() if head is None else _origin(head, HEAD_POSE_MODEL, "--head")
    if isinstance(branch, Run):
        trunk = branch.settings.model_options["trunk"]
        if options.get("head_trunk", trunk) != trunk:
            raise UsageError(f"{branch.folder} has a {trunk}. Take head_trunk out of the config.")
        config = replace(config, head_trunk=trunk)
    elif branch == "none":
        config = replace(config, head_trunk="none")
    return Start(name, config, origin, branch)


def _default_head() -> Origin:
    if (DEFAULT_HEAD_RUN / RECORD_NAME).exists() and open_run(DEFAULT_HEAD_RUN).record.result:
        return _origin(DEFAULT_HEAD_RUN, HEAD_POSE_MODEL, "--head")
    return "imagenet"


def _origin(given: RunLocation, model: str | None, option: str) -> Origin:
    """A finished run of `model` (None: of any gaze model), or one of the two words."""
    if given == "imagenet":
        return "imagenet"
    if given == "none":
        return "none"
    run = open_run(given)
    found = run.settings.model
    if found != model and (model is not None or found == HEAD_POSE_MODEL):
        raise UsageError(
            f"{option} needs a {model or 'gaze'} run, and {run.folder} is a {found} run."
        )
    _ = run.result  # Refuses an unfinished run.
    return run


def _lineage(origin: Origin) -> Lineage:
    if isinstance(origin, Run):
        return origin.record.lineage
    return IMAGENET if origin == "imagenet" else Lineage()


def _load_all(model: Model, run: Run) -> None:
    weights = run.weights()
    ours, theirs = ({k: t.shape for k, t in w.items()} for w in (model.state_dict(), weights))
    if misfits := sorted(k for k in ours | theirs if ours.get(k) != theirs.get(k)):
        raise GazekitError(
            f"The weights of {run.folder} do not fit this model: {misfits[0]} differs. Use that "
            f"run's model options and head trunk, on faces of {run.settings.framing.size_px} px."
        )
    model.load_state_dict(weights)
