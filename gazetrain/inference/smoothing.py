"""Steady gaze for a video: a One Euro filter (Casiez et al., 2012) for each person."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from gazedata.geometry import FloatArray, unit
from gazedata.screen import Screen

if TYPE_CHECKING:
    from .predictor import Prediction

MIN_CUTOFF_HZ, SPEED_CUTOFF_HZ = 0.3, 2.0
HZ_PER_SPEED = {"gaze": 2.8, "head_rotation": 2.0, "origin_mm": 0.01}
"""How the cutoff rises with a speed in radians or mm a second, so that a saccade passes."""


def _weight(cutoff_hz: float, step_s: float) -> float:
    return 1 / (1 + 1 / (2 * math.pi * cutoff_hz * step_s))


@dataclass(frozen=True)
class _OneEuro:
    value: FloatArray
    velocity: FloatArray

    def after(self, value: FloatArray, step_s: float, hz_per_speed: float) -> "_OneEuro":
        change = value - self.value
        velocity = self.velocity + _weight(SPEED_CUTOFF_HZ, step_s) * (
            change / step_s - self.velocity
        )
        cutoff_hz = MIN_CUTOFF_HZ + hz_per_speed * float(np.linalg.norm(velocity))
        return _OneEuro(self.value + _weight(cutoff_hz, step_s) * change, velocity)


class Smoother:
    """Call it with each frame's predictions. After a blink or a gap, it starts afresh."""

    def __init__(self, screen: Screen | None = None) -> None:
        self._screen, self._time_s = screen, 0.0
        self._filters: dict[tuple[int | None, str], _OneEuro] = {}

    def __call__(self, faces: Sequence["Prediction"], time_s: float) -> list["Prediction"]:
        earlier, self._filters = self._filters, {}
        step_s, self._time_s = time_s - self._time_s, time_s
        for face in faces:
            for name, hz_per_speed in HZ_PER_SPEED.items():
                key, value = (face.track_id, name), getattr(face, name)
                if value is not None and key in earlier and step_s > 0:
                    self._filters[key] = earlier[key].after(value, step_s, hz_per_speed)
                elif value is not None:
                    self._filters[key] = _OneEuro(value, np.zeros_like(value))
        return list(map(self._smoothed, faces))

    def _smoothed(self, face: "Prediction") -> "Prediction":
        left, _, right = np.linalg.svd(self._filters[face.track_id, "head_rotation"].value)
        origin_mm = self._filters[face.track_id, "origin_mm"].value
        face = replace(face, origin_mm=origin_mm, head_rotation=left @ right)
        if face.gaze is None:
            return face
        gaze = unit(self._filters[face.track_id, "gaze"].value)
        screen_px = self._screen.hit_px(origin_mm, gaze) if self._screen else None
        return replace(face, gaze=gaze, screen_px=screen_px)
