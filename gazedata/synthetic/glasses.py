"""Glasses: flat lenses in front of the eyes, with their rims, shadows and reflections."""

import cv2
import numpy as np

from .head import bell, blend, ramp
from .scene import Floats, RgbArray, Scene
from .traits import Glasses

_LENS_X_MM = 34.0


def draw_glasses(image: RgbArray, scene: Scene, lamp: Floats, rng: np.random.Generator) -> None:
    """Draw the person's glasses into `image`, if they wear any and face the camera."""
    glasses, camera_mm = scene.person.glasses, scene.to_head(np.zeros(3))
    if glasses is None or camera_mm[2] > -100:
        return
    corners_mm = [(x, glasses.drop_mm + y, -glasses.ahead_mm) for x in (-72, 72) for y in (-32, 36)]
    rows, columns = scene.window(np.array(corners_mm))
    if not image[rows, columns].size:
        return
    pixels = np.mgrid[columns, rows].T.astype(np.float32)
    rays = scene.camera.rays(pixels.reshape(-1, 2)) @ scene.head_rotation
    reach = (-glasses.ahead_mm - camera_mm[2]) / rays[:, 2]
    x, y = (camera_mm[:2] + rays[:, :2] * reach[:, None]).astype(np.float32).T
    x, y = x.reshape(pixels.shape[:2]), y.reshape(pixels.shape[:2]) - glasses.drop_mm
    blur_mm, outside_mm = 0.75 / scene.px_per_mm, _outside_mm(glasses, x, y)
    lens = ramp(outside_mm, blur_mm, -blur_mm)

    centers_px = scene.project(np.array([(s * _LENS_X_MM, 0, -glasses.ahead_mm) for s in (-1, 1)]))
    from_center_px = pixels - centers_px.astype(np.float32)[(x > 0).astype(int)]
    bent = pixels + from_center_px * ((1 / glasses.magnification - 1) * (lens > 0.5))[..., None]
    colors = cv2.remap(image, bent.astype(np.float32), None, cv2.INTER_LINEAR, None, 1).astype("f")
    shadow_mm = _outside_mm(glasses, x + 10 * float(lamp[0]), y + 10 * float(lamp[1]))
    shade = 1 - rng.uniform(0, 0.35) * bell(shadow_mm, glasses.rim_mm / 2 + 1)
    colors *= (shade * (1 - glasses.tint * lens))[..., None]
    if glasses.reflection:
        glare = glasses.reflection * lens * _reflection(x, y, rng)
        colors += glare[..., None] * np.array(glasses.coating, np.float32) * (1 - colors / 300)

    bridge_mm = np.maximum(np.abs(y + 5 - x * x / 40), np.abs(x) - 9)
    rim_mm = np.minimum(np.abs(outside_mm - glasses.rim_mm / 2), bridge_mm)
    rim = ramp(rim_mm - glasses.rim_mm / 2, blur_mm, -blur_mm)
    sheen = glasses.shine * np.cos(x / 7 + y / 5 + rng.uniform(0, 7)) ** 8 * bell(rim_mm, 0.7)
    colors = blend(blend(colors, glasses.rim, rim), (255, 255, 255), sheen * rim)
    image[rows, columns] = np.clip(colors + 0.5, 0, 255)


def _outside_mm(glasses: Glasses, x: Floats, y: Floats) -> Floats:
    """About how far each point lies outside the nearer lens."""
    across, down = np.abs(np.abs(x) - _LENS_X_MM), np.abs(y)
    (width_mm, height_mm), power = glasses.lens_mm, glasses.roundness
    size = ((across / width_mm) ** power + (down / height_mm) ** power + 1e-6) ** (1 / power)
    return (np.hypot(across, down) + 0.1) * (1 - 1 / size)


def _reflection(x: Floats, y: Floats, rng: np.random.Generator) -> Floats:
    """A faint veil and bright rectangles, at nearly the same places on both lenses."""
    from_lens_mm = x - np.sign(x) * np.float32(_LENS_X_MM + rng.normal(0, 5))
    total = np.full_like(x, rng.uniform(0, 0.25))
    for _ in range(rng.integers(1, 4)):
        at_x, at_y, slant = rng.normal((0, -2, 0), (10, 8, 0.2)).tolist()
        width_mm, height_mm, soft_mm = np.exp(rng.uniform(-0.3, (2.7, 2.3, 1.2))).tolist()
        across, down = from_lens_mm - at_x + slant * y, y - at_y - slant * from_lens_mm
        edge_mm = np.maximum(np.abs(across) - width_mm, np.abs(down) - height_mm)
        total += rng.uniform(0.3, 1) * ramp(edge_mm, soft_mm, -soft_mm)
    return total.clip(max=1.1)
