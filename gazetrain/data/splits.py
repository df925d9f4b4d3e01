"""Who trains, who validates and who may be scored. Every split is by person."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gazedata.common.errors import GazekitError, UsageError, shortlist, unknown_name
from gazedata.shards.index import Mask, Shards
from gazedata.shards.manifest import Dataset
from gazedata.shards.people import People

from ..runs.lineage import Exposure, Lineage, Role

VALIDATION_FRACTION = 0.1
_SOURCES_OF = {
    "gaze": "300W-LP and AFLW2000 have only head poses, which are for `gazekit pretrain-head`",
    "head_rotation": "300W-LP, AFLW2000 and MPIIFaceGaze have head poses",
}

Masks = list[Mask]
"""One for each dataset."""


@dataclass(frozen=True)
class Split:
    datasets: Sequence[Shards]
    training: Masks
    validation: Masks
    protocol: str
    test_subjects: tuple[str, ...] = ()
    """As the shards spell them."""

    @property
    def training_samples(self) -> int:
        return int(sum(map(np.count_nonzero, self.training)))

    @property
    def trained_on(self) -> tuple[Dataset, ...]:
        pairs = zip(self.datasets, self.training, strict=True)
        return tuple(dict.fromkeys(part.manifest.dataset for part, mask in pairs if mask.any()))

    def sampled(self, fraction: float) -> "Split":
        """With that fraction of each training subject's samples. A larger one holds a smaller."""
        if fraction == 1:
            return self
        random, training = np.random.default_rng(0), []
        for shards, mask in zip(self.datasets, self.training, strict=True):
            by_subject, kept = defaultdict(list), np.zeros_like(mask)
            for index in random.permutation(len(mask)):
                if mask[index]:
                    by_subject[shards.subject_of[index]].append(index)
            for own in by_subject.values():
                kept[own[: max(round(fraction * len(own)), 2)]] = True
            training.append(kept)
        return replace(self, training=training)

    def lineage(self) -> Lineage:
        roles: dict[Role, Masks] = {"trained": self.training, "validated": self.validation}
        exposures = (
            Exposure.of(part, role, mask)
            for role, masks in roles.items()
            for part, mask in zip(self.datasets, masks, strict=True)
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


class Splitter:
    """Splits the samples with a `label`. `upstream` is what the starting weights have seen."""

    def __init__(
        self,
        datasets: Sequence[Shards],
        label: str,
        upstream: Lineage,
        validation_sets: Sequence[Shards] = (),
    ) -> None:
        _refuse_overlap(datasets)
        _refuse_overlap(validation_sets)
        self._datasets, self._has_validation_sets = (
            [*datasets, *validation_sets],
            bool(validation_sets),
        )
        self._may_train = [np.full(len(p), n < len(datasets)) for n, p in enumerate(self._datasets)]
        self._labelled = [labelled(part, label) for part in self._datasets]
        self._whole = People(self._datasets).all_samples
        self._seen = self._whole([upstream.seen_samples(part) for part in self._datasets])
        self._trained = self._whole([upstream.seen_samples(p, "trained") for p in self._datasets])

    def split(
        self,
        test_subjects: Sequence[str] = (),
        validate: bool = True,
        val_subjects: Sequence[str] = (),
    ) -> Split:
        """With `validate`, some people choose the epoch. An official test split is never used."""
        names, testers = self.find_test_subjects(test_subjects)
        official_test = self._whole([part.of_split("test") for part in self._datasets])
        usable = _without(_without(self._labelled, testers), official_test)
        if self._has_validation_sets:
            held_out, protocol = self._given_validation(usable), "validating on --val-shards"
        elif val_subjects:
            held_out = self._named_validation(val_subjects, usable)
            protocol = f"validating on {shortlist(self._names(held_out), 3)}"
        elif validate:
            held_out, protocol = self._own_validation(usable)
        else:
            held_out, protocol = _without(usable, usable), "with no validation"
        tested = [p.among_subjects(names) | p.of_split("test") for p in self._datasets]
        if linked := sorted(
            set(self._names(_without(self._labelled, usable))) - set(self._names(tested))
        ):
            protocol += f" ({shortlist(linked)} left out too: same name or image as a test subject)"
        if names:
            protocol = f"leaving out {shortlist(names)}, {protocol}"
        training = _without(_within(usable, self._may_train), held_out)
        split = Split(self._datasets, training, _within(usable, held_out), protocol, names)
        if split.training_samples < 2:
            raise GazekitError(
                f"{shortlist(str(part.folder) for part in self._datasets)}: fewer than 2 samples "
                f"are left to train on, {protocol} and without any test split. Subjects who share "
                "an image count as one person. Normalize more subjects."
            )
        return split

    def find_test_subjects(self, typed: Sequence[str]) -> tuple[tuple[str, ...], Masks]:
        """Their stored names and all their samples. The starting weights must not know them."""
        names, testers = self._find(typed)
        if seen := self._names(_within(testers, self._seen)):
            raise GazekitError(
                f"{shortlist(seen)} cannot be a test subject: the weights from --head or --init "
                "have already seen them. Start from weights that were trained on other people."
            )
        return names, testers

    def _find(self, typed: Sequence[str]) -> tuple[tuple[str, ...], Masks]:
        names = set()
        for subject in typed:
            having = [shards for shards in self._datasets if shards.among_subjects(subject).any()]
            if not having:
                known = {name for shards in self._datasets for name in shards.subjects()}
                raise unknown_name("subject", subject, sorted(known))
            names.add(str(having[0].subject_named(subject)))
        return tuple(sorted(names)), self._whole([s.among_subjects(typed) for s in self._datasets])

    def _named_validation(self, typed: Sequence[str], usable: Masks) -> Masks:
        held_out = _within(self._find(typed)[1], self._labelled)
        if taken := self._names(_without(held_out, _without(usable, self._trained))):
            raise UsageError(
                f"{shortlist(taken)} cannot validate: they are test subjects, or the starting "
                "weights were trained on them. Name another --val-subject."
            )
        return held_out

    def _given_validation(self, usable: Masks) -> Masks:
        """The official validation split of --val-shards, or else all but its test subjects."""
        offered = _without(usable, self._may_train)
        official = self._official_validation(offered)
        held_out = official if _any(official) else offered
        if not _any(held_out):
            raise GazekitError(
                "--val-shards holds only a test split or test subjects, which must never choose "
                "an epoch."
            )
        trained = self._whole(_within(usable, self._may_train))
        is_new = _without(_without(held_out, trained), self._trained)
        if both := self._names(_without(held_out, is_new)):
            raise GazekitError(
                f"The validation subjects {shortlist(both)} are also trained on, here or by the "
                "starting weights, under the same name or with the same images. Use other "
                "--val-shards."
            )
        return self._whole(held_out)

    def _own_validation(self, usable: Masks) -> tuple[Masks, str]:
        fresh = _without(usable, self._trained)
        if _any(official := self._official_validation(fresh)):
            return self._whole(official), "validating on the official val split"
        total = len(self._subjects(usable))
        count = max(min(max(round(VALIDATION_FRACTION * total), 1), total - 1), 0)
        # By hash and not by seed, so that all runs on one dataset hold out the same people.
        lots = sorted(
            self._subjects(fresh), key=lambda s: hashlib.sha256(ascii(s).encode()).digest()
        )
        held_out = self._whole(
            [
                part.among_subjects(s[2] for s in lots[:count] if s == _subject(part, s[2]))
                for part in self._datasets
            ]
        )
        if _any(held_out) and _any(_without(usable, held_out)):
            return held_out, f"validating on {shortlist(self._names(held_out), 3)}"
        return _without(usable, usable), "with no validation, since no unseen subject can be spared"

    def _official_validation(self, masks: Masks) -> Masks:
        return _within(masks, [part.of_split("val") for part in self._datasets])

    def _subjects(self, masks: Masks) -> set[tuple[str, int | None, str]]:
        pairs = zip(self._datasets, masks, strict=True)
        return {_subject(part, name) for part, mask in pairs for name in part.subjects(mask)}

    def _names(self, masks: Masks) -> list[str]:
        return sorted({name for *_, name in self._subjects(masks)})


def _subject(part: Shards, name: str) -> tuple[str, int | None, str]:
    return part.manifest.dataset.family, part.manifest.dataset.rendering_seed, name


def _within(masks: Masks, others: Masks) -> Masks:
    return [mask & other for mask, other in zip(masks, others, strict=True)]


def _without(masks: Masks, others: Masks) -> Masks:
    return [mask & ~other for mask, other in zip(masks, others, strict=True)]


def _any(masks: Masks) -> bool:
    return any(mask.any() for mask in masks)


def _refuse_overlap(datasets: Sequence[Shards]) -> None:
    """An epoch holds each sample once, however its shard was named."""
    owners: dict[str, Shards] = {}
    for part in datasets:
        for shard in part.shards:
            if (owner := owners.setdefault(shard.sha256, part)) is not part:
                raise UsageError(
                    f"{owner.location} and {part.location} both hold {shard.name}, whose samples "
                    "would count twice. Name each shard once."
                )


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
