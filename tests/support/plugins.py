"""Loading plugins in a test, without a trace in later ones."""

import re
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from gazedata import open_shards
from gazedata.common import plugins
from gazedata.geometry import gaze_to_angles
from gazedata.sources import SOURCES
from gazetrain.batch import FIELDS
from gazetrain.models import LOSSES, MODELS
from gazetrain.training.callbacks import CALLBACKS

MANUAL = Path(__file__).parents[2] / "docs/extending.md"


@contextmanager
def isolated():
    """Whatever is loaded or registered within is forgotten, as by a process that ends."""
    lists = [(each, each.copy()) for each in (plugins.loaded, CALLBACKS, sys.path)]
    with ExitStack() as stack:
        for registry in (SOURCES, FIELDS, LOSSES, MODELS):
            stack.enter_context(patch.dict(registry))
        stack.enter_context(patch.object(sys, "dont_write_bytecode", True))
        try:
            yield
        finally:
            added = set(sys.path) - set(lists[-1][1])
            for name, module in list(sys.modules.items()):
                if str(Path(vars(module).get("__file__") or "").parent) in added:
                    del sys.modules[name]
            for each, before in lists:
                each[:] = before


def example(name, folder):
    """Save the manual's plugin of that name into `folder`."""
    (code,) = re.findall(rf'(?s)title="{name}"\n(.*?)```', MANUAL.read_text(encoding="utf-8"))
    (folder / name).write_text(code)
    return folder / name


def write_my_lab(shards, folder):
    """The samples of `shards`, in the layout of the manual's dataset."""
    lines = []
    for number, sample in enumerate(open_shards(shards)):
        image = f"{sample.subject}/{number}.jpg"
        (folder / sample.subject).mkdir(parents=True, exist_ok=True)
        (folder / image).write_bytes(sample.jpeg)
        pitch_deg, yaw_deg = np.degrees(gaze_to_angles(sample.labels.gaze))
        lines.append(f"{image} {pitch_deg} {yaw_deg}\n")
    (folder / "gaze.txt").write_text("".join(lines))
    return folder
