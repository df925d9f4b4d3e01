"""Whom a model's weights have seen, through every run that they came from: the leak guard."""

import base64
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from gazedata.shards.index import Mask, Shards
from gazedata.shards.manifest import Dataset
from gazedata.shards.people import People, named

Role = Literal["trained", "validated"]


def has_raw_hashes(shards: Shards) -> bool:
    """Those from version 0.1.0 have only the hashes of their crops."""
    return all(shard.image_hashes for shard in shards.shards)


@dataclass(frozen=True)
class Exposure:
    """Subjects who were trained on, or whose scores chose an epoch."""

    dataset: Dataset
    role: Role
    subjects: tuple[str, ...]
    all_but: bool = False
    """For imported weights: everyone outside the official test split, except `subjects`."""
    image_hashes: str = field(default="", repr=False)
    """Those of `Shards.image_hashes`, as little-endian 64-bit numbers in base64."""
    has_raw_hashes: bool = False

    @classmethod
    def of(cls, shards: Shards, role: Role, mask: Mask) -> Self:
        hashes = base64.b64encode(np.unique(shards.image_hashes[mask]).astype("<u8").tobytes())
        subjects = tuple(shards.subjects(mask))
        return cls(
            shards.manifest.dataset, role, subjects, False, hashes.decode(), has_raw_hashes(shards)
        )

    def matches(self, shards: Shards) -> Mask:
        """The samples that have one of these names, or are one of these images."""
        hashes = np.frombuffer(base64.b64decode(self.image_hashes), "<u8")
        same_image = np.logical_or(*np.isin(shards.image_hashes, hashes).T)
        if not self.dataset.has_people_of(shards.manifest.dataset):
            return same_image
        listed = named(shards, self.subjects)
        return same_image | (~listed & ~shards.of_split("test") if self.all_but else listed)


@dataclass(frozen=True)
class Lineage:
    exposures: tuple[Exposure, ...] = ()
    licences: tuple[str, ...] = ()
    """The terms of all data and weights that went in."""
    unknown: tuple[str, ...] = ()
    """Imported weights whose training data nobody has named."""

    def __add__(self, other: "Lineage") -> "Lineage":
        return Lineage(
            tuple(dict.fromkeys(self.exposures + other.exposures)),
            tuple(dict.fromkeys(self.licences + other.licences)),
            tuple(dict.fromkeys(self.unknown + other.unknown)),
        )

    @classmethod
    def of(cls, exposure: Exposure) -> "Lineage":
        dataset = exposure.dataset
        is_real = dataset.rendering_seed is None
        return cls((exposure,), (f"{dataset}: {dataset.licence}",) if is_real else ())

    def seen_samples(self, shards: Shards, role: Role | None = None) -> Mask:
        """All samples of the people whom the weights have met, in that role or in any."""
        matches = [e.matches(shards) for e in self.exposures if role in (None, e.role)]
        if not np.any(matches):
            return np.zeros(len(shards), bool)
        return People([shards]).all_samples([np.logical_or.reduce(matches)])[0]

    def recognizes_images(self, shards: Shards) -> bool:
        """False where custom data, whose names prove little, has no hashes of its raw images."""
        is_custom = shards.manifest.dataset.name == "custom"
        return all(
            exposure.has_raw_hashes and has_raw_hashes(shards)
            for exposure in self.exposures
            if not exposure.all_but and (is_custom or exposure.dataset.name == "custom")
        )

    def seen(self, shards: Shards, role: Role | None = None) -> set[str]:
        """The same, as subjects."""
        return set(shards.subjects(self.seen_samples(shards, role)))
