"""Time `gazekit normalize` beside the field's plain scripts.

gazekit's times are for the whole run. The plain scripts are timed on their first frames only and
without their start-up, which favours them.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

from normalize_baselines import BASELINES, decode_alone
from normalize_inputs import ENLARGE, enlarge_gaze360
from timing import command_cost, python_cost, seconds

from gazedata import normalize_dataset
from gazedata.synthetic import synthesize

PARTS = (*ENLARGE, "scale", "start-up", "listing")
SUBJECTS = 15
GAZE360_ROWS = 197_588
LIST_GAZE360 = """
import pathlib, sys
from gazedata.build.plan import plan_shards
from gazedata.sources import open_source
plan_shards(open_source("gaze360", pathlib.Path(sys.argv[1])))
"""


class Bench:
    def __init__(self, folder, options):
        self.folder, self.options, self.costs = folder, options, {}

    def small(self, dataset):
        path, options = self.folder / dataset, self.options
        if not path.exists():
            if dataset == "mpiifacegaze" and options.real:
                return shutil.copytree(options.real, path)
            frames = -(-min(options.distinct, options.frames) // SUBJECTS)
            synthesize(dataset, path, subjects=SUBJECTS, frames=frames, seed=options.seed)
        return path

    def raw(self, dataset, frames):
        path = self.folder / f"{dataset}-{frames}"
        if not path.exists():
            ENLARGE[dataset](self.small(dataset), path, frames)
        return path

    def scratch(self):
        """An empty folder, in place of the last one."""
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        (self.folder / "out").mkdir()
        return self.folder / "out"

    def command(self, dataset, frames):
        if (dataset, frames) not in self.costs:
            raw = self.raw(dataset, frames)
            self.costs[dataset, frames] = command_cost("normalize", dataset, raw, self.scratch())
        return self.costs[dataset, frames]

    def compare(self, dataset):
        frames = self.options.frames
        raw, cost = self.raw(dataset, frames), self.command(dataset, frames)
        command_ms = 1000 * cost.wall_s / frames
        api_ms = 1000 * seconds(normalize_dataset, dataset, raw, self.scratch()) / frames
        print(f"{dataset}, {frames:,} frames: ms a frame")
        print(
            f"  command {command_ms:.2f} (CPU {1000 * cost.cpu_s / frames:.2f}), API {api_ms:.2f}"
        )
        count = min(frames, self.options.baseline_frames)
        for name, baseline in BASELINES[dataset].items():
            out = self.scratch()
            with (out / "labels.txt").open("w") as labels:
                ms = (
                    1000
                    * seconds(list, itertools.islice(baseline(raw, out, labels), count))
                    / count
                )
            print(
                f"  {name} {ms:.2f}: command {ms / command_ms:.1f}x, API {ms / api_ms:.1f}x faster"
            )
        ms = 1000 * seconds(decode_alone, list(raw.rglob("*.jpg"))) / frames
        print(
            f"  decoding alone on every core {ms:.2f}: "
            f"command {command_ms / ms:.2f}x, API {api_ms / ms:.2f}x as long"
        )

    def scale(self):
        usual, large = (self.command("mpiifacegaze", n * self.options.frames) for n in (1, 10))
        print(
            f"mpiifacegaze at ten times the size: {large.wall_s / usual.wall_s / 10:.2f}x the time "
            f"a frame, {large.peak_mb / usual.peak_mb:.2f}x the peak memory a process "
            f"({usual.peak_mb:.0f} MB, then {large.peak_mb:.0f} MB)"
        )

    def start_up(self):
        def report(name, measure):
            print(f"  {name} {min(measure().wall_s for _ in range(3)):.2f}")

        one = synthesize("mpiifacegaze", self.folder / "one", subjects=1, frames=1)
        raw, command = self.raw("mpiifacegaze", self.options.frames), ("normalize", "mpiifacegaze")
        print("start-up, best of 3: seconds")
        report("an empty Python", lambda: python_cost("-c", ""))
        report("--help", lambda: command_cost("--help"))
        report("one frame", lambda: command_cost(*command, one, self.scratch()))
        normalize_dataset("mpiifacegaze", raw, out := self.scratch())
        report(f"{self.options.frames:,} finished frames", lambda: command_cost(*command, raw, out))

    def listing(self):
        raw = self.folder / "listing"
        enlarge_gaze360(self.small("gaze360"), raw, GAZE360_ROWS, with_images=False)
        cost = python_cost("-c", LIST_GAZE360, raw)
        plain = python_cost(
            "-c", "import sys, scipy.io; scipy.io.loadmat(sys.argv[1])", raw / "metadata.mat"
        )
        print(
            f"listing {GAZE360_ROWS:,} Gaze360 rows, with start-up: {cost.wall_s:.2f} s and "
            f"{cost.peak_mb:.0f} MB, {cost.wall_s / plain.wall_s:.1f}x as long as loadmat alone"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--frames", type=int, default=6000)
    parser.add_argument("--distinct", type=int, default=900, help="the rest are hard links")
    parser.add_argument("--baseline-frames", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", type=Path, help="a small MPIIFaceGaze folder to repeat instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options)
        for part in options.only:
            bench.compare(part) if part in ENLARGE else getattr(bench, part.replace("-", "_"))()


if __name__ == "__main__":
    main()
