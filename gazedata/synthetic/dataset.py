"""Planning a rendered dataset, and writing it in parallel."""

import json
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from ..common.errors import GazekitError, UsageError, match_name
from ..common.files import lock_output_dir, write_atomically, writing
from ..common.ownership import SYNTH_MARKER_NAME
from ..common.serialization import require_same
from ..common.workers import worker_pool
from ..progress import note, progress
from .gaze360 import Gaze360Shot
from .lp300w import LpShot
from .mpiifacegaze import MpiiShot
from .scene import Avatar
from .shot import Shot

_LAYOUTS: dict[str, type[Shot]] = {
    "mpiifacegaze": MpiiShot,
    "gaze360": Gaze360Shot,
    "300wlp": LpShot,
}
DATASETS = tuple(_LAYOUTS)

_MAX_FRAMES = 5_000
_MAX_TOTAL_FRAMES = 250_000  # The whole plan is held in memory.
_FRAMES_PER_JOB = 100


def synthesize(
    dataset: str,
    folder: str | Path,
    *,
    subjects: int = 15,
    frames: int = 100,
    seed: int = 0,
    workers: int | None = None,
) -> Path:
    """Render `frames` images of each subject into `folder`, which becomes the dataset's root.

    The same call again finishes an interrupted folder, and leaves a finished one alone.
    """
    name, root = _known_name(dataset), Path(folder)
    _check_numbers(name, subjects, frames, seed)
    settings = {"dataset": name, "seed": seed, "subjects": subjects, "frames": frames}
    marker = root / SYNTH_MARKER_NAME
    with writing(root), lock_output_dir(root, SYNTH_MARKER_NAME):
        if _is_finished(marker, settings):
            note(f"{root} is already rendered.")
            return root
        write_atomically(marker, json.dumps(settings | {"finished": False}) + "\n")
        shots = plan(name, subjects=subjects, frames=frames, seed=seed)
        _write_frames(root, shots, workers)
        _LAYOUTS[name].write_index(root, shots)
        write_atomically(marker, json.dumps(settings | {"finished": True}) + "\n")
    return root


def plan(dataset: str, *, subjects: int = 15, frames: int = 100, seed: int = 0) -> list[Shot]:
    """The frames that `synthesize` writes, with their ground truth. Nothing is rendered."""
    name = _known_name(dataset)
    _check_numbers(name, subjects, frames, seed)
    shots: list[Shot] = []
    for index in range(subjects):
        identity = [zlib.crc32(name.encode()), seed, index]
        rng = np.random.default_rng([*identity, 1])
        shots += _LAYOUTS[name].plan(index, Avatar.draw(identity), frames, rng)
    return shots


def _known_name(dataset: str) -> str:
    return match_name("dataset to render", dataset, DATASETS)


def _check_numbers(name: str, subjects: int, frames: int, seed: int) -> None:
    for what, value, lowest, highest in (
        ("subjects", subjects, 1, _LAYOUTS[name].MAX_SUBJECTS),
        ("frames", frames, 1, _MAX_FRAMES),
        ("subjects x frames", subjects * frames, 1, _MAX_TOTAL_FRAMES),
        ("seed", seed, 0, 2**32 - 1),
    ):
        if not lowest <= value <= highest:
            raise UsageError(f"{what} must be from {lowest} to {highest:,}, not {value:,}.")


def _is_finished(marker: Path, settings: dict[str, object]) -> bool:
    """Whether an earlier call finished. One with other settings is refused."""
    try:
        earlier = dict(json.loads(marker.read_bytes()))
    except FileNotFoundError:
        return False
    except (ValueError, TypeError):
        raise GazekitError(f"{marker} is damaged. Name a new or empty folder.") from None
    require_same(marker.parent, {key: earlier.get(key) for key in settings}, settings)
    return earlier.get("finished") is True


def _write_frames(root: Path, shots: Sequence[Shot], workers: int | None) -> None:
    missing = [shot for shot in shots if not _is_complete_jpeg(root / shot.source)]
    if not missing:
        return
    # A job stays with one person, whose head takes as long to build as several frames to draw.
    people = [list(group) for _, group in groupby(missing, lambda shot: shot.subject)]
    jobs = [
        own[n : n + _FRAMES_PER_JOB] for own in people for n in range(0, len(own), _FRAMES_PER_JOB)
    ]
    with (
        worker_pool(workers, len(jobs)) as pool,
        progress("Rendering", len(shots), "frames", len(shots) - len(missing)) as meter,
    ):
        for count in pool.map(partial(_write_job, root), jobs):
            meter.advance(count)


def _write_job(root: Path, shots: Sequence[Shot]) -> int:
    for shot in shots:
        shot.write(root)
    return len(shots)


def _is_complete_jpeg(path: Path) -> bool:
    return path.is_file() and path.read_bytes().endswith(b"\xff\xd9")
