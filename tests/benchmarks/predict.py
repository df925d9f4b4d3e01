"""Prediction on 720p video, through ONNX and through torch. It needs the onnx extra.

python tests/benchmarks/predict.py            speed and memory, in under 3 minutes
python tests/benchmarks/predict.py faces      the finder on AFLW2000, below $GAZEKIT_REAL_DATA
python tests/benchmarks/predict.py models     every model at full size, ONNX against torch
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import gazetrain
from gazedata.camera import CalibratedCamera
from gazedata.faces import open_finder
from gazedata.geometry import rotation_to_euler
from gazedata.progress import console
from gazedata.synthetic import plan
from gazetrain.inference.predictor import Predictor, load_backend
from support.predictors import (
    aflw_trials,
    camera_of,
    moving_face,
    untrained_run,
    write_video,
)

CLIP_FRAMES, LONG_FRAMES, ROUNDS = 100, 10_000, 3
OPTICS = CalibratedCamera(camera_of(plan("mpiifacegaze", subjects=1, frames=1)[0].scene))


def ms_a_frame(predictor, clip, frames=CLIP_FRAMES):
    """Wall and processor time, from opening the video to closing the results."""
    start = np.array([time.perf_counter(), time.process_time()])
    tally = gazetrain.predict(predictor, [clip], out=clip.with_suffix(".jsonl"), max_frames=frames)
    assert tally.faces == tally.frames == frames, tally
    return 1000 * (np.array([time.perf_counter(), time.process_time()]) - start) / frames


def compare(title, clip, contenders):
    """Take turns, so that a busy moment slows both, and print each one's median."""
    for predictor, _ in contenders.values():
        ms_a_frame(predictor, clip, 2)
    rounds = [[ms_a_frame(p, clip, n) for p, n in contenders.values()] for _ in range(ROUNDS)]
    medians = np.median(rounds, axis=0)
    print(f"{title}: {medians[1, 0] / medians[0, 0]:.2f}x")
    for name, (wall_ms, cpu_ms) in zip(contenders, medians, strict=True):
        print(f"  {name:40}{wall_ms:7.1f} ms, {1000 / wall_ms:5.0f} frames/s; CPU {cpu_ms:.1f} ms")


def exported(folder, model, size_px=224, **options):
    run = untrained_run(folder / model, model, size_px, **options)
    return run.folder, folder / f"{model}.onnx", gazetrain.export(run, folder / f"{model}.onnx")


def speed(folder):
    finder, clip = open_finder(), write_video(folder / "clip.mp4", moving_face(CLIP_FRAMES))
    for model, trunk in (("three-branch-small", "resnet18"), ("three-branch", "resnet50")):
        run, file, _ = exported(folder, model, head_trunk=trunk)
        onnx, eager = (Predictor(load_backend(path, "cpu"), finder, OPTICS) for path in (file, run))
        contenders = {"ONNX": (onnx, 40), "eager torch": (eager, 20)}
        compare(f"{model} with a {trunk} head, 224 px, all steps", clip, contenders)


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory(folder):
    """One long video through a small ONNX model. MPEG files can be joined end to end."""
    clip = write_video(folder / "long.mpg", moving_face(CLIP_FRAMES), "mpg2")
    clip.write_bytes(clip.read_bytes() * (LONG_FRAMES // CLIP_FRAMES))
    network = load_backend(exported(folder, "head-pose", 32, trunk="resnet18")[1])
    sizes_mb = []

    def watched(*faces, **fields):
        sizes_mb.append(resident_mb())
        return network(*faces, **fields)

    for name in ("metadata", "inputs", "output_names"):
        setattr(watched, name, getattr(network, name))
    predictor = Predictor(watched, open_finder(), OPTICS)
    tally = gazetrain.predict(predictor, [clip], out=folder / "long.csv")
    assert tally.faces == len(sizes_mb) == LONG_FRAMES, tally
    print("Resident memory, with torch loaded for the export")
    for frame in (100, 1000, 5000, LONG_FRAMES):
        print(f"  after {frame:6,} frames: {sizes_mb[frame - 1]:.1f} MB")


def faces(folder):
    root, finder = Path(os.environ["GAZEKIT_REAL_DATA"], "AFLW2000"), open_finder()
    trials = [trial for part in ("train", "test") for trial in aflw_trials(finder, root / part)]
    rotations, off_mm, errors_deg = map(np.array, zip(*trials, strict=True))
    angles_deg = np.degrees(np.abs(rotation_to_euler(rotations)))
    groups = {"all angles within 45": angles_deg.max(0) <= 45}
    for low, high in ((0, 15), (15, 30), (30, 45), (45, 60), (60, 75), (75, 99)):
        groups[f"yaw {low} to {high}"] = (low <= angles_deg[1]) & (angles_deg[1] < high)
    print(f"{'degrees':22}faces   found   medians: crop centre, head pose")
    for name, chosen in groups.items():
        print(
            f"{name:22}{chosen.sum():5}  {np.isfinite(off_mm[chosen]).mean():6.1%}  "
            f"{np.nanmedian(off_mm[chosen]):5.1f} mm  {np.nanmedian(errors_deg[chosen]):5.1f} deg"
        )


def models(folder):
    from gazetrain.models import MODELS

    for model in (*MODELS, "head-pose"):
        print(f"{model:20}{exported(folder, model)[2].difference_deg:.5f} deg", flush=True)


if __name__ == "__main__":
    console.quiet = True
    parts = {part.__name__: part for part in (speed, memory, faces, models)}
    for name in sys.argv[1:] or ["speed", "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
