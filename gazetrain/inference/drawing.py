"""Predictions drawn onto the images that they came from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import atomic_path, write_atomically
from gazedata.common.ownership import FileKind
from gazedata.geometry import FloatArray
from gazedata.images import SUFFIXES as PHOTO_SUFFIXES
from gazedata.images import Image
from gazedata.normalize import normalizing_rotation
from gazedata.video import SUFFIXES as VIDEO_SUFFIXES

from .media import InputSource
from .predictor import Prediction

CODECS = {".mp4": "libx264", ".avi": "mjpeg"}
H264_OPTIONS: dict = {"preset": "veryfast", "crf": "20", "bf": "0"}
MAX_KEPT_START_S = 5
"""A recording's clock may begin at any time, and a player would show nothing until then."""
MARK = "-drawn"
TRAILER = b"\0\0\0\x18freedrawn by gazekit"
"""Ends each drawing. To MP4 it is a padding box, and the other formats' readers never get to it."""
DRAWING = FileKind("a drawing from `gazekit predict`", TRAILER + rb"\Z")
WHITE, BLACK, YELLOW = (255, 255, 255), (0, 0, 0), (255, 214, 0)
AXIS_COLORS = ((240, 70, 60), (70, 200, 90), (70, 140, 255))
AXIS_LENGTHS = (0.4, 0.4, -0.6)  # The nose points along -z.
Color = tuple[int, int, int]


def draw(image: Image, faces: Sequence[Prediction], task: str, mirrored: bool = False) -> Image:
    """A copy with each face's box, and arrows for its gaze or, for head pose, its axes.

    Directions are shown along the line of sight: a look into the camera is a dot, anywhere.
    """
    canvas = image.copy()
    for face in faces:
        side_px = face.side_px
        width_px = max(1, round(side_px / 100))
        cv2.rectangle(canvas, _whole(face.box_px[:2]), _whole(face.box_px[2:]), WHITE, width_px)
        to_px = _projection_px(face, mirrored)
        if face.track_id is not None:
            corner_px = _whole(face.box_px[:2] - [0, 3 * width_px])
            font = cv2.FONT_HERSHEY_SIMPLEX, side_px / 200
            cv2.putText(canvas, str(face.track_id), corner_px, *font, WHITE, width_px, cv2.LINE_AA)
        if task == "head-pose":
            axes = (face.head_rotation * AXIS_LENGTHS).T
            for axis, color in zip(axes, AXIS_COLORS, strict=True):
                _arrow(canvas, face.landmarks_px.mean(0), to_px @ axis, color, width_px)
        for eye_px, tip_px in gaze_arrows_px(face, mirrored):
            _arrow(canvas, eye_px, tip_px - eye_px, YELLOW, width_px)
    return canvas


def gaze_arrows_px(face: Prediction, mirrored: bool = False) -> FloatArray:
    """(2, 2, 2): each eye's centre and its arrow's tip. Without a gaze there are none."""
    if face.gaze is None:
        return np.empty((0, 2, 2))
    eyes_px = face.landmarks_px[:4].reshape(2, 2, 2).mean(1)
    return np.stack([eyes_px, eyes_px + _projection_px(face, mirrored) @ face.gaze], axis=1)


def _projection_px(face: Prediction, mirrored: bool) -> FloatArray:
    """(2, 3): a unit vector across the line of sight gets the length of the face."""
    to_px = face.side_px * normalizing_rotation(face.origin_mm, np.eye(3))[:2]
    return to_px * [[-1 if mirrored else 1], [1]]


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
def video_writer(path: Path, frames_a_second: float) -> Iterator[Callable[[Image, float], None]]:
    """Yield a function that takes each frame and its time. The file appears once it is whole."""
    import av

    is_mp4 = path.suffix.lower() == ".mp4"
    rate = Fraction(frames_a_second).limit_denominator(1001)
    tick_s = Fraction(1, 90_000) if is_mp4 else 1 / rate  # AVI has only one frame rate.
    stream: av.VideoStream | None = None
    start_s, last_tick = 0.0, -1

    def write(image: Image, time_s: float) -> None:
        nonlocal stream, start_s, last_tick
        image = image[: len(image) // 2 * 2 or 1, : image.shape[1] // 2 * 2 or 1]
        if stream is None:
            stream = cast(av.VideoStream, container.add_stream(CODECS[path.suffix.lower()], rate))
            codec = stream.codec_context
            codec.height, codec.width = (max(side, 2) for side in image.shape[:2])
            codec.pix_fmt = "yuv420p" if is_mp4 else "yuvj420p"
            stream.time_base = codec.time_base = tick_s
            codec.options = H264_OPTIONS if is_mp4 else {"qmin": "3", "qmax": "3"}
            start_s = 0 if is_mp4 and 0 <= time_s <= MAX_KEPT_START_S else time_s
        if (time_s - start_s) / tick_s < last_tick - 1:  # A joined clip's clock starts again.
            start_s = time_s - float(last_tick * tick_s + 1 / rate)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
        frame.time_base = tick_s
        frame.pts = last_tick = max(round((time_s - start_s) / tick_s), last_tick + 1)
        mux(stream.encode(frame))

    def mux(packets: list[av.Packet]) -> None:
        for packet in packets:
            packet.duration = round(1 / rate / tick_s)  # Only the last frame's counts.
            container.mux(packet)

    with atomic_path(path) as partial:
        options = {"movflags": "faststart", "movie_timescale": "90000"} if is_mp4 else {}
        try:
            with av.open(f"file:{partial}", "w", path.suffix[1:].lower(), options) as container:
                yield write
                mux(stream.encode() if stream else [])
        except av.FFmpegError as error:
            raise GazekitError(f"Cannot write {path}: {error.strerror}.") from None
        with partial.open("ab") as file:
            file.write(TRAILER)
