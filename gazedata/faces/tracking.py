"""Following faces through a video, and keeping each person's `track_id`.

No face is recognized. A person is known by their place and the colours of their head, for a few
seconds. In doubt a face gets a new id, since a wrong id would mix two people's gazes.
"""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..geometry import FloatArray
from ..images import Image
from .base import FaceFinder, Landmarks, Square
from .search import add_new, all_windows, find_faces, search_windows

USUAL_FRAME_S = 1 / 30
SEARCH_INTERVAL_FRAMES = 4
"""While faces are tracked, one window is searched for new faces once in this many frames."""
MEMORY_S, MAX_AWAITED, AWAITING_WINDOW = 3.0, 3, 4.0
"""A lost face is awaited for so long, in a window of so many times its size."""

LOOK_PX, LOOK_EVERY_S, KEPT_LOOKS = 12, 0.25, 12
MIN_TOLERANCE, MAX_TOLERANCE, DRIFT = 8.0, 14.0, 3.0
"""Mean colour differences. Two real people differ by over 15, and one's own frames by about 4."""
HALF_TOLERANCE = 0.5
"""Of the tolerance, for the better half of a face that may be partly covered."""
CROWDED, MAX_DOUBT_S = 0.38, 1.0
REACH, REACH_A_SECOND, COASTING_S, MIN_MARGIN = 0.6, 2.0, 0.7, 0.1


def _look(image: Image, region: Square) -> FloatArray:
    """(LOOK_PX**2, 3): the face and the hair above it, in Lab with colour counted twice."""
    head = region.crop(image, 48)[2:40, 11:37]
    small = cv2.resize(head, (LOOK_PX, LOOK_PX), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small / np.float32(255), cv2.COLOR_RGB2Lab).reshape(-1, 3) * [1.0, 2, 2]


def _differences(looks: Sequence[FloatArray], look: FloatArray) -> FloatArray:
    """(looks, cells)."""
    return np.linalg.norm(np.array(looks) - look, axis=2)


class _Sighting(NamedTuple):
    region: Square
    look: FloatArray
    is_crowded: bool
    """Whether another face may hide part of it."""


@dataclass(eq=False)
class _Track:
    number: int
    region: Square
    born_s: float
    seen_s: float
    last_look: FloatArray
    looks: deque[FloatArray] = field(default_factory=lambda: deque(maxlen=KEPT_LOOKS))
    """From moments when nobody else was near."""
    looked_s: float = -math.inf
    tolerance: float = MIN_TOLERANCE
    velocity_px_s: FloatArray = field(default_factory=lambda: np.zeros(2))

    def expected_px(self, time_s: float) -> FloatArray:
        return self.region.center_px + self.velocity_px_s * min(time_s - self.seen_s, COASTING_S)

    def distances(self, region: Square, time_s: float) -> FloatArray:
        """From where the person should be, and from where they were. 1 is as far as they get."""
        off_px = region.center_px - [self.expected_px(time_s), self.region.center_px]
        reach_px = self.region.side_px * (REACH + REACH_A_SECOND * (time_s - self.seen_s))
        return np.linalg.norm(off_px, axis=1) / reach_px

    def cost(self, seen: _Sighting, time_s: float, is_followed: bool) -> float:
        """Infinite for a face that cannot be this person's."""
        distances = self.distances(seen.region, time_s)
        if distances.min() >= 1 or not 0.5 < seen.region.side_px / self.region.side_px < 2:
            return math.inf
        differences = _differences(self.looks, seen.look) / self.tolerance
        unlike = differences.mean(1).min()
        is_half_alike = is_followed and np.median(differences, axis=1).min() < HALF_TOLERANCE
        # In a crowd the last look may show some of both people, and so decides nothing.
        change = _differences([self.last_look], seen.look).mean()
        has_drifted = not seen.is_crowded and change < self.tolerance + DRIFT * is_followed
        is_alike = unlike + distances.min() / 2 < 1.15 or is_half_alike or has_drifted
        return float(unlike + 0.3 * distances[0]) if is_alike else math.inf

    def update(self, seen: _Sighting, time_s: float) -> None:
        if (step_s := time_s - self.seen_s) > 0:
            velocity_px_s = (seen.region.center_px - self.region.center_px) / step_s
            self.velocity_px_s += (velocity_px_s - self.velocity_px_s) * min(step_s / 0.2, 1)
        self.region, self.seen_s = seen.region, time_s
        self.last_look = self.last_look if seen.is_crowded else seen.look
        is_clear = (
            not seen.is_crowded
            or _differences([self.last_look], seen.look).mean() < self.tolerance / 2
        )
        if not self.looks or (is_clear and time_s - self.looked_s >= LOOK_EVERY_S):
            self.looks.append(seen.look)
            self.last_look, self.looked_s = seen.look, time_s
            variation = float(np.median(_differences(self.looks, seen.look).mean(1)))
            self.tolerance = min(MIN_TOLERANCE + variation, MAX_TOLERANCE)


class Tracker:
    """Call it with each frame of one video. It gives the faces in the order of their ids."""

    def __init__(self, finder: FaceFinder) -> None:
        self._finder, self._tracks, self._regions = finder, list[_Track](), list[Square]()
        self._frames = self._looks = self._people = 0
        self._found: list[Square] = []
        self.time_s = self._certain_s = -USUAL_FRAME_S

    def __call__(self, image: Image, time_s: float | None = None) -> list[Landmarks]:
        """Without `time_s`, frames come 30 times a second."""
        time_s = self.time_s + USUAL_FRAME_S if time_s is None else time_s
        faces: list[Landmarks] = []
        for region in self._regions:
            add_new(faces, self._finder.landmarks(image, region))
        if self._frames:
            windows = self._windows_to_search(image, len(faces), time_s)
            faces = search_windows(self._finder, image, windows, faces)
        else:
            faces = find_faces(self._finder, image)
        numbers = self._identify(image, [face.search_region for face in faces], time_s)
        named = {n: face for n, face in zip(numbers, faces, strict=True) if n is not None}
        return [replace(named[number], track_id=number) for number in sorted(named)]

    def state(self) -> list[Any]:
        """What `replay` needs of the latest frame."""
        return [self._looks, self._found]

    def replay(self, image: Image, time_s: float, state: list[Any]) -> None:
        """Go on as after a frame that was seen before, without looking for its faces again."""
        self._looks, regions = state
        self._identify(image, [Square(np.array(at), *rest) for at, *rest in regions], time_s)

    def _windows_to_search(self, image: Image, followed: int, time_s: float) -> list[Square]:
        """Many windows when a face is lost. Otherwise a few a frame, so that no frame is slow."""
        if followed < len(self._regions):
            smallest = min(self._regions, key=lambda region: region.side_px)
            turn_rad = round(smallest.clockwise_rad / (math.pi / 2)) * math.pi / 2
            return all_windows(image, turn_rad, smallest.side_px)
        lost = [track for track in self._tracks if track.seen_s < self.time_s][-MAX_AWAITED:]
        windows = [
            Square(
                t.expected_px(time_s), AWAITING_WINDOW * t.region.side_px, t.region.clockwise_rad
            )
            for t in lost
        ]
        if followed and self._frames % SEARCH_INTERVAL_FRAMES:
            return windows
        whole, *tiles = all_windows(image)
        tiles += [whole._replace(clockwise_rad=turn * math.pi / 2) for turn in (1, 2, 3)]
        cycle, count = [window for tile in tiles for window in (whole, tile)], 1 if followed else 2
        self._looks += count
        return windows + [cycle[(self._looks + n) % len(cycle)] for n in range(count)]

    def _identify(self, image: Image, regions: list[Square], time_s: float) -> list[int | None]:
        """Each face's id. None for one that is half hidden, and may be a known person's."""
        time_s = max(time_s, self.time_s + 1e-6) if self._frames else time_s
        tracks = [t for t in self._tracks if t.seen_s >= min(self.time_s, time_s - MEMORY_S)]
        sightings = [
            _Sighting(region, _look(image, region), _is_crowded(region, regions, tracks, time_s))
            for region in regions
        ]
        owners = self._match(sightings, tracks, time_s)
        missing = [track for track in tracks if track not in owners]
        for face, seen in enumerate(sightings):
            may_be_known = any(t.distances(seen.region, time_s).min() < 1 for t in missing)
            may_be_known &= time_s - self._certain_s < MAX_DOUBT_S
            if owners[face] is None and not (seen.is_crowded and may_be_known):
                tracks.append(new := _Track(self._people, seen.region, time_s, time_s, seen.look))
                owners[face], self._people = new, self._people + 1
            if owner := owners[face]:
                owner.update(seen, time_s)
        # Landmarks can straddle two faces, so a face that fits nobody is not followed.
        self._regions = list(itertools.compress(regions, owners))
        self._certain_s = time_s if all(owners) else self._certain_s
        self._tracks, self._found, self.time_s = tracks, regions, time_s
        self._frames += 1
        return [owner.number if owner else None for owner in owners]

    def _match(
        self, sightings: list[_Sighting], tracks: list[_Track], time_s: float
    ) -> list[_Track | None]:
        """The best fits go first. A face that fits two absent people equally gets neither."""
        owners: list[_Track | None] = [None] * len(sightings)
        is_followed = [track.seen_s == self.time_s for track in tracks]
        costs = np.empty((len(sightings), len(tracks)))
        for face, n in np.ndindex(costs.shape):
            costs[face, n] = tracks[n].cost(sightings[face], time_s, is_followed[n])
        while np.isfinite(costs).any():
            face, n = divmod(int(costs.argmin()), len(tracks))
            if is_followed[n] or (costs[face] < costs[face, n] + MIN_MARGIN).sum() == 1:
                owners[face], costs[:, n] = tracks[n], math.inf
            costs[face] = math.inf
        return owners


def _is_crowded(region: Square, regions: list[Square], tracks: list[_Track], time_s: float) -> bool:
    """Whether it touches another face, or the places of two people who were seen together."""

    def touches(center_px: FloatArray, side_px: float) -> bool:
        return math.dist(region.center_px, center_px) < CROWDED * (region.side_px + side_px)

    near = [t for t in tracks if touches(t.expected_px(time_s), t.region.side_px)]
    have_met = any(older.seen_s >= newer.born_s for older, newer in itertools.combinations(near, 2))
    return have_met or sum(touches(other.center_px, other.side_px) for other in regions) > 1
