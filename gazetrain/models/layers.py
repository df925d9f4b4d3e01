"""Small layers that several models share. Feature maps are (B, C, H, W), stored channels-last."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Pixels(nn.Module):
    """Uint8 images (B, H, W, 3) in, (B, 3, H, W) out: standardized as ImageNet's, or in 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, standardize: bool = True) -> None:
        super().__init__()
        self.standardize = standardize
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scaled = images.to(self.mean.dtype) / 255
        if self.standardize:
            scaled.sub_(self.mean).div_(self.std)
        return scaled.permute(0, 3, 1, 2)  # already channels-last, so nothing is copied


class OutputLinear(nn.Linear):
    """A linear layer that autocast leaves alone: bfloat16 rounds angles by up to 0.2 degrees."""

    def start_near_zero(self) -> Self:
        """So that the first gradients do not upset a pretrained backbone."""
        nn.init.normal_(self.weight, std=1e-3)
        nn.init.zeros_(self.bias)
        return self

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


class PConv(nn.Module):
    """Partial convolution (Chen et al., 2023): 3x3 over the first half of the channels only."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.widths = [channels // 2, channels - channels // 2]
        self.conv = nn.Conv2d(channels // 2, channels // 2, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        first, rest = x.split(self.widths, dim=1)
        # Packed here once; the convolution would pack it again on the way back.
        first = first.contiguous(memory_format=torch.channels_last)
        return torch.cat([self.conv(first), rest], dim=1)


def conv_norm(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    """A padded convolution without bias, then batch norm."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def pixel_rows(x: Tensor) -> Tensor:
    """A channels-last map (B, C, H, W) viewed as (B, HW, C). Its gradient is channels-last too."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def resized(x: Tensor, side_px: int) -> Tensor:
    """Square images (B, C, H, W) at another side, by bilinear interpolation."""
    return x if x.shape[-1] == side_px else F.interpolate(x, (side_px, side_px), mode="bilinear")


def init_convolutions(module: nn.Module) -> None:
    """He initialization by fan-out, as ResNet, VGG and Mobile-Former have."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


class BinnedAngles(nn.Module):
    """Features (B, F) in, angles (B, A) in radians out: each the mean of a softmax over bins.

    The bins lie evenly about zero. As in both papers, a bin stands for its lower edge.
    """

    def __init__(self, features: int, angles: int, bins: int, bin_width_deg: float) -> None:
        super().__init__()
        self.bins, self.bin_width_deg = bins, bin_width_deg
        self.logits = OutputLinear(features, angles * bins)

    def forward(self, features: Tensor) -> Tensor:
        return self._mean_deg(self._logits(features)) * (math.pi / 180)

    def loss(self, features: Tensor, angles_rad: Tensor) -> Tensor:
        """Cross-entropy plus squared error in degrees: a mean over images, a sum over angles."""
        logits, angles_deg = self._logits(features), angles_rad.rad2deg()
        index = (angles_deg / self.bin_width_deg + self.bins / 2).long().clamp(0, self.bins - 1)
        entropy = F.cross_entropy(logits.mT, index, reduction="none")  # (B, A)
        return (entropy + (self._mean_deg(logits) - angles_deg).square()).sum(dim=1).mean()

    def _logits(self, features: Tensor) -> Tensor:
        return self.logits(features).unflatten(1, (-1, self.bins))  # (B, A, bins)

    def _mean_deg(self, logits: Tensor) -> Tensor:
        edges = torch.arange(self.bins, dtype=logits.dtype, device=logits.device) - self.bins / 2
        return (logits.softmax(dim=-1) * edges).sum(dim=-1) * self.bin_width_deg
