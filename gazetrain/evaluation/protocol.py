"""Which samples a run may be scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gazedata.common.errors import GazekitError, shortlist, unknown_name
from gazedata.shards.index import Mask, Shards

from ..data.splits import labelled
from ..runs.lineage import Lineage


@dataclass(frozen=True)
class Selection:
    mask: Mask
    split: str | None
    role: Literal["test", "validation"]
    left_out: list[str]
    """Subjects of the split whom the weights have seen."""


def select(
    shards: Shards, label: str, lineage: Lineage, split: str | None, subjects: Sequence[str] = ()
) -> Selection:
    """The labelled samples of one split, by default the test split, less the people seen."""
    mask = labelled(shards, label)
    if subjects:
        mask &= shards.among_subjects(subjects)
    splits = [
        name for name in ("test", "val", "train", None) if (mask & shards.of_split(name)).any()
    ]
    if split is not None and splits == [None]:
        raise GazekitError(f"{shards.manifest.dataset} has no official splits. Leave out --split.")
    if split is not None and split not in splits:
        raise unknown_name("split", split, filter(None, splits))
    split = split or splits[0]
    mask &= shards.of_split(split)

    # Only people unseen in training count as test data. Without any, those who selected the
    # checkpoint give a validation score.
    role: Literal["test", "validation"] = "test"
    seen = lineage.seen_samples(shards)
    if not (mask & ~seen).any():
        role, seen = "validation", lineage.seen_samples(shards, "trained")
    left_out = shards.subjects(mask & seen)
    mask &= ~seen
    if not mask.any():
        raise GazekitError(
            f"Nobody is left to evaluate in {shards.folder}: the run, its --head or its --init was "
            f"trained on {shortlist(left_out)}, under those names or with the same images. Use "
            "other people's shards, or train with --test-subject."
        )
    return Selection(mask, split, role, left_out)
