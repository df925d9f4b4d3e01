"""Several shard folders under one numbering, with every face framed as the model expects."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError
from gazedata.common.serialization import differences
from gazedata.geometry import FloatArray
from gazedata.images import Image
from gazedata.normalize import gaze_as
from gazedata.shards.index import Mask, Shards

from ..models.eyes import LEFT_EYE_MM

Positions = NDArray[np.int64]


class Example(NamedTuple):
    image: Image
    eye_centers_px: FloatArray
    gaze: FloatArray | None
    head_rotation: FloatArray | None


class Corpus:
    def __init__(self, parts: Sequence[Shards], framing: Framing) -> None:
        self.parts, self.framing = parts, framing
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def positions(self, masks: Iterable[Mask]) -> Positions:
        """The numbers of the chosen samples, given one mask a part."""
        return np.flatnonzero(np.concatenate(list(masks)))

    def example(self, position: int) -> Example:
        number = bisect.bisect_right(self._starts, position) - 1
        part = self.parts[number]
        sample, stored = part[position - self._starts[number]], part.manifest.settings.framing
        image, eyes_px = sample.image, sample.labels.eye_centers_px
        if eyes_px is None:  # A placeholder: see `require_eye_centers`.
            eyes_px = _to_px(np.array(LEFT_EYE_MM) * [[1, 1], [-1, 1]], stored)
        if stored != self.framing:
            image, eyes_px = _reframe(image, eyes_px, stored, self.framing)
        gaze = gaze_as(sample.labels, stored, self.framing)
        return Example(image, eyes_px, gaze, sample.labels.head_rotation)

    def require_eye_centers(self, positions: Positions) -> None:
        """For a model that reads them."""
        known = np.concatenate([part.with_label("eye_centers_px") for part in self.parts])
        if missing := np.count_nonzero(~known[positions]):
            raise GazekitError(
                f"This model crops around each face's eye centres, and {missing:,} of these "
                f"{len(positions):,} faces have none. Use shards that have them, or a model "
                "that was trained with fixed_eyes = true under [model]."
            )

    def mismatches(self) -> list[str]:
        """A sentence for each part that was not cut and labelled the model's way."""
        notes = []
        for part in self.parts:
            template = "{name} is {first} there and {second} in the model"
            if found := list(differences(part.manifest.settings.framing, self.framing, template)):
                notes.append(
                    f"{part.folder} is framed differently: {'; '.join(found)}. Size and position "
                    "are converted to the model's; roll and lens stay as they are."
                )
        return notes


def _to_px(from_face_center_mm: FloatArray, framing: Framing) -> FloatArray:
    from_crop_center_mm = from_face_center_mm - [0, framing.below_center_mm]
    return from_crop_center_mm * framing.px_per_mm + framing.size_px / 2


def _reframe(
    image: Image, eyes_px: FloatArray, stored: Framing, wanted: Framing
) -> tuple[Image, FloatArray]:
    scale = wanted.px_per_mm / stored.px_per_mm
    shift_px = _to_px(np.zeros(2), wanted) - scale * _to_px(np.zeros(2), stored)
    if scale < 0.5:  # Linear interpolation would alias.
        image = cv2.GaussianBlur(image, (0, 0), 0.3 / scale)
    matrix, size = np.column_stack([scale * np.eye(2), shift_px]), (wanted.size_px,) * 2
    moved = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    return moved, eyes_px * scale + shift_px
