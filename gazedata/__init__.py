"""Raw gaze and head-pose downloads to normalized WebDataset shards. Never imports torch."""

from .build.pipeline import normalize_dataset
from .camera import Camera, Framing
from .common.errors import GazekitError, UsageError
from .common.plugins import load_plugins
from .inspection import inspect_shards
from .normalize import Face, normalize_faces
from .shards.index import Shards, fetch_shards, open_shards
from .shards.sample import Sample

__all__ = [
    "Camera",
    "Face",
    "Framing",
    "GazekitError",
    "Sample",
    "Shards",
    "UsageError",
    "fetch_shards",
    "inspect_shards",
    "load_plugins",
    "normalize_dataset",
    "normalize_faces",
    "open_shards",
]
