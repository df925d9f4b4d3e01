"""This checkout beside another, such as a release's, on webcam frames of 640 x 480 px.

python tests/benchmarks/release.py OTHER_CHECKOUT TABLE --fov 60

TABLE is a table for `normalize custom`. It needs the onnx extra.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
from timing import command_cost, python_cost

from gazedata.images import read_photo
from gazedata.sources.label_table import read_label_table

PHOTOS, FRAMES = 400, 1500
_SMALL_MODEL = """
import sys, gazetrain
from pathlib import Path
from support.predictors import untrained_run
run = untrained_run(Path(sys.argv[1], "run"), "three-branch-small", 224, head_trunk="resnet18")
gazetrain.export(run, Path(sys.argv[1], "small.onnx"))
"""


def write_inputs(folder, table):
    paths = [table.parent / row.image for row in read_label_table(table, needs_camera_gaze=False)]
    (folder / "photos").mkdir()
    for number, path in enumerate(paths[:PHOTOS]):
        shutil.copy(path, folder / "photos" / f"{number}{path.suffix}")
    image = read_photo(paths[-1])
    with av.open(folder / "clip.mp4", "w") as video:
        stream = video.add_stream("libx264", 30, {"preset": "veryfast"}, width=640, height=480)
        for number in range(FRAMES):
            sway = cv2.getRotationMatrix2D((320, 300), 6 * np.sin(number / 20), 1)
            sway[0, 2] += 40 * np.sin(number / 33)
            frame = cv2.warpAffine(image, sway, (640, 480), borderMode=cv2.BORDER_REFLECT)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
    return len(paths), paths[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--fov", default=65)
    arguments = parser.parse_args()
    table, other = arguments.table.absolute(), arguments.other.absolute()
    with tempfile.TemporaryDirectory() as name:
        os.chdir(folder := Path(name))
        rows, photo = write_inputs(folder, table)
        (folder / "other").mkdir()
        for package, source in {"gazedata": None, "gazetrain": None, "gazekit_cli": "cli"}.items():
            (folder / "other" / package).symlink_to(other / (source or package))
        paths = {"other": f"{folder / 'other'}{os.pathsep}{other / 'tests'}", "this": ""}
        os.environ["PYTHONPATH"] = paths["other"]
        python_cost("-c", _SMALL_MODEL, folder)
        photos, short = min(rows, PHOTOS), FRAMES // 5
        for title, count, *words in [
            ("other", rows, "normalize", "custom", table, "a", "--fov", arguments.fov),
            ("this", rows, "normalize", "custom", table, "b", "--fov", arguments.fov),
            ("other", photos, "predict", "small.onnx", "photos"),
            ("this", photos, "predict", "small.onnx", "photos"),
            ("this", photos, "predict", "builtin", "photos"),
            ("other", short, "predict", "small.onnx", "clip.mp4", "--max-frames", short),
            ("this", short, "predict", "small.onnx", "clip.mp4", "--max-frames", short),
            ("this", FRAMES, "predict", "builtin", "clip.mp4"),
            *((side, 1, "predict", m, photo) for m in ("small.onnx", "run") for side in paths),
            ("this", 1, "predict", "builtin", photo),
        ]:
            os.environ["PYTHONPATH"] = paths[title]
            cost, command = command_cost(*words), " ".join(Path(str(w)).name for w in words[:3])
            print(
                f"{title:6}{command:40}{cost.wall_s:6.2f} s {1000 * cost.wall_s / count:7.1f} ms "
                f"each, {count / cost.wall_s:4.0f} a second, {cost.peak_mb:5.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
