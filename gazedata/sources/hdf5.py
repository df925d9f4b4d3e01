"""Already normalized faces, as HDF5 files of one subject each, read in slices."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, ClassVar

import cv2
import numpy as np

from ..geometry import FloatArray, angles_to_gaze, axis_rotation
from ..images import Image
from ..normalize import Labels
from .base import Crop, Entry, Source, SplitName, make_key
from .download import UNREADABLE, BadFile, RawStore

SLICE_ROWS = 20
MAX_ROWS, MAX_SIZE_PX = 20_000, 512  # ETH-XGaze has about 10,000 faces a file, of up to 448 px.
MAX_CHUNK_BYTES = 64 * 1024**2
WRONG_VARIABLE = "wrong HDF5 variable"


class Hdf5Source(Source):
    """Its files are those that `root_mark` matches, each named after its subject."""

    already_cut = True
    images_key: ClassVar[str]
    """Square BGR faces from 0 to 255, with the channels first or last."""
    label_shapes: ClassVar[dict[str, tuple[int, ...]]]
    """The other variables, and the shape of one row of each."""

    def __init__(self, download: RawStore) -> None:
        super().__init__(download)
        self._cached: tuple[str, int] | None = None
        self._slice: dict[str, np.ndarray] = {}

    @abstractmethod
    def labels(self, row: dict[str, FloatArray]) -> Labels:
        """The labels in one row of those variables that the file has."""

    def split(self, name: str) -> SplitName | None:
        return None

    def may_lack_labels(self, name: str) -> bool:
        """Whether this file may come without some of its labels."""
        return False

    def unread(self) -> list[str]:
        files = self.download.find(self.root_mark)
        *above, _ = self.root_mark.split("/")
        folders = self.download.find(above[0]) if above else []
        unused = (self.download.unused_paths(name, files + folders) for name in ("", *folders))
        return [path for paths in unused for path in paths]

    def entries(self) -> Iterator[Entry]:
        for name in self.download.find(self.root_mark):
            with self._variables(name) as variables:
                count = len(variables[self.images_key])
            path, split, needs = PurePosixPath(name), self.split(name), (name,)
            subject, group = path.stem, make_key(str(path.with_suffix("")))
            for row in range(count):
                source = f"{name}#{row}"
                yield Entry(f"{group}_{row:05d}", source, subject, group, source, row, needs, split)

    def load(self, entry: Entry) -> Crop:
        name, offset = entry.needs[0], entry.annotation % SLICE_ROWS
        start = entry.annotation - offset
        if self._cached != (name, start):
            self._slice, self._cached = self._read_slice(name, start), (name, start)
        row = {key: self._slice[key][offset] for key in self._slice}
        image = _to_rgb(row.pop(self.images_key), entry.place)
        return Crop(image, self.labels({key: row[key].astype(np.float64) for key in row}))

    def _read_slice(self, name: str, start: int) -> dict[str, np.ndarray]:
        rows = slice(start, start + SLICE_ROWS)
        with self._variables(name) as variables:
            count = len(variables[self.images_key])
            return {
                key: values[rows] if len(values) == count else values[:, rows].T
                for key, values in variables.items()
            }

    @contextmanager
    def _variables(self, name: str) -> Iterator[dict[str, Any]]:
        """The file's variables, checked and not yet read."""
        import h5py  # Slow to import.

        try:
            with self.download.open(name) as raw, h5py.File(raw) as file:
                keys = (self.images_key, *self.label_shapes)
                variables = {key: _variable(file, name, key) for key in keys}
                self._check_shapes(name, variables)
                yield {key: values for key, values in variables.items() if values is not None}
        except BadFile:
            raise
        except Exception as error:  # On bad bytes h5py raises a dozen unrelated kinds.
            raise BadFile(UNREADABLE, name, str(error)) from None

    def _check_shapes(self, name: str, variables: dict[str, Any]) -> None:
        count, *shape = getattr(variables[self.images_key], "shape", None) or (0,)
        side = max(shape, default=0)
        is_square = shape in ([3, side, side], [side, side, 3])
        if not (is_square and 0 < count <= MAX_ROWS and side <= MAX_SIZE_PX):
            wanted = f"1 to {MAX_ROWS:,} square colour faces of at most {MAX_SIZE_PX} pixels"
            raise BadFile(WRONG_VARIABLE, name, f"{self.images_key} must be {wanted}")
        for key, row in self.label_shapes.items():
            if variables[key] is None and self.may_lack_labels(name):
                continue
            upright, transposed = (count, *row), (math.prod(row), count)
            if getattr(variables[key], "shape", None) not in (upright, transposed):
                wanted = " x ".join(map(str, upright))
                raise BadFile(WRONG_VARIABLE, name, f"{key} must be {wanted} numbers")


def gaze_from(pitch_yaw_rad: FloatArray) -> FloatArray:
    return angles_to_gaze(pitch_rad=pitch_yaw_rad[0], yaw_rad=pitch_yaw_rad[1])


def head_from(pitch_yaw_rad: FloatArray) -> FloatArray:
    """Two angles fix the whole rotation, because normalizing has levelled the head's x axis."""
    return axis_rotation("y", pitch_yaw_rad[1]) @ axis_rotation("x", -pitch_yaw_rad[0])


def _variable(file: Any, name: str, key: str) -> Any:
    """A numeric variable, or None. HDF5 has three ways to point at other files: all are refused."""
    import h5py

    outside, node = BadFile(WRONG_VARIABLE, name, f"{key} is a link, which is not followed"), file
    for part in key.split("/"):
        link = node.get(part, getlink=True)
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise outside
        node = node[part]
    if not isinstance(node, h5py.Dataset) or node.dtype.kind not in "iuf":
        raise BadFile(WRONG_VARIABLE, name, f"{key} must be numbers")
    if node.external or node.is_virtual:
        raise outside
    if math.prod(node.chunks or ()) * node.dtype.itemsize > MAX_CHUNK_BYTES:
        raise BadFile(WRONG_VARIABLE, name, f"{key} has chunks above {MAX_CHUNK_BYTES >> 20} MiB")
    return node


def _to_rgb(bgr: np.ndarray, place: str) -> Image:
    if bgr.dtype != np.uint8:
        if not 1 < bgr.max() < 256:  # Values from 0 to 1 would make a black face.
            raise BadFile("pixels do not run from 0 to 255", place)
        bgr = bgr.clip(0, 255).round().astype(np.uint8)
    return cv2.merge(list(bgr[::-1])) if len(bgr) == 3 else cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
