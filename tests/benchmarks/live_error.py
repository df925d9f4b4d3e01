"""A run's error on unseen rendered people: by `evaluate`, and through `predict` on the raw frames.

The first crops by the dataset's true landmarks, and the second by the face finder's.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import gazetrain
from gazedata.geometry import angle_between_deg
from gazedata.progress import console
from gazedata.synthetic import plan
from support.rendered import rendered_shards


def live_errors_deg(run, raw, shots):
    predictors = {}
    for shot in shots:
        if shot.subject not in predictors:
            camera = raw / shot.subject / "Calibration/Camera.mat"
            predictors[shot.subject] = gazetrain.load_predictor(run, camera=camera)
        for face in predictors[shot.subject](raw / shot.source)[:1]:
            yield angle_between_deg(face.gaze, shot.scene.gaze)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=31)
    arguments = parser.parse_args()
    console.quiet = True
    people = {"subjects": 10, "frames": 40, "seed": arguments.seed}
    shots = plan("mpiifacegaze", **people)
    for run in arguments.runs:
        with tempfile.TemporaryDirectory() as name:
            size_px = gazetrain.open_run(run).settings.framing.size_px
            shards = rendered_shards(Path(name), size_px=size_px, **people)
            stored_deg = gazetrain.evaluate(run, shards).scores.mean_error_deg
            errors_deg = list(live_errors_deg(run, Path(name) / "raw", shots))
        live_deg = np.mean(errors_deg)
        print(
            f"{run}: evaluate {stored_deg:.2f}, predict {live_deg:.2f} degrees "
            f"({live_deg / stored_deg - 1:+.0%}), on {len(errors_deg)} of {len(shots)} frames"
        )


if __name__ == "__main__":
    main()
