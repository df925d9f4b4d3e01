"""Change the raw files, kill `normalize` and run it again, at random: no sample may be lost (Unix).

python tests/campaigns/rerun_normalize.py [--sequences 1000] [--seed 0]
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

from gazedata import GazekitError, normalize_dataset, open_shards
from gazedata.build import pipeline as build
from gazedata.build import plan
from gazedata.images import encode_jpeg

STEPS, SIZE_PX, SHARD_ENTRIES = 6, 32, 3


class Raw:
    """A tiny download in GazeHub's layout. A row's yaw is its number, which no change alters."""

    def __init__(self, folder, rng):
        self.folder, self.rng, self.numbers = folder, rng, itertools.count(1)
        self.rows, self.whole, self.version = {}, set(), 0
        (folder / "Label").mkdir(parents=True)
        for subject in ("p00", "p00", "p01", "p01", "p02") * 2:
            self.add_row(subject)
        self.write_labels()

    def write_labels(self):
        for path in self.folder.glob("Label/*"):
            path.unlink()
        for number, face in self.rows.items():
            with (self.folder / f"Label/{face[:3]}.label").open("a") as file:
                file.write("Face WhichEye 2DGaze\n" * (file.tell() == 0))
                file.write(f"{face} left {number / 1000},0\n")

    def usable(self):
        """What a fresh folder would hold: by number, each sample's path and image."""
        paths = {n: self.folder / "Image" / face for n, face in self.rows.items()}
        found = {n: path.read_bytes() for n, path in paths.items() if path.exists()}
        return {
            n: (f"Image/{self.rows[n]}", jpeg) for n, jpeg in found.items() if jpeg in self.whole
        }

    def _write_image(self, number):
        pixels = np.frombuffer(self.rng.randbytes(SIZE_PX**2 * 3), np.uint8)
        path, jpeg = self._image(number), encode_jpeg(pixels.reshape(SIZE_PX, SIZE_PX, 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
        self.whole.add(jpeg)

    def _any_row(self):
        return self.rng.choice(list(self.rows))

    def _image(self, number):
        return self.folder / "Image" / self.rows[number]

    def add_row(self, subject=None):
        number = next(self.numbers)
        self.rows[number] = f"{subject or f'p0{self.rng.randrange(4)}'}/{number}.jpg"
        self._write_image(number)

    def remove_row(self):
        if len(self.rows) > 1:
            del self.rows[self._any_row()]

    def swap_a_row_for_two(self):
        self.remove_row()
        self.add_row()
        self.add_row()

    def shuffle_rows(self):
        self.rows = dict(self.rng.sample(list(self.rows.items()), len(self.rows)))

    def edit_image(self):
        self._write_image(self._any_row())

    def damage_image(self):
        if (path := self._image(self._any_row())).exists():
            os.truncate(path, 200)

    def delete_image(self):
        self._image(self._any_row()).unlink(missing_ok=True)

    def rename_image(self):
        if (path := self._image(number := self._any_row())).exists():
            self.rows[number] = f"{path.parent.name}/{next(self.numbers)}.jpg"
            path.rename(self._image(number))

    def delete_subject(self):
        shutil.rmtree(self._image(self._any_row()).parent, ignore_errors=True)

    def move_images_away_or_back(self):
        here, away = self.folder / "Image", self.folder / ".away"
        if away.exists():
            shutil.copytree(away, here, dirs_exist_ok=True)
            shutil.rmtree(away)
        elif here.exists():
            here.rename(away)

    def upgrade_a_library(self):
        self.version += 1


CHANGES = [
    Raw.add_row,
    Raw.remove_row,
    Raw.swap_a_row_for_two,
    Raw.shuffle_rows,
    Raw.edit_image,
    Raw.damage_image,
    Raw.delete_image,
    Raw.rename_image,
    Raw.delete_subject,
    Raw.move_images_away_or_back,
    Raw.upgrade_a_library,
]


def normalize(raw, out, **options):
    """Whether it succeeded."""
    with (
        patch.object(plan, "SHARD_ENTRIES", SHARD_ENTRIES),
        patch.object(build, "library_versions", lambda: {"library": str(raw.version)}),
        patch.object(build, "note"),
    ):
        try:
            normalize_dataset("gazehub", raw.folder, out, size_px=SIZE_PX, workers=1, **options)
        except GazekitError:
            return False
    return True


def normalize_until_killed(raw, out, operations, **options):
    """SIGKILL comes after that many renames and deletions. Returns whether it came."""

    def child():
        seen = itertools.count()

        def kill(event, arguments):
            changes = event in ("os.rename", "os.remove") and os.path.lexists(arguments[0])
            if changes and next(seen) == operations:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        normalize(raw, out, **options)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def samples(out):
    """Like `Raw.usable`, for a finished folder, with every hash checked."""
    if not (out / "manifest.json").exists():
        return {}
    return {
        round(1000 * math.asin(-sample.labels.gaze[0])): (sample.source, sample.jpeg)
        for sample in open_shards(out)
    }


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def step(raw, out, rng):
    """Run the command once, check what it leaves, and say how it ended."""
    before, usable = samples(out), raw.usable()
    options = {"prune": rng.random() < 0.2, "max_damaged": rng.choice([0.01, 1, 1])}
    if rng.random() < 0.4:
        killed = normalize_until_killed(raw, out, rng.randrange(16), **options)
        ending = "killed" if killed else "ended before the kill"
    else:
        ending = "succeeded" if normalize(raw, out, **options) else "refused"

    after = samples(out)
    assert after in (before, usable), "neither the earlier set nor the new one"
    assert options["prune"] or after.keys() >= before.keys(), "a sample was lost"
    if ending == "succeeded":
        assert after == usable
        assert {p.name for p in out.glob("*.tar")} == {s.name for s in open_shards(out).shards}
        assert {path.name for path in out.glob(".*")} <= {".journal.jsonl", ".lock"}
    if ending == "refused":
        assert after == before
        is_harmless = before and before.items() <= usable.items() and options["max_damaged"] == 1
        assert not is_harmless, "refused, with nothing to lose"
    return ending


def sequence(folder, rng):
    raw, out = Raw(folder / "raw", rng), folder / "out"
    if rng.random() < 0.8:
        assert normalize(raw, out)
    for _ in range(STEPS):
        for change in rng.choices(CHANGES, k=rng.randrange(3)):
            change(raw)
        raw.write_labels()
        yield step(raw, out, rng)

    raw.add_row()
    raw.write_labels()
    assert normalize(raw, out, prune=True, max_damaged=1)
    assert normalize(raw, folder / "fresh", max_damaged=1)
    assert visible(out) == visible(folder / "fresh"), "other bytes than a fresh folder's"


def campaign(folder, sequences, seed):
    """How many commands ended in each way. Any failure raises, with the sequence's number."""
    counts = Counter()
    for number in range(sequences):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            try:
                counts.update(sequence(Path(scratch), random.Random(f"{seed} {number}")))
            except Exception as error:
                error.add_note(f"in sequence {number} of seed {seed}")
                raise
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        counts = campaign(Path(folder), **vars(parser.parse_args()))
    for ending, count in sorted(counts.items()):
        print(f"{count:6,} {ending}")
    print(f"None of {counts.total():,} commands lost a sample without --prune.")
