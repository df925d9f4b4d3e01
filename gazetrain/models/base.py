"""The one interface of every model: uint8 RGB faces in, gaze or head rotation out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from gazedata.camera import STRIDE_PX
from gazedata.common.errors import UsageError, unknown_name
from gazedata.shards.index import Shards


class Faces(NamedTuple):
    """A batch of normalized faces, as a model sees them."""

    images: Tensor
    """(B, size, size, 3) uint8 RGB."""
    eye_centers_px: Tensor | None = None
    """(B, 2, 2) float32 x and y, image left first."""
    head_features: Tensor | None = None
    """(B, F): what the model's `frozen_trunk` gives for `images`, if that is already known."""


class GazeEstimate(NamedTuple):
    """Float32 gaze angles (B,). Positive pitch is up; positive yaw is to the image's left."""

    pitch_rad: Tensor
    yaw_rad: Tensor

    @property
    def gaze(self) -> Tensor:
        """Unit vectors (B, 3) in the normalized camera frame."""
        level = self.pitch_rad.cos()
        return -torch.stack(
            [level * self.yaw_rad.sin(), self.pitch_rad.sin(), level * self.yaw_rad.cos()], dim=-1
        )


class Model(nn.Module):
    """Pixel scaling and channel order live inside a model, so they are saved and exported too."""

    needs_eye_centers = False

    @property
    def frozen_trunk(self) -> nn.Module | None:
        """A part that never learns, from uint8 images to `Faces.head_features`: worth caching."""
        return None

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """The parameters that learn, each group with its multiple of the learning rate."""
        return [([p for p in self.parameters() if p.requires_grad], 1.0)]


class GazeModel(Model, ABC):
    @abstractmethod
    def estimate(self, faces: Faces) -> GazeEstimate: ...

    def own_loss(self, faces: Faces, pitch_rad: Tensor, yaw_rad: Tensor) -> Tensor:
        """The scalar loss against labels (B,), where that needs more than the estimate."""
        raise UsageError(
            "This model has no loss of its own; only l2cs and eye-band do. Choose another loss."
        )

    def forward(self, images: Tensor, eye_centers_px: Tensor | None = None) -> Tensor:
        """Unit gaze vectors (B, 3) in the normalized camera frame, from `Faces`' fields."""
        return self.estimate(Faces(images, eye_centers_px)).gaze


@dataclass(frozen=True)
class ModelConfig(ABC):
    """A model's options: plain str, int, float and bool fields, saved with each run."""

    starts_from_imagenet: ClassVar[bool] = False
    """Whether the model's `trunk` starts from ImageNet weights."""

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        """The default options for training on these. The first decides the framing."""
        return self

    @abstractmethod
    def build(self, size_px: int) -> Model:
        """A new model with random weights, for square faces of that side."""


def check_size(size_px: int) -> None:
    if size_px < STRIDE_PX or size_px % STRIDE_PX:
        raise UsageError(
            f"The faces are {size_px} px wide, and models need a multiple of {STRIDE_PX}. "
            "Normalize them with such a --size, like 128 or 224."
        )


def check_options(config: ModelConfig, **least: int) -> None:
    """Refuse a value outside its field's `Literal` choices, or below its bound in `least`."""
    for name, hint in get_type_hints(type(config)).items():
        value = getattr(config, name)
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise unknown_name(name, str(value), get_args(hint))
        if name in least and value < least[name]:
            raise UsageError(f"The model's {name} is {value}; it must be at least {least[name]}.")
