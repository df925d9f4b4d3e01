"""Lids and eyeballs. Each pixel's ray is intersected with a sphere, so the iris is exact."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from .head import Head, bell, blend, ramp
from .scene import EYE_CENTERS_MM, LANDMARKS_MM, Avatar, Floats, RgbArray, Scene, unit

EYEBALL_RADIUS_MM = 12.0
EYEBALLS_MM = EYE_CENTERS_MM + np.array([0, 0, 6.5])

_CENTER_X_MM = float(EYE_CENTERS_MM[1, 0])
_HALF_WIDTH_MM = float(LANDMARKS_MM[3, 0]) - _CENTER_X_MM
_OUTER_Y_MM = float(LANDMARKS_MM[3, 1])
_REACH_MM = np.array([(x, y, z) for x in (-48, 48) for y in (-13, 10) for z in (-12, 8)], float)


def optical_axes(scene: Scene) -> Floats:
    """(2, 3), in the head's frame: the eyes converge on the target, offset by the kappa angle."""
    visual_axes = unit(scene.to_head(scene.target_mm) - EYEBALLS_MM)
    return Rotation.from_rotvec((*scene.person.kappa_deg, 0), degrees=True).apply(visual_axes)


def draw_eyes(
    image: RgbArray, scene: Scene, head: Head, texels: Floats, light: RgbArray, lamp: Floats
) -> None:
    """Draw into `image`, whose pixels show `texels` of the head.

    `light` maps the light on the head, 128 for full, and `lamp` points to it in the head's frame.
    """
    reach_px = scene.project(_REACH_MM)
    (left, top), (right, bottom) = np.clip(
        [reach_px.min(axis=0), reach_px.max(axis=0) + 1], 0, scene.camera.size_px
    ).astype(int)
    texels = texels[top:bottom, left:right]
    if not texels.size:
        return
    x, y, z = look_up(head.points_mm, texels).transpose(2, 0, 1).copy()
    outwards = (np.abs(x) - _CENTER_X_MM) / _HALF_WIDTH_MM
    near = np.nonzero((np.abs(outwards) < 1.15) & (y > -12) & (y < 9) & (z < 20))
    rows, columns = near[0] + top, near[1] + left

    axes = optical_axes(scene)
    blur_mm = 0.75 / scene.px_per_mm
    under_upper, over_lower = _lid_gaps_mm(scene.person, outwards[near], y[near], axes)
    colors = _shade_lids(image[rows, columns], outwards[near], under_upper, over_lower)
    opening = ramp(np.minimum(under_upper, over_lower), -blur_mm, blur_mm)
    seen = np.flatnonzero(opening)
    if len(seen):
        at = near[0][seen], near[1][seen]
        pixels = np.column_stack([columns[seen], rows[seen]]).astype(float)
        balls = _eyeballs(scene, pixels, (x[at] > 0).astype(int), axes, lamp, blur_mm)
        balls = blend(balls, (190, 118, 112), ramp(outwards[at], -0.76, -0.92))
        balls *= (0.55 + 0.45 * ramp(under_upper[seen], -0.5, 2.5))[:, None]
        balls *= look_up(light, texels[at][None])[0] / np.float32(128)
        colors[seen] = blend(colors[seen], balls, opening[seen])
    image[rows, columns] = np.clip(colors + 0.5, 0, 255)


def look_up(texture: np.ndarray, texels: Floats) -> np.ndarray:
    """Sample a map at `texels` (height, width, 2). It is zero beyond its edges."""
    return cv2.remap(texture, texels, None, cv2.INTER_LINEAR)


def _lid_gaps_mm(
    person: Avatar, outwards: Floats, y: Floats, axes: Floats
) -> tuple[Floats, Floats]:
    """How far points lie below the upper lid and above the lower. The corners are at -1 and 1."""
    drop_mm = float(np.clip(EYEBALL_RADIUS_MM * axes[:, 1].mean(), -5, 6))
    y = y - _OUTER_Y_MM * outwards
    arch = 1 - outwards * outwards
    arch *= 1 + 0.2 * outwards * outwards
    upper = (0.55 * person.eye_opening_mm - 0.55 * drop_mm) * arch * (1 - 0.12 * outwards)
    lower = (0.45 * person.eye_opening_mm + 0.3 * drop_mm) * arch * (1 + 0.15 * outwards)
    return y + upper, lower - y


def _shade_lids(
    skin: RgbArray, outwards: Floats, under_upper: Floats, over_lower: Floats
) -> Floats:
    lashes = 0.8 * bell(under_upper + 0.4, 0.85) * (0.85 + 0.15 * outwards)
    crease = 0.22 * bell(under_upper + 3.2, 0.9)
    rim = 0.22 * bell(over_lower + 0.4, 0.8)
    shadow = np.minimum(lashes + crease + rim, 0.85) * ramp(np.abs(outwards), 1.12, 0.9)
    return skin * (1 - shadow[:, None])


def _eyeballs(
    scene: Scene, pixels: Floats, eye: np.ndarray, axes: Floats, lamp: Floats, blur_mm: float
) -> Floats:
    """The colours (N, 3) of the eyeballs at `pixels` (N, 2), each of which shows `eye` 0 or 1."""
    rays = scene.camera.rays(pixels) @ scene.head_rotation
    to_camera = (scene.to_head(np.zeros(3)) - EYEBALLS_MM)[eye]
    closest = to_camera - rays * _dot(to_camera, rays)[:, None]
    half_chord = np.sqrt(np.maximum(EYEBALL_RADIUS_MM**2 - _dot(closest, closest), 0))
    normals = unit(closest - rays * half_chord[:, None])  # A ray that misses takes the rim's.
    cosine = _dot(normals, axes[eye]).clip(0, 1)
    off_axis_mm = EYEBALL_RADIUS_MM * np.sqrt(1 - cosine * cosine)

    radius_mm = scene.person.iris_radius_mm
    iris = np.outer(1.1 - 0.55 * ramp(off_axis_mm, radius_mm - 2, radius_mm), scene.person.iris)
    iris = blend(iris, (10, 9, 10), ramp(off_axis_mm - 0.36 * radius_mm, blur_mm, -blur_mm))
    sclera = np.outer(0.78 + 0.22 * half_chord / EYEBALL_RADIUS_MM, (232, 224, 218))
    colors = blend(sclera, iris, ramp(off_axis_mm - radius_mm, blur_mm, -blur_mm))
    # The cornea bulges, which keeps the lamp's reflection near the pupil.
    glint_at = unit(axes + 0.6 * unit(lamp - rays[0]))[eye]
    glint = bell(np.linalg.norm(normals - glint_at, axis=1), 0.05)
    return blend(colors, (255, 255, 255), 0.8 * glint)


def _dot(first: Floats, second: Floats) -> Floats:
    return np.einsum("ij,ij->i", first, second)
