"""Small rendered datasets, and options that train on them in a second."""

from dataclasses import replace

import numpy as np

from gazedata import normalize_dataset, open_shards
from gazedata.geometry import gaze_to_angles
from gazedata.synthetic import synthesize
from gazetrain.data.dataset import GazeDataset

TINY = {
    "model": "three-branch-small",
    "head": "none",
    "epochs": 2,
    "batch_size": 8,
    "device": "cpu",
}
TINY_FLAGS = [word for k, v in TINY.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def rendered_shards(folder, dataset="mpiifacegaze", subjects=4, frames=12, seed=0, **options):
    """Render into `folder`/raw, and return `folder`/shards."""
    synthesize(dataset, folder / "raw", subjects=subjects, frames=frames, seed=seed, workers=1)
    normalize_dataset(dataset, folder / "raw", folder / "shards", **{"size_px": 32} | options)
    return folder / "shards"


def corpus_of(*folders, **framing):
    """Framed as the first folder is, but for the changes `framing`."""
    parts = [open_shards(folder) for folder in folders]
    return GazeDataset(parts, replace(parts[0].manifest.settings.framing, **framing))


def relabelled(source, folder, names=None, pitch_deg=0):
    """The crops of `source` as custom data, with new `names` for its subjects, in order."""
    shards, raw = open_shards(source), folder.with_name(f"{folder.name}-raw")
    new_names = dict(zip(shards.subjects(), names or shards.subjects(), strict=True))
    raw.mkdir(exist_ok=True)
    rows = ["image,subject,pitch_deg,yaw_deg,normalized"]
    for number, sample in enumerate(shards):
        (raw / f"{number}.jpg").write_bytes(sample.jpeg)
        pitch, yaw = np.degrees(gaze_to_angles(sample.labels.gaze))
        rows.append(f"{number}.jpg,{new_names[sample.subject]},{pitch + pitch_deg},{yaw},yes")
    (raw / "labels.csv").write_text("\n".join(rows) + "\n")
    size_px = shards.manifest.settings.framing.size_px
    normalize_dataset("custom", raw / "labels.csv", folder, size_px=size_px, workers=1)
    return folder
