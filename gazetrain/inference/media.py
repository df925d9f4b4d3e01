"""What `predict` reads: photos, folders, video files and cameras."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2

from gazedata.common.errors import GazekitError
from gazedata.images import MAX_IMAGE_PIXELS, Image
from gazedata.images import SUFFIXES as PHOTO_SUFFIXES
from gazedata.progress import note

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
# A phone's HEIC photos cannot be read, but in a folder they are named, and not passed over.
_LISTED_SUFFIXES = (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES, ".heic", ".heif")
USUAL_FRAMES_A_SECOND = 30.0


@dataclass(frozen=True)
class InputSource:
    location: Path | int
    """A file, or a camera's index."""
    name: Path
    """Its path below the folder that was named, if one was."""
    error: str | None = None
    """Why it cannot be read, if listing its folder has already shown that."""

    def __str__(self) -> str:
        return f"camera {self.location}" if self.is_live else str(self.location)

    @property
    def is_live(self) -> bool:
        return isinstance(self.location, int)

    @property
    def is_video(self) -> bool:
        return self.is_live or self.name.suffix.lower() in VIDEO_SUFFIXES


def is_camera(given: str | Path | int) -> bool:
    return isinstance(given, int) or (str(given).isdecimal() and not Path(given).exists())


def list_inputs(inputs: Iterable[str | Path | int]) -> list[InputSource]:
    """A folder stands for the photos and videos at any depth below it, in order of name."""
    media = []
    for given in inputs:
        path = Path(str(given))
        if is_camera(given):
            media.append(InputSource(int(str(given)), Path(f"camera{given}")))
        elif path.is_dir():
            media += _in_folder(path)
        else:
            media.append(InputSource(path, Path(path.name)))
    return list({item.location: item for item in media}.values())


def _walk(root: Path) -> Iterator[InputSource]:
    """Each folder is read once, under its own name if it has one below `root`, or else a link's."""
    pending, seen = deque([root]), set()
    while pending:
        path = pending.popleft()
        try:
            real = path.resolve()
            if real in seen or real in root.resolve().parents:
                note(f"Left out {path}: it leads back to {real}.")
                continue
            seen.add(real)
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except (OSError, RuntimeError) as error:  # The latter is for a link that leads to itself.
            reason = getattr(error, "strerror", error)
            yield InputSource(path, path.relative_to(root), f"Cannot read {path}: {reason}.")
            continue
        for entry in entries:
            child = path / entry.name
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft(child)
            elif entry.is_symlink() and not os.path.isfile(child):  # noqa: PTH113 (never raises)
                pending.append(child)
            elif child.suffix.lower() in _LISTED_SUFFIXES:
                yield InputSource(child, child.relative_to(root))


def _in_folder(folder: Path) -> list[InputSource]:
    media = sorted(_walk(folder), key=lambda item: item.name)
    if not media:
        raise GazekitError(
            f"{folder} holds no photo or video. Those end in "
            f"{', '.join(PHOTO_SUFFIXES + VIDEO_SUFFIXES)}."
        )
    return media


@dataclass(frozen=True)
class Video:
    frames: Iterator[Image]
    frames_a_second: float
    stated_frames: int
    """What the file's header says, which may be an estimate. 0 if unknown."""


@contextmanager
def open_video(item: InputSource) -> Iterator[Video]:
    """A video with at least one frame, turned upright as a phone's tag says."""
    capture = _capture(item.location)
    try:
        width, height, rate, count = map(capture.get, _PROPERTIES)
        if width * height > MAX_IMAGE_PIXELS:
            raise GazekitError(f"{item} is above the limit of {MAX_IMAGE_PIXELS:,} pixels.")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        frames = _frames(capture)
        first = next(frames, None)
        if first is None:
            remedy = "Check its index." if item.is_live else "Check that a video player shows it."
            raise GazekitError(f"Cannot read a frame from {item}. {remedy}")
        rate = rate if 0 < rate <= 1000 else USUAL_FRAMES_A_SECOND
        yield Video(itertools.chain([first], frames), rate, int(count) if 0 < count < 1e9 else 0)
    finally:
        capture.release()


_PROPERTIES = (
    cv2.CAP_PROP_FRAME_WIDTH,
    cv2.CAP_PROP_FRAME_HEIGHT,
    cv2.CAP_PROP_FPS,
    cv2.CAP_PROP_FRAME_COUNT,
)


def _capture(location: Path | int) -> cv2.VideoCapture:
    if isinstance(location, int):
        return cv2.VideoCapture(min(location, 99))  # From 100 on, OpenCV reads a backend into it.
    if not location.is_file():
        raise GazekitError(f"{location} is not a file. Check its name.")
    return cv2.VideoCapture(name_for_opencv(location), cv2.CAP_FFMPEG)


def name_for_opencv(path: Path) -> str:
    """FFmpeg takes a relative name with a colon for an address, and OpenCV crashes on non-UTF-8."""
    name = str(path.absolute())
    if name.encode(errors="replace").decode() != name:
        raise GazekitError(f"The path of the video {path} is not in UTF-8. Rename it.")
    return name


def _frames(capture: cv2.VideoCapture) -> Iterator[Image]:
    while (frame := capture.read()[1]) is not None:
        yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, dst=frame)
