"""The raw formats, by name, and the search for a dataset's root folder within a download."""

import json
from pathlib import Path
from typing import Any

from ..common.errors import GazekitError, UsageError, match_name, shortlist
from ..common.ownership import SYNTH_MARKER_NAME
from ..common.plugins import discover
from . import biwi, columbia, eth_xgaze, gaze360, gazehub, gazehub_sets, large_pose, mpii_normalized
from .base import Source
from .custom import Custom
from .download import BadFile, RawStore, open_download
from .mpiifacegaze import MPIIFaceGaze

SOURCES: dict[str, type[Source]] = {
    "mpiifacegaze": MPIIFaceGaze,
    "gaze360": gaze360.Gaze360,
    "300wlp": large_pose.LargePose300W,
    "aflw2000": large_pose.AFLW2000,
    "mpiifacegaze-normalized": mpii_normalized.MPIIFaceGazeNormalized,
    "eth-xgaze": eth_xgaze.EthXGaze,
    "gazehub": gazehub.GazeHub,
    "eyediap": gazehub_sets.Eyediap,
    "rt-gene": gazehub_sets.RtGene,
    "columbia": columbia.Columbia,
    "biwi": biwi.Biwi,
    "custom": Custom,
}
SEARCH_DEPTH = 2


def dataset_name(typed: str) -> str:
    """The key in `SOURCES`, whatever the letter case and the hyphens."""
    if typed not in SOURCES:
        discover("gazekit.sources", SOURCES)
    return match_name("dataset", typed, SOURCES)


def source_of(family: str) -> type[Source]:
    """The first source of a family of datasets or, for an unknown one, the defaults of all."""
    return next(
        (kind for kind in SOURCES.values() if getattr(kind, "family", "") == family), Source
    )


def has_two_gaze_conventions(family: str) -> bool:
    framings = getattr(source_of(family), "framings", {})
    return len({framing.gaze_labels for framing in framings.values()}) > 1


def open_source(
    dataset: str, raw: Path, evaluation_lists: Path | None = None, **rig: Any
) -> Source:
    """Read `raw`: the dataset's own folder, one up to two levels above it, or a zip of either.

    For "custom" it is the table, and `rig` holds the other arguments of `Custom`.
    """
    kind = SOURCES[dataset]
    needed = ("title", "root_mark", "layout", "family", "licence", "framings")
    if not (isinstance(kind, type) and all(hasattr(kind, name) for name in needed)):
        raise UsageError(f"Register {dataset} as a Source class with {', '.join(needed)}.")
    if evaluation_lists is not None and kind is not MPIIFaceGaze:
        raise UsageError("Evaluation lists belong to mpiifacegaze alone.")
    if kind is Custom:
        return Custom(raw, **rig)
    if any(value is not None for value in rig.values()):
        raise UsageError("--camera, --fov, --screen and --mirrored belong to custom alone.")
    download = open_download(raw)
    if kind is gazehub.GazeHub:  # That name stands for any of its datasets.
        others = gazehub_sets.Eyediap, gazehub_sets.RtGene
        kind = next((other for other in others if _find_roots(other, download)), kind)
    roots = _find_roots(kind, download)
    if len(roots) > 1:
        raise GazekitError(
            f"{raw} holds {kind.title} in several folders: "
            f"{shortlist(root.prefix for root in roots)}. Name one of them."
        )
    if not roots:
        unread = download.unused_paths("", ())
        other = next((name for name in SOURCES if _find_roots(SOURCES[name], download)), None)
        remedy = (
            f"It looks like {SOURCES[other].title}: normalize it as {other}."
            if other
            else "Name the folder that holds them, or its zip file. Unpack any other archive first."
        )
        holds = f" It holds {shortlist(unread, 4)}." if unread else ""
        raise GazekitError(f"{raw} is not {kind.title}, which has {kind.layout}.{holds} {remedy}")
    if evaluation_lists is not None:
        return MPIIFaceGaze(roots[0], open_download(evaluation_lists))
    return kind(roots[0])


def rendering_seed(root: RawStore) -> int | None:
    """The seed with which `gazekit synth` rendered these faces, or None for a real dataset."""
    if root.stamp(SYNTH_MARKER_NAME) is None:
        return None
    try:
        marker = json.loads(root.read(SYNTH_MARKER_NAME, max_bytes=1024**2))
        seed, finished = int(marker["seed"]), marker["finished"]
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise BadFile("unreadable marker of rendered data", SYNTH_MARKER_NAME) from None
    if not finished:
        raise GazekitError(
            f"{root} is only partly rendered. Run its `gazekit synth` command again."
        )
    return seed


def _find_roots(kind: type[Source], download: RawStore) -> list[RawStore]:
    level = [download]
    for _ in range(SEARCH_DEPTH + 1):
        roots, subfolders = [], []
        for folder in level:
            try:
                roots += [folder] if kind.is_root(folder) else []
                subfolders += [folder.subfolder(n[:-1]) for n in folder.names() if n[-1] == "/"]
            except BadFile:  # Someone else's folder beside the dataset, such as lost+found.
                if folder is download:
                    raise
        if roots:
            return roots
        level = subfolders
    return []
