"""The one batch, `Faces`, and the fields that it can hold. Importing this does not import torch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from gazedata.camera import Framing
from gazedata.common.errors import GazekitError, UsageError
from gazedata.faces.iris import with_eye_landmarks
from gazedata.geometry import mirror_gaze, mirror_rotation
from gazedata.images import Image
from gazedata.normalize import Labels

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = Any


class MissingField(UsageError, AttributeError):
    """A model has read a field that it did not declare."""


class Faces:
    """Tensors by name, with one row for each face.

    `images` is (B, size, size, 3) uint8 RGB. A model gets that and the `FIELDS` that it lists in
    its `inputs`. A loss gets every field, with NaN where a label is unknown. It also gets `subject`
    and `dataset`, which number each face's person and `--shards` from 0, and the scalar `step`.
    """

    def __init__(
        self, images: Tensor, eye_centers_px: Tensor | None = None, **fields: Tensor | None
    ) -> None:
        self.images = images
        for name, tensor in {"eye_centers_px": eye_centers_px, **fields}.items():
            if tensor is not None:
                setattr(self, name, tensor)

    def __getattr__(self, name: str) -> Tensor:
        raise MissingField(
            f"These faces have no {name}. A model lists what it reads in its `inputs`, and a "
            "caller passes each of those by name."
        )

    def __len__(self) -> int:
        return self.images.shape[0]

    def replace(self, **fields: Tensor) -> "Faces":
        return Faces(**vars(self) | fields)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Faces":
        return Faces(**{name: change(tensor) for name, tensor in vars(self).items()})

    def only(self, names: Iterable[str]) -> "Faces":
        """The images, their cached features and these fields, so that a model cannot see labels."""
        kept = ("images", "trunk_features", *names)
        return Faces(**{name: tensor for name, tensor in vars(self).items() if name in kept})


def check_images(images: Any, size_px: int | None = None) -> None:
    """Refuse an array or a tensor that is not a batch of uint8 RGB crops, of that size if given."""
    shape, side = tuple(images.shape), size_px or "size"
    if len(shape) != 4 or shape[3] != 3:
        is_channels_first = len(shape) == 4 and shape[1] == 3
        remedy = "Move the channels last." if is_channels_first else "Stack the RGB crops."
    elif not str(images.dtype).endswith("uint8"):
        remedy = "Pass the pixels from 0 to 255: the model scales them itself."
    elif size_px and shape[1:3] != (size_px, size_px):
        remedy = f"Normalize the faces with --size {size_px}."
    else:
        return
    raise UsageError(
        f"The model takes uint8 images (B, {side}, {side}, 3), not {images.dtype} {shape}. {remedy}"
    )


class Warp(NamedTuple):
    """How augmentation has moved each image of a batch."""

    rotation: Tensor
    """(B, 3, 3): about the line of sight, after any mirroring."""
    mirror: Tensor
    """(B, 3): (-1, 1, 1) for a mirror image, and otherwise ones."""
    linear: Tensor
    offset: Tensor
    """(B, 2, 2) and (B, 2, 1): where a point goes, with the image running from -1 to 1."""
    size_px: int

    def vectors(self, vectors: Tensor) -> Tensor:
        return (self.rotation @ vectors[..., None])[..., 0]

    def head_rotations(self, rotations: Tensor) -> Tensor:
        """A mirrored head's own x axis is reversed too."""
        return self.rotation @ rotations * self.mirror[:, None, :]

    def camera_vectors(self, vectors: Tensor) -> Tensor:
        """In the real camera's frame, which a mirror image mirrors too."""
        return vectors * self.mirror

    def point_pairs(self, points_px: Tensor) -> Tensor:
        """(B, 2, 2), of which the one on the image's left stays first."""
        points = (points_px + 0.5) * 2 / self.size_px - 1
        moved_px = ((self.linear @ points.mT + self.offset).mT + 1) * self.size_px / 2 - 0.5
        return moved_px.where(self.mirror[:, 0, None, None] > 0, moved_px.flip(1))

    def offset_pairs(self, offsets: Tensor) -> Tensor:
        """(B, 2, N, 2): N offsets for each eye, in the same order."""
        turned = offsets @ self.rotation[:, None, :2, :2].mT
        return turned.where(self.mirror[:, 0, None, None, None] > 0, turned.flip(1))


@dataclass(frozen=True)
class Field:
    """A value for each face, from a stored sample and from a live face alike."""

    read: Callable[[Labels], ArrayLike | None]
    """None where it is unknown."""
    warp: Callable[[Warp, Tensor], Tensor] = lambda warp, values: values
    """How it follows the image when that is mirrored, rolled, shifted or zoomed."""


def _face_center_mm(labels: Labels) -> ArrayLike | None:
    center_mm = labels.face_center_mm
    return mirror_gaze(center_mm) if labels.mirrored and center_mm is not None else center_mm


def _camera_to_normalized(labels: Labels) -> ArrayLike | None:
    rotation = labels.camera_to_normalized
    return mirror_rotation(rotation) if labels.mirrored and rotation is not None else rotation


FIELDS = {
    "gaze": Field(lambda labels: labels.gaze, Warp.vectors),
    "head_rotation": Field(lambda labels: labels.head_rotation, Warp.head_rotations),
    "eye_centers_px": Field(lambda labels: labels.eye_centers_px, Warp.point_pairs),
    "face_center_mm": Field(_face_center_mm, Warp.camera_vectors),
    "camera_to_normalized": Field(_camera_to_normalized, Warp.head_rotations),
    "eye_landmarks": Field(lambda labels: labels.eye_landmarks, Warp.offset_pairs),
}
UNCERTAINTY = "uncertainty_deg"
"""The output, if a model has it, that gives the median of its error."""
MEASURED = "eye_landmarks"
"""No shard stores this field. It is measured in the crops, and only for a model that reads it."""


def stored_fields() -> list[str]:
    return [name for name in FIELDS if name != MEASURED]


def measured_fields(
    crops: Sequence[Image], framing: Framing, names: Iterable[str], faces: Sequence[Labels] = ()
) -> dict[str, np.ndarray]:
    """Those of the fields `names` that can be measured in the crops, of which `faces` is known."""
    if MEASURED not in names:
        return {}
    pairs = zip(crops, faces or [Labels()] * len(crops), strict=True)
    return read_fields([with_eye_landmarks(*pair, framing) for pair in pairs], [MEASURED])


def read_fields(
    faces: Sequence[Labels], required: Iterable[str], optional: Iterable[str] = ()
) -> dict[str, np.ndarray]:
    """A float32 array for each named field. An optional one is NaN where it is unknown."""
    if isinstance(required, str):
        raise UsageError(f'A model\'s inputs are a tuple. Write ("{required}",), with the comma.')
    arrays, required = {}, list(required)
    for name in dict.fromkeys([*required, *optional]):
        if name not in FIELDS:
            raise GazekitError(f"The field {name} is unknown. Pass the --plugin that adds it.")
        values = list(map(FIELDS[name].read, faces))
        if any(value is None for value in values):
            if name in required:
                raise GazekitError(f"The model reads {name}, and some of these faces have none.")
            unknown = np.full(np.shape(FIELDS[name].read(_trial_labels(1))), np.nan)  # type: ignore[arg-type]
            values = [unknown if value is None else value for value in values]
        arrays[name] = np.array(values, np.float32)
    return arrays


def trial_arrays(count: int, size_px: int, names: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """Images and fields to try a model on. Smooth noise excites it more like faces do."""
    blotches = np.random.default_rng(count).integers(256, size=(count, 12, 12, 3), dtype=np.uint8)
    images = np.stack([cv2.resize(small, (size_px, size_px)) for small in blotches])
    return {"images": images} | read_fields(
        [_trial_labels(size_px, n) for n in range(count)], names
    )


def _trial_labels(size_px: int, number: int = 0) -> Labels:
    rotation = np.asarray(cv2.Rodrigues(np.array([0.1, 0.2, 0.0]) * (number + 1))[0], np.float64)
    eyes_px = (np.array([[0.27, 0.34], [0.73, 0.34]]) + 0.01 * number) * size_px
    landmarks = np.array([[[0.5 * number, -1], [0, -5], [0, 3], -rotation[:2, 2]]] * 2)
    return Labels(-rotation[2], rotation, rotation.T, 500 * rotation[2], eyes_px, False, landmarks)
