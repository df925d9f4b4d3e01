"""GazeTR (Cheng and Lu, 2021): its hybrid, its pure transformer and its convolutional ablation."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gazedata.camera import STRIDE_PX
from gazedata.common.errors import UsageError

from .base import Faces, GazeEstimate, GazeModel, ModelConfig, Recipe, check_options, check_size
from .layers import OutputLinear, Pixels, pixel_rows
from .resnet import ResNet

_PATCH_PX = 16


@dataclass(frozen=True)
class _GazeTRConfig(ModelConfig):
    def recipes(self, family: str) -> dict[str, Recipe]:
        paper = {
            "gaze360": Recipe(80, 256, 5e-4, betas=(0.9, 0.999)).stepped(5, 65, 60, 0.5),
            "eth-xgaze": Recipe(50, 512, 5e-4, betas=(0.9, 0.999)).stepped(3, 13, 10, 0.5),
        }.get(family, Recipe(80, 512, 5e-4).stepped(warmup=5, start=65, every=60, factor=0.5))
        paper = replace(paper, loss="l1")
        return {"paper": paper, "strong": paper.strengthened()}


@dataclass(frozen=True)
class _TransformerConfig(_GazeTRConfig):
    layers: int
    heads: int
    width: int
    mlp_width: int
    dropout: float = 0.1

    def __post_init__(self) -> None:
        check_options(self, layers=1, heads=1, width=1, mlp_width=1)
        if self.width % self.heads:
            raise UsageError(
                f"The model's width, {self.width}, must be a multiple of its {self.heads} heads."
            )
        if not 0 <= self.dropout < 1:
            raise UsageError(f"The model's dropout is {self.dropout}; it must be in [0, 1).")


@dataclass(frozen=True)
class GazeTRHybridConfig(_TransformerConfig):
    layers: int = 6
    heads: int = 8
    width: int = 32
    mlp_width: int = 512

    def build(self, size_px: int) -> "GazeTR":
        check_size(size_px)
        encoder = _HybridEncoder(self, cells=(size_px // STRIDE_PX) ** 2)
        return GazeTR(_Convolutions(self.width), encoder, self.width)


@dataclass(frozen=True)
class GazeTRPureConfig(_TransformerConfig):
    layers: int = 12
    heads: int = 64
    width: int = 768
    mlp_width: int = 4096

    def recipes(self, family: str) -> dict[str, Recipe]:
        # A whole batch would take 47 GiB. With no batch norm, its parts add up to the same step.
        recipes = super().recipes(family)
        return {name: replace(recipe, accumulation_steps=8) for name, recipe in recipes.items()}

    def build(self, size_px: int) -> "GazeTR":
        check_size(size_px)
        patches = nn.Conv2d(3, self.width, _PATCH_PX, stride=_PATCH_PX)
        return GazeTR(patches, _PureEncoder(self, cells=(size_px // _PATCH_PX) ** 2), self.width)


@dataclass(frozen=True)
class GazeTRConvConfig(_GazeTRConfig):
    """The hybrid, with `layers` hidden layers of `mlp_width` in place of its transformer."""

    layers: int = 2
    width: int = 32
    mlp_width: int = 256

    def __post_init__(self) -> None:
        check_options(self, layers=1, width=1, mlp_width=1)

    def build(self, size_px: int) -> "GazeTR":
        check_size(size_px)
        mlp, inputs = nn.Sequential(nn.Flatten()), self.width * (size_px // STRIDE_PX) ** 2
        for _ in range(self.layers):
            mlp.extend([nn.Linear(inputs, self.mlp_width), nn.ReLU()])
            inputs = self.mlp_width
        return GazeTR(_Convolutions(self.width), mlp, self.mlp_width)


class GazeTR(GazeModel):
    """`embed` makes a map of the face, and `encoder` turns its cells into (B, `features`)."""

    def __init__(self, embed: nn.Module, encoder: nn.Module, features: int) -> None:
        super().__init__()
        self.pixels = Pixels(standardize=False)
        self.embed = embed
        self.encoder = encoder
        self.out = OutputLinear(features, 2)

    def estimate(self, faces: Faces) -> GazeEstimate:
        cells = pixel_rows(self.embed(self.pixels(faces.images)))
        yaw_rad, pitch_rad = self.out(self.encoder(cells)).unbind(dim=1)
        return GazeEstimate(pitch_rad, yaw_rad)


class _Convolutions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnet = ResNet("resnet18")
        self.narrow = nn.Sequential(
            nn.Conv2d(self.resnet.features, width, 1), nn.BatchNorm2d(width), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(self.resnet(x))


class _Layer(nn.Module):
    """The parts of a transformer layer. The two encoders wire them differently."""

    def __init__(self, config: _TransformerConfig, activation: nn.Module) -> None:
        super().__init__()
        width, dropout = config.width, config.dropout
        self.self_attn = nn.MultiheadAttention(width, config.heads, dropout, batch_first=True)
        self.linear1 = nn.Linear(width, config.mlp_width)
        self.linear2 = nn.Linear(config.mlp_width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def attend(self, keys: Tensor, values: Tensor) -> Tensor:
        return self.dropout(self.self_attn(keys, keys, values, need_weights=False)[0])

    def mlp(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.linear2(self.dropout(self.activation(self.linear1(tokens)))))


class _PostNormLayer(_Layer):
    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Unlike in PyTorch's own layer, positions reach the queries and keys but not the values.
        tokens = self.norm1(tokens + self.attend(tokens + positions, tokens))
        return self.norm2(tokens + self.mlp(tokens))


class _PreNormLayer(_Layer):
    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        tokens = tokens + self.attend(normed, normed)
        return tokens + self.mlp(self.norm2(tokens))


class _Encoder(nn.Module):
    """Cells (B, N, C) in, the class token's last state (B, C) out."""

    def __init__(self, layers: list[_Layer], cells: int, width: int, std: float) -> None:
        super().__init__()
        self.class_token = nn.Parameter(std * torch.randn(1, 1, width))
        self.positions = nn.Parameter(std * torch.randn(1 + cells, width))
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def with_class_token(self, cells: Tensor) -> Tensor:
        return torch.cat([self.class_token.expand(cells.shape[0], -1, -1), cells], dim=1)


class _HybridEncoder(_Encoder):
    def __init__(self, config: _TransformerConfig, cells: int) -> None:
        layer = _PostNormLayer(config, nn.ReLU())  # the authors start all the layers equal
        layers: list[_Layer] = [copy.deepcopy(layer) for _ in range(config.layers)]
        super().__init__(layers, cells, config.width, std=1)

    def forward(self, cells: Tensor) -> Tensor:
        tokens = self.with_class_token(cells)
        for layer in self.layers:
            tokens = layer(tokens, self.positions)
        return self.norm(tokens[:, 0])


class _PureEncoder(_Encoder):
    def __init__(self, config: _TransformerConfig, cells: int) -> None:
        layers: list[_Layer] = [_PreNormLayer(config, nn.GELU()) for _ in range(config.layers)]
        super().__init__(layers, cells, config.width, std=0.02)

    def forward(self, cells: Tensor) -> Tensor:
        tokens = self.with_class_token(cells) + self.positions
        for layer in self.layers:
            tokens = layer(tokens)
        return self.norm(tokens[:, 0])
