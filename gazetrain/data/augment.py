"""Random changes to a whole batch, on its device, with the labels changed to match."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gazedata.geometry import axis_rotation

from ..batch import FIELDS, Faces, Warp
from ..config import Augmentation

_LIGHT_GRID, _GLARE_GRID = 7, 16


def draw_changes(random: np.random.Generator, count: int) -> np.ndarray:
    """The random numbers for `augment`: a row for each face, so that ranks can divide them."""
    # In blocks, so that a new kind of change leaves the draws of earlier recipes as they were.
    blocks = (13, 1 + _LIGHT_GRID**2, 3 + _GLARE_GRID**2, 1)
    return np.hstack([random.uniform(-1, 1, (count, size)) for size in blocks])


def augment(batch: Faces, amounts: Augmentation, draws: np.ndarray) -> Faces:
    if amounts == Augmentation():
        return batch
    device = batch.images.device
    widths = [1, 1, 1, 2, 1, 3, 2, 2, 1 + _LIGHT_GRID**2, 1, 1, 1 + _GLARE_GRID**2]
    *usual, light, stretch, noise, glare, head = np.split(draws, np.cumsum(widths), axis=1)
    mirror, roll, zoom, shift, brightness, gains, tones, blur = usual

    def send(values: np.ndarray) -> Tensor:
        tensor = torch.tensor(values, dtype=torch.float32)
        return tensor.to(device, non_blocking=device.type == "cuda")

    flip = np.where((mirror < 0) & amounts.mirror, [-1, 1, 1], 1)
    rotation = axis_rotation("z", np.radians(amounts.roll_deg * roll[:, 0])) * flip[:, None, :]
    # Where each point goes, with the crop running from -1 to 1, and where each comes from.
    forward = rotation[:, :2, :2] * (1 + amounts.zoom * zoom[..., None])
    forward[:, :, 1] *= 1 + amounts.stretch * stretch
    shift = 2 * amounts.shift * shift[..., None]
    backward = np.linalg.inv(forward)

    pixels = batch.images.permute(0, 3, 1, 2).float()
    affine = send(np.concatenate([backward, -backward @ shift], axis=2))
    grid = F.affine_grid(affine, list(pixels.shape), align_corners=False)
    pixels = F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if amounts.color:
        gains = (1 + amounts.color * brightness) * (1 + amounts.color / 3 * gains)
        pixels = _recolor(pixels, send(gains), send(1 + amounts.color * tones))
    if amounts.light:
        pixels = _relight(pixels, send(np.exp(amounts.light * light)))
    if amounts.blur:
        pixels = _blur(pixels, send(np.abs(blur[:, 0]) * (np.abs(blur[:, 1]) < amounts.blur)))
    if amounts.glare:
        patches = 255 * amounts.glare * np.abs(glare[:, :1]) * (2 * glare[:, 1:] - 1).clip(min=0)
        pixels += _spread(send(patches), _GLARE_GRID, pixels)
    if amounts.noise:
        pixels += (
            torch.randn_like(pixels[:, :1]) * send(255 * amounts.noise * noise)[..., None, None]
        )
    images = pixels.permute(0, 2, 3, 1).round().clamp(0, 255).to(torch.uint8).contiguous()

    warp = Warp(send(rotation), send(flip), send(forward), send(shift), images.shape[1])
    known = vars(batch)
    moved = {name: field.warp(warp, known[name]) for name, field in FIELDS.items() if name in known}
    if (features := known.get("trunk_features")) is not None:
        is_mirrored = warp.mirror[:, 0, None, None] < 0
        features = torch.where(is_mirrored, features[:, -1:], features[:, :1])
        is_dropped = send(np.abs(head))[..., None] < amounts.head_dropout
        moved["trunk_features"] = features.masked_fill(is_dropped, 0)
    return batch.replace(images=images, **moved)


def _recolor(pixels: Tensor, gains: Tensor, contrast_and_saturation: Tensor) -> Tensor:
    contrast, saturation = contrast_and_saturation[..., None, None].chunk(2, dim=1)
    grey = pixels.mean(1, keepdim=True)
    saturated = torch.lerp(grey, pixels, saturation)
    pixels = torch.lerp(grey.mean((2, 3), keepdim=True), saturated, contrast)
    return pixels * gains[..., None, None]


def _relight(pixels: Tensor, factors: Tensor) -> Tensor:
    """Each face's `factors` are a gamma, and then a coarse grid of gains."""
    gammas, gains = factors[:, :1, None, None], _spread(factors[:, 1:], _LIGHT_GRID, pixels)
    # Relative to the largest gain, so that no skin is clipped to white.
    gains = gains * (255 / gains.amax((2, 3), keepdim=True))
    return (pixels / 255).clamp_(min=1e-4).log_().mul_(gammas).exp_().mul_(gains)


def _spread(values: Tensor, side: int, pixels: Tensor) -> Tensor:
    """A square grid of values for each face, interpolated over its pixels."""
    return F.interpolate(values.unflatten(1, (1, side, side)), pixels.shape[2:], mode="bilinear")


def _blur(pixels: Tensor, strength: Tensor) -> Tensor:
    """Blend towards the image at a third of its resolution."""
    small = F.avg_pool2d(pixels, 3, ceil_mode=True, padding=0)
    soft = F.interpolate(small, scale_factor=3, mode="bilinear")
    height, width = pixels.shape[2:]
    return torch.lerp(pixels, soft[..., :height, :width], strength[:, None, None, None])
