"""Several shard folders under one numbering, with every face framed as the model expects."""

import bisect
import itertools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch.utils.data
from numpy.typing import NDArray

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError
from gazedata.faces.iris import with_eye_landmarks
from gazedata.faces.weights import finder_files
from gazedata.geometry import FloatArray
from gazedata.images import Image
from gazedata.normalize import Labels, gaze_as
from gazedata.shards.index import Mask, Shards, open_shards
from gazedata.shards.manifest import OPTIONAL_LABELS
from gazedata.shards.people import People
from gazedata.shards.prefetch import PlacedShard, prefetch, require_room
from gazedata.shards.sample import Sample

from ..batch import MEASURED, read_fields, stored_fields
from ..runs.lineage import has_raw_hashes

Indices = NDArray[np.int64]


class GazeDataset(torch.utils.data.Dataset):
    average_eyes = False
    """Whether a face without eye centres gets those of an average face."""

    def __init__(self, datasets: Sequence[Shards], framing: Framing) -> None:
        self.datasets, self.framing = datasets, framing
        self._starts = [0, *itertools.accumulate(map(len, datasets))]
        self.shards = [shard for part in datasets for shard in part.placed()]
        self.shard_starts = np.cumsum([0, *(shard.samples for _, shard in self.shards)])
        self.is_remote = any(part.is_remote for part in datasets)
        self._eye_landmarks: dict[int, FloatArray | None] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """A sample as arrays that a plain `DataLoader` stacks. Unknown labels are NaN."""
        index = range(len(self))[index]
        return self.as_arrays(index, self.sample(index))

    def as_arrays(self, index: int, sample: Sample) -> dict[str, Any]:
        image, labels = self.example(index, sample)
        fields = read_fields([labels], (), stored_fields()) | self.identities(np.array([index]))
        return {"images": image} | {name: values[0] for name, values in fields.items()}

    @cached_property
    def subjects(self) -> list[tuple[int, str]]:
        """What a batch's `subject` numbers stand for: a dataset's number, and a name in it."""
        return [(n, name) for n, shards in enumerate(self.datasets) for name in shards.subjects()]

    @cached_property
    def _subject_numbers(self) -> Indices:
        numbers = {subject: number for number, subject in enumerate(self.subjects)}
        each = ((n, name) for n, shards in enumerate(self.datasets) for name in shards.subject_of)
        return np.fromiter(map(numbers.__getitem__, each), np.int64, len(self))

    def identities(self, indices: Indices) -> dict[str, Indices]:
        """The numbers of these samples' subjects and datasets."""
        datasets = np.searchsorted(self._starts, indices, side="right") - 1
        return {"subject": self._subject_numbers[indices], "dataset": datasets}

    def indices(self, masks: Iterable[Mask]) -> Indices:
        """Of the chosen samples, given one mask for each dataset."""
        return np.flatnonzero(np.concatenate(list(masks)))

    def shard_of(self, indices: Indices) -> Indices:
        """Their numbers in `shards`."""
        return np.searchsorted(self.shard_starts, indices, side="right") - 1

    def shards_containing(self, indices: Indices) -> list[PlacedShard]:
        return [self.shards[number] for number in np.unique(self.shard_of(indices))]

    def sample(self, index: int) -> Sample:
        number = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[number][index - self._starts[number]]

    def samples(self, indices: Indices) -> Generator[Sample, None, None]:
        """In this order, for which remote shards are downloaded ahead."""
        with closing(prefetch(self.shards, self.shard_of(indices).tolist())) as ready:
            for index, _ in zip(indices.tolist(), ready, strict=True):
                yield self.sample(index)

    def example(self, index: int, sample: Sample | None = None) -> tuple[Image, Labels]:
        """Decoded, in the model's framing. Pass the `sample` if it has been read already."""
        shards = self.datasets[bisect.bisect_right(self._starts, index) - 1]
        sample, stored = sample or self.sample(index), shards.manifest.settings.framing
        image, labels = sample.image, sample.labels
        if self.average_eyes and labels.eye_centers_px is None:
            labels = replace(labels, eye_centers_px=stored.average_eyes_px)
        if stored != self.framing:
            image, labels = _reframe(image, labels, stored, self.framing)
        return image, labels

    def measured_example(self, index: int, sample: Sample | None = None) -> tuple[Image, Labels]:
        """With the eye landmarks, which take far longer than decoding, and so are kept."""
        image, labels = self.example(index, sample)
        if index not in self._eye_landmarks:
            measured = with_eye_landmarks(image, labels, self.framing)
            self._eye_landmarks[index] = measured.eye_landmarks
        return image, replace(labels, eye_landmarks=self._eye_landmarks[index])

    def require(self, fields: Iterable[str], indices: Indices) -> None:
        """Refuse, before any work, samples that lack a label which the model reads."""
        if MEASURED in fields:
            finder_files()  # Fetched here, and not by every thread at once.
        given = {"eye_centers_px"} if self.average_eyes else set()
        for name in (set(fields) & set(OPTIONAL_LABELS)) - given:
            known = np.concatenate([shards.with_label(name) for shards in self.datasets])
            if missing := np.count_nonzero(~known[indices]):
                raise GazekitError(
                    f"The model reads {name}, and {missing:,} of these {len(indices):,} faces have "
                    "none. Use shards that have them, or a model that does without."
                )

    def outdated(self) -> list[str]:
        """A sentence for each custom dataset whose head poses came from a wrong fit."""
        return [
            f"{shards.folder} has the head poses of gazekit 0.1.0, which are often 15 degrees off. "
            "Run its `gazekit normalize` command again."
            for shards in self.datasets
            if shards.manifest.dataset.name == "custom" and not has_raw_hashes(shards)
        ]

    def mismatches(self) -> list[str]:
        """A sentence for each dataset that was not cropped and labelled the model's way."""
        return [
            f"{shards.folder} is framed differently. {contrast} Size and position are converted "
            "to the model's; roll and lens correction stay as they are."
            for shards in self.datasets
            if (contrast := shards.manifest.settings.framing.contrast(self.framing))
        ]


def open_dataset(
    shards: str | Path,
    *,
    split: str | None = None,
    subjects: str | Iterable[str] | None = None,
    exclude_subjects: str | Iterable[str] = (),
) -> torch.utils.data.Subset:
    """The samples of a shard folder, for your own `DataLoader`.

    Unless `split` or `subjects` names them, the people of an official test split are left out.
    Excluding a subject also excludes anyone who shares an image with them.
    """
    dataset, indices = choose_samples(shards, split, subjects, exclude_subjects)
    require_room(
        dataset.shards_containing(indices), "Or use gazetrain.stream, which needs little room."
    )
    return torch.utils.data.Subset(dataset, indices.tolist())


def choose_samples(
    shards: str | Path,
    split: str | None,
    subjects: str | Iterable[str] | None,
    exclude_subjects: str | Iterable[str],
) -> tuple[GazeDataset, Indices]:
    opened = open_shards(shards)
    chosen = np.ones(len(opened), bool) if split is None else opened.of_split(split)
    chosen &= True if subjects is None else opened.of_subjects(subjects)
    excluded = opened.of_subjects(exclude_subjects)
    if split != "test" and subjects is None:
        excluded |= opened.of_split("test")
    chosen &= ~People([opened]).all_samples([excluded])[0]
    if not chosen.any():
        raise UsageError(f"No sample of {opened.folder} is in that split and of those subjects.")
    return GazeDataset([opened], opened.manifest.settings.framing), np.flatnonzero(chosen)


def _reframe(
    image: Image, labels: Labels, stored: Framing, wanted: Framing
) -> tuple[Image, Labels]:
    scale = wanted.px_per_mm / stored.px_per_mm
    shift_px = wanted.to_px(np.zeros(2)) - scale * stored.to_px(np.zeros(2))
    if scale < 0.5:  # Linear interpolation would alias.
        image = cv2.GaussianBlur(image, (0, 0), 0.3 / scale)
    matrix, size = np.column_stack([scale * np.eye(2), shift_px]), (wanted.size_px,) * 2
    moved = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    eyes_px = None if labels.eye_centers_px is None else labels.eye_centers_px * scale + shift_px
    return moved, replace(labels, gaze=gaze_as(labels, stored, wanted), eye_centers_px=eyes_px)
