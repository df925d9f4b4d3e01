"""`gazekit record`: webcam frames of a person who looks at dots, as a table for training."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gazedata.camera import Camera
from gazedata.common.errors import GazekitError, UsageError, counted, fold_name
from gazedata.common.files import lock_output_dir, write_atomically, write_numbered
from gazedata.common.serialization import dump_json
from gazedata.images import Image
from gazedata.screen import Screen

from ..inference.predictor import Predictor, load_predictor
from .server import serve
from .session import DotRun, Look, Point, Session, spread_dots

MARKER_NAME, TABLE_NAME = "recording.json", "labels.csv"
HEADER = b"image,subject,session,screen_x_mm,screen_y_mm,screen,camera"
DOTS, MAX_DOTS, FRAMES_PER_DOT = 40, 1000, 4
STILL_INTERVAL_S, MOVING_INTERVAL_S = 0.1, 0.25
_NAME = re.compile(r"[^\W_][\w' -]{0,39}")


@dataclass
class Recording:
    table: Path
    """Of everyone in the folder, for `normalize custom`."""
    own_table: Path
    """Of this person alone, for `calibrate`."""
    dots: int = 0
    frames: int = 0
    """Like `dots`, those that this call has added."""


@dataclass(frozen=True)
class _Marker:
    made_by: str = "gazekit record"


class _Taken(NamedTuple):
    jpeg: bytes
    dot_mm: Point
    camera: str
    """The text of its camera file, if the camera is known."""


def record(
    out: str | Path,
    subject: str,
    *,
    dots: int = DOTS,
    camera: str | Path | Camera | None = None,
    fov_deg: float | None = None,
    screen: str | Path | Screen | None = None,
    port: int = 0,
) -> Recording:
    """Serve a page that records one session into the folder `out`, and print its address.

    It returns after the last dot, or after Ctrl-C. Each finished dot is saved at once.
    Without `screen`, the page asks for the screen's diagonal and the camera's side.
    """
    folder, name = Path(out), fold_name(subject.strip())
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"The subject {subject[:50]!r} names a folder. Use up to 40 letters, digits, spaces, "
            "hyphens and apostrophes, and start with a letter or a digit."
        )
    if not 2 <= dots <= MAX_DOTS:
        raise UsageError(f"dots must be from 2 to {MAX_DOTS:,}, not {dots}.")
    predictor = load_predictor("builtin", camera=camera, fov_deg=fov_deg, screen=screen)
    recording = Recording(folder / TABLE_NAME, folder / name / TABLE_NAME)
    if not folder.exists():
        folder.mkdir(0o700, parents=True)  # It will hold people's faces.
    with lock_output_dir(folder, MARKER_NAME):
        for table in (recording.table, recording.own_table):
            _earlier_rows(table)
        write_atomically(folder / MARKER_NAME, dump_json(_Marker(), 1))
        knows_camera = camera is not None or fov_deg is not None
        serve(_Recorder(predictor, recording, dots, knows_camera), port)
    return recording


class _Recorder(Session[_Taken]):
    def __init__(
        self, predictor: Predictor, saved: Recording, dots: int, knows_camera: bool
    ) -> None:
        super().__init__(predictor)
        self._saved, self._dots, self._knows_camera = saved, dots, knows_camera
        self._person, self._done = saved.own_table.parent, 0
        earlier = (path.name for path in self._person.glob("*") if path.name.isdecimal())
        self._session = f"{max(map(int, earlier), default=0) + 1:03}"

    def texts(self) -> dict[str, Any]:
        is_moving = self._done >= self._dots // 2
        head = (
            "Keep looking at it while you slowly turn, nod and shift your head."
            if is_moving
            else "Keep your head comfortable, and still."
        )
        return {
            "title": f"Recording {self._person.name}",
            "introduction": (
                f"This stores {FRAMES_PER_DOT} camera pictures of you for each of {self._dots} "
                f"dots, with the dots' places and the name {self._person.name}, in "
                f"{self._person.parent.absolute()}. Nothing leaves this computer, and nothing is "
                "stored before you start."
            ),
            "instruction": "" if self.is_finished else f"Look at the middle of each dot. {head}",
            "button": f"Continue at dot {self._done + 1} of {self._dots}"
            if self._done
            else "Start",
        }

    def next_run(self) -> DotRun[_Taken]:
        """Half of the dots with a still head, and then half with a moving one."""
        count = self._dots - self._done if self._done else self._dots // 2
        interval_s = MOVING_INTERVAL_S if self._done else STILL_INTERVAL_S
        return DotRun(spread_dots(count, np.random.default_rng()), FRAMES_PER_DOT, interval_s)

    def collect(self, look: Look, dot_mm: Point, screen: Screen) -> _Taken:
        camera = _camera_file(self.predictor.camera(look.image), look.image)
        return _Taken(look.jpeg, dot_mm, camera if self._knows_camera else "")

    def finish_dot(self, taken: list[_Taken], screen: Screen) -> None:
        self._done += 1
        if taken:
            self._save(taken, screen)
        if self._done == self._dots // 2:
            self.message = "Halfway. Now the same with a moving head."
        elif self._done == self._dots:
            saved = counted(self._saved.frames, "picture")
            self.is_finished, self.message = (
                True,
                f"Done: {saved} are saved. You can close this tab.",
            )

    def _save(self, taken: list[_Taken], screen: Screen) -> None:
        """The images first, so that no row ever names a missing one."""
        saved, folder, name = self._saved, self._person.parent, self._person.name
        (self._person / self._session).mkdir(parents=True, exist_ok=True)
        screen_name = write_numbered(folder / "screen.toml", screen.to_toml()).name
        rows, own_rows = [], []
        for number, (jpeg, (x_mm, y_mm), camera) in enumerate(taken):
            image = f"{self._session}/{self._done:03}-{number}.jpg"
            write_atomically(self._person / image, jpeg)
            camera_name = camera and write_numbered(folder / "camera.json", camera).name
            labels = name, self._session, x_mm, y_mm
            rows.append([f"{name}/{image}", *labels, screen_name, camera_name])
            own_rows.append([image, *labels, f"../{screen_name}", camera and f"../{camera_name}"])
        for table, added in ((saved.table, rows), (saved.own_table, own_rows)):
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(added)
            write_atomically(table, _earlier_rows(table) + text.getvalue().encode())
        saved.dots, saved.frames = saved.dots + 1, saved.frames + len(taken)


def _earlier_rows(table: Path) -> bytes:
    """As they are, so that rows which the user has deleted or corrected stay so."""
    content = table.read_bytes() if table.exists() else HEADER
    header = content.removeprefix(b"\xef\xbb\xbf").split(b"\n", 1)[0].strip()
    if header != HEADER or content.decode(errors="replace").encode() != content:
        raise GazekitError(
            f"{table} has been saved with other columns, separators or encoding, so rows cannot be "
            f"added. Save it in UTF-8 with the header {HEADER.decode()}, or name another folder."
        )
    return content.rstrip(b"\r\n") + b"\n"


def _camera_file(camera: Camera, image: Image) -> str:
    distortion = np.zeros(5) if camera.distortion is None else camera.distortion
    fields = {
        "camera_matrix": camera.matrix.tolist(),
        "distortion_coefficients": distortion.tolist(),
        "distortion_model": "fisheye" if camera.fisheye else "pinhole",
        "image_width": image.shape[1],
        "image_height": image.shape[0],
    }
    return json.dumps(fields) + "\n"
