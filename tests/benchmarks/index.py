"""Time opening the index of a large shard folder, beside listing its members with `tarfile`."""

import argparse
import random
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from timing import python_cost, seconds

from gazedata import normalize_dataset, open_shards
from gazedata.build.plan import SHARD_ENTRIES
from gazedata.common.serialization import dump_json
from gazedata.shards.manifest import FORMAT_VERSION, MANIFEST_NAME
from gazedata.shards.writer import write_shard
from gazedata.synthetic import synthesize

OPEN = "import sys, gazedata; gazedata.open_shards(sys.argv[1], verify=False)[-1]"


def write_folder(folder, options):
    """One real shard under many names, and a manifest for them all."""
    raw = synthesize("mpiifacegaze", folder / "raw", subjects=1, frames=1, seed=options.seed)
    manifest = normalize_dataset("mpiifacegaze", raw, out := folder / "out").manifest
    sample, rng = open_shards(out)[0], random.Random(options.seed)
    subjects = [f"s{rng.randrange(options.groups)}" for _ in range(SHARD_ENTRIES)]
    shard = write_shard(out / "first.tar", [replace(sample, subject=name) for name in subjects])
    shards = [replace(shard, name=f"{n:06d}.tar") for n in range(options.samples // SHARD_ENTRIES)]
    for copy in shards:
        (out / copy.name).hardlink_to(out / shard.name)
    count = len(shards) * SHARD_ENTRIES
    manifest = replace(manifest, listed=count, kept=count, shards=tuple(shards))
    (out / MANIFEST_NAME).write_text(dump_json(manifest, FORMAT_VERSION))
    return out, manifest


def list_members(paths):
    for path in paths:
        with tarfile.open(path) as tar:
            tar.getmembers()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--groups", type=int, default=30, help="subjects a shard, as in 300W-LP")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        out, manifest = write_folder(Path(folder), parser.parse_args())
        api_s, process = seconds(open_shards, out, verify=False), python_cost("-c", OPEN, out)
        some = [out / shard.name for shard in manifest.shards[:20]]
        plain_s = seconds(list_members, some) * len(manifest.shards) / len(some)
    print(f"opening {manifest.kept:,} samples without checking hashes: {api_s:.2f} s")
    print(f"  in a new process: {process.wall_s:.2f} s and {process.peak_mb:.0f} MB")
    print(f"  tarfile, from {len(some)} shards: {plain_s:.0f} s, {plain_s / api_s:.0f}x as long")


if __name__ == "__main__":
    main()
