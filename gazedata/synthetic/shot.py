"""What the three raw layouts have in common."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import scipy.io
import simplejpeg

from .scene import Avatar, RgbArray, Scene

_MAT_TITLE = b"MATLAB 5.0 MAT-file, rendered by gazekit".ljust(116)


@dataclass(frozen=True, eq=False)
class Shot(ABC):
    """One frame of a rendered dataset. Each layout is a subclass, which adds its own quirks."""

    MAX_SUBJECTS: ClassVar[int]

    source: str
    """The image's path below the dataset's root."""
    subject: str
    scene: Scene

    @classmethod
    @abstractmethod
    def plan(cls, index: int, person: Avatar, frames: int, rng: np.random.Generator) -> list[Self]:
        """All frames of the subject with this index."""

    @classmethod
    @abstractmethod
    def write_index(cls, root: Path, shots: Sequence[Self]) -> None:
        """Write the files that describe many frames."""

    @abstractmethod
    def write(self, root: Path) -> None:
        """Write this frame's own files. The image comes last, so that it marks them as done."""


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_jpeg(path: Path, image: RgbArray, quality: int) -> None:
    pixels = np.ascontiguousarray(image)
    write_file(path, simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420"))


def write_mat(path: Path, arrays: Mapping[str, object]) -> None:
    """Write a MATLAB file whose title, unlike scipy's, holds no date."""
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, arrays, do_compression=True)
    write_file(path, _MAT_TITLE + buffer.getvalue()[len(_MAT_TITLE) :])


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))
