"""The error of `strong` and `paper` on unseen rendered people, at equal steps, over three seeds.

Each run is scored twice: on faces like those it trained on, and on Gaze360's front-facing ones,
which are cut less exactly. With --ablate, it also changes one thing in `strong` at a time.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import gazetrain
from gazedata.progress import console
from support.rendered import rendered_shards

ABLATIONS = {
    "the paper's learning rate": {"lr": 2e-4},
    "L1 loss": {"loss": "l1"},
    "no averaging": {"average": 0},
    "no mirroring": {"augmentation": {"mirror": False}},
    "no colour": {"augmentation": {"color": 0}},
    "cosine decay": {"decay": "cosine"},
    "shift and zoom": {"augmentation": {"shift": 0.01, "zoom": 0.03}},
    "blur": {"augmentation": {"blur": 0.2}},
}
rendered = partial(rendered_shards, size_px=64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ablate", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data-seed", type=int, default=20)
    arguments = parser.parse_args()
    console.quiet = True
    variants = {"paper": {"recipe": "paper"}, "strong": {"recipe": "strong"}}
    if arguments.ablate:
        variants |= {name: {"recipe": "strong"} | change for name, change in ABLATIONS.items()}

    errors = {name: [] for name in variants}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        training = rendered(folder / "training", "mpiifacegaze", 15, 80, arguments.data_seed)
        test = rendered(folder / "test", "mpiifacegaze", 20, 40, arguments.data_seed + 1)
        other = rendered(folder / "other", "gaze360", 80, 40, arguments.data_seed + 2)
        for seed in arguments.seeds:
            for number, (variant, config) in enumerate(variants.items()):
                run = gazetrain.train(
                    training,
                    folder / f"run-{seed}-{number}",
                    model="three-branch-small",
                    head="none",
                    all_subjects=True,
                    batch_size=32,
                    seed=seed,
                    config=config,
                )
                alike = gazetrain.evaluate(run, test).scores
                front_facing = gazetrain.evaluate(run, other).scores.subsets[-1]
                errors[variant].append([alike.mean_error_deg, front_facing.mean_error_deg])
                print(f"seed {seed}, {variant}: {np.round(errors[variant][-1], 2)}", flush=True)
    errors["a mean baseline"] = [[alike.constant_error_deg, front_facing.constant_error_deg]]
    print(f"{'degrees':28}{'MPIIFaceGaze':>16}{'Gaze360':>16}")
    for variant, values in errors.items():
        columns = (f"{scores.mean():8.2f} +- {scores.std():.2f}" for scores in np.transpose(values))
        print(f"{variant:28}{''.join(columns)}")


if __name__ == "__main__":
    main()
