"""The label check on every mistake through every reader, and on many clean rendered sets.

With --table, the mistakes are planted in that table of real people instead.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from gazedata import GazekitError, inspect_shards, normalize_dataset, open_shards
from gazedata.progress import console
from gazedata.synthetic import DATASETS
from support.mislabelled import MISTAKES, RAW, READERS, mislabelled, rendered


def try_mistakes(folder, reader, raw, shards):
    for mistake, (_, words) in MISTAKES.items():
        try:
            planted = mislabelled(folder / reader / mistake, reader, mistake, raw, shards)
        except GazekitError as error:
            print(f"{reader}, {mistake}: refused by normalize. {error}")
            continue
        check = inspect_shards(planted).label_check
        is_right = words in check.reason if words else check.verdict != "inconsistent"
        print(
            f"{reader}, {mistake}: {'right' if is_right else 'WRONG'}. {check.reason}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", nargs="*", default=READERS)
    parser.add_argument("--clean-sets", type=int, default=100)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--fov", type=float)
    arguments = parser.parse_args()
    console.quiet = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.table:
            normalize_dataset("custom", arguments.table, folder / "real", fov_deg=arguments.fov)
            try_mistakes(folder, "custom", arguments.table.parent, open_shards(folder / "real"))
            return
        for reader in arguments.readers:
            dataset = reader if reader in RAW else "mpiifacegaze"
            # Many of Gaze360's faces look away. 300W-LP has a few poses of each of many photos.
            counts = {"gaze360": (2, 80), "300wlp": (30, 6)}.get(dataset, (2, 30))
            try_mistakes(folder, reader, *rendered(folder, dataset, *counts))
        verdicts = Counter()
        for seed in range(1, arguments.clean_sets + 1):
            _, shards = rendered(folder / str(seed), DATASETS[seed % 3], 2, 10 + seed % 25, seed)
            verdicts[inspect_shards(shards.location).label_check.verdict] += 1
        print(f"Clean sets: {dict(verdicts)}")


if __name__ == "__main__":
    main()
