"""`gazekit live`: the camera with the gaze drawn, a calibration, and a cursor."""

import itertools
import math
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.files import write_numbered
from gazedata.common.ownership import require_replaceable
from gazedata.faces import locate
from gazedata.geometry import FloatArray, angle_between_deg
from gazedata.normalize import Labels, frame_faces, gaze_in_camera
from gazedata.progress import note
from gazedata.screen import Screen

from ..inference.calibration import CalibrationFrame, calibration_frame, fit_calibration
from ..inference.predictor import Prediction, Predictor
from ..inference.results import RESULTS_FILE, FrameResult, check_suffix, write_results
from .server import serve
from .session import MARGIN, CameraFrame, DotRun, Look, Point, Session

_FITTED = [
    *((x, y) for y in (MARGIN, 0.5, 1 - MARGIN) for x in (MARGIN, 0.5, 1 - MARGIN)),
    *((x, y) for y in (0.73, 0.27) for x in (0.27, 0.73)),
]
"""The usual 13 points: a grid of nine, and the middles of its cells."""
_CHECKED = [(0.15, 0.45), (0.85, 0.6), (0.45, 0.15), (0.6, 0.85), (0.4, 0.55)]
FITTED_DOTS, CHECKED_DOTS, FRAMES_PER_DOT, INTERVAL_S = len(_FITTED), len(_CHECKED), 4, 0.1
CALIBRATION_FILE = Path("calibration.json")
SOURCE = "camera"


@dataclass(frozen=True)
class LiveCalibration:
    """The errors are at the checked dots, of a fit to the others."""

    file: Path
    screen_file: Path
    error_before_deg: float
    error_after_deg: float
    error_before_cm: float
    error_after_cm: float

    def __str__(self) -> str:
        return (
            f"On other dots, the error is {self.error_after_deg:.1f} degrees "
            f"({self.error_after_cm:.1f} cm). Without calibration it is "
            f"{self.error_before_deg:.1f} ({self.error_before_cm:.1f} cm). Saved as {self.file}."
        )


class _Taken(NamedTuple):
    frame: CalibrationFrame
    labels: Labels
    """Of its normalized view."""


def live(
    predictor: Predictor,
    *,
    out: str | Path | None = None,
    save: str | Path = CALIBRATION_FILE,
    port: int = 0,
) -> LiveCalibration | None:
    """Serve the live page and print its address, until Ctrl-C. Returns the last calibration.

    `out` (.jsonl or .csv) gets the records of `predict`. A calibration is written to `save`, or to
    a numbered name beside it if that exists. No image is stored.
    """
    if predictor.backend.metadata.task != "gaze":
        raise UsageError("That model gives head pose, and the live page needs a gaze model.")
    predictor = replace(predictor, mirrored=False)  # A browser's frames never are.
    Path(save).parent.mkdir(parents=True, exist_ok=True)
    with _log(Path(out) if out else None, predictor) as log:
        serve(session := _Live(predictor, Path(save), log), port)
    return session.calibration


@contextmanager
def _log(path: Path | None, predictor: Predictor) -> Iterator[Callable[[FrameResult], None]]:
    if path is None:
        yield lambda result: None
        return
    check_suffix(path)
    require_replaceable(path, RESULTS_FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    waiting, outputs = queue.SimpleQueue[FrameResult | None](), predictor.backend.output_names[1:]

    def write() -> None:
        if first := waiting.get():  # With nothing to say, an earlier file stays.
            write_results(path, itertools.chain([first], iter(waiting.get, None)), outputs)
            note(f"Wrote {path}")

    def log(result: FrameResult) -> None:
        if writing.done():
            writing.result()
        waiting.put(result)

    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write)
        try:
            yield log
        finally:
            waiting.put(None)
        writing.result()


class _Live(Session[_Taken]):
    def __init__(
        self, predictor: Predictor, save: Path, log: Callable[[FrameResult], None]
    ) -> None:
        super().__init__(predictor)
        self._save, self._log, self._numbers = save, log, itertools.count()
        self._dots: list[list[_Taken]] = []
        self._screen = predictor.screen
        """That of the cursor: the one that was given, or else that of the last calibration."""
        self.calibration: LiveCalibration | None = None

    def texts(self) -> dict[str, Any]:
        count = FITTED_DOTS + CHECKED_DOTS
        button = "Calibrate again" if self.predictor.correction else "Calibrate"
        return {
            "title": f"Live gaze, from {self.predictor.backend.metadata.model}",
            "introduction": "No picture is stored, and nothing leaves this computer.",
            "instruction": f"To calibrate, look at the middle of each of {count} dots.",
            "button": f"Continue at dot {len(self._dots) + 1} of {count}" if self.run else button,
        }

    def watch(self, faces: list[Prediction], time_s: float) -> None:
        if screen := self._screen:
            faces = [
                face
                if face.gaze is None
                else replace(face, screen_px=screen.hit_px(face.origin_mm, face.gaze))
                for face in faces
            ]
        self._log(FrameResult(SOURCE, next(self._numbers), faces, time_s))

    def overlay(self, frame: CameraFrame, faces: list[Prediction]) -> dict[str, Any]:
        shown = super().overlay(frame, faces) | {"cursor": None, "has_cursor": bool(self._screen)}
        if len(faces) != 1 or (face := faces[0]).gaze is None:
            return shown
        reading = f"Pitch {face.pitch_deg:+z.0f}°, yaw {face.yaw_deg:+z.0f}°"
        reading += f", uncertainty {face.uncertainty_deg:.1f}°" if face.uncertainty_deg else ""
        if (screen := self._screen) and frame.screen_px and not self.is_running:
            at = screen.hit_mm(face.origin_mm, face.gaze) / (screen.width_mm, screen.height_mm)
            radius_mm = np.linalg.norm(face.origin_mm) * math.radians(face.uncertainty_deg or 1)
            if np.isfinite(at).all():
                shown["cursor"] = {
                    "at": at.clip(0, 1).tolist(),
                    "radius": radius_mm / screen.width_mm,
                }
        return shown | {"reading": reading}

    def next_run(self) -> DotRun[_Taken]:
        self._dots = []
        return DotRun(_FITTED + _CHECKED, FRAMES_PER_DOT, INTERVAL_S)

    def collect(self, look: Look, dot_mm: Point, screen: Screen) -> _Taken:
        face = locate(look.landmarks, self.predictor.camera(look.image))
        assert face is not None
        face = replace(face, gaze=screen.in_camera_mm(np.array(dot_mm)) - face.position_mm)
        (view,) = frame_faces([face], self.predictor.backend.metadata.framing)
        return _Taken(calibration_frame(self.predictor, look.image, face, dot_mm), view.labels)

    def finish_dot(self, taken: list[_Taken], screen: Screen) -> None:
        self._dots.append(taken)
        if len(self._dots) == FITTED_DOTS + CHECKED_DOTS:
            try:
                self._calibrate(screen)
                self.message = str(self.calibration)
            except GazekitError as error:
                self.message = f"The calibration was not saved. {error}"
            note(self.message)

    def _calibrate(self, screen: Screen) -> None:
        fitted, checked = self._dots[:FITTED_DOTS], self._dots[FITTED_DOTS:]
        if sum(map(bool, fitted)) < FITTED_DOTS // 2 or not any(checked):
            raise GazekitError("Your eyes could be read at too few dots. Add light, and try again.")
        frames = [taken.frame for dot in fitted for taken in dot]
        calibration = fit_calibration(frames, self.predictor.backend.metadata)
        errors = []
        for frame, labels in itertools.chain(*checked):
            corrected = calibration.correction(frame.predicted[None], frame.cues[None])[0]
            errors.append([self._errors(labels, g, screen) for g in (frame.predicted, corrected)])
        before_deg, after_deg, before_cm, after_cm = np.nanmean(errors, axis=0).T.ravel().tolist()
        self._screen = screen
        if not after_deg < before_deg:
            raise GazekitError(
                f"Its error on other dots is {after_deg:.1f} degrees, against {before_deg:.1f} "
                "without it."
            )
        frames = [taken.frame for dot in self._dots for taken in dot]  # Now with the checked ones.
        calibration = fit_calibration(frames, self.predictor.backend.metadata)
        file = write_numbered(self._save, calibration.to_json())
        screen_file = write_numbered(file.with_suffix(".screen.toml"), screen.to_toml())
        self.predictor = replace(self.predictor, correction=calibration.correction)
        self.calibration = LiveCalibration(
            file, screen_file, before_deg, after_deg, before_cm, after_cm
        )

    def _errors(self, labels: Labels, gaze: FloatArray, screen: Screen) -> tuple[float, float]:
        """In degrees, and in cm on the screen."""
        framing = self.predictor.backend.metadata.framing
        rays = np.array(
            [gaze_in_camera(each, framing) for each in (labels, replace(labels, gaze=gaze))]
        )
        assert labels.face_center_mm is not None
        true_mm, seen_mm = screen.hit_mm(labels.face_center_mm, rays)
        return float(angle_between_deg(*rays)), float(np.linalg.norm(seen_mm - true_mm)) / 10
