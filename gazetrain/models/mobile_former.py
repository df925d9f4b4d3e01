"""The sizes of Mobile-Former (Chen et al., 2022), named by the original's multiply-adds."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .dynamic_relu import DynamicReLU
from .former import Former, FormerToMobile, MobileToFormer
from .layers import PConv, Pixels, conv_norm, init_convolutions, pixel_rows

LayoutName = Literal["52M", "96M", "151M", "214M", "294M", "508M"]


class Layout(NamedTuple):
    tokens: int
    token_width: int
    stem_channels: int
    blocks: tuple[tuple[int, int, int], ...]
    """Each block's expansion of its input, output channels and stride. The first has no tokens."""


# fmt: off
LAYOUTS: dict[LayoutName, Layout] = {
    "52M": Layout(3, 128, 8, (
        (3, 12, 2), (3, 12, 1), (6, 24, 2), (3, 24, 1),
        (6, 48, 2), (4, 48, 1), (6, 64, 1), (6, 96, 2), (6, 96, 1),
    )),
    "96M": Layout(4, 128, 12, (
        (2, 12, 1), (6, 16, 2), (6, 32, 2), (3, 32, 1),
        (6, 64, 2), (4, 64, 1), (6, 88, 1), (6, 128, 2), (6, 128, 1),
    )),
    "151M": Layout(6, 192, 12, (
        (2, 12, 1), (6, 16, 2), (3, 16, 1), (6, 32, 2), (3, 32, 1),
        (6, 64, 2), (4, 64, 1), (6, 88, 1), (6, 88, 1), (6, 128, 2), (6, 128, 1), (6, 128, 1),
    )),
    "214M": Layout(6, 192, 12, (
        (2, 12, 1), (6, 20, 2), (3, 20, 1), (6, 40, 2), (4, 40, 1),
        (6, 80, 2), (4, 80, 1), (6, 112, 1), (6, 112, 1), (6, 160, 2), (6, 160, 1), (6, 160, 1),
    )),
    "294M": Layout(6, 192, 16, (
        (2, 16, 1), (6, 24, 2), (4, 24, 1), (6, 48, 2), (4, 48, 1),
        (6, 96, 2), (4, 96, 1), (6, 128, 1), (6, 128, 1), (6, 192, 2), (6, 192, 1), (6, 192, 1),
    )),
    "508M": Layout(6, 192, 24, (
        (2, 24, 1), (6, 40, 2), (3, 40, 1), (6, 72, 2), (3, 72, 1),
        (6, 128, 2), (4, 128, 1), (6, 176, 1), (6, 176, 1), (6, 240, 2), (6, 240, 1), (6, 240, 1),
    )),
}
# fmt: on


PConvMode = Literal["stride1", "blocks", "none"]
"""Which depthwise convolutions become partial: all of stride 1, or those that keep their width."""


def _spatial(inputs: int, outputs: int, stride: int, pconv: PConvMode) -> nn.Sequential:
    """A depthwise 3x3 convolution and batch norm, or the partial one that stands in for it."""
    widens = outputs != inputs
    if stride > 1 or pconv == "none" or (widens and pconv == "blocks"):
        return conv_norm(inputs, outputs, 3, stride, groups=inputs)
    widen = conv_norm(inputs, outputs) if widens else nn.Sequential()
    return nn.Sequential(*widen, PConv(outputs), nn.BatchNorm2d(outputs))


class _Lite(nn.Module):
    """The first block, which has no tokens."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, stride: int, pconv: PConvMode
    ) -> None:
        super().__init__()
        self.residual = stride == 1 and inputs == outputs
        self.path = nn.Sequential(
            _spatial(inputs, hidden, stride, pconv), nn.ReLU6(), conv_norm(hidden, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.path(x) if self.residual else self.path(x)


class _Path(nn.Module):
    """Convolutions with a dynamic ReLU between each and the next."""

    def __init__(
        self, *stages: nn.Sequential, hidden: int, token_width: int, residual: bool
    ) -> None:
        super().__init__()
        self.residual = residual
        self.stages = nn.ModuleList(stages)
        self.activations = nn.ModuleList(DynamicReLU(hidden, token_width) for _ in stages[1:])

    def forward(self, x: Tensor, token: Tensor) -> Tensor:
        y = self.stages[0](x)
        for index, activation in enumerate(self.activations, start=1):
            y = self.stages[index](activation(y, token))
        return x + y if self.residual else y


def _mobile(
    inputs: int, hidden: int, outputs: int, stride: int, pconv: PConvMode, token_width: int
) -> list[_Path]:
    """A block's convolutions: one inverted bottleneck, or two lite ones where it halves the map."""

    def path(*stages: nn.Sequential, hidden: int, residual: bool) -> _Path:
        project = conv_norm(hidden, outputs)
        return _Path(*stages, project, hidden=hidden, token_width=token_width, residual=residual)

    if stride == 1:
        stages = conv_norm(inputs, hidden), _spatial(hidden, hidden, 1, pconv)
        return [path(*stages, hidden=hidden, residual=inputs == outputs)]
    return [
        path(_spatial(inputs, hidden, stride, pconv), hidden=hidden, residual=False),
        path(_spatial(outputs, 4 * outputs, 1, pconv), hidden=4 * outputs, residual=True),
    ]


class _Block(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, mobile: list[_Path], layout: Layout, aft: bool
    ) -> None:
        super().__init__()
        self.to_former = MobileToFormer(inputs, layout.token_width)
        self.former = Former(layout.tokens, layout.token_width, aft)
        self.mobile = nn.ModuleList(mobile)
        self.to_mobile = FormerToMobile(outputs, layout.token_width)

    def forward(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.former(self.to_former(x, tokens))
        first_token = tokens[:, 0]
        for path in self.mobile:
            x = path(x, first_token)
        return self.to_mobile(x, tokens), tokens


class MobileFormer(nn.Module):
    """Uint8 RGB (B, H, W, 3) in; the pooled map (B, `features`) and first token (B, D) out."""

    def __init__(self, layout: Layout, pconv: PConvMode, aft: bool) -> None:
        super().__init__()
        stem, width = layout.stem_channels, layout.token_width
        self.pixels = Pixels()
        self.tokens = nn.Parameter(torch.randn(layout.tokens, width))
        self.stem = nn.Sequential(*conv_norm(3, stem, 3, stride=2), nn.ReLU6())
        expansion, inputs, stride = layout.blocks[0]
        self.lite = _Lite(stem, expansion * stem, inputs, stride, pconv)
        self.blocks = nn.ModuleList()
        for expansion, outputs, stride in layout.blocks[1:]:
            mobile = _mobile(inputs, expansion * inputs, outputs, stride, pconv, width)
            self.blocks.append(_Block(inputs, outputs, mobile, layout, aft))
            inputs = outputs
        self.to_former = MobileToFormer(inputs, width)
        self.features = 6 * inputs
        self.tail = nn.Sequential(*conv_norm(inputs, self.features), nn.ReLU6())
        init_convolutions(self)
        init_linears(self)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = self.lite(self.stem(self.pixels(images)))
        tokens = self.tokens.expand(images.shape[0], -1, -1)
        for block in self.blocks:
            x, tokens = block(x, tokens)
        return pixel_rows(self.tail(x)).mean(dim=1), self.to_former(x, tokens)[:, 0]


def init_linears(module: nn.Module) -> None:
    """Mobile-Former's initialization: small weights and no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
