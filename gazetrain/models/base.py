"""What every model declares, and its one interface: `Faces` in, named outputs out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor, nn

from gazedata.camera import MIN_SIZE_PX, STRIDE_PX, Framing
from gazedata.common.errors import UsageError, unknown_name
from gazedata.shards.index import Shards

from ..batch import MEASURED, UNCERTAINTY, Faces, check_images, measured_fields
from ..config import REAL_FACES, Recipe
from .layers import OutputLinear

__all__ = ["Faces", "GazeEstimate", "GazeModel", "Model", "ModelConfig", "Pretrained", "Recipe"]

T = TypeVar("T")
UNCERTAINTY_HEAD = "uncertainty_head"


class GazeEstimate:
    """Float32 gaze angles (B,). Positive pitch is up; positive yaw is to the image's left.

    Any `extras` are further outputs, with one number for each face.
    """

    def __init__(self, pitch_rad: Tensor, yaw_rad: Tensor, **extras: Tensor) -> None:
        self.pitch_rad, self.yaw_rad, self.extras = pitch_rad, yaw_rad, extras

    @classmethod
    def of(cls, gaze: Tensor) -> Self:
        """The angles of vectors (B, 3), such as a batch's labels."""
        x, y, z = gaze.unbind(-1)
        return cls(torch.atan2(-y, (x * x + z * z).sqrt()), torch.atan2(-x, -z))

    @property
    def angles_rad(self) -> Tensor:
        """(B, 2): pitch and yaw."""
        return torch.stack([self.pitch_rad, self.yaw_rad], dim=-1)

    @property
    def gaze(self) -> Tensor:
        """Unit vectors (B, 3) in the normalized camera frame."""
        level = self.pitch_rad.cos()
        return -torch.stack(
            [level * self.yaw_rad.sin(), self.pitch_rad.sin(), level * self.yaw_rad.cos()], dim=-1
        )


class Model(nn.Module, ABC):
    """Pixel scaling and channel order live inside a model, so they are saved and exported too."""

    inputs: tuple[str, ...] = ()
    """The batch fields that it reads beside the images."""
    foldable = True
    """Whether inference may fold its batch norms, where that provably changes nothing."""

    @abstractmethod
    def outputs(self, faces: Faces) -> dict[str, Tensor]:
        """By name. The first is the prediction of its task's label."""

    def forward(self, images: Tensor, *eye_centers_px: Tensor | None, **fields: Tensor) -> Tensor:
        """That prediction: gaze vectors (B, 3) or head rotations (B, 3, 3)."""
        check_images(images)
        if lacking := set(self.inputs) - set(fields):
            framing = Framing(max(images.shape[1], MIN_SIZE_PX))
            crops = list(images.cpu().numpy()) if MEASURED in lacking else []
            measured = measured_fields(crops, framing, lacking)
            fields |= {name: torch.from_numpy(a).to(images.device) for name, a in measured.items()}
        return next(iter(self.outputs(Faces(images, *eye_centers_px, **fields)).values()))

    def with_features(self, run: Callable[[Faces], T], faces: Faces) -> tuple[T, Tensor]:
        """The result of `run`, and what the model's output layer got meanwhile: (B, F)."""
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        outputs = [layer for layer in layers if isinstance(layer, OutputLinear)] or layers[-1:]
        if not outputs:
            raise UsageError("This model has no linear layer, whose input would be its features.")
        seen: list[Tensor] = []
        with outputs[0].register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0])):
            result = run(faces)
        return result, seen[-1].reshape(faces.images.shape[0], -1)

    def own_loss(self, batch: Faces) -> Tensor:
        """The scalar loss on a training batch, for a model that brings its own."""
        raise UsageError("This model has no loss of its own. Choose another loss.")

    @property
    def head_branch(self) -> nn.Module | None:
        """The part that starts from a head-pose run's trunk."""
        return None

    @property
    def frozen_trunk(self) -> nn.Module | None:
        """A part that never learns, from uint8 images to features, which are then cached.

        A batch may hold them as `trunk_features` (B, views, F), with its images' own first.
        """
        return None

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """The parameters that learn, each group with its multiple of the learning rate."""
        return [([p for p in self.parameters() if p.requires_grad], 1.0)]


class UncertaintyHead(nn.Module):
    """From features (B, F) to the median error in degrees. It is fitted after training."""

    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        for name, size in {"mean": 1, "scale": 1, "weight": 2}.items():
            self.register_buffer(name, torch.zeros(size * features))
        self.register_buffer("bias", torch.zeros(()))

    def terms(self, features: Tensor) -> Tensor:
        """With their sizes, since an unusual face is a hard one in either direction."""
        standard = ((features - self.mean) / self.scale).clamp(-4, 4)
        return torch.cat([standard, standard.abs()], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return ((self.terms(features) * self.weight).sum(1) + self.bias).exp()


class GazeModel(Model):
    @abstractmethod
    def estimate(self, faces: Faces) -> GazeEstimate: ...

    def outputs(self, faces: Faces) -> dict[str, Tensor]:
        if head := getattr(self, UNCERTAINTY_HEAD, None):
            estimate, features = self.with_features(self.estimate, faces)
            estimate.extras[UNCERTAINTY] = head(features)
        else:
            estimate = self.estimate(faces)
        for name, values in estimate.extras.items():
            if values.ndim != 1:
                raise UsageError(f"The output {name} must hold one number for each face: (B,).")
        return {"gaze": estimate.gaze} | estimate.extras


@dataclass(frozen=True)
class Pretrained:
    """Weights that a new model starts from. A run records their name and their terms."""

    name: str
    terms: str
    load: Callable[[Any], object]
    """Puts them into a newly built model."""


@dataclass(frozen=True)
class ModelConfig(ABC):
    """A model's spec. Its fields are its options: plain values, saved with each run."""

    task: ClassVar[str] = "gaze"

    @abstractmethod
    def build(self, size_px: int) -> Model:
        """A new model with random weights, for square faces of that side."""

    @property
    def pretrained(self) -> Pretrained | None:
        return None

    def recipes(self, family: str) -> dict[str, Recipe]:
        """By name and the default first, for a family of datasets. These follow Lyu and Wang."""
        paper = Recipe(18, 64, 2e-4, weight_decay=0.01).stepped(2, 14, 18, 0.5)
        if family == "gaze360":
            paper = Recipe(80, 100, 1e-4, weight_decay=0.01).stepped(0, 1, 1, 0.97)
        # Head features are not augmented. If they are always there, they pass for the gaze of the
        # few people in training, and the model never learns to read eyes.
        augmentation = replace(REAL_FACES, head_dropout=0.8)
        strong = replace(paper.strengthened(), lr=10 * paper.lr, augmentation=augmentation)
        return {"paper": paper, "strong": strong}

    def for_shards(self, datasets: Sequence[Shards]) -> Self:
        """The default options for training on these. The first decides the framing."""
        return self

    @property
    def head_branch(self) -> str | None:
        """The architecture of its head branch, if it has one."""
        return None

    def with_head_branch(self, trunk: str | None) -> Self:
        """With another head branch, or none. Only a model that has one is asked."""
        return self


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
