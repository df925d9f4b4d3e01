"""Who trains and who validates. Every split is by subject, and test subjects are in neither."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gazedata.errors import GazekitError, UsageError, shortlist, unknown_name
from gazedata.shards.index import Mask, Shards

from ..runs.lineage import Exposure, Lineage, Role

VALIDATION_SHARE = 0.1
_SOURCES_OF = {
    "gaze": "300W-LP and AFLW2000 have only head poses, which are for `gazekit pretrain-head`",
    "head_rotation": "300W-LP, AFLW2000 and MPIIFaceGaze have head poses",
}

Person = tuple[str, int | None, str]
"""A dataset's family, its rendering seed, and a subject's name."""


@dataclass(frozen=True)
class Split:
    """One mask for each of `parts`."""

    parts: Sequence[Shards]
    training: list[Mask]
    validation: list[Mask]
    protocol: str

    def lineage(self) -> Lineage:
        roles: dict[Role, list[Mask]] = {"trained": self.training, "validated": self.validation}
        exposures = (
            Exposure(part.manifest.dataset, role, tuple(part.subjects(mask)))
            for role, masks in roles.items()
            for part, mask in zip(self.parts, masks, strict=True)
            if mask.any()
        )
        return sum(map(Lineage.of, exposures), Lineage())


def labelled(shards: Shards, label: str) -> Mask:
    mask = shards.with_label(label)
    if not mask.any():
        raise GazekitError(
            f"{shards.folder} ({shards.manifest.dataset}) has no {label} labels. "
            f"{_SOURCES_OF[label]}."
        )
    return mask


def split_subjects(
    parts: Sequence[Shards],
    label: str,
    upstream: Lineage,
    *,
    validation_parts: Sequence[Shards] = (),
    test_subject: str | None = None,
    validate: bool = True,
) -> Split:
    """Split the labelled samples of `parts`. `upstream` is what the starting weights have seen."""
    if validation_parts and (test_subject is not None or not validate):
        raise UsageError("--val-shards cannot be combined with --test-subject or --all-subjects.")
    _refuse_overlap(parts)
    _refuse_overlap(validation_parts)
    everything = [*parts, *validation_parts]
    testers = _people(everything, [part.of_split("test") for part in everything])
    if test_subject is not None:
        testers |= check_test_subject(parts, test_subject, upstream)
    usable = [labelled(part, label) & ~_mask(part, testers) for part in everything]
    candidates = usable[: len(parts)]

    if validation_parts:
        held_out = _given_validation(validation_parts, usable[len(parts) :])
        trained = _people(parts, candidates) | _trained(everything, upstream)
        if both := held_out & _people(everything, [_mask(part, trained) for part in everything]):
            raise GazekitError(
                f"The validation subjects {shortlist(sorted(name for *_, name in both))} are also "
                "trained on, here or by the starting weights. Use other --val-shards."
            )
        protocol = "validating on --val-shards"
    elif test_subject is not None:
        held_out, protocol = set(), f"leaving out {test_subject}, with no validation"
    elif not validate:
        held_out, protocol = set(), "with no validation"
    else:
        held_out, protocol = _own_validation(parts, candidates, _trained(parts, upstream))

    validation = [
        mask & _mask(part, held_out) for part, mask in zip(everything, usable, strict=True)
    ]
    training = [mask & ~held for mask, held in zip(usable, validation, strict=True)]
    for mask in training[len(parts) :]:
        mask[:] = False
    if sum(map(np.count_nonzero, training)) < 2:
        raise GazekitError(
            f"{shortlist(str(part.folder) for part in parts)}: fewer than 2 samples are left to "
            f"train on, {protocol} and without any test split. Normalize more subjects."
        )
    return Split(everything, training, validation, protocol)


def check_test_subject(parts: Sequence[Shards], subject: str, upstream: Lineage) -> set[Person]:
    """The people of that name, who must exist and be new to the starting weights."""
    people = _people(parts, [part.among_subjects([subject]) for part in parts])
    if not people:
        raise unknown_name("subject", subject, sorted({s for p in parts for s in p.subjects()}))
    if any((part.subject_named(subject) or subject) in upstream.seen(part) for part in parts):
        raise GazekitError(
            f"{subject} cannot be a test subject: the weights from --head or --init have already "
            "seen them. Start from weights that were trained on other people."
        )
    return people


def _refuse_overlap(parts: Sequence[Shards]) -> None:
    """An epoch holds each sample once, however its shard was named."""
    owners: dict[str, Shards] = {}
    for part in parts:
        for shard in part.shards:
            if (owner := owners.setdefault(shard.sha256, part)) is not part:
                raise UsageError(
                    f"{owner.location} and {part.location} both hold {shard.name}, whose samples "
                    "would count twice. Name each shard once."
                )


def _given_validation(parts: Sequence[Shards], usable: list[Mask]) -> set[Person]:
    """Their official validation split, or else everyone who is not a test subject."""
    people = _official_validation(parts, usable) or _people(parts, usable)
    if not people:
        raise GazekitError(
            "--val-shards holds only a test split, which must never choose an epoch."
        )
    return people


def _own_validation(
    parts: Sequence[Shards], usable: list[Mask], trained: set[Person]
) -> tuple[set[Person], str]:
    if official := _official_validation(parts, usable) - trained:
        return official, "validating on the official val split"
    people = _people(parts, usable)
    count = min(max(round(VALIDATION_SHARE * len(people)), 1), len(people) - 1)
    fresh = sorted(people - trained, key=_lot)
    if held_out := fresh[: max(count, 0)]:
        return set(held_out), f"validating on {shortlist(sorted(name for *_, name in held_out), 3)}"
    return set(), "with no validation, since no unseen subject can be spared"


def _lot(person: Person) -> bytes:
    """By hash and not by seed, so that all runs on one dataset hold out the same people."""
    return hashlib.sha256(ascii(person).encode()).digest()


def _official_validation(parts: Sequence[Shards], usable: list[Mask]) -> set[Person]:
    return _people(parts, [mask & p.of_split("val") for p, mask in zip(parts, usable, strict=True)])


def _trained(parts: Sequence[Shards], upstream: Lineage) -> set[Person]:
    return _people(parts, [part.among_subjects(upstream.seen(part, "trained")) for part in parts])


def _people(parts: Sequence[Shards], masks: Sequence[Mask]) -> set[Person]:
    return {
        _person(part, subject)
        for part, mask in zip(parts, masks, strict=True)
        for subject in part.subjects(mask)
    }


def _mask(part: Shards, people: set[Person]) -> Mask:
    """The samples that may show any of these people."""
    ours = part.manifest.dataset
    related = {
        (family, seed)
        for family, seed in {person[:2] for person in people}
        if ours.has_people_of(replace(ours, family=family, rendering_seed=seed))
    }
    return part.among_subjects(name for family, seed, name in people if (family, seed) in related)


def _person(part: Shards, subject: str) -> Person:
    return part.manifest.dataset.family, part.manifest.dataset.rendering_seed, subject
