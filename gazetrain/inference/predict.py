"""Predicting on many inputs, with memory that does not grow with their length."""

import itertools
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import remove_partial_versions, require_apart
from gazedata.common.ownership import require_replaceable
from gazedata.common.signals import deferred_interrupts
from gazedata.images import Image, read_photo
from gazedata.progress import note, progress

from .drawing import DRAWING, MARK, draw, plan_drawings, video_writer, write_image
from .journal import Journal, ResumableTracker, job_digest, open_journal
from .media import InputSource, list_inputs, open_video
from .predictor import Predictor
from .results import RESULTS_FILE, FrameResult, check_suffix, write_results

MIN_FRACTION_OF_STATED_FRAMES = 0.9
Item = TypeVar("Item")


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
) -> Tally:
    """Predict on photos, folders, video files and camera indices.

    Results go to `out` (.jsonl or .csv), or else as JSON lines to standard output. `draw` is a
    folder or, for one input, a file. An input that fails is listed in the tally; the rest go on.
    A video ends after `max_frames`. Ctrl-C ends a camera's, and what it has seen is still written.
    With `out` and no camera, a call that was stopped resumes when it is made again.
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
        job = _Job(predictor, drawings, max_frames, signals, shows_progress, journal)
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


@dataclass(frozen=True)
class _Job:
    predictor: Predictor
    drawings: dict[InputSource, Path]
    max_frames: int | None
    signals: list[int]
    shows_progress: bool
    journal: Journal
    tally: Tally = field(default_factory=Tally)

    def results(self, media: list[InputSource]) -> Generator[FrameResult, None, None]:
        all_photos = not any(item.is_video for item in media)  # A video has its own bar.
        for item in self._metered(media, len(media) * all_photos, "photos"):
            try:
                if item.error:
                    raise GazekitError(item.error)
                yield from self._video(item) if item.is_video else self._photo(item)
            except GazekitError as error:
                message = str(error) if str(item) in str(error) else f"{item}: {error}"
                self.tally.failures.append(message)
                if len(media) > 1:
                    note(message)

    def _photo(self, item: InputSource) -> Iterator[FrameResult]:
        source, path = str(item), self.drawings.get(item)
        earlier = self.journal.recall(source, 0)
        if earlier and not path:
            yield self._counted(earlier.result)
            return
        image = read_photo(Path(source))
        result = earlier.result if earlier else FrameResult(source, 0, self.predictor(image))
        if not earlier:
            self.journal.add(result)
        yield self._counted(result)
        if path:
            write_image(path, self._drawn(image, result))
            self.tally.written.append(path)

    def _video(self, item: InputSource) -> Iterator[FrameResult]:
        """Finished frames are decoded again: seeking is inexact, and a drawing is one stream."""
        source, path = str(item), self.drawings.get(item)
        track = ResumableTracker(self.predictor.finder)
        with open_video(item) as video, ExitStack() as stack:
            write = stack.enter_context(video_writer(path, video.frames_a_second)) if path else None
            expected = min(video.stated_frames, self.max_frames or video.stated_frames)
            frames = self._metered(itertools.islice(video.frames, self.max_frames), expected)
            for number, image in enumerate(frames):
                if earlier := self.journal.recall(source, number):
                    result = earlier.result
                    track.load_state(earlier.tracker_state)
                else:
                    faces = self.predictor.from_landmarks(image, track(image))
                    result = FrameResult(source, number, faces)
                    self.journal.add(result, track.state())
                if write:
                    write(self._drawn(image, result))
                yield self._counted(result)
        self.tally.written += [path] if path else []
        if not self.signals and number + 1 < MIN_FRACTION_OF_STATED_FRAMES * expected:
            raise GazekitError(
                f"{item} ends after {number + 1:,} of its {video.stated_frames:,} frames, whose "
                "results are kept. It may be cut short: copy it again."
            )

    def _drawn(self, image: Image, result: FrameResult) -> Image:
        return draw(image, result.faces, self.predictor.backend.metadata.task)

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
