"""Faces with gaze arrows and head axes, which the page draws over each image as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np

from ..geometry import FloatArray, facing_direction, unit
from ..images import jpeg_size_px

ARROW_COLORS = ("#ffd60a", "#ff5ce1", "#3df2f2", "#ffffff", "#ff9633")
AXIS_COLORS = {"head x": "#ff453a", "head y (down)": "#30d158", "head forward": "#3d9bff"}

# Lengths and positions are in hundredths of the image's side.
_CENTER, _CORNER = np.array([50.0, 50.0]), np.array([17.0, 80.0])
_ARROW_LENGTH, _AXIS_LENGTH, _CORNER_AXIS_LENGTH = 48.0, 30.0, 15.0
_BARB_LENGTH = 4.0


class Stroke(NamedTuple):
    label: str
    path: str
    """SVG path data."""
    is_dashed: bool = False


@dataclass(frozen=True)
class Portrait:
    """A square crop. Its directions are in the frame of the camera that it shows."""

    jpeg: bytes
    caption: str
    """Lines are kept, and the first stands out."""
    gazes: Mapping[str, FloatArray] = field(default_factory=dict)
    """Directions (3,) by their label in the legend."""
    head_rotation: FloatArray | None = None
    eye_centers_px: FloatArray | None = None
    """(2, 2). Arrows start between the eyes or, without them, at the centre."""

    def strokes(self) -> list[Stroke]:
        return [*self._axes(), *self._arrows()]

    def _axes(self) -> Iterator[Stroke]:
        if (head := self.head_rotation) is None:
            return
        # Where there are arrows, the axes move to a corner.
        start, length = (_CORNER, _CORNER_AXIS_LENGTH) if self.gazes else (_CENTER, _AXIS_LENGTH)
        axes = zip(AXIS_COLORS, (head[:, 0], head[:, 1], facing_direction(head)), strict=True)
        for label, axis in sorted(axes, key=lambda named: -named[1][2]):  # The nearest on top.
            yield Stroke(label, _line(start, start + length * axis[:2]))

    def _arrows(self) -> Iterator[Stroke]:
        start = _CENTER
        if self.eye_centers_px is not None:
            start = 100 * (self.eye_centers_px.mean(axis=0) + 0.5) / jpeg_size_px(self.jpeg)
        for label, gaze in self.gazes.items():
            # An arrow's projection cannot tell towards the camera from away from it.
            yield Stroke(label, _arrow(start, _ARROW_LENGTH * unit(gaze)[:2]), gaze[2] > 0)


@dataclass(frozen=True)
class Gallery:
    """A grid of faces, under a legend of all that is drawn on them."""

    portraits: Sequence[Portrait]
    caption: str = ""

    @property
    def colors(self) -> dict[str, str]:
        """The legend: each stroke's colour by its label."""
        labels = dict.fromkeys(label for portrait in self.portraits for label in portrait.gazes)
        has_axes = any(portrait.head_rotation is not None for portrait in self.portraits)
        return dict(zip(labels, cycle(ARROW_COLORS))) | (AXIS_COLORS if has_axes else {})

    @property
    def has_dashes(self) -> bool:
        return any(stroke.is_dashed for face in self.portraits for stroke in face.strokes())


def _line(*points: FloatArray) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)


def _arrow(start: FloatArray, shaft: FloatArray) -> str:
    """A look into the camera has no length, and shows as a dot."""
    tip = start + shaft
    back = -shaft * _BARB_LENGTH / max(float(np.hypot(*shaft)), 2 * _BARB_LENGTH)
    aside = 0.6 * back[::-1] * [-1, 1]
    return _line(start, tip) + _line(tip, tip + back + aside) + _line(tip, tip + back - aside)
