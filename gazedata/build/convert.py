"""From listed entries to normalized samples. Every entry becomes a sample or a skip."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from ..camera import Framing
from ..common.errors import GazekitError
from ..images import Image, Jpeg, Photo, ReusingDecoder, encode_jpeg
from ..normalize import Labels, View, normalize_faces
from ..shards.sample import Sample, content_hash
from ..sources.base import Crop, Entry, Filtered, Frame, Skip, Source, require_finite
from ..sources.download import UNDECODABLE, BadFile

GEOMETRY_BATCH, MAX_BATCH_BYTES = 32, 16 * 1024**2
MIN_LENGTH = 1e-3
MIN_PX_PER_MM = 0.01


def convert(source: Source, entries: Sequence[Entry], framing: Framing) -> Iterator[Sample | Skip]:
    decode, waiting = ReusingDecoder(), deque(entries)
    while waiting:
        loaded, size_bytes = [], 0
        for _ in range(GEOMETRY_BATCH):
            if not waiting or size_bytes > MAX_BATCH_BYTES:
                break
            entry = waiting.popleft()
            try:
                loaded.append((entry, item := _load(source, entry)))
                size_bytes += _held_bytes(item)
            except Filtered as rule:
                yield Skip(entry.source, "filtered", str(rule), entry.place)
            except BadFile as bad:
                yield Skip(entry.source, "damaged", bad.reason, bad.place, bad.detail)

        faces = [item.face for _, item in loaded if isinstance(item, Frame)]
        views = iter(normalize_faces(faces, framing))
        for entry, item in loaded:
            try:
                if isinstance(item, Frame):
                    jpeg, labels = _crop(item, next(views), entry.mirrored, decode)
                else:
                    jpeg, labels = _resize(item, framing.size_px, decode), item.labels
            except ValueError as error:
                yield Skip(entry.source, "damaged", UNDECODABLE, entry.source, str(error))
            else:
                origin = entry.source, entry.subject, entry.split
                yield Sample(entry.key, jpeg, *origin, labels, content_hash(_raw_content(item)))


def _held_bytes(item: Frame | Crop) -> int:
    raw = item.jpeg if isinstance(item, Frame) else item.image
    return _raw_content(item).nbytes + (raw.pixels.nbytes if isinstance(raw, Photo) else 0)


def _raw_content(item: Frame | Crop) -> memoryview:
    raw = item.jpeg if isinstance(item, Frame) else item.image
    return (
        np.ascontiguousarray(raw).data if isinstance(raw, np.ndarray) else memoryview(raw.content)
    )


def _pixels(raw: Jpeg | Photo | Image, decode: ReusingDecoder) -> Image:
    if isinstance(raw, Jpeg):
        return decode(raw)
    return raw.as_seen() if isinstance(raw, Photo) else raw


def _crop(frame: Frame, view: View, mirrored: bool, decode: ReusingDecoder) -> tuple[bytes, Labels]:
    crop = view.crop(_pixels(frame.jpeg, decode))
    if mirrored:
        return encode_jpeg(cv2.flip(crop, 1)), view.labels.mirror(view.size_px)
    return encode_jpeg(crop), view.labels


def _resize(crop: Crop, size_px: int, decode: ReusingDecoder) -> bytes:
    image = _pixels(crop.image, decode)
    height, width = image.shape[:2]
    if height != width:
        raise ValueError(f"{width}x{height} is not a square face")
    if width != size_px:
        method = cv2.INTER_AREA if width > size_px else cv2.INTER_LINEAR
        return encode_jpeg(cv2.resize(image, (size_px, size_px), interpolation=method))
    return crop.image.content if isinstance(crop.image, Jpeg) else encode_jpeg(image)


def _load(source: Source, entry: Entry) -> Frame | Crop:
    with np.errstate(all="ignore"):  # Non-finite numbers are reported below, with their place.
        item = source.load(entry)
    if isinstance(item, Crop):
        require_finite(entry.place, *vars(item.labels).values())
        gaze = item.labels.gaze
        is_vector = isinstance(gaze, np.ndarray) and gaze.shape == (3,)
        if gaze is not None and not (is_vector and abs(math.hypot(*gaze.tolist()) - 1) < 0.01):
            raise GazekitError(f"{entry.place}: a crop's gaze must be a NumPy unit vector (3,).")
        return item
    face = item.face
    parts = (face.center_mm, face.head_rotation, face.gaze, face.eye_centers_px)
    require_finite(entry.place, face.camera.matrix, *parts)
    if problem := _annotation_problem(item):
        raise BadFile(problem, entry.place)
    return item


def _annotation_problem(frame: Frame) -> str | None:
    """Why the annotation is impossible, or None if it is plausible."""
    face, (width, height) = frame.face, frame.jpeg.size_px
    x, y, z = face.position_mm.tolist()
    (focal_x, _, center_x), (_, focal_y, center_y), _ = face.camera.matrix.tolist()
    if z < MIN_LENGTH:
        return "face behind the camera"
    if face.gaze is not None and math.hypot(*face.gaze.tolist()) < MIN_LENGTH:
        return "target at the face centre"
    x_px, y_px = focal_x * x / z + center_x, focal_y * y / z + center_y
    if face.camera.fisheye:  # It sees far beyond a pinhole of the same focal length.
        ((x_px, y_px),) = face.camera.project(face.position_mm[None])
    if not (0 <= x_px < width and 0 <= y_px < height):
        return "face outside the image"
    if focal_x / z < MIN_PX_PER_MM:
        return "face too small to see"
    return None
