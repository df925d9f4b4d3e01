"""The webcam page in Chromium, with a fake camera that shows a rendered person."""

import base64
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import cv2
import numpy as np
import pytest

from gazedata.synthetic import render
from gazedata.synthetic.scene import FACE_CENTER_MM, Avatar, Camera, Scene, rotation_from_angles
from support.browser import browser_program
from support.commands import PATIENCE_S, finish, start

DIAGONAL_IN, SCREEN_MM, FOV_DEG = 24, np.array([531.3, 298.9]), 50
FOCAL_PX = 320 / np.tan(np.radians(FOV_DEG / 2))
CAMERA = Camera((640, 480), (FOCAL_PX, FOCAL_PX), (319.5, 239.5))

FAKE_CAMERA = """
const canvas = Object.assign(document.createElement("canvas"), { width: 640, height: 480 });
const picture = new Image();
const dotPlace = () => document.querySelector("#stage:not([hidden]) #dot")?.style.cssText;
let shownFor;
window.show = async (address) => {
  picture.src = address;
  await picture.decode();
  shownFor = dotPlace();
};
navigator.mediaDevices.getUserMedia = async () => {
  if (sessionStorage.error) throw new DOMException("", sessionStorage.error);
  const pen = canvas.getContext("2d");
  // Rendering can take longer than eyes do, so the camera is dark until the person has caught up.
  const isReady = () => picture.src && [shownFor, undefined].includes(dotPlace());
  const draw = () => isReady() ? pen.drawImage(picture, 0, 0) : pen.fillRect(0, 0, 640, 480);
  setInterval(draw, 70);
  return canvas.captureStream();
};
"""
CENTER_OF = """(id) => {
  const box = document.getElementById(id).getBoundingClientRect();
  const [x, y] = [(box.left + box.right) / 2, (box.top + box.bottom) / 2];
  return box.width ? [x / innerWidth, y / innerHeight] : null;
}"""


@contextmanager
def chromium(*flags):
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_program(), args=flags)


@dataclass
class Served:
    process: object
    address: str

    def stop(self, interrupt=True):
        """Its output and its errors."""
        if interrupt:
            self.process.send_signal(signal.SIGINT)
        output, errors = finish(self.process)
        assert self.process.returncode == 0 and "Traceback" not in errors, errors
        return output, errors


@contextmanager
def serving(*arguments):
    process = start(*arguments)
    try:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield Served(process, address)
    finally:
        process.kill()


@dataclass
class Sitter:
    """A person at the page. A 1920 x 1080 screen is shown at that zoom and pixel ratio."""

    page: object
    person: Avatar = field(default_factory=lambda: Avatar.draw(3))
    camera_error_mm: tuple = (0, 0, 0)
    scenes: list = field(default_factory=list)
    """Each image that was shown has its number here in the grey levels of its top left corner."""

    @classmethod
    def at(cls, browser, address, zoom=1, ratio=1, **options):
        viewport = {"width": round(1920 / zoom / ratio), "height": round(1080 / zoom / ratio)}
        page = browser.new_page(viewport=viewport, device_scale_factor=zoom * ratio)
        page.set_default_timeout(1000 * PATIENCE_S)
        page.add_init_script(FAKE_CAMERA)
        page.goto(address)
        return cls(page, **options)

    def scene(self, at, **changes):
        rng = np.random.default_rng(len(self.scenes))
        # The camera is 8 mm above the middle of the screen, and its x runs to the user's left.
        x_mm, y_mm = SCREEN_MM * at * (-1, 1) + (SCREEN_MM[0] / 2, 8)
        target_mm, center_mm = (
            np.add((x_mm, y_mm, 0), self.camera_error_mm),
            rng.normal((0, 30, 580), 8),
        )
        head = rotation_from_angles(*rng.normal((-3, 0, 0), 3))
        position_mm = center_mm - head @ FACE_CENTER_MM
        return Scene(self.person, CAMERA, head, position_mm, center_mm, target_mm, 4, **changes)

    def look(self, at, **changes):
        self.scenes.append(self.scene(at, **changes))
        image = render(self.scenes[-1])
        image[:16, :16], image[:16, 16:32] = (
            16 * digit + 8 for digit in divmod(len(self.scenes) - 1, 16)
        )
        self.show(image)
        return image

    def scene_in(self, image):
        high, low = (int(image[4:12, x : x + 8].mean() // 16) for x in (4, 20))
        return self.scenes[16 * high + low]

    def show(self, image):
        jpeg = cv2.imencode(".jpg", image[..., ::-1])[1]
        self.page.evaluate(
            "(a) => show(a)", f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        )

    def place_of(self, element):
        return self.page.evaluate(CENTER_OF, element)

    def press(self):
        if self.page.is_visible("#diagonal"):
            self.page.fill("#diagonal", str(DIAGONAL_IN))
        self.page.click("#button")
        self.page.wait_for_selector("#dot")

    def follow(self, dots=None):
        """Look at each dot, until the page shows none, or one more than `dots`."""
        deadline_s, last, seen = time.monotonic() + 3 * PATIENCE_S, None, 0
        while at := self.place_of("dot"):
            assert time.monotonic() < deadline_s, self.page.inner_text("body")
            if last is None or not np.allclose(at, last, atol=0.002):
                if seen == dots:
                    return
                self.look(last := at)
                seen += 1
            self.page.wait_for_timeout(40)

    def sees(self, text):
        self.page.get_by_text(text).locator("visible=true").first.wait_for()
