"""Reading video files with FFmpeg: upright frames with square pixels, and their true times."""

import bisect
import functools
import heapq
import itertools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from .common.errors import GazekitError
from .images import MAX_IMAGE_PIXELS, Image

if TYPE_CHECKING:
    import av

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv"),
    *(".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".vob", ".ogv", ".mxf", ".dv", ".nut", ".y4m"),
    *(".gif", ".h264", ".h265", ".hevc", ".ivf", ".mjpeg"),
)
USUAL_FRAMES_A_SECOND = 30.0
MISSING_END_S = 0.3
"""A header's duration may exceed the streams' by this much, and by two frames."""
TIME_TOLERANCE_S, SEEK_FROM_S = 0.0006, 2.0
_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")  # FFmpeg shows any text file as a video.


@dataclass(frozen=True)
class VideoFrame:
    number: int
    """From 0. A frame that cannot be decoded keeps its number."""
    time_s: float
    decoded: "av.VideoFrame"
    size_px: tuple[int, int]
    """With square pixels, before any rotation."""

    @property
    def image(self) -> Image:
        width, height = self.size_px
        image = self.decoded.to_ndarray(format="rgb24", width=width, height=height)
        if matrix := self.decoded.side_data.get("DISPLAYMATRIX"):  # A phone's rotation and flip.
            a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
            if abs(b) > abs(a):
                image, a, d = image.swapaxes(0, 1), c, b
            image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return np.ascontiguousarray(image)


class Video:
    """Iterate over it for its frames. After the last, it knows what was damaged or missing."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        import av

        self.path, self._file = path, file
        try:
            # With no protocol, a playlist cannot make FFmpeg open other files or addresses.
            self._container = av.open(file, "r", options={"protocol_whitelist": "none"})
        except (av.FFmpegError, OSError) as error:
            raise self._unreadable(error.strerror) from None
        stream = self._container.streams.best("video")
        if not (isinstance(stream, av.VideoStream) and stream.codec_context):
            raise self._unreadable("it has no video that FFmpeg can decode")
        if stream.codec_context.name in _TEXT_CODECS:
            raise self._unreadable("it is text")
        if stream.codec_context.width * stream.codec_context.height > MAX_IMAGE_PIXELS:
            raise GazekitError(f"{path} is above the limit of {MAX_IMAGE_PIXELS:,} pixels.")
        stream.codec_context.options = {"max_pixels": str(MAX_IMAGE_PIXELS)}
        self._stream, self._tick_s = stream, float(stream.time_base or 0)
        rate = float(stream.guessed_rate or 0)
        self.frames_a_second = rate if 0 < rate <= 1000 else USUAL_FRAMES_A_SECOND
        self.duration_s = (self._container.duration or 0) / av.time_base
        """As the header states it, or 0."""
        self.lost: list[int] = []
        self.blemished: list[int] = []
        """The numbers of the frames that could not be decoded, and of those that were patched."""
        self.is_cut_short = False

    def close(self) -> None:
        self._container.close()

    def seek(self, time_s: float) -> None:
        """To a key frame near that time. Frame numbers then mean nothing."""
        self._container.seek(round(time_s / self._tick_s), stream=self._stream)

    def __iter__(self) -> Iterator[VideoFrame]:
        number, time_s, size_px = 0, -1 / self.frames_a_second, None
        # AVI has no presentation times, and others may have wrong ones. Decoding times then serve.
        is_ordered = self._container.format.name != "avi"
        awaited: list[int] = []  # The timestamps of packets that have given no frame yet.
        last_pts, has_failed = -math.inf, False
        for frame in self._decode(awaited):
            if frame is None:
                has_failed = True
                continue
            is_ordered &= frame.pts is None or frame.pts > last_pts
            last_pts = last_pts if frame.pts is None else frame.pts
            ticks = frame.dts if frame.pts is None or not is_ordered else frame.pts
            time_s = time_s + 1 / self.frames_a_second if ticks is None else ticks * self._tick_s
            while awaited and frame.pts is not None and awaited[0] <= frame.pts:
                # Until a packet has failed, one without a frame is a field or a hidden reference.
                if heapq.heappop(awaited) < frame.pts and has_failed:
                    self.lost.append(number)
                    number += 1
            self.blemished += [number] * frame.is_corrupt
            size_px = _steady_size_px(size_px, self._square_size_px(frame))
            yield VideoFrame(number, time_s, frame, size_px)
            number += 1
        if not number:
            raise self._unreadable("none of its frames can be decoded")
        if has_failed and last_pts > -math.inf:
            self.lost += range(number, number + len(awaited))

    def _decode(self, awaited: list[int]) -> Iterator["av.VideoFrame | None"]:
        """None for a packet that fails."""
        from av import FFmpegError

        for packet in self._packets():
            if packet and packet.pts is not None and not packet.is_discard:
                heapq.heappush(awaited, packet.pts)
            try:
                yield from self._stream.codec_context.decode(packet)
            except FFmpegError:
                yield None

    def _packets(self) -> Iterator["av.Packet | None"]:
        """The video's, and then None, which empties the decoder."""
        from av import FFmpegError, time_base  # At exit, the module is emptied before this ends.

        end_s, is_torn = -math.inf, False
        try:
            for packet in self._container.demux():  # All streams, as sound may run on longer.
                if not packet.size:
                    continue
                is_torn, ticks = packet.is_corrupt, packet.dts if packet.pts is None else packet.pts
                if ticks is not None:
                    end_s = max(end_s, float((ticks + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self._stream:
                    yield packet
        except FFmpegError:
            is_torn = True
        # Some headers count the duration from zero, and others from the first frame.
        start_s = min((self._container.start_time or 0) / time_base, 0)
        slack_s = MISSING_END_S + 2 / self.frames_a_second
        ends_early = -math.inf < end_s < start_s + self.duration_s - slack_s
        is_timed_by_index = any(name in self._container.format.name for name in ("mp4", "mxf"))
        self.is_cut_short = is_torn or (ends_early and is_timed_by_index) or self._lacks_bytes()
        yield None

    def _lacks_bytes(self) -> bool:
        """Whether the file is smaller than its container says. FFmpeg reads such files quietly."""
        size, name = os.fstat(self._file.fileno()).st_size, self._container.format.name
        self._file.seek(0)
        head = self._file.read(256)
        if name == "avi":
            return size < 8 + int.from_bytes(head[4:8], "little") < 2**32
        if name == "asf" and (at := head.find(b"\xa1\xdc\xab\x8c") + 40) > 40:
            return size < int.from_bytes(head[at : at + 8], "little")
        if name == "gif":
            self._file.seek(-1, os.SEEK_END)
            return self._file.read(1) != b";"
        if name == "mpegts":
            return all(size % packet_bytes for packet_bytes in (188, 192, 204))
        if "matroska" in name and (at := head.find(b"\x18\x53\x80\x67") + 4) > 4:
            width = 9 - head[at].bit_length()  # The segment's size, which is all ones if unknown.
            unknown = 2 ** (7 * width) - 1
            stated = int.from_bytes(head[at : at + width]) & unknown
            return stated != unknown and size < at + width + stated
        return False

    def _square_size_px(self, frame: "av.VideoFrame") -> tuple[int, int]:
        aspect = float(self._stream.sample_aspect_ratio or 1)
        return round(frame.width * min(max(aspect, 0.25), 4)), frame.height

    def _unreadable(self, reason: str | None) -> GazekitError:
        return GazekitError(f"Cannot read {self.path}: {reason}. Check that a player shows it.")


def _steady_size_px(earlier_px: tuple[int, int] | None, own_px: tuple[int, int]) -> tuple[int, int]:
    """A call's resolution may change, and results keep their scale. No frame is ever stretched."""
    if earlier_px and math.isclose(
        earlier_px[0] * own_px[1], earlier_px[1] * own_px[0], rel_tol=0.02
    ):
        return earlier_px
    return own_px


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    if not path.is_file():
        raise GazekitError(f"{path} is not a file. Check its name.")
    try:
        file = path.open("rb")
    except OSError as error:
        raise GazekitError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        video = Video(file, path)
        try:
            yield video
        finally:
            video.close()


def is_video_name(name: str | Path) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


class FramePicker:
    """Single frames of one video, by number or by time. It is fastest when they come in order."""

    def __init__(self, path: Path) -> None:
        with open_video(path) as video:
            self._times_s = {frame.number: frame.time_s for frame in video}
        self._path, self._last_s = path, 1 / video.frames_a_second
        self._numbers = sorted(self._times_s, key=self._times_s.__getitem__)
        # Clips that were joined each start their clock again.
        self._is_ordered = all(a < b for a, b in itertools.pairwise(self._times_s.values()))
        self._frames: Iterator[VideoFrame] = iter(())
        self._frame: VideoFrame | None = None

    def number_at(self, time_s: float) -> int:
        """Of the frame that is shown at that time."""
        if not self._is_ordered:
            raise ValueError("its times repeat or run backwards, so name the frame by its number")
        key, numbers = self._times_s.__getitem__, self._numbers
        shown = bisect.bisect_right(numbers, time_s + TIME_TOLERANCE_S, key=key) - 1
        first_s, last_s = key(numbers[0]), key(numbers[-1]) + self._last_s
        if shown < 0 or time_s > last_s:
            raise ValueError(f"it runs from {first_s:.3f} to {last_s:.3f} s, not {time_s:g}")
        if shown + 1 < len(numbers) and numbers[shown + 1] > numbers[shown] + 1:
            gap_s = key(numbers[shown + 1]) - key(numbers[shown])
            steps = (time_s + TIME_TOLERANCE_S - key(numbers[shown])) / gap_s
            return numbers[shown] + int(steps * (numbers[shown + 1] - numbers[shown]))  # If lost.
        return numbers[shown]

    def image(self, number: int) -> Image:
        if number not in self._times_s:
            last = max(self._numbers)
            raise ValueError(
                f"its last frame is {last}" if number > last else f"its frame {number} is damaged"
            )
        if not self._is_ordered:
            if self._frame is None or self._frame.number >= number:
                self._frames = _frames_from(self._path, None)
            self._frame = next(frame for frame in self._frames if frame.number == number)
            return self._frame.image
        time_s = self._times_s[number]
        if self._frame and 0 <= time_s - self._frame.time_s < SEEK_FROM_S and self._reach(time_s):
            return self._frame.image
        # Seeking is inexact in some containers, so it starts further back until it finds the frame.
        for start_s in (time_s, time_s - SEEK_FROM_S, time_s - 10 * SEEK_FROM_S, None):
            self._frames, self._frame = _frames_from(self._path, start_s), None
            if frame := self._reach(time_s):
                return frame.image
        raise ValueError(f"its frame {number} cannot be found again")

    def _reach(self, time_s: float) -> VideoFrame | None:
        while self._frame is None or self._frame.time_s < time_s:
            self._frame = next(self._frames, None)
            if self._frame is None:
                return None
        return self._frame if self._frame.time_s == time_s else None


def _frames_from(path: Path, start_s: float | None) -> Iterator[VideoFrame]:
    """After a seek, only frames from a key frame on, whose times are in the file."""
    from av import FFmpegError

    with open_video(path) as video:
        if start_s is None:
            yield from video
            return
        try:
            video.seek(start_s)
            has_begun = False
            for frame in video:
                has_begun |= frame.decoded.key_frame
                if frame.decoded.pts is None:
                    return
                if has_begun:
                    yield frame
        except (FFmpegError, GazekitError):
            return


@functools.lru_cache(maxsize=8)
def _picker(path: Path, *version_and_owner: int) -> FramePicker:
    return FramePicker(path)


def frame_picker(path: Path) -> FramePicker:
    """Kept for each thread, since making one decodes the whole video."""
    status = path.stat()
    return _picker(path, status.st_size, status.st_mtime_ns, os.getpid(), threading.get_ident())
