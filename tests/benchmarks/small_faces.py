"""Real frontal faces of AFLW2000, pasted 70 px high into a 4K image, upright and upside down."""

import argparse
import math
import os
from pathlib import Path

import cv2
import numpy as np
import skimage.data

from gazedata.faces import find_faces, open_finder
from gazedata.geometry import rotation_to_euler
from gazedata.images import read_photo
from gazedata.sources import open_source
from gazedata.sources.base import Filtered

FACE_PX, FACE_MM, PATCH_PX, FACES_AN_IMAGE, MAX_FRONTAL_DEG = 70, 160, 160, 12, 30


def frontal_patches(root):
    """Each with its roll."""
    source = open_source("aflw2000", root)
    for entry in source.entries():
        try:
            face = source.load(entry).face
        except Filtered:
            continue
        angles_rad = rotation_to_euler(face.head_rotation)
        if np.degrees(np.abs(angles_rad)).max() < MAX_FRONTAL_DEG:
            scale = FACE_PX / FACE_MM / (face.camera.matrix[0, 0] / face.position_mm[2])
            image = cv2.resize(
                read_photo(root / entry.source), None, None, scale, scale, cv2.INTER_AREA
            )
            center_px = face.camera.matrix[:2, 2] * scale
            yield cv2.getRectSubPix(image, (PATCH_PX, PATCH_PX), center_px), angles_rad.roll_rad


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, default=os.environ.get("GAZEKIT_REAL_DATA"))
    patches = list(frontal_patches(parser.parse_args().real / "AFLW2000/test"))
    finder, rng = open_finder(), np.random.default_rng(0)
    background = cv2.resize(skimage.data.coffee(), (3840, 2160))
    for name, turn_rad in {"upright": 0, "upside down": math.pi}.items():
        found = wrong = false = 0
        for start in range(0, len(patches), FACES_AN_IMAGE):
            image, placed = background.copy(), []
            for n, (patch, roll_rad) in enumerate(patches[start : start + FACES_AN_IMAGE]):
                x, y = np.array([n % 4 * 960, n // 4 * 720]) + rng.integers((800, 560))
                image[y : y + PATCH_PX, x : x + PATCH_PX] = patch[::-1, ::-1] if turn_rad else patch
                placed.append((np.array([x, y]) + PATCH_PX / 2, roll_rad + turn_rad))
            faces = find_faces(finder, image)
            for center_px, roll_rad in placed:
                own = [face for face in faces if face.covers(center_px)]
                found += bool(own)
                wrong += any(math.cos(f.search_region.clockwise_rad - roll_rad) < 0.8 for f in own)
            centers_px = np.array([center_px for center_px, _ in placed])
            apart_px = (np.abs(f.search_region.center_px - centers_px).max(1).min() for f in faces)
            false += sum(distance_px > PATCH_PX for distance_px in apart_px)
        print(f"{name}: {found} of {len(patches)} found, {wrong} with a wrong roll; {false} false")


if __name__ == "__main__":
    main()
