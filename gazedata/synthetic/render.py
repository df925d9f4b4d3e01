"""From a scene to an image. All triangles are rasterized at once, to avoid Python loops."""

import math
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from .eyes import draw_eyes, look_up
from .glasses import draw_glasses
from .head import Head, build_head
from .scene import FORWARD, Complexes, Floats, Indices, RgbArray, Scene, rotation_from_angles, unit

_MIN_PX_PER_MM = 1.0
"""A smaller face is drawn enlarged and then reduced, or its lashes and outline would alias."""

_NOISE_PX = 256

NOWHERE = -8.0
"""The texture coordinate of a pixel that no triangle covers."""


def render(scene: Scene) -> RgbArray:
    """The RGB image (height, width, 3) that the scene's camera takes."""
    rng = np.random.default_rng(scene.seed)
    factor = math.ceil(_MIN_PX_PER_MM / scene.px_per_mm)
    image = _draw(replace(scene, camera=scene.camera.enlarged(factor)), rng)
    cv2.GaussianBlur(image, (3, 3), 0.6, dst=image)
    reduced = cv2.resize(image, scene.camera.size_px, interpolation=cv2.INTER_AREA)
    return _add_noise(np.asarray(reduced), rng)


def _draw(scene: Scene, rng: np.random.Generator) -> RgbArray:
    head, camera = build_head(scene.person), scene.camera
    vertices_mm = scene.to_camera(head.vertices_mm)
    depths_mm = np.linalg.norm(vertices_mm, axis=1)
    texels = rasterize(
        camera.project(vertices_mm), depths_mm, head.texels, head.triangles, camera.size_px
    )
    lamp_deg = (20, 0) + rng.uniform((-25, -55), (25, 55)) * (1 + scene.hard_light)
    lamp = rotation_from_angles(*lamp_deg) @ FORWARD @ scene.head_rotation
    light = _light(head, lamp, scene, rng)
    figure = look_up(cv2.multiply(head.colors, light, scale=1 / 128), texels)
    draw_eyes(figure, scene, head, texels, light, lamp, rng)
    image = _room(camera.size_px, rng)
    cv2.copyTo(figure, (texels[..., 0] != NOWHERE).view(np.uint8), image)
    draw_glasses(image, scene, lamp, rng)
    return image


def _light(head: Head, lamp: Floats, scene: Scene, rng: np.random.Generator) -> RgbArray:
    """The RGB light on each texel, 128 for full: a lamp, its sheen, and the room's fill."""
    viewer = unit(scene.to_head(np.zeros(3)))
    directions = np.array([lamp, unit(lamp + viewer), viewer])
    direct, sheen, facing = cv2.split(cv2.transform(head.normals, directions))
    for _ in range(4):
        sheen = sheen * sheen
    contrast = rng.uniform(0.25, 0.6) + 0.25 * scene.hard_light
    level = contrast * np.maximum(direct, 0) + (1 - contrast) * (0.65 + 0.35 * facing)
    level += 0.12 * sheen
    gains = 128 * rng.uniform(0.72, 1.06) * (1 + rng.uniform(-0.07, 0.07) * np.array([1, 0, -1]))
    return np.asarray(cv2.merge([cv2.convertScaleAbs(level, alpha=gain) for gain in gains]))


def _room(size_px: tuple[int, int], rng: np.random.Generator) -> RgbArray:
    """Walls and furniture, out of focus."""
    room = np.full((40, 40, 3), rng.uniform(70, 200) + rng.uniform(-15, 15, 3))
    for left, top, width, height in rng.integers(0, 32, (6, 4)):
        room[top : top + height, left : left + width] = rng.uniform(40, 210) + rng.normal(0, 12, 3)
    return np.asarray(cv2.resize(cv2.blur(room.clip(0, 255).astype(np.uint8), (2, 2)), size_px))


def _add_noise(image: RgbArray, rng: np.random.Generator) -> RgbArray:
    height, width = image.shape[:2]
    top, left = rng.integers(_NOISE_PX, size=2)
    field = _noise_field(max(height, width) // _NOISE_PX + 2)
    strength = rng.uniform(0.03, 0.1)
    noise = field[top : top + height, left : left + width]
    return np.asarray(cv2.addWeighted(image, 1, noise, strength, -128 * strength))


@cache
def _noise_field(tiles: int) -> RgbArray:
    """Noise about 128 to take pieces from: drawing it afresh would cost as much as the face."""
    tile = np.random.default_rng(0).normal(128, 24, (_NOISE_PX, _NOISE_PX, 1))
    return np.tile(tile.clip(0, 255).astype(np.uint8), (tiles, tiles, 3))


def rasterize(
    points_px: Floats, depths: Floats, texels: Complexes, triangles: Indices, size: tuple[int, int]
) -> NDArray[np.float32]:
    """The texture coordinates (height, width, 2) that each pixel shows, by scanlines.

    Vertices have a place (V, 2), a depth (V,) and a texel (V,), as column + 1j * row. Of the
    `triangles` (3, T), those that run clockwise in the image are drawn.
    """
    width, height = size
    x, y = points_px.T.astype(np.float32)
    triangles = _painting_order(x, y, depths, triangles)
    x, y, texels = x[triangles], y[triangles], texels[triangles]
    owner, row, left, length = _spans(x, y, width, height)

    (x1, x2), (y1, y2), (t1, t2) = x[1:] - x[0], y[1:] - y[0], texels[1:] - texels[0]
    area = x1 * y2 - x2 * y1
    per_x, per_y = (t1 * y2 - t2 * y1) / area, (t2 * x1 - t1 * x2) / area
    step = per_x[owner]
    start = texels[0][owner] + step * (left - x[0][owner]) + per_y[owner] * (row - y[0][owner])

    span, along = _expand(length)
    values = step.take(span)
    values *= along.astype(np.float32)
    values += start.take(span)
    along += (row.astype(np.intp) * width + left.astype(np.intp)).take(span)
    image = np.full(height * width, NOWHERE, np.complex64)
    image[along] = values  # Where pixels repeat, the last stays: that of the nearest triangle.
    return image.view(np.float32).reshape(height, width, 2)


def _painting_order(x: Floats, y: Floats, depths: Floats, triangles: Indices) -> Indices:
    """The triangles that face the camera, farthest first, each with its top corner first."""
    (x0, x1, x2), (y0, y1, y2) = x[triangles], y[triangles]
    facing = triangles[:, (x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0) > 0.01]
    facing = facing[:, np.argsort(-depths[facing].sum(axis=0))]
    return np.take_along_axis(facing, np.argsort(y[facing], axis=0), axis=0)


def _spans(
    x: Floats, y: Floats, width: int, height: int
) -> tuple[Indices, Floats, Floats, Indices]:
    """Split triangles into runs of pixels: the triangle, row, first column and length of each."""
    top, bottom = np.ceil(y[::2]).clip(0, height)
    owner, down = _expand((bottom - top).astype(np.intp))
    row = top[owner] + down.astype(np.float32)
    slopes = [(x[b] - x[a]) / np.maximum(y[b] - y[a], 1e-6) for a, b in ((0, 2), (0, 1), (1, 2))]
    x0, x1, y0, y1, long, upper, lower = (v.take(owner) for v in (*x[:2], *y[:2], *slopes))
    one = x0 + (row - y0) * long
    other = np.where(row < y1, x0 + (row - y0) * upper, x1 + (row - y1) * lower)
    left = np.ceil(np.minimum(one, other)).clip(0, width)
    right = np.ceil(np.maximum(one, other)).clip(0, width)
    return owner, row, left, (right - left).astype(np.intp)


def _expand(counts: Indices) -> tuple[Indices, Indices]:
    """For counts (2, 3), the groups (0, 0, 1, 1, 1) and the places in them (0, 1, 0, 1, 2)."""
    group = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(group))
    place -= (np.cumsum(counts) - counts).take(group)
    return group, place
