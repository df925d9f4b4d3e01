"""Rendered videos of people who cross each other, leave and return."""

from collections import defaultdict

import cv2
import numpy as np

from gazedata.faces import Tracker
from gazedata.synthetic import render
from gazedata.synthetic.scene import Avatar, Camera, Scene, rotation_from_angles

WIDTH_PX, HEIGHT_PX, SPRITE_PX, FRAMES_A_SECOND = 640, 240, 200, 15
YAWS_DEG = (-12, -6, 0, 6, 12)


def _sprites(person, distance_mm):
    """The head at several yaws, each with its mask."""
    camera = Camera((SPRITE_PX, HEIGHT_PX), (600, 600), (SPRITE_PX / 2, 100))
    eyes_mm, sprites = np.array([0, 0, distance_mm]), []
    mask = np.zeros((HEIGHT_PX, SPRITE_PX), np.uint8)
    size_px = np.array([78, 122]) * 600 / distance_mm
    cv2.ellipse(mask, (SPRITE_PX // 2, 104), size_px.astype(int), 0, 0, 360, 1, -1)
    for yaw_deg in YAWS_DEG:
        head = rotation_from_angles(0, yaw_deg)
        sprites.append(render(Scene(person, camera, head, eyes_mm, eyes_mm, np.zeros(3), seed=1)))
    return sprites, mask


def crossing(seed, duration_s=5):
    """Frames, each with its time and the x of every person who is there, the nearest last."""
    rng = np.random.default_rng(seed)
    count = 2 + seed % 2
    distances_mm = np.sort(rng.uniform(750, 1050, count))[::-1]
    people = [_sprites(Avatar.draw([seed, n]), d) for n, d in enumerate(distances_mm)]
    starts_px = rng.permutation(np.linspace(110, WIDTH_PX - 110, count))
    leaver, leaves_s, away_s = rng.integers(count), rng.uniform(0.7, 2.5), rng.uniform(0.5, 2)
    periods_s = rng.uniform(6, 10, count)
    for time_s in np.arange(duration_s * FRAMES_A_SECOND) / FRAMES_A_SECOND:
        image, places_px = np.full((HEIGHT_PX, WIDTH_PX + 2 * SPRITE_PX, 3), 150, np.uint8), {}
        for n, (sprites, mask) in enumerate(people):
            if n == leaver and 0 < time_s - leaves_s < away_s:
                continue
            swing = np.cos(2 * np.pi * time_s / periods_s[n])
            places_px[n] = round(WIDTH_PX / 2 + (starts_px[n] - WIDTH_PX / 2) * swing)
            left_px = places_px[n] + SPRITE_PX // 2
            sprite = sprites[round(2 + 2 * np.sin(1.5 * time_s + n))]
            np.copyto(image[:, left_px : left_px + SPRITE_PX], sprite, where=mask[..., None] > 0)
        yield image[:, SPRITE_PX:-SPRITE_PX].copy(), time_s, places_px


def people_by_id(finder, frames):
    """Whom each id was given to, in the frames where nobody stands in front of them."""
    track, people = Tracker(finder), defaultdict(set)
    for image, time_s, places_px in frames:
        for face in track(image, time_s):
            x_px = face.points_px[:, 0].mean()
            near = [n for n, place_px in places_px.items() if abs(place_px - x_px) < 25]
            in_front = (
                abs(at_px - x_px) < 70 for n, at_px in places_px.items() if near and n > near[-1]
            )
            if near and not any(in_front):
                people[face.track_id].add(near[-1])
    return people
