"""How often closed eyes of rendered faces, and painted-over eyes of real ones, are flagged."""

import argparse
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import gazetrain
from gazedata.geometry import facing_direction
from gazedata.images import read_photo
from gazedata.synthetic import plan, render


def painted_over(image, landmarks_px, rng):
    """With discs or a bar, in black, in the skin's colour, or in any."""
    corners_px, image = landmarks_px[:4], image.copy()
    x, y = landmarks_px.mean(0).astype(int)
    color = [(0, 0, 0), image[y, x].tolist(), rng.integers(256, size=3).tolist()][rng.integers(3)]
    width_px = int(np.linalg.norm(corners_px[3] - corners_px[0]) / 3)
    if rng.random() < 0.5:
        cv2.line(image, *corners_px[[0, 3]].astype(int), color, width_px)
    else:
        for center_px in corners_px.reshape(2, 2, 2).mean(1):
            cv2.circle(image, center_px.astype(int), width_px * 2 // 3, color, -1)
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, default=os.environ.get("GAZEKIT_REAL_DATA"))
    predictor, rng = gazetrain.load_predictor("builtin"), np.random.default_rng(0)
    states = {name: Counter() for name in ("closed", "real", "painted")}
    for shot in plan("mpiifacegaze", subjects=50, frames=2, seed=77):
        camera = shot.scene.camera.cropped(280, 0, 1000, 720)
        faces = predictor(render(replace(shot.scene, camera=camera, lid_closure=1)))
        states["closed"].update(face.eyes for face in faces)
    for path in sorted(parser.parse_args().real.glob("AFLW2000/test/**/*.jpg")):
        image = read_photo(path)
        for face in predictor(image)[:1]:
            if facing_direction(face.head_rotation)[2] < -0.7:
                states["real"][face.eyes] += 1
                again = predictor(painted_over(image, face.landmarks_px, rng))
                center_px = face.landmarks_px.mean(0)
                near = (f for f in again if np.abs(f.landmarks_px.mean(0) - center_px).max() < 30)
                states["painted"].update(f.eyes for f in near)
    for name, counts in states.items():
        print(f"{name}: {1 - counts['open'] / counts.total():.1%} flagged, of {dict(counts)}")


if __name__ == "__main__":
    main()
