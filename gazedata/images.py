"""Image files to RGB arrays and back: a dataset's JPEGs, and a user's photos in any format.

The decoders raise ValueError for bad bytes.
"""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from .common.errors import GazekitError
from .common.inputs import read_bytes

Image = NDArray[Any]
"""(height, width, 3) uint8 RGB."""

MAX_IMAGE_PIXELS = 64_000_000
MAX_PHOTO_BYTES = 256 * 1024**2
JPEG_QUALITY = 95
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Jpeg:
    """An image that is not decoded yet."""

    content: bytes
    size_px: tuple[int, int]
    """Width and height."""


def jpeg_size_px(jpeg: bytes) -> tuple[int, int]:
    """The width and height, from the header alone."""
    height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
    if height * width > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is above the limit of {MAX_IMAGE_PIXELS:,} pixels")
    return width, height


def encode_jpeg(image: Image) -> bytes:
    """Encode RGB or RGBX with OpenCV's defaults, as published crops were."""
    channels = "RGBX"[: image.shape[2]]
    return simplejpeg.encode_jpeg(
        np.ascontiguousarray(image), JPEG_QUALITY, channels, colorsubsampling="420", fastdct=False
    )


def decode_jpeg(jpeg: bytes, into: Image | None = None) -> Image:
    """Decode to RGB, grey files too. Unlike `cv2.imread`, this refuses a truncated file."""
    return simplejpeg.decode_jpeg(jpeg, "RGB", buffer=into, strict=True)


class ReusingDecoder:
    """Decodes to RGBX in one buffer, so that each image lasts only until the next.

    Fresh pages for every frame would cost about as much as decoding it, and OpenCV warps four
    channels twice as fast as three.
    """

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def __call__(self, jpeg: Jpeg) -> Image:
        width, height = jpeg.size_px
        if self._buffer.size < width * height * 4:
            self._buffer = np.empty(width * height * 4, np.uint8)
        return simplejpeg.decode_jpeg(jpeg.content, "RGBX", buffer=self._buffer, strict=True)


@dataclass(frozen=True)
class Photo:
    """Bytes for `decode_photo`, which take far less memory than their pixels."""

    content: bytes
    size_px: tuple[int, int]
    """Width and height, once it is upright."""


def decode_photo(content: bytes) -> Image:
    """Rotated as its EXIF tag says, without alpha, in 8 bits."""
    _check_header(content)
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise ValueError("it is damaged or cut short")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _check_header(content: bytes) -> None:
    """OpenCV cannot read a header without taking the memory for the rest, and reads one page."""
    import PIL.Image

    too_large = ValueError(f"it is above the limit of {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise ValueError("it is not a JPEG, PNG, WebP, BMP or TIFF image") from None
    if header.width * header.height > MAX_IMAGE_PIXELS:
        raise too_large
    # A phone's JPEG (MPO) has further images, but they are its preview, depth or gain map.
    if getattr(header, "is_animated", False) and header.format != "MPO":
        raise ValueError("it has several pages or frames, and each needs a file of its own")


def read_photo(path: Path) -> Image:
    try:
        return decode_photo(read_bytes(path, MAX_PHOTO_BYTES))
    except (ValueError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise GazekitError(f"Cannot read {path}: {reason}. Save it again, as a JPEG.") from None
