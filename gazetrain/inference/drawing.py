"""Predictions drawn onto the images that they came from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import atomic_path, write_atomically
from gazedata.common.ownership import FileKind
from gazedata.geometry import FloatArray
from gazedata.images import SUFFIXES as PHOTO_SUFFIXES
from gazedata.images import Image
from gazedata.normalize import normalizing_rotation

from .media import VIDEO_SUFFIXES, InputSource, name_for_opencv
from .predictor import Prediction

CODECS = {".mp4": "mp4v", ".avi": "MJPG"}
MARK = "-drawn"
TRAILER = b"\0\0\0\x18freedrawn by gazekit"
"""Ends each drawing. To MP4 it is a padding box, and the other formats' readers never get to it."""
DRAWING = FileKind("a drawing from `gazekit predict`", TRAILER + rb"\Z")
WHITE, BLACK, YELLOW = (255, 255, 255), (0, 0, 0), (255, 214, 0)
AXIS_COLORS = ((240, 70, 60), (70, 200, 90), (70, 140, 255))
AXIS_LENGTHS = (0.4, 0.4, -0.6)  # The nose points along -z.
Color = tuple[int, int, int]


def draw(image: Image, faces: Sequence[Prediction], task: str) -> Image:
    """A copy with each face's box, and arrows for its gaze or, for head pose, its axes.

    Directions are shown along the line of sight: a look into the camera is a dot, anywhere.
    """
    canvas = image.copy()
    for face in faces:
        side_px = float(np.ptp(face.box_px.reshape(2, 2), axis=0).max())
        width_px = max(1, round(side_px / 100))
        cv2.rectangle(canvas, _whole(face.box_px[:2]), _whole(face.box_px[2:]), WHITE, width_px)
        to_px = side_px * normalizing_rotation(face.origin_mm, np.eye(3))[:2]
        if task == "head-pose":
            axes = (face.head_rotation * AXIS_LENGTHS).T
            for axis, color in zip(axes, AXIS_COLORS, strict=True):
                _arrow(canvas, face.landmarks_px.mean(0), to_px @ axis, color, width_px)
        elif face.gaze is not None:
            for eye_px in face.landmarks_px[:4].reshape(2, 2, 2).mean(1):
                _arrow(canvas, eye_px, to_px @ face.gaze, YELLOW, width_px)
    return canvas


def _arrow(
    canvas: Image, at_px: FloatArray, shaft_px: FloatArray, color: Color, width: int
) -> None:
    for ink, width_px in ((BLACK, width + 3), (color, width + 1)):
        ends = _whole(at_px), _whole(at_px + shaft_px)
        cv2.arrowedLine(canvas, *ends, ink, width_px, cv2.LINE_AA, tipLength=0.2)


def _whole(point_px: FloatArray) -> tuple[int, int]:
    return round(point_px[0]), round(point_px[1])


def plan_drawings(media: Sequence[InputSource], target: Path) -> dict[InputSource, Path]:
    """The file for each input: `target` itself, or one in that folder."""
    suffix = target.suffix.lower()
    if suffix not in PHOTO_SUFFIXES + VIDEO_SUFFIXES or target.is_dir():
        if target.is_file():
            raise UsageError(f"{target} is a file. --draw takes a folder, an image or a video.")
        return {item: target / _drawn_name(item) for item in media}
    if len(media) > 1:
        raise UsageError(f"There are {len(media):,} inputs, so --draw must name a folder.")
    suffixes = tuple(CODECS) if media[0].is_video else PHOTO_SUFFIXES
    if suffix not in suffixes:
        raise UsageError(f"For {media[0]}, --draw must end in one of {', '.join(suffixes)}.")
    return {media[0]: target}


def _drawn_name(item: InputSource) -> Path:
    """`a.png` becomes `a.png-drawn.jpg`, and so stays apart from `a.jpg`."""
    return Path(f"{item.name}{MARK}{'.mp4' if item.is_video else '.jpg'}")


def write_image(path: Path, image: Image) -> None:
    done, content = cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not done:
        raise GazekitError(f"Cannot write {path} at this size. Draw to a .png file.")
    write_atomically(path, content.tobytes() + TRAILER)


@contextmanager
def video_writer(path: Path, frames_a_second: float) -> Iterator[Callable[[Image], None]]:
    """Yield a function that takes each frame. The file appears once it is whole."""
    codec, writer = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()]), cv2.VideoWriter()
    failure = GazekitError(f"Cannot write {path}. Check its folder and the free space there.")
    written = 0

    def write(image: Image) -> None:
        nonlocal written
        if not written and not writer.open(name, codec, frames_a_second, image.shape[1::-1]):
            raise failure
        writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        written += 1

    with atomic_path(path, path.suffix) as partial:
        name = name_for_opencv(partial)
        try:
            yield write
        finally:
            writer.release()
        # OpenCV reports no failed write, so count what arrived.
        if cv2.VideoCapture(name).get(cv2.CAP_PROP_FRAME_COUNT) != written:
            raise failure
        with partial.open("ab") as file:
            file.write(TRAILER)
