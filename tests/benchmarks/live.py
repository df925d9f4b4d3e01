"""`gazekit live` at 720p in Chromium, whose fake camera plays a rendered person at 30 frames/s."""

import re
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.predictors import moving_face
from support.webcam import chromium, serving


def main():
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "camera.y4m").open("wb") as file:
            file.write(b"YUV4MPEG2 W1280 H720 F30:1 Ip A1:1 C420jpeg\n")
            for image in moving_face(90):
                file.write(b"FRAME\n" + cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420).tobytes())
        fakes = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        fakes.append(f"--use-file-for-fake-video-capture={file.name}")
        with serving("live") as served, chromium(*fakes) as browser:
            (page := browser.new_page()).goto(served.address)
            page.get_by_text("uncertainty").wait_for()
            readings = []
            for _ in range(15):
                page.wait_for_timeout(1000)
                readings.append(list(map(int, re.findall(r"\d+", page.inner_text("#rate")))))
            served.stop()
    rate, delay_ms = np.mean(readings[3:], axis=0)
    print(f"{rate:.1f} frames a second, and {delay_ms:.0f} ms from a frame to its result")


if __name__ == "__main__":
    main()
