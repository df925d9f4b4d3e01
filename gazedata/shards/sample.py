"""One sample, and its form in a tar file: `KEY.jpg`, then `KEY.json`."""

import hashlib
import json
import tarfile
from dataclasses import dataclass, field
from typing import IO, Self

import numpy as np

from ..common.errors import GazekitError
from ..images import Image, decode_jpeg, jpeg_size_px
from ..normalize import Labels
from ..sources.base import SplitName

BLOCK_BYTES = tarfile.BLOCKSIZE
ARRAY_SHAPES = {
    "gaze": (3,),
    "head_rotation": (3, 3),
    "camera_to_normalized": (3, 3),
    "face_center_mm": (3,),
    "eye_centers_px": (2, 2),
}
_NAME, _SIZE = slice(0, 100), slice(124, 135)  # Within a tar header.


@dataclass(frozen=True)
class Sample:
    key: str
    jpeg: bytes
    source: str
    subject: str
    split: SplitName | None
    labels: Labels
    raw_hash: int | None = field(default=None, compare=False)
    """The raw image's `content_hash`, which is stored in the manifest and not in the tar."""

    @property
    def image(self) -> Image:
        try:
            jpeg_size_px(self.jpeg)  # Refuses a huge image before memory is taken for it.
            return decode_jpeg(self.jpeg)
        except ValueError as error:
            raise GazekitError(
                f"The image of sample {self.key} cannot be decoded: {error}. "
                "Make its shards again with `gazekit normalize`."
            ) from None

    def to_tar(self) -> bytes:
        """Both members with their headers, which hold no time and no owner."""
        fields: dict[str, object] = {
            "source": self.source,
            "subject": self.subject,
            "split": self.split,
        }
        for name in ARRAY_SHAPES:
            values = getattr(self.labels, name)
            fields[name] = None if values is None else values.tolist()
        fields["mirrored"] = self.labels.mirrored
        text = json.dumps(fields, separators=(",", ":"), allow_nan=False)
        return _member(f"{self.key}.jpg", self.jpeg) + _member(f"{self.key}.json", text.encode())

    @classmethod
    def from_tar(cls, span: bytes) -> Self:
        """The inverse of `to_tar`. Bad bytes raise ValueError, KeyError or TypeError."""
        name, jpeg, end = _read_member(span, 0)
        return cls.from_members(name.removesuffix(".jpg"), jpeg, _read_member(span, end)[1])

    @classmethod
    def from_members(cls, key: str, jpeg: bytes, text: bytes) -> Self:
        fields = json.loads(text)
        arrays = {
            label: None if fields[label] is None else np.array(fields[label], float).reshape(shape)
            for label, shape in ARRAY_SHAPES.items()
        }
        labels = Labels(**arrays, mirrored=fields["mirrored"])
        return cls(key, jpeg, fields["source"], fields["subject"], fields["split"], labels)


def content_hash(content: bytes | memoryview) -> int:
    """The first 8 bytes of the SHA-256, as a big-endian number."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def read_key(tar: IO[bytes], start: int) -> str:
    """The key of the sample at that offset."""
    tar.seek(start)
    return tar.read(_NAME.stop).rstrip(b"\0").decode(errors="replace").removesuffix(".jpg")


def _member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % BLOCK_BYTES)


def _read_member(span: bytes, start: int) -> tuple[str, bytes, int]:
    """A member's name and content, and where the next one starts."""
    header = span[start : start + BLOCK_BYTES]
    size, content_start = int(header[_SIZE], 8), start + BLOCK_BYTES
    content = span[content_start : content_start + size]
    return header[_NAME].rstrip(b"\0").decode(), content, content_start + size + -size % BLOCK_BYTES
