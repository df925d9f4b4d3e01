"""People's own images: any common format, upright, as RGB."""

import io
import warnings
from dataclasses import dataclass

import cv2
import numpy as np

from .images import MAX_IMAGE_PIXELS, Image

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
MAX_PHOTO_BYTES = 256 * 1024**2


@dataclass(frozen=True)
class Photo:
    """Bytes for `decode_photo`, which take far less memory than their pixels."""

    content: bytes
    size_px: tuple[int, int]
    """Width and height, once it is upright."""


def decode_photo(content: bytes) -> Image:
    """Rotated as its EXIF tag says, without alpha, in 8 bits. Bad bytes raise ValueError."""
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
