"""The whole chain on rendered faces, small enough for two cores and with no network."""

import shlex
from pathlib import Path

from gazedata import normalize_dataset
from gazedata.common.files import lock_output_dir, write_atomically
from gazedata.pages import Block, Page, Paragraph, Section, Table, write_page
from gazedata.progress import note
from gazedata.shards.index import open_shards
from gazedata.synthetic import synthesize

from ..evaluation.evaluate import evaluate
from ..reports.pages import sections
from ..runs.scores import REPORT_NAME, Evaluation
from .train import pretrain_head, train

COMMANDS_NAME = "commands.txt"
SIZE_PX = 96
# Each with its dataset, subjects, frames and seed. Another seed draws other people.
DATA = {
    "heads": ("300wlp", 80, 16, 0),
    "training": ("mpiifacegaze", 40, 80, 0),
    "unseen": ("mpiifacegaze", 8, 50, 1),
}
HEAD_EPOCHS, GAZE_EPOCHS, GAZE_BATCH_SIZE = 3, 7, 32


def demo(folder: str | Path = "gazekit-demo") -> Evaluation:
    """Render, normalize, train both stages, and score unseen people; write `report.html`."""
    root = Path(folder)
    commands: list[str] = []

    def announce(*words: object, **options: object) -> None:
        flags = [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", v)]
        commands.append(shlex.join(map(str, ["gazekit", *words, *flags])))
        write_atomically(root / COMMANDS_NAME, "\n".join(commands) + "\n")
        note(f"\n$ {commands[-1]}")

    with lock_output_dir(root, COMMANDS_NAME):
        shards = {name: root / "shards" / name for name in DATA}
        for name, (dataset, subjects, frames, seed) in DATA.items():
            raw = root / "raw" / name
            announce("synth", dataset, raw, subjects=subjects, frames=frames, seed=seed)
            synthesize(dataset, raw, subjects=subjects, frames=frames, seed=seed)
            announce("normalize", dataset, raw, shards[name], size=SIZE_PX)
            manifest = normalize_dataset(dataset, raw, shards[name], size_px=SIZE_PX).manifest
            note(f"Kept {manifest.kept:,} of {manifest.listed:,} frames")

        options: dict = {"shards": shards["heads"], "out": root / "runs" / "head"}
        options |= {"trunk": "resnet18", "init": "none", "epochs": HEAD_EPOCHS}
        announce("pretrain-head", **options)
        head = pretrain_head(**options)

        options = {"shards": shards["training"], "out": root / "runs" / "gaze"}
        options |= {"model": "three-branch-small", "head": head.folder, "recipe": "strong"}
        options |= {"epochs": GAZE_EPOCHS, "batch_size": GAZE_BATCH_SIZE}
        # The label check would download the face finder.
        announce("train", "--trust-labels", **options)
        gaze = train(**options, trust_labels=True)

        announce("evaluate", gaze.folder, shards=shards["unseen"])
        evaluation = evaluate(gaze, shards["unseen"])
        found = sections(
            evaluation, evaluation.predictions(), open_shards(shards["unseen"]), [gaze, head]
        )
        how: list[Block] = [
            Paragraph("The demo did what these commands do."),
            Table(["Command"], [[c] for c in commands]),
        ]
        introduction = "A small three-branch model, trained from nothing, on unseen people."
        write_page(
            root / REPORT_NAME, Page("gazekit demo", introduction, [*found, Section("How", how)])
        )
    return evaluation
