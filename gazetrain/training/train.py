"""The two stages: a head-pose trunk first, then the gaze model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.progress import note
from gazedata.shards.index import Shards, open_shards
from gazedata.shards.manifest import MANIFEST_NAME, read_manifest
from gazedata.sources import source_of

from ..config import TrainConfig, TrainingOptions
from ..data.splits import Splitter
from ..distributed import is_first_on_node, join_ranks
from ..models import HEAD_POSE_MODEL
from ..runs.run import Run, RunLocation, begun_run
from ..tasks import TASKS
from .defaults import Defaults
from .job import TrainingJob
from .model_init import DEFAULT_HEAD_RUN

Locations = str | Path | Sequence[str | Path]


def pretrain_head(
    shards: Locations = (),
    out: str | Path = DEFAULT_HEAD_RUN,
    *,
    trunk: str | None = None,
    init: RunLocation = "imagenet",
    val_shards: Locations = (),
    all_subjects: bool = False,
    **options: Unpack[TrainingOptions],
) -> Run:
    """Train a head-pose model, whose trunk can then be a gaze model's head branch.

    `shards` is by default the one folder of a head-pose dataset at or just below the working
    directory. `init` is "imagenet", "none" or a head-pose run. Validation is as in `train`.
    """
    config = TrainConfig.of(options, trunk=trunk)
    model = {"output": "hopenet"} if config.recipe_name == "hopenet" else {}
    model |= config.model | ({"trunk": trunk} if trunk else {})
    if init == "none" and model.get("output") == "hopenet":
        raise UsageError(
            "Hopenet keeps its stem and its batch statistics fixed, so it cannot start from "
            "random weights. Leave out --init none, or use the default recipe."
        )
    config, shards = replace(config, model=model), shards or _find_head_pose_shards()
    return _fit(
        shards, Path(out), config, HEAD_POSE_MODEL, None, init, (), (), val_shards, all_subjects
    )


def train(
    shards: Locations,
    out: str | Path = "runs/gaze",
    *,
    model: str | None = None,
    head: RunLocation | None = None,
    init: RunLocation | None = None,
    test_subject: str | Sequence[str] | None = None,
    val_subject: str | Sequence[str] | None = None,
    val_shards: Locations = (),
    all_subjects: bool = False,
    **options: Unpack[TrainingOptions],
) -> Run:
    """Train a gaze model into the folder `out`. Called again, it resumes.

    `model` is by default "eye-net" for custom data, and otherwise "three-branch". `head` is a
    head-pose run, "imagenet" or "none"; by default `runs/head` if that is finished.
    With `test_subject` (one name or several) or `all_subjects`, there is no validation and the last
    epoch is kept. Otherwise the best epoch is, on the official val split or a tenth of the
    subjects; `val_subject` or `val_shards` replaces those, also beside test subjects. An official
    test split is never used. Called with more epochs, a finished run goes on.
    """
    config = TrainConfig.of(options, model=model, head=head)
    testers, validators = (
        [x] if isinstance(x, str) else list(x or ()) for x in (test_subject, val_subject)
    )
    return _fit(
        shards, Path(out), config, model, head, init, testers, validators, val_shards, all_subjects
    )


def _fit(
    shards: Locations,
    folder: Path,
    config: TrainConfig,
    model: str | None,
    head: RunLocation | None,
    init: RunLocation | None,
    test_subjects: Sequence[str],
    val_subjects: Sequence[str],
    val_shards: Locations,
    all_subjects: bool,
) -> Run:
    if sum(map(bool, (val_subjects, val_shards, all_subjects))) > 1:
        raise UsageError("Give only one of --val-subject, --val-shards and --all-subjects.")
    datasets, validation_sets = open_all(shards), open_all(val_shards) if val_shards else []
    defaults = Defaults(datasets, config, folder, earlier := begun_run(folder))
    model_init = defaults.model_init(model, head, init)
    label = TASKS[model_init.config.task].label
    splitter = Splitter(datasets, label, model_init.lineage, validation_sets)
    name, recipe = defaults.recipe(model_init)
    validate = not all_subjects and (not test_subjects or recipe.needs_validation)
    split = splitter.split(test_subjects, validate, val_subjects).sampled(recipe.data_fraction)
    recipe = defaults.with_enough_steps(model_init, name, recipe, split.training_samples)
    code = defaults.code(model_init, recipe)
    job = TrainingJob(split.datasets, model_init, name, recipe, code, config, join_ranks())
    if not earlier:
        job.check_labels()
    return job.fit(folder, split, config.seed, keep_head=True)


def open_all(locations: Locations) -> list[Shards]:
    listed = [locations] if isinstance(locations, str | Path) else locations
    if not listed:
        raise UsageError("Name at least one shard folder.")
    return [open_shards(location, verify=is_first_on_node()) for location in dict.fromkeys(listed)]


def _find_head_pose_shards() -> Path:
    manifests = (path for depth in range(3) for path in Path().glob("*/" * depth + MANIFEST_NAME))
    folders = {path.parent.resolve(): path.parent for path in sorted(manifests)}.values()
    found = list(filter(_holds_head_poses, folders))
    if len(found) > 1:
        raise UsageError(
            f"Several folders here hold head-pose shards: {shortlist(map(str, found))}. "
            "Name one with --shards."
        )
    if not found:
        raise UsageError(
            "pretrain-head needs shards of 300W-LP, AFLW2000 or BIWI, and there are none in this "
            "folder or the two levels below it. Name them with --shards, or make them first: "
            "gazekit normalize 300wlp 300W_LP/ shards/300wlp"
        )
    note(f"Using the head-pose shards in {found[0]}")
    return found[0]


def _holds_head_poses(folder: Path) -> bool:
    try:
        return source_of(read_manifest(folder).dataset.family).task == "head-pose"
    except (GazekitError, OSError):  # Many programs write a manifest.json.
        return False
