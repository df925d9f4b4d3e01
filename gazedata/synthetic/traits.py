"""How a person's eyes and glasses look. The defaults are plain, and `draw` varies them widely.

The ranges are wider than real people's, so that a network trained on them is never surprised.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

Color = tuple[float, float, float]
"""Red, green and blue, from 0 to 255."""


@dataclass(frozen=True)
class EyeShape:
    """Of both eyes. Offsets run outwards, down and into the head; shades run from 0 to 1."""

    ball_offset_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    inner_corner_mm: tuple[float, float] = (-11.9, 0.5)
    outer_corner_mm: tuple[float, float] = (11.9, -0.5)
    upper_share: float = 0.5
    """The part of the opening that lies above the pupil, in a level gaze."""
    lower_lift_mm: float = 0.0
    """How far a smile or a full cheek raises the lower lid."""
    lid_following: tuple[float, float] = (0.65, 0.3)
    """How far the upper and the lower lid move with the iris."""
    corner_following: float = 0.0
    skews: tuple[float, float] = (-0.12, 0.15)
    """How far outwards the peaks of the upper and the lower lid lie."""
    squareness: tuple[float, float] = (0.2, 0.2)
    pupil_share: float = 0.36
    sclera: Color = (232.0, 224.0, 218.0)
    caruncle_mm: float = 2.0
    lid_shadow: float = 0.45
    corner_shadow: float = 0.2
    lash_line: float = 0.8
    lash_line_mm: float = 0.85
    lash_length_mm: float = 0.0
    lower_lashes: float = 0.22
    crease: float = 0.22
    crease_mm: float = 3.2
    bag: float = 0.0
    bag_mm: float = 5.0
    socket: float = 0.0
    """The shade, or the make-up, between the lid and the brow."""
    glint_mm: float = 0.6
    lash_lift: float = 0.25

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        uniform, normal = rng.uniform, rng.normal
        fold = uniform() < 0.4  # An epicanthic fold covers the inner corner, and lowers the crease.
        made_up = uniform() < 0.15
        white = uniform(110, 235)
        # The whole eye moves, or the head's shading would give away where the eyeball lies.
        x_mm, y_mm = normal((-0.8, -2.0), 1.3)
        return cls(
            ball_offset_mm=(x_mm, y_mm, normal(1.8, 1.0)),
            inner_corner_mm=(x_mm + normal(-14.4 + fold, 0.8), y_mm + normal(3.9, 0.5)),
            outer_corner_mm=(x_mm + normal(13.8, 0.9), y_mm + normal(2.1 - 0.4 * fold, 0.6)),
            upper_share=normal(0.33 - 0.04 * fold, 0.05),
            lower_lift_mm=rng.exponential(0.9 + 0.5 * fold) - 0.3,
            lid_following=(uniform(0.8, 1.15), uniform(0.15, 0.5)),
            corner_following=uniform(0, 0.25),
            skews=(normal(-0.05 - 0.12 * fold, 0.12), normal(0.18, 0.12)),
            squareness=(uniform(-0.1, 0.7), uniform(-0.6, 0.5)),
            pupil_share=uniform(0.22, 0.55),
            sclera=(white, white * uniform(0.84, 0.99), white * uniform(0.78, 1.0)),
            caruncle_mm=uniform(0.5, 2.5) if fold else uniform(2, 4.5),
            lid_shadow=uniform(0.25, 0.9),
            corner_shadow=uniform(0.1, 0.8),
            lash_line=uniform(0.8, 0.95) if made_up else uniform(0.35, 0.9),
            lash_line_mm=uniform(1, 2) if made_up else uniform(0.5, 1.5),
            lash_length_mm=uniform(2.5, 6) if made_up else uniform(0.5, 4),
            lower_lashes=uniform(0.3, 0.7) if made_up else uniform(0, 0.6) ** 2,
            crease=uniform(0, 0.3) if fold else uniform(0.05, 0.6),
            crease_mm=uniform(1, 3) if fold else uniform(1.8, 6),
            bag=uniform(0, 0.65) ** 2,
            bag_mm=uniform(3.5, 9),
            socket=uniform(-0.1, 0.3) if fold else uniform(0, 0.55),
            glint_mm=uniform(0.2, 1.0),
            lash_lift=uniform(-0.3, 0.6),
        )


@dataclass(frozen=True)
class Glasses:
    lens_mm: tuple[float, float] = (25.0, 18.0)
    """Half of a lens's width and height."""
    drop_mm: float = 3.0
    """From the eyes down to the middle of the lenses."""
    ahead_mm: float = 17.0
    roundness: float = 3.0
    """The exponent of the outline's superellipse."""
    rim_mm: float = 2.0
    rim: Color = (30.0, 26.0, 26.0)
    shine: float = 0.3
    magnification: float = 1.0
    tint: float = 0.0
    """The fraction of the light that a lens takes. Near 1, these are sunglasses."""
    coating: Color = (120.0, 255.0, 160.0)
    reflection: float = 0.0
    """The strength of a screen's or a window's reflection."""

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        uniform, is_wire = rng.uniform, rng.random() < 0.5
        coatings = [(50, 255, 130), (80, 90, 255), (180, 110, 255), (235, 240, 255)]
        red, green, blue = np.clip(rng.choice(coatings) + rng.normal(0, 30, 3), 0, 255)
        grey, half_height_mm = 15 + 200 * uniform() ** (1.5 if is_wire else 5), uniform(12, 24)
        return cls(
            lens_mm=(uniform(23, 28), half_height_mm),
            drop_mm=half_height_mm * uniform(-0.35, 0.5) + 10 * uniform() ** 8,
            ahead_mm=uniform(14, 23),
            roundness=uniform(2, 4.5),
            rim_mm=uniform(0.6, 1.8) if is_wire else uniform(2, 5.5),
            rim=(grey * uniform(0.9, 1.2), grey, grey * uniform(0.8, 1.1)),
            shine=uniform(0, 0.9) ** 2,
            magnification=uniform(0.86, 1.04),
            tint=uniform(0, 0.5) ** 2,
            coating=(red, green, blue),
            reflection=max(0.0, uniform(-0.2, 0.9)),
        )
