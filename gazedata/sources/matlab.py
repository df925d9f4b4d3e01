"""Variables of a MATLAB file, in whatever numeric type and orientation they were saved.

SciPy decodes them, but it trusts the types and sizes in the file: one wrong byte can crash the
process, and a small file can inflate to gigabytes. `whosmat` notices neither, so the tags are
checked here first.
"""

import io
import itertools
import math
import struct
import warnings
import zlib
from collections.abc import Container, Iterator

import numpy as np

from ..geometry import FloatArray
from .download import BadFile, RawStore

# From MathWorks' "MAT-File Format": the types of elements, and the classes and flags of arrays.
_HEADER_BYTES, _ARRAY_HEADER_BYTES = 128, 512
_ARRAY, _COMPRESSED, _PLAIN_TYPES = 14, 15, {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _PLAIN_CLASSES, _OPAQUE, _COMPLEX = 1, {4, *range(6, 16)}, 17, 0x800

MAX_VARIABLES, MAX_CELLS = 1_000, 10_000
MAX_VALUES = 1_000_000  # Gaze360's largest variables have 790,352.
MAX_VARIABLE_BYTES = 8 * MAX_VALUES + _ARRAY_HEADER_BYTES


class MatlabFile:
    def __init__(self, download: RawStore, name: str, *keys: str) -> None:
        """Read only the variables `keys`."""
        from scipy.io.matlab import loadmat, matfile_version  # Slow to import.

        self.name, content = name, download.read(name)
        try:
            if matfile_version(io.BytesIO(content))[0] == 1:
                order = "<" if content[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">"
                _check_variables(memoryview(content)[_HEADER_BYTES:], order, keys)
            elif len(content) > MAX_VARIABLE_BYTES:
                raise ValueError("a file of this size must be saved with -v7")
            with warnings.catch_warnings(action="error"):
                self.variables = loadmat(io.BytesIO(content), variable_names=keys)
        except Exception as error:  # On bad bytes scipy raises a dozen unrelated kinds.
            raise BadFile("unreadable MATLAB file", name, str(error)) from None

    def numbers(self, key: str, *shape: int) -> FloatArray:
        """A variable as float64 of that shape (-1: any), whatever its type or orientation."""
        try:
            values = np.asarray(self.variables[key], np.float64)
            if len(shape) == 2 and values.ndim == 2 and values.shape[1] != shape[1]:
                values = values.T
            if len(shape) == 2 and values.shape[-1] != shape[1]:
                raise ValueError
            return values.reshape(shape)
        except (KeyError, TypeError, ValueError):
            size = " x ".join("N" if side < 0 else str(side) for side in shape)
            raise BadFile(
                "wrong MATLAB variable", self.name, f"{key} must be {size} numbers"
            ) from None

    def texts(self, key: str) -> list[str]:
        """A cell array of strings."""
        try:
            return [str(np.asarray(cell).item()).strip() for cell in self.variables[key].ravel()]
        except (KeyError, AttributeError, ValueError):
            raise BadFile("wrong MATLAB variable", self.name, f"{key} must be names") from None


def _check_variables(content: memoryview, order: str, keys: Container[str]) -> None:
    """Check the header of every variable, and all tags of the variables `keys`."""
    for count, (kind, element) in enumerate(_elements(content, order, alignment=1), start=1):
        if count > MAX_VARIABLES or kind not in (_ARRAY, _COMPRESSED):
            raise ValueError(f"it is corrupt, or has more than {MAX_VARIABLES:,} variables")
        start = _array_bytes(kind, element, _ARRAY_HEADER_BYTES)
        parts = [part for _, part in itertools.islice(_elements(start, order, alignment=8), 3)]
        if parts and struct.unpack_from(f"{order}I", parts[0])[0] & 0xFF == _OPAQUE:
            continue  # It has no name.
        if len(parts) < 3 or len(parts[1]) < 8 or sum(map(len, parts)) > _ARRAY_HEADER_BYTES // 2:
            raise ValueError("an array is corrupt")
        if (name := bytes(parts[2]).decode("latin1")) in keys:
            array = _array_bytes(kind, element, MAX_VARIABLE_BYTES + 1)
            if len(array) > MAX_VARIABLE_BYTES or _count_values(array, order) > MAX_VALUES:
                raise ValueError(f"{name} is above the limit of {MAX_VALUES:,} values")


def _array_bytes(kind: int, element: memoryview, max_bytes: int) -> memoryview:
    if kind == _ARRAY:
        return element[:max_bytes]
    return memoryview(zlib.decompressobj().decompress(element, 8 + max_bytes))[8:]  # Skip its tag.


def _count_values(array: memoryview, order: str) -> int:
    """How many values an array claims to have. It must be of numbers, of text, or cells of them."""
    parts = list(itertools.islice(_elements(array, order, alignment=8), MAX_CELLS))
    if not parts:
        return 1
    flags, _ = struct.unpack(f"{order}II", parts[0][1])
    kinds, array_class = [kind for kind, _ in parts], flags & 0xFF
    shape = np.frombuffer(parts[1][1], f"{order}u4").tolist()
    count = math.prod(max(size, 1) for size in shape)
    if array_class == _CELL and len(parts) == 3 + math.prod(shape):
        cost = MAX_VALUES // MAX_CELLS  # A cell takes far more memory than a number.
        return sum(cost + _count_values(part, order) for _, part in parts[3:])
    # Flags, shape, name and values, then the imaginary parts of a complex array.
    is_plain = len(kinds) == 4 + bool(flags & _COMPLEX) and {*kinds} <= _PLAIN_TYPES
    if array_class not in _PLAIN_CLASSES or not is_plain or len(shape) < 2:
        raise ValueError("an array is corrupt, or holds neither numbers nor text")
    return count


def _elements(content: memoryview, order: str, alignment: int) -> Iterator[tuple[int, memoryview]]:
    """The type and the bytes of each element."""
    while len(content) >= 8:
        kind, size = struct.unpack_from(f"{order}II", content)
        start, end = 8, 8 + size + -size % alignment
        if kind >> 16:  # Up to 4 bytes fit into the tag itself.
            kind, size, start, end = kind & 0xFFFF, kind >> 16, 4, 8
        yield kind, content[start : start + size]
        content = content[end:]
