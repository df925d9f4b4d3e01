"""A model's errors through `predict` on a table of real people, with and without calibration.

The table is that of `normalize custom`. Each folder of images counts as one session.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import gazetrain
from gazedata.faces.search import NoMainFace
from gazedata.geometry import angle_between_deg
from gazedata.sources.label_table import read_label_table
from gazedata.sources.rig import Rig
from gazetrain.evaluation.screen_metrics import calibration_trials
from gazetrain.inference.calibration import examine_row


def calibrated_deg(groups, points):
    trials = []
    for frames in groups.values():
        _, predicted, labels, cues, *_ = zip(*frames, strict=True)
        arrays = np.array(predicted), np.array(labels), np.arange(len(frames))
        trials += calibration_trials(*arrays, points, np.array(cues))
    scored, _, after_deg, *_ = np.transpose(trials)
    return np.average(after_deg, weights=scored)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--fov", type=float)
    arguments = parser.parse_args()
    predictor = gazetrain.load_predictor(arguments.model, fov_deg=arguments.fov)
    rows, folder = read_label_table(arguments.table), arguments.table.parent
    rigs = Rig(predictor.intrinsics, None).for_rows(rows, folder)
    people, sessions = defaultdict(list), defaultdict(list)
    for row in rows:
        try:
            frame = examine_row(
                replace(predictor, **vars(rigs[row.camera, row.screen])), row, folder
            )
        except NoMainFace as reason:
            print(f"{row.image}: {reason}")
            continue
        people[row.subject].append(frame)
        sessions[Path(row.image).parent].append(frame)

    errors = {k: [angle_between_deg(f.predicted, f.label) for f in v] for k, v in people.items()}
    all_deg = np.concatenate(list(errors.values()))
    stated_deg = np.array([frame.uncertainty_deg for own in people.values() for frame in own])
    fifths = np.array_split(all_deg[np.argsort(stated_deg)], 5)
    print(f"Frames with a gaze: {len(all_deg)} of {len(rows)}")
    print("People:", ", ".join(f"{name} {np.mean(own):.2f}" for name, own in errors.items()))
    print(f"Mean of frames: {all_deg.mean():.2f} degrees")
    print(f"Within their uncertainty: {np.mean(all_deg <= stated_deg):.0%}")
    print(f"Least certain fifth: {fifths[-1].mean():.2f}; most certain: {fifths[0].mean():.2f}")
    print(f"Nine points of the same session: {calibrated_deg(sessions, 9):.2f}")
    print(f"Nine points of any of the person's sessions: {calibrated_deg(people, 9):.2f}")


if __name__ == "__main__":
    main()
