"""Any backbone from timm, CNN or transformer: as `timm/NAME`, and within other models."""

import re
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gazedata.common.errors import GazekitError, UsageError, missing_extra, unknown_name

from ..config import REAL_FACES, Recipe
from .base import Faces, GazeEstimate, GazeModel, ModelConfig, Pretrained, check_size
from .layers import OutputLinear, Pixels

PREFIX = "timm/"


@dataclass(frozen=True)
class TimmConfig(ModelConfig):
    """A linear layer on a backbone's pooled features of the whole face."""

    backbone: str

    @property
    def pretrained(self) -> Pretrained:
        return timm_weights(self.backbone)

    def recipes(self, family: str) -> dict[str, Recipe]:
        return {"strong": fine_tuning(self.backbone, Recipe(12, 32, 1e-3, augmentation=REAL_FACES))}

    def build(self, size_px: int) -> "TimmGaze":
        check_size(size_px)
        return TimmGaze(self.backbone, size_px)


class TimmGaze(GazeModel):
    def __init__(self, backbone: str, size_px: int) -> None:
        super().__init__()
        self.pixels = Pixels(standardize=False)
        self.trunk = TimmBackbone(backbone, (size_px, size_px))
        self.out = OutputLinear(self.trunk.features, 2).start_near_zero()

    def estimate(self, faces: Faces) -> GazeEstimate:
        return GazeEstimate(*self.out(self.trunk(self.pixels(faces.images))).unbind(dim=1))


class TimmBackbone(nn.Module):
    """RGB images (B, 3, *size_px) from 0 to 1 in, pooled features (B, `features`) out."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size_px: tuple[int, int]) -> None:
        super().__init__()
        published = _published(name)
        self._name = name.removeprefix(PREFIX)
        self._options = {"num_classes": 0} | (
            {"img_size": size_px} if published.fixed_input_size else {}
        )
        try:
            self.net = _timm().create_model(self._name, **self._options)
        except (AssertionError, TypeError, ValueError) as error:
            raise UsageError(f"{name} cannot take images of {size_px} px: {error}") from error
        self.features = getattr(self.net, "head_hidden_size", None) or self.net.num_features
        for key in ("mean", "std"):
            values = torch.tensor(getattr(published, key))[:, None, None]
            self.register_buffer(key, values, persistent=False)

    def load_pretrained(self) -> None:
        """timm downloads the weights, and resamples a transformer's positions to this size."""
        try:
            published = _timm().create_model(self._name, pretrained=True, **self._options)
        except Exception as error:  # The classes depend on the hub's HTTP client.
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise GazekitError(
                f"Could not get the weights of {PREFIX}{self._name} ({reason}). Connect to the "
                "network, or pass --init none to do without them."
            ) from error
        self.net.load_state_dict(published.state_dict())

    def forward(self, x: Tensor) -> Tensor:
        return self.net((x - self.mean) / self.std)


def timm_weights(name: str) -> Pretrained:
    """For a model whose `trunk` is that `TimmBackbone`."""
    licence = _published(name).license or "see its model card"
    terms = f"Weights of {name}: {licence}; the terms of their training data may also apply"
    return Pretrained(name, terms, lambda model: model.trunk.load_pretrained())


def fine_tuning(name: str, recipe: Recipe) -> Recipe:
    """The recipe with the optimizer settings that suit this backbone."""
    recipe = replace(recipe, weight_decay=0.05, warmup=0.1, decay="cosine", clip_norm=1.0)
    with torch.device("meta"):
        layers = _timm().create_model(name.removeprefix(PREFIX)).modules()
    # Without batch norm, as in a transformer, a CNN's learning rate destroys the pretraining.
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in layers)
    return replace(recipe, lr=5e-4 if has_batch_norm else 1e-4)


def _published(name: str) -> Any:
    """timm's own record of a model. A run can name only those, and no other repository or path."""
    timm, bare = _timm(), name.removeprefix(PREFIX)
    known = timm.list_pretrained()
    if not (re.fullmatch(r"[\w.-]+", bare) and (bare in known or bare in timm.list_models())):
        hint = unknown_name("timm model", bare, known).args[0].partition(" Choose")[0]
        raise UsageError(f"{hint} The names are those at huggingface.co/timm.")
    return timm.get_pretrained_cfg(bare)


def _timm() -> ModuleType:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # The latter, if torchvision does not fit torch.
        raise missing_extra("timm", "A timm backbone", ImportError(error)) from None
    return timm
