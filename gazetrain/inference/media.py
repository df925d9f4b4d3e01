"""What `predict` reads: photos, folders, video files and cameras."""

import itertools
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2

from gazedata.common.errors import GazekitError
from gazedata.images import SUFFIXES as PHOTO_SUFFIXES
from gazedata.images import Image, is_photo_file
from gazedata.progress import note
from gazedata.video import SUFFIXES as VIDEO_SUFFIXES
from gazedata.video import is_video_name

# A phone's HEIC photos cannot be read, but in a folder they are named, and not passed over.
_STILL_SUFFIXES = (*PHOTO_SUFFIXES, ".heic", ".heif", ".avif")
_LISTED_SUFFIXES = (*_STILL_SUFFIXES, *VIDEO_SUFFIXES)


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

    @cached_property
    def is_video(self) -> bool:
        """By its suffix or, if that says nothing, by not being a photo."""
        if isinstance(self.location, int) or is_video_name(self.name):
            return True
        return self.name.suffix.lower() not in _STILL_SUFFIXES and not is_photo_file(self.location)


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


class CameraFrame(NamedTuple):
    number: int
    time_s: float
    """Since the first frame."""
    image: Image


def camera_frames(index: int) -> Generator[CameraFrame, None, None]:
    capture, started_s = _capture(index), None
    try:
        for number in itertools.count():
            if (frame := capture.read()[1]) is None:
                if not number:
                    raise GazekitError(f"Cannot read a frame from camera {index}. Check its index.")
                return
            now_s = time.monotonic()
            started_s = now_s if started_s is None else started_s
            image = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, dst=frame)
            yield CameraFrame(number, now_s - started_s, image)
    finally:
        capture.release()


def _capture(index: int) -> cv2.VideoCapture:
    return cv2.VideoCapture(min(index, 99))  # From 100 on, OpenCV reads a backend into it.
