"""Image files to RGB arrays and back: a dataset's JPEGs, and a user's photos in any format.

The decoders raise ValueError for bad bytes.
"""

import io
import math
import threading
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
MAX_JPEG_PHOTO_PIXELS, MAX_SIDE_PX = 210_000_000, 32_000
"""Phones take 200 megapixels. OpenCV warps no longer side."""
MAX_SMALL_PHOTO_PIXELS = 26_000_000
BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_PHOTO_BYTES = 256 * 1024**2
JPEG_QUALITY = 95
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_WARNINGS_LOCK = threading.Lock()  # The filters are global.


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
    """An image file's bytes, with its upright pixels."""

    content: bytes
    pixels: Image
    mirrored: bool = False
    """Whether it must be flipped to show what the camera saw."""

    @property
    def size_px(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def as_seen(self) -> Image:
        return mirror_image(self.pixels) if self.mirrored else self.pixels


def decode_photo(content: bytes) -> Image:
    """Rotated as its EXIF tag says, without alpha, in 8 bits."""
    _check_header(content)
    try:
        image = cv2.imdecode(
            np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        )
    except cv2.error:
        image = None
    if image is None:
        raise ValueError("it is damaged or cut short")
    if image.dtype == np.uint16:  # Cameras save 10 or 12 bits in 16, with no word of it.
        brightest = np.quantile(image[::3, ::3], 0.999)  # A few pixels may be stuck.
        spare_bits = next(bits for bits in BIT_DEPTHS if brightest < 2**bits) - 8
        image = np.right_shift(image, spare_bits, out=image).clip(max=255).astype(np.uint8)
    elif image.dtype != np.uint8:
        raise ValueError(f"its pixels are {image.dtype}, and not 8 to 16 bits without a sign")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _check_header(content: bytes) -> None:
    """OpenCV cannot read a header without taking the memory for the rest, and reads one page."""
    import PIL.Image

    is_jpeg = content.startswith(b"\xff\xd8")
    max_pixels = MAX_JPEG_PHOTO_PIXELS if is_jpeg else MAX_IMAGE_PIXELS
    try:
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            header = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
        # A phone's JPEG (MPO) has further images, but they are its preview, depth or gain map.
        size_px, has_pages = header.size, not is_jpeg and getattr(header, "is_animated", False)
    except PIL.Image.DecompressionBombError:  # Pillow's own limit is lower than ours for JPEG.
        size_px = simplejpeg.decode_jpeg_header(content)[:2] if is_jpeg else (max_pixels, 2)
        has_pages = False
    except (OSError, ValueError):
        raise ValueError("it is not a JPEG, PNG, WebP, BMP or TIFF image") from None
    if size_px[0] * size_px[1] > max_pixels or max(size_px) > MAX_SIDE_PX:
        raise ValueError(
            f"it is above the limit of {max_pixels:,} pixels, or of {MAX_SIDE_PX:,} on a side"
        )
    if has_pages:
        raise ValueError("it has several pages or frames, and each needs a file of its own")


def is_photo_file(path: Path) -> bool:
    """By its content. True for what cannot be read, so that `read_photo` says why."""
    return _stated_pixels(path) is not None


def is_small_photo(path: Path) -> bool:
    """Whether several of its size may be decoded at once."""
    return (_stated_pixels(path) or 0) <= MAX_SMALL_PHOTO_PIXELS


def _stated_pixels(path: Path) -> float | None:
    """By its header. None for a file that is no photo, and 0 for one that cannot be read."""
    import PIL.Image

    try:
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            if not path.is_file():
                return 0
            with PIL.Image.open(path, formats=FORMATS) as header:
                return math.prod(header.size)
    except PIL.Image.DecompressionBombError:
        return math.inf
    except (OSError, ValueError) as error:
        return None if isinstance(error, PIL.UnidentifiedImageError) else 0


def mirror_image(image: Image) -> Image:
    return cv2.flip(image, 1)


def mirror_box(box_px: NDArray[Any], width_px: int) -> NDArray[Any]:
    """Left, top, right and bottom, in the mirror image."""
    return box_px[[2, 1, 0, 3]] * [-1, 1, -1, 1] + [width_px - 1, 0, width_px - 1, 0]


def read_photo(path: Path) -> Image:
    try:
        return decode_photo(read_bytes(path, MAX_PHOTO_BYTES))
    except (ValueError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise GazekitError(f"Cannot read {path}: {reason}. Save it again, as a JPEG.") from None
