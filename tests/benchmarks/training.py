"""Reading, training and evaluating at 224 px, each beside its plain baseline.

python tests/benchmarks/training.py [ROW ...] [--device cuda] [--batch-size 16] [--seed 0]
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import training_baselines as plain
from timing import command_cost, seconds

import gazetrain
from gazedata import open_shards
from gazedata.common.workers import available_cores
from gazedata.progress import console
from gazetrain.data.dataset import GazeDataset
from gazetrain.data.loader import BatchLoader
from gazetrain.data.shuffle import epoch_batches
from support.rendered import rendered_shards


def report(name, rate, baseline):
    print(
        f"{name:58} {rate:9,.1f} faces/s, against {baseline:8,.1f}: {rate / baseline:.2f}x",
        flush=True,
    )


def steady_rate(run):
    """After the first epoch, which also fills the caches."""
    later = run.metrics()[1:]
    return run.settings.training_samples * len(later) / sum(epoch.training_s for epoch in later)


class Bench:
    def __init__(self, folder, device, batch_size, seed):
        self.folder, self.device, self.seed = folder, device, seed
        self.batch_size = batch_size or {"cpu": 16, "cuda": 64}[device]
        self.options = {"batch_size": self.batch_size, "device": device, "all_subjects": True}
        self.few = self.shards("few", self.batch_size * {"cpu": 1, "cuda": 16}[device], seed)

    def shards(self, name, frames, seed, subjects=6):
        return rendered_shards(
            self.folder / name, subjects=subjects, frames=frames, seed=seed, size_px=224
        )

    def reader(self):
        folder, workers = (
            self.shards("many", 500, self.seed, subjects=12),
            min(available_cores(), 8),
        )
        shards = open_shards(folder)
        corpus = GazeDataset([shards], shards.manifest.settings.framing)
        reader = BatchLoader(corpus, torch.device("cpu"), ["gaze"], threads=workers)
        order = epoch_batches(np.arange(len(shards)), 64, self.seed, 0)

        def rate(batches):
            return len(shards) / min(seconds(lambda: all(batches())) for _ in range(3))

        baseline = rate(lambda: plain.stock_batches(folder, 64, workers))
        report(
            f"reader, {workers} workers, nothing kept in memory",
            rate(lambda: reader.read(order)),
            baseline,
        )

    def train(self):
        baseline = plain.training_rate(plain.ThreeBranch(), self.batch_size, self.device)
        configs = {"default": {}, "float32": {"precision": "float32"}}
        if self.device == "cuda":
            configs = {"eager": {"compile": False}, "compiled": {"compile": True}}
            configs["CUDA graphs"] = {"compile": True, "cuda_graphs": True}
        for name, config in configs.items():
            options = self.options | {"head": "imagenet", "epochs": 3, "config": config}
            run = gazetrain.train(self.few, self.folder / name, **options)
            report(f"train, steady, {name}", steady_rate(run), baseline)

        shutil.rmtree(self.folder / "cache")
        flags = ["--batch-size", self.batch_size, "--device", self.device, "--head", "imagenet"]
        cost = command_cost(
            "train", "--shards", self.few, "--out", self.folder / "short", "--all-subjects", *flags
        )
        run = gazetrain.open_run(self.folder / "short")
        faces = run.settings.training_samples * run.settings.recipe.epochs
        report(f"train, whole command, {faces:,} faces, cold cache", faces / cost.wall_s, baseline)

    def compiled(self):
        """Against gazekit's own uncompiled step: does compiling repay its time?"""
        for precision in ("auto", "float32"):
            rates = []
            for compiles in (False, True):
                config = {"compile": compiles, "precision": precision}
                options = self.options | {"head": "imagenet", "epochs": 8, "config": config}
                folder = self.folder / f"{precision}-{compiles}"
                whole_s = seconds(gazetrain.train, self.few, folder, **options)
                run = gazetrain.open_run(folder)
                rates.append(steady_rate(run))
            start_s = whole_s - sum(epoch.training_s for epoch in run.metrics())
            report(f"train, steady, {precision}, compiled in {start_s:.0f} s", *rates[::-1])

    def pretrain_head(self):
        baseline = plain.training_rate(plain.HeadPose(), self.batch_size, self.device)
        run = gazetrain.pretrain_head(
            self.few, self.folder / "head", init="none", epochs=3, **self.options
        )
        report("pretrain-head, steady", steady_rate(run), baseline)

    def gazetr(self):
        baseline = plain.training_rate(plain.GazeTR(), self.batch_size, self.device)
        run = gazetrain.train(
            self.few, self.folder / "gazetr", model="gazetr-hybrid", epochs=5, **self.options
        )
        report("gazetr-hybrid, steady", steady_rate(run), baseline)

    def evaluate(self):
        baseline = plain.inference_rate(plain.ThreeBranch(), self.batch_size, self.device)
        options = self.options | {"head": "imagenet", "epochs": 1}
        run = gazetrain.train(self.few / "p00-*", self.folder / "scored", **options)
        unseen = self.shards("unseen", 200, self.seed + 1)
        for precision in ("float32", "auto"):
            call_s = seconds(
                gazetrain.evaluate, run, unseen, device=self.device, precision=precision
            )
            report(f"evaluate, whole call, 1,200 faces, {precision}", 1200 / call_s, baseline)
        shutil.rmtree(self.folder / "cache")
        cost = command_cost("evaluate", run.folder, "--shards", unseen, "--device", self.device)
        report("evaluate, whole command, 1,200 faces, cold cache", 1200 / cost.wall_s, baseline)


def main():
    usual = ["reader", "train", "pretrain_head", "gazetr", "evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=usual, help=f"{', '.join(usual)} or compiled")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch-size", type=int, help="16 on a CPU and 64 on a GPU")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    console.quiet = True
    with tempfile.TemporaryDirectory() as name:
        os.environ["GAZEKIT_CACHE"] = f"{name}/cache"
        bench = Bench(Path(name), arguments.device, arguments.batch_size, arguments.seed)
        for row in arguments.rows:
            getattr(bench, row)()


if __name__ == "__main__":
    main()
