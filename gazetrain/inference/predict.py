"""Predicting on many inputs, with memory that does not grow with their length."""

import itertools
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import remove_partial_versions, require_apart
from gazedata.common.ownership import require_replaceable
from gazedata.common.signals import deferred_interrupts
from gazedata.common.workers import map_ahead, opencv_threads, thread_count
from gazedata.faces import Landmarks, Tracker
from gazedata.images import Image, is_small_photo, read_photo
from gazedata.progress import note, progress
from gazedata.video import USUAL_FRAMES_A_SECOND, VideoFrame, open_video

from .drawing import DRAWING, MARK, draw, plan_drawings, video_writer, write_image
from .journal import Journal, job_digest, open_journal
from .media import CameraFrame, InputSource, camera_frames, list_inputs
from .predictor import Predictor
from .results import RESULTS_FILE, FrameResult, check_suffix, write_results
from .smoothing import Smoother

Item = TypeVar("Item")
_Predicted = tuple[FrameResult, Image | None]
"""A photo's result, and its drawing if one is wanted."""


@dataclass
class Tally:
    frames: int = 0
    faces: int = 0
    frames_without_face: int = 0
    failures: list[str] = field(default_factory=list)
    """A message for each input that could not be used."""
    written: list[Path] = field(default_factory=list)
    """The drawings, and then the file of results."""


def predict(
    predictor: Predictor,
    inputs: Iterable[str | Path | int],
    *,
    out: str | Path | None = None,
    draw: str | Path | None = None,
    max_frames: int | None = None,
    smooth: bool | None = None,
) -> Tally:
    """Predict on photos, folders, video files and camera indices.

    Results go to `out` (.jsonl or .csv), or else as JSON lines to standard output. `draw` is a
    folder or, for one input, a file. An input that fails is listed in the tally; the rest go on.
    A video ends after `max_frames`. Ctrl-C ends a camera's, and what it has seen is still written.
    With `out` and no camera, a call that was stopped resumes when it is made again.
    `smooth` steadies a video's results. By default, that is done only for drawings and for a
    camera's printed results.
    """
    if max_frames is not None and max_frames < 1:
        raise UsageError(f"max_frames must be at least 1, not {max_frames}.")
    media = list_inputs(inputs)
    drawings = _plan(media, Path(draw)) if draw else {}
    media = [item for item in media if item in drawings or item.error or not draw]
    results_file = Path(out) if out else None
    _prepare_outputs(media, list(drawings.values()), results_file)

    with ExitStack() as stack:
        is_live = any(item.is_live for item in media)
        signals = stack.enter_context(deferred_interrupts()) if is_live else []
        journal = Journal()
        if results_file and not is_live:
            digest = job_digest(predictor, media, max_frames)
            journal = stack.enter_context(open_journal(results_file, digest))
            for path in [results_file, *(path for m, path in drawings.items() if m.is_video)]:
                remove_partial_versions(path)
        shows_progress = bool(out) or not sys.stdout.isatty()
        pool = stack.enter_context(opencv_threads())
        job = _Job(
            predictor, drawings, max_frames, smooth, not out, signals, shows_progress, journal, pool
        )
        results = stack.enter_context(closing(job.results(media)))
        if first := next(results, None):  # With nothing to say, an earlier file stays.
            _write(results_file, itertools.chain([first], results), predictor)
            job.tally.written += [results_file] if results_file else []
            journal.clear()
        signals.clear()  # That is how a camera's video ends, and no failure.
    return job.tally


def _prepare_outputs(
    media: list[InputSource], drawings: list[Path], results_file: Path | None
) -> None:
    kinds = [(path, DRAWING) for path in drawings]
    if results_file:
        check_suffix(results_file)
        kinds.append((results_file, RESULTS_FILE))
    inputs = (m.location for m in media if isinstance(m.location, Path) and not m.error)
    require_apart((path for path, _ in kinds), inputs)
    for path, kind in kinds:
        require_replaceable(path, kind)
    for folder in {path.parent for path, _ in kinds}:
        folder.mkdir(parents=True, exist_ok=True)


def _plan(media: list[InputSource], target: Path) -> dict[InputSource, Path]:
    """The folder to draw into may lie among the inputs: what was drawn there before is none."""
    readable = [item for item in media if not item.error]
    drawings = plan_drawings(readable, target) if readable else {}
    drawn = {path.resolve() for path in drawings.values() if path.stem.endswith(MARK)}
    kept = {m: path for m, path in drawings.items() if Path(str(m)).resolve() not in drawn}
    return kept or drawings


def _write(out: Path | None, results: Iterable[FrameResult], predictor: Predictor) -> None:
    if out:
        write_results(out, results, predictor.backend.output_names[1:])
        return
    for result in results:
        print(result.to_json(), flush=True)


class _Tracked(NamedTuple):
    image: Image
    result: FrameResult
    found: list[Landmarks]
    """The faces that `result` has yet to get."""
    tracker_state: list[Any] | None
    """None for a frame that the journal already has."""


@dataclass(frozen=True)
class _Job:
    predictor: Predictor
    drawings: dict[InputSource, Path]
    max_frames: int | None
    smooth: bool | None
    prints: bool
    signals: list[int]
    shows_progress: bool
    journal: Journal
    pool: Executor
    tally: Tally = field(default_factory=Tally)

    def results(self, media: list[InputSource]) -> Generator[FrameResult, None, None]:
        all_photos = not any(item.is_video for item in media)  # A video has its own bar.
        for item, results in self._metered(self._start(media), len(media) * all_photos, "photos"):
            try:
                yield from results
            except GazekitError as error:
                message = str(error) if str(item) in str(error) else f"{item}: {error}"
                self.tally.failures.append(message)
                if len(media) > 1:
                    note(message)

    def _start(
        self, media: list[InputSource]
    ) -> Iterator[tuple[InputSource, Iterator[FrameResult]]]:
        """Each input with its results. Work on a few small photos begins before their turn."""
        waiting: deque[tuple[InputSource, Iterator[FrameResult]]] = deque()
        for item in media:
            is_small = not (item.error or item.is_video) and is_small_photo(Path(str(item)))
            while len(waiting) > (self._depth if is_small else 0):
                yield waiting.popleft()
            if item.is_video and not item.error:
                yield item, self._video(item)
                continue
            earlier = self.journal.recall(str(item), 0)
            started = self.pool.submit(self._photo, item, earlier.result if earlier else None)
            waiting.append((item, self._await_photo(item, started, is_new=not earlier)))
            if not is_small:
                yield waiting.pop()
        yield from waiting

    @property
    def _depth(self) -> int:
        return 2 * thread_count()

    def _photo(self, item: InputSource, earlier: FrameResult | None) -> _Predicted:
        if item.error:
            raise GazekitError(item.error)
        if earlier and item not in self.drawings:
            return earlier, None
        image = read_photo(Path(str(item)))
        result = earlier or FrameResult(str(item), 0, self.predictor(image))
        return result, self._drawn(image, result) if item in self.drawings else None

    def _await_photo(
        self, item: InputSource, started: Future[_Predicted], is_new: bool
    ) -> Iterator[FrameResult]:
        result, drawing = started.result()
        if is_new:
            self.journal.add(result)
        yield self._counted(result)
        if drawing is not None:
            write_image(self.drawings[item], drawing)
            self.tally.written.append(self.drawings[item])

    def _video(self, item: InputSource) -> Iterator[FrameResult]:
        if isinstance(item.location, int):
            with closing(camera_frames(item.location)) as frames:
                yield from self._frames(item, frames, USUAL_FRAMES_A_SECOND)
            return
        with open_video(item.location) as video:
            count = round(video.duration_s * video.frames_a_second)
            metered = self._metered(video, min(count, self.max_frames or count))
            yield from self._frames(item, metered, video.frames_a_second)
        for what, numbers in {"left out": video.lost, "patched": video.blemished}.items():
            if numbers:
                note(f"{item}: damaged frames were {what}: {shortlist(map(str, numbers), 20)}.")
        if video.is_cut_short:
            raise GazekitError(
                f"{item} is cut short. The results of its frames are kept. Copy it again."
            )

    def _frames(
        self, item: InputSource, frames: Iterable[VideoFrame | CameraFrame], rate: float
    ) -> Iterator[FrameResult]:
        path, smoother = self.drawings.get(item), Smoother(self.predictor.screen)
        is_smooth = (item.is_live and self.prints) if self.smooth is None else self.smooth
        tracked = self._track(str(item), itertools.islice(frames, self.max_frames))
        # Tracking must go frame by frame, and the rest need not. A camera's results must not wait.
        finished = map_ahead(self.pool, self._finish, tracked, 0 if item.is_live else self._depth)
        with ExitStack() as stack:
            write = stack.enter_context(video_writer(path, rate)) if path else None
            for image, result, _, tracker_state in finished:
                if tracker_state:
                    self.journal.add(result, tracker_state)
                steady = result
                if is_smooth or (write and self.smooth is None):
                    steady = replace(result, faces=smoother(result.faces, result.time_s or 0))
                if write:
                    write(self._drawn(image, steady), result.time_s or 0)
                yield self._counted(steady if is_smooth else result)
                if self.signals:
                    break
        self.tally.written += [path] if path else []

    def _track(self, source: str, frames: Iterable[VideoFrame | CameraFrame]) -> Iterator[_Tracked]:
        """Finished frames are decoded again: the tracker knows people by their looks."""
        track = Tracker(self.predictor.finder)
        for frame in frames:
            seen = self.predictor.as_seen(image := frame.image)
            if earlier := self.journal.recall(source, frame.number):
                track.replay(seen, frame.time_s, earlier.tracker_state)
                yield _Tracked(image, earlier.result, [], None)
            else:
                result = FrameResult(source, frame.number, [], frame.time_s)
                yield _Tracked(image, result, track(seen, frame.time_s), track.state())

    def _finish(self, frame: _Tracked) -> _Tracked:
        if not frame.found:
            return frame
        faces = self.predictor.from_landmarks(self.predictor.as_seen(frame.image), frame.found)
        return frame._replace(result=replace(frame.result, faces=faces))

    def _drawn(self, image: Image, result: FrameResult) -> Image:
        return draw(
            image, result.faces, self.predictor.backend.metadata.task, self.predictor.mirrored
        )

    def _metered(self, items: Iterable[Item], total: int, unit: str = "frames") -> Iterator[Item]:
        """The items, up to a camera's Ctrl-C, with their progress if their number is known."""
        with ExitStack() as stack:
            is_shown = self.shows_progress and total > 0
            meter = stack.enter_context(progress("Predicting", total, unit)) if is_shown else None
            for item in items:
                yield item
                if self.signals:
                    return
                if meter:
                    meter.advance(1)

    def _counted(self, result: FrameResult) -> FrameResult:
        self.tally.frames += 1
        self.tally.faces += len(result.faces)
        self.tally.frames_without_face += not result.faces
        return result
