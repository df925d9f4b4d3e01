"""Mutate annotation rows, manifests and tar headers: each must be read rightly or refused.

python tests/campaigns/mutate_data.py [--trials 10000] [--seed 0]
"""

import argparse
import contextlib
import json
import random
import re
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from gazedata import GazekitError, normalize_dataset, open_shards
from gazedata.common.serialization import digest
from gazedata.synthetic import synthesize

WORDS = [b"", b"nan", b"inf", b"-1", b"0", b"1e308", b"1e-320", b"9" * 30, b"1e8", b"\xff", b"\0"]
WORDS += [b"../x", b"\n", b" ", b"-", b",", b'"', b"null", b"[", b"day01/0001.jpg"]
VALUES = [None, -1, 0, 2**70, 1e308, "", "../x.tar", "AAAA", [], {}, True]


def mutate(content, rng):
    """Flip a bit, change a word, or cut, drop or repeat a stretch."""
    start, stop = sorted(rng.sample(range(len(content)), 2))
    word = rng.choice([*re.finditer(rb"[^\s\0]+", content)])
    start, stop, new = rng.choice(
        [
            (start, start + 1, bytes([content[start] ^ 1 << rng.randrange(8)])),
            (start, start + 1, rng.choice(WORDS)),
            *[(*word.span(), rng.choice(WORDS))] * 3,
            rng.choice([(start, len(content), b""), (start, stop, b"")]),
            (start, start, content[start:stop]),
        ]
    )
    return content[:start] + new + content[stop:]


@contextlib.contextmanager
def changed(path, content):
    before = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(before)


def normalize(raw, out):
    return normalize_dataset("mpiifacegaze", raw, out, size_px=32, workers=1, max_damaged=1)


def tars(out):
    return [sample.to_tar() for sample in open_shards(out)]


def row(raw, out, rng):
    """Every line is kept or counted, and a kept one has the labels that its own numbers give."""
    path = raw / "p00/p00.txt"
    lines = path.read_bytes().splitlines(keepends=True)
    lines[1] = mutate(lines[1], rng)
    with changed(path, b"".join(lines)), tempfile.TemporaryDirectory(dir=raw.parent) as scratch:
        manifest, samples = normalize(raw, scratch).manifest, list(open_shards(scratch))

    text = re.sub('[,;|"]', " ", b"".join(lines).decode(errors="replace").lower())
    rows = [line.split() for line in re.split("[\r\n]", text) if line.split()]
    assert manifest.listed == len(rows) == len(samples) + sum(manifest.damaged.values())
    assert samples[0].to_tar() == tars(out)[0], "the untouched row changed"
    for sample in samples:
        fields = next(fields for fields in rows if f"p00/{fields[0]}" == sample.source)
        rotation_rad, _, center_mm, target_mm = np.array([*map(float, fields[15:27])]).reshape(4, 3)
        back, gaze = sample.labels.camera_to_normalized.T, target_mm - center_mm
        assert np.allclose(back @ sample.labels.gaze, gaze / np.linalg.norm(gaze))
        head = Rotation.from_rotvec(rotation_rad).as_matrix()
        assert np.allclose(back @ sample.labels.head_rotation, head, atol=1e-6)
    return "skipped with a reason" if manifest.damaged else "read as written"


def manifest(raw, out, rng):
    path, expected = out / "manifest.json", (open_shards(out).manifest, tars(out))
    with changed(path, mutate(path.read_bytes(), rng)):
        assert (open_shards(out).manifest, tars(out)) == expected
    return "read as written"


def forged_manifest(raw, out, rng):
    """One value changed under a corrected checksum. The samples themselves must not change."""
    path, expected = out / "manifest.json", tars(out)
    node = record = json.loads(path.read_bytes())
    del record["format_version"], record["checksum"]
    while node and isinstance(node, dict | list):
        parent, key = node, rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node = parent[key] if rng.random() < 0.9 else None
    parent[key] = rng.choice(VALUES)
    sealed = {"format_version": 1, "checksum": digest(record)} | record
    with changed(path, json.dumps(sealed).encode()):
        assert tars(out) == expected
    return "read as written"


def tar_header(raw, out, rng):
    path, expected = out / "p00-000000.tar", tars(out)
    with tarfile.open(path) as tar:
        start = rng.choice(tar.getmembers()).offset
    whole, stop = path.read_bytes(), start + tarfile.BLOCKSIZE
    with changed(path, whole[:start] + mutate(whole[start:stop], rng) + whole[stop:]):
        with contextlib.suppress(GazekitError):
            list(open_shards(out, verify=False))  # Unchecked, it may misread, but must not crash.
        assert tars(out) == expected
    return "read as written"


def campaign(folder, trials, seed):
    """Counts by target and outcome. Any failure raises, with the trial's number."""
    raw = synthesize("mpiifacegaze", folder / "raw", subjects=1, frames=2, seed=seed)
    normalize(raw, folder / "out")
    counts = Counter()
    for trial in range(trials):
        target = (row, manifest, row, forged_manifest, tar_header)[trial % 5]
        try:
            outcome = target(raw, folder / "out", random.Random(f"{seed} {trial}"))
        except GazekitError:
            outcome = "refused with a message"
        except Exception as error:
            error.add_note(f"in trial {trial} of seed {seed}")
            raise
        counts[target.__name__, outcome] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        counts = campaign(Path(folder), **vars(parser.parse_args()))
    for (target, outcome), count in sorted(counts.items()):
        print(f"{count:6,} {target}: {outcome}")
    print(f"None of {counts.total():,} gave a lost or wrong sample, or a traceback.")
