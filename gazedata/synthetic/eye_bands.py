"""Training data for the builtin model: widely varied eyes, as a poor webcam sees them."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from .render import render
from .scene import (
    FACE_CENTER_MM,
    FORWARD,
    Avatar,
    Camera,
    Floats,
    RgbArray,
    Scene,
    rotation_from_angles,
)
from .shot import draw_seed
from .traits import EyeShape, Glasses

OPEN, CLOSED, HIDDEN = range(3)
PX_PER_MM, DISTANCE_MM = 1.6, 600.0
BAND_PX, BAND_TOP_PX = (208, 64), 45
"""The rows and columns of a normalized 224 px face that can show an eye."""
_CAMERA = Camera(BAND_PX, (PX_PER_MM * DISTANCE_MM,) * 2, (BAND_PX[0] / 2, 112 - BAND_TOP_PX))
_CENTER_MM = np.array([0, 0, DISTANCE_MM])


@dataclass(frozen=True)
class EyeBand:
    """Vectors are in the frame of a camera that is aimed at the face centre."""

    image: RgbArray
    eye_centers_px: Floats
    head_rotation: Floats
    gaze: Floats
    state: int


def render_eye_bands(seed: list[int], count: int) -> list[EyeBand]:
    """Of one head, which is slow to build. Each band has its own eyes, glasses, pose and light."""
    rng, head, bands = np.random.default_rng([*seed, 1]), Avatar.draw(seed), []
    for _ in range(count):
        state = int(rng.choice(3, p=(0.91, 0.07, 0.02)))
        scene = _draw_scene(_with_other_eyes(head, state, rng), state, rng)
        image = render(scene)
        bands.append(EyeBand(image, scene.eye_centers_px, scene.head_rotation, scene.gaze, state))
    return bands


def _with_other_eyes(head: Avatar, state: int, rng: np.random.Generator) -> Avatar:
    glasses = Glasses.draw(rng) if state == HIDDEN or rng.random() < 0.45 else None
    if glasses and state == HIDDEN:
        glasses = replace(glasses, tint=rng.uniform(0.95, 1), lens_mm=(26, 21), drop_mm=0)
    is_plain = rng.random() < 0.03  # As `synth` draws them.
    red, green, blue = np.multiply(head.iris, rng.uniform(0.25, 1.2))
    return replace(
        head,
        iris=(red, green, blue),
        eye_opening_mm=float(np.clip(rng.normal(10, 1.2), 7, 13.5)),
        iris_radius_mm=rng.uniform(5.5, 6.8),
        kappa_deg=(0, 0),
        eyes=EyeShape() if is_plain else EyeShape.draw(rng),
        glasses=glasses,
    )


def _draw_scene(person: Avatar, state: int, rng: np.random.Generator) -> Scene:
    """Most heads and gazes are near the camera's direction, and some are far from it."""
    spread = 1.0 if rng.random() < 0.7 else 2.0
    head_deg = np.clip(rng.normal(0, spread * np.array([10, 13])), (-45, -65), (45, 65))
    head_rotation = rotation_from_angles(*head_deg)
    # People look more at the camera's surroundings than their heads alone would suggest.
    eyes_deg = rng.normal((-5, 0), (13, 17)) - rng.uniform(0, 0.8) * head_deg
    eyes = rotation_from_angles(*np.clip(eyes_deg, (-40, -45), (30, 45)))
    target_mm = _CENTER_MM + head_rotation @ eyes @ FORWARD / rng.uniform(1 / 5000, 1 / 400)
    squint = rng.uniform(0, 0.45) * (rng.random() < 0.12)
    return Scene(
        person,
        _CAMERA,
        head_rotation,
        _CENTER_MM - head_rotation @ FACE_CENTER_MM,
        _CENTER_MM,
        target_mm,
        draw_seed(rng),
        lid_closure=min(rng.uniform(0.9, 1.15), 1) if state == CLOSED else squint,
        hard_light=rng.random(),
    )


def cover_eye(image: RgbArray, eye_px: Floats, rng: np.random.Generator) -> None:
    """Hide one eye, as a hand, a patch or the image's edge would."""
    skin = np.median(image[::4, ::4].reshape(-1, 3), axis=0)
    color = (skin * rng.uniform(0.5, 1.5), rng.uniform(0, 255, 3), np.zeros(3))[rng.integers(3)]
    grain = cv2.resize(rng.normal(1, rng.uniform(0, 0.35) ** 2, rng.integers(2, 16, 2)), BAND_PX)
    mask = np.zeros(image.shape[:2], np.uint8)
    center_px = rng.normal(eye_px, 1.5).astype(int)
    reach_px = np.exp(rng.uniform(np.log((19, 10)), np.log((52, 45)))).astype(int)
    if rng.random() < 0.5:
        cv2.ellipse(mask, center_px.tolist(), reach_px.tolist(), rng.normal(0, 6), 0, 360, (1,), -1)
    else:
        corners_px = (center_px - reach_px).tolist(), (center_px + reach_px).tolist()
        cv2.rectangle(mask, corners_px[0], corners_px[1], (1,), -1)
    cv2.copyTo((grain[..., None] * color).clip(0, 255).astype(np.uint8), mask, image)


def degrade(image: RgbArray, rng: np.random.Generator) -> RgbArray:
    """Uneven light, then a camera's tone curve, resolution, noise, sharpening and compression."""
    size, uniform = image.shape[1::-1], rng.uniform
    scale = min(uniform(0.3, 1.25), 1)
    small = round(size[0] * scale), round(size[1] * scale)
    pixels: np.ndarray = cv2.resize(image, small, interpolation=cv2.INTER_AREA).astype(np.float32)
    blemishes = 1 + uniform(0, 0.08) * rng.standard_normal(rng.integers((8, 16), (32, 48)), "f")
    pixels *= cv2.resize(blemishes, small, interpolation=cv2.INTER_CUBIC)[..., None]
    shadows = rng.normal(0, uniform(0, 0.22), (rng.integers(2, 6), rng.integers(2, 14), 1))
    exposure = min(uniform(0.2, 0.6) / (pixels.mean() + 1), 3 / 255)
    gains = exposure * np.exp(shadows + rng.normal(0, 0.08, 3))
    pixels *= cv2.resize(gains.astype(np.float32), small, interpolation=cv2.INTER_CUBIC)
    pixels = cv2.pow(pixels.clip(1e-3, 1), float(np.exp(uniform(-0.4, 0.4))))
    soft = cv2.GaussianBlur(pixels, (5, 5), uniform(0.5, 1.3), sigmaY=uniform(0.5, 1.3))
    sharpness, haze = uniform(0, 1.8), uniform(0, 0.7) ** 3
    pixels = cv2.addWeighted(pixels, sharpness * (1 - haze), soft, (1 - sharpness) * (1 - haze), 0)
    pixels += 0.6 * haze + uniform(0, 0.15) ** 2 * rng.standard_normal((*small[::-1], 1), "f")
    pixels = (255 * pixels).clip(0, 255).astype(np.uint8)
    if rng.random() < 0.15:
        pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(uniform(45, 100))])[1]
    return np.asarray(cv2.resize(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR)), size))
