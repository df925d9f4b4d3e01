"""The two stages: a head-pose trunk first, then the gaze model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from gazedata.common.errors import GazekitError, UsageError, shortlist, unknown_name
from gazedata.progress import note
from gazedata.shards.index import Shards, open_shards
from gazedata.shards.manifest import MANIFEST_NAME, read_manifest

from ..data.splits import Splitter
from ..ranks import join_ranks
from ..runs.run import Run, RunLocation, begun_run
from .defaults import gaze_recipe_for, gaze_start_for
from .options import TrainingOptions, read_options
from .recipes import HEAD_RECIPES
from .start import DEFAULT_HEAD_RUN, HEAD_COPY_NAME, head_pose_start
from .trainer import Trainer

Locations = str | Path | Sequence[str | Path]

HEAD_POSE_FAMILIES = ("300w", "aflw")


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

    `shards` is by default the one folder of 300W-LP or AFLW2000 shards at or just below the working
    directory. `init` is "imagenet", "none" or a head-pose run. Validation is as in `train`.
    """
    choices = read_options(options)
    name = choices.recipe_name or "rotation"
    if name not in HEAD_RECIPES:
        raise unknown_name("head-pose recipe", name, HEAD_RECIPES)
    recipe = choices.adjust(HEAD_RECIPES[name])
    if recipe.loss != "own":
        raise UsageError("A head-pose model brings its own loss. Take loss out of the config.")
    start = head_pose_start(trunk, init, name, choices.model)
    parts = open_all(shards or _find_head_pose_shards())
    splitter = Splitter(
        parts, "head_rotation", start.lineage, _validation(val_shards, all_subjects)
    )
    split = splitter.split(validate=not all_subjects)
    trainer = Trainer(split.parts, start, name, recipe, choices, join_ranks())
    return trainer.fit(Path(out), split, choices.seed)


def train(
    shards: Locations,
    out: str | Path = "runs/gaze",
    *,
    model: str | None = None,
    head: RunLocation | None = None,
    init: RunLocation | None = None,
    test_subject: str | Sequence[str] | None = None,
    val_shards: Locations = (),
    all_subjects: bool = False,
    **options: Unpack[TrainingOptions],
) -> Run:
    """Train a gaze model into the folder `out`. Called again, it resumes.

    `model` is by default "eye-band" for custom data, and otherwise "three-branch". `head` is a
    head-pose run, "imagenet" or "none"; by default `runs/head` if that is finished.
    With `test_subject` (one name or several) or `all_subjects`, there is no validation and the last
    epoch is kept. Otherwise the best epoch is, on the official val split or a tenth of the
    subjects; `val_shards` replaces those. An official test split is never used.
    """
    choices, folder = read_options(options, model=model, head=head), Path(out)
    parts, earlier = open_all(shards), choices.continuing(begun_run(folder))
    start = gaze_start_for(parts, model, head, init, choices, earlier, folder / HEAD_COPY_NAME)
    testers = [test_subject] if isinstance(test_subject, str) else list(test_subject or ())
    splitter = Splitter(parts, "gaze", start.lineage, _validation(val_shards, all_subjects))
    split = splitter.split(testers, validate=not (all_subjects or testers))
    name, recipe = gaze_recipe_for(parts, start, choices, earlier, split.training_samples)
    trainer = Trainer(split.parts, start, name, recipe, choices, join_ranks())
    return trainer.fit(folder, split, choices.seed, keep_head=True)


def open_all(locations: Locations) -> list[Shards]:
    listed = [locations] if isinstance(locations, str | Path) else locations
    if not listed:
        raise UsageError("Name at least one shard folder.")
    return [open_shards(location) for location in dict.fromkeys(listed)]


def _validation(locations: Locations, all_subjects: bool) -> list[Shards]:
    if locations and all_subjects:
        raise UsageError("--val-shards cannot be combined with --all-subjects.")
    return open_all(locations) if locations else []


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
            "pretrain-head needs shards of 300W-LP or AFLW2000, and there are none in this folder "
            "or the two levels below it. Name them with --shards, or make them first: "
            "gazekit normalize 300wlp 300W_LP/ shards/300wlp"
        )
    note(f"Using the head-pose shards in {found[0]}")
    return found[0]


def _holds_head_poses(folder: Path) -> bool:
    try:
        return read_manifest(folder).dataset.family in HEAD_POSE_FAMILIES
    except (GazekitError, OSError):  # Many programs write a manifest.json.
        return False
