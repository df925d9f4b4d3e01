"""What recording and live tracking share: seating the person, the screen, and a run of dots.

The page only shows the state that it gets back for each frame. Places on the screen are fractions
of its sides, so that neither the browser's zoom nor the pixel ratio can change them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from gazedata.faces import Landmarks, Tracker
from gazedata.images import Image, decode_jpeg, jpeg_size_px
from gazedata.screen import Screen

from ..inference.drawing import gaze_arrows_px
from ..inference.predictor import Prediction, Predictor
from ..inference.smoothing import Smoother

T = TypeVar("T")
Point = tuple[float, float]

MAX_FRAME_PIXELS = 3840 * 2160
MM_PER_INCH, BEZEL_MM = 25.4, 8.0
MIN_DIAGONAL_IN, MAX_DIAGONAL_IN = 4, 150
SETTLE_S, AFTER_BLINK_S, GIVE_UP_S = 0.8, 0.25, 6.0
"""Eyes reach a new dot within 0.4 s, and a webcam's frames may be 0.3 s old."""
MARGIN = 0.04
NEAR_MM, FAR_MM, DARK, BRIGHT = 330, 900, 50, 240


@dataclass(frozen=True)
class Setup:
    """The user's answers, sent with each press of the button."""

    diagonal_in: float | None
    camera_side: Literal["top", "bottom", "left", "right"]

    def screen(self, size_px: tuple[int, int]) -> Screen:
        """With the camera in the middle of that side, just outside the picture."""
        mm_per_px = (self.diagonal_in or 0) * MM_PER_INCH / math.hypot(*size_px)
        width, height = (round(side * mm_per_px, 1) for side in size_px)
        x, y = {  # The camera's x runs to the user's left.
            "top": (width / 2, BEZEL_MM),
            "bottom": (width / 2, -height - BEZEL_MM),
            "left": (-BEZEL_MM, -height / 2),
            "right": (width + BEZEL_MM, -height / 2),
        }[self.camera_side]
        return Screen(width, height, *size_px, (round(x, 2), round(y, 2), 0.0))


@dataclass(frozen=True)
class CameraFrame:
    jpeg: bytes
    time_s: float
    """When it was taken, on the browser's clock."""
    screen_px: tuple[int, int] | None
    """None unless the page is visible and fills the screen."""
    dot: int | None
    dot_age_s: float
    """The dot that was on the screen then, and for how long it had been."""

    def decode(self) -> Image:
        if math.prod(jpeg_size_px(self.jpeg)) > MAX_FRAME_PIXELS:
            raise ValueError(f"a frame is above the limit of {MAX_FRAME_PIXELS:,} pixels")
        sides_px = self.screen_px or (1000, 1000)
        is_screen = min(sides_px) >= 100 and max(sides_px) <= min(20_000, 6 * min(sides_px))
        if not (is_screen and math.isfinite(self.time_s + self.dot_age_s)):
            raise ValueError("a frame has an impossible time or screen")
        return decode_jpeg(self.jpeg)


class Look(NamedTuple):
    """A frame in which one person looks at the dot."""

    jpeg: bytes
    image: Image
    landmarks: Landmarks


def spread_dots(count: int, rng: np.random.Generator) -> list[Point]:
    """In random order. They cover the screen evenly and, from nine on, include its corners."""
    corners = [(0, 0), (1, 0), (0, 1), (1, 1)] * (count >= 9)
    # The R2 sequence is even for any count.
    inner = (rng.random(2) + np.arange(count - len(corners))[:, None] * [0.7548777, 0.5698403]) % 1
    dots = MARGIN + (1 - 2 * MARGIN) * rng.permutation([*corners, *inner])
    return [(x, y) for x, y in dots.round(4).tolist()]


@dataclass
class DotRun(Generic[T]):
    """Dots to look at in turn, and something of a few frames at each."""

    dots: Sequence[Point]
    frames_per_dot: int
    interval_s: float
    """Between a dot's frames."""
    number: int = 0
    taken: list[T] = field(default_factory=list)
    not_before_s: float = -math.inf

    @property
    def is_finished(self) -> bool:
        return self.number == len(self.dots)

    def take(self, item: T, time_s: float) -> None:
        self.taken.append(item)
        self.not_before_s = time_s + self.interval_s

    def advance(self) -> list[T]:
        taken, self.taken, self.number = self.taken, [], self.number + 1
        return taken


class Session(ABC, Generic[T]):
    """Each method that the server calls gives the page's new state."""

    is_finished = False

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.setup = predictor, Setup(None, "top")
        self.run: DotRun[T] | None = None
        self.is_running = False
        """Whether the dots are on the screen."""
        self.message = ""
        self._shown_dot = 0
        """It changes whenever a dot appears, so no frame from before then can count."""
        self._tracker, self._smoother = Tracker(predictor.finder), Smoother()
        self._began_s: float | None = None
        self._unreadable_s = self._last_s = 0.0

    @abstractmethod
    def texts(self) -> dict[str, Any]:
        """The page's title, introduction and button."""

    @abstractmethod
    def next_run(self) -> DotRun[T]: ...

    @abstractmethod
    def collect(self, look: Look, dot_mm: Point, screen: Screen) -> T:
        """What to keep of a frame."""

    @abstractmethod
    def finish_dot(self, taken: list[T], screen: Screen) -> None: ...

    def watch(self, faces: list[Prediction], time_s: float) -> None:
        """Each frame's raw predictions."""

    def greet(self) -> dict[str, Any]:
        if self.run:
            self._pause("The page was loaded again. No finished dot is lost.")
        return self._state() | {"setup": None if self.predictor.screen else vars(self.setup)}

    def start(self, setup: Setup) -> dict[str, Any]:
        is_possible = MIN_DIAGONAL_IN <= (setup.diagonal_in or 0) <= MAX_DIAGONAL_IN
        if not (is_possible or self.predictor.screen):
            self.message = (
                f"Give the diagonal in inches, from {MIN_DIAGONAL_IN} to {MAX_DIAGONAL_IN}."
            )
        elif not self.is_finished:
            self.setup, self.run, self.is_running = setup, self.run or self.next_run(), True
            self.message, self._shown_dot = "", self._shown_dot + 1
        return self._state()

    def see(self, frame: CameraFrame, image: Image) -> dict[str, Any]:
        self._began_s = frame.time_s if self._began_s is None else self._began_s
        time_s = frame.time_s - self._began_s
        step_s, self._last_s = min(time_s - self._last_s, 0.5), time_s
        found = self._tracker(image, time_s)
        faces = self.predictor.from_landmarks(image, found)
        self.watch(faces, time_s)
        problem = _problem(faces)
        if self.run and self.is_running:
            if frame.screen_px is None and frame.dot is not None:
                self._pause("Paused, as the page has left full screen. No finished dot is lost.")
            elif frame.screen_px and frame.dot == self._shown_dot:
                self._unreadable_s += step_s * (len(faces) == 1 and bool(problem))
                look = None if problem else Look(frame.jpeg, image, found[0])
                self._follow_dot(self.run, frame, look, self.screen(frame.screen_px))
        steady = self._smoother(faces, time_s)
        return (
            self._state()
            | self.overlay(frame, steady)
            | {
                "problem": problem,
                "advice": problem or _advice(image, faces[0]),
                "time_s": frame.time_s,
            }
        )

    def overlay(self, frame: CameraFrame, faces: list[Prediction]) -> dict[str, Any]:
        return {"faces": list(map(_drawing, faces))}

    def screen(self, size_px: tuple[int, int]) -> Screen:
        return self.predictor.screen or self.setup.screen(size_px)

    def _follow_dot(
        self, run: DotRun[T], frame: CameraFrame, look: Look | None, screen: Screen
    ) -> None:
        if look is None:
            run.not_before_s = frame.time_s + AFTER_BLINK_S
        elif frame.dot_age_s >= SETTLE_S and frame.time_s >= run.not_before_s:
            x, y = run.dots[run.number]
            dot_mm = round(x * screen.width_mm, 2), round(y * screen.height_mm, 2)
            run.take(self.collect(look, dot_mm, screen), frame.time_s)
        # Some people's eyes cannot be read at the lowest dots.
        if len(run.taken) == run.frames_per_dot or self._unreadable_s > GIVE_UP_S:
            self._shown_dot, self._unreadable_s = self._shown_dot + 1, 0
            self.finish_dot(run.advance(), screen)
            if run.is_finished:
                self.run, self.is_running = None, False

    def _pause(self, message: str) -> None:
        self.is_running, self.message = False, message

    def _state(self) -> dict[str, Any]:
        dot = None
        if self.run and self.is_running:
            dot = {"id": self._shown_dot, "at": self.run.dots[self.run.number]}
        return self.texts() | {"dot": dot, "message": self.message, "finished": self.is_finished}


def _problem(faces: Sequence[Prediction]) -> str:
    """Why this frame cannot be used, if it cannot."""
    if not faces:
        return "No face is in view. Sit in front of the camera."
    if len(faces) > 1:
        return "More than one face is in view. Only one may be, also in pictures on the wall."
    return "" if faces[0].eyes == "open" else f"Your eyes are {faces[0].eyes}."


def _advice(image: Image, face: Prediction) -> str:
    left, top, right, bottom = face.box_px.clip(min=0).astype(int)
    pixels, distance_mm = image[top:bottom:4, left:right:4], np.linalg.norm(face.origin_mm)
    level = pixels.max(2).mean() if pixels.size else 0
    advice = {
        "Move to the middle of the picture.": (face.box_px[:2] < 0).any()
        or (face.box_px[2:] > image.shape[1::-1]).any(),
        "Move further from the camera.": distance_mm < NEAR_MM,
        "Move closer to the camera.": distance_mm > FAR_MM,
        "Your face is dark. Add light in front of you.": level < DARK,
        "Your face is very bright. Dim the light.": level > BRIGHT,
    }
    return next((text for text, applies in advice.items() if applies), "")


def _drawing(face: Prediction) -> dict[str, Any]:
    """In the frame's pixels. The uncertainty is a circle at each arrow's tip."""
    return {
        "box": face.box_px.tolist(),
        "arrows": gaze_arrows_px(face).tolist(),
        "radius": face.side_px * math.sin(math.radians(face.uncertainty_deg or 0)),
    }
