"""Outputs replace only their own kind, and a stopped `predict` resumes."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

import gazetrain
from gazedata.images import read_photo
from gazetrain.inference import predict as predicting
from gazetrain.inference.predictor import Predictor
from support.commands import finish, run, start, wait_for
from support.predictors import write_video

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX names, links and signals")


@pytest.fixture
def predict(finder, gaze_run, astronaut, tmp_path, monkeypatch):
    """The command, in a folder that holds `a.jpg`."""
    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(astronaut).save("a.jpg")
    return lambda *words, status=0: run("predict", gaze_run.folder, *words, status=status)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def sources(result):
    return [json.loads(line)["source"] for line in result.stdout.splitlines()]


def test_a_users_file_is_never_replaced(predict, gaze_run, frames):
    shutil.copy("a.jpg", "mine.jpg")
    shutil.copy("a.jpg", "a.jpg-drawn.jpg")
    shutil.copy(gaze_run.folder / "run.json", "run.json")
    for name in ("other.safetensors", "other.onnx"):
        shutil.copy(gaze_run.folder / "model.safetensors", name)
    for name in ("clip.mp4", "holiday.mp4"):
        write_video(name, frames[:1])
    Path("labels.csv").write_text("image,pitch_deg,yaw_deg\na.jpg,1,2\n")
    Path("labels.jsonl").write_text('{"source": "a.jpg", "frame": 0, "label": 3}\n')
    predict("a.jpg", "--out", "noted.csv")
    Path("noted.csv").write_text(Path("noted.csv").read_text().replace("\n", ",note\n"))
    before = files()
    for command, *words in [
        ("predict", "a.jpg", "--draw", "mine.jpg"),
        ("predict", "a.jpg", "--draw", "."),
        ("predict", "clip.mp4", "--draw", "holiday.mp4"),
        ("predict", "a.jpg", "--out", "labels.csv"),
        ("predict", "a.jpg", "--out", "labels.jsonl"),
        ("predict", "a.jpg", "--out", "noted.csv"),
        ("calibrate", "labels.csv", "--out", "other.safetensors"),
        ("calibrate", "labels.csv", "--out", "run.json"),
        ("export", "other.onnx"),
    ]:
        assert "is not replaced" in run(command, gaze_run.folder, *words, status=2).stderr
    assert files() == before


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif"])
def test_a_drawing_is_readable_and_replaced_until_the_user_edits_it(predict, suffix):
    path = Path("drawn").with_suffix(suffix)
    for _ in range(2):
        assert f"Wrote {path}" in predict("a.jpg", "--draw", path).stderr
    assert read_photo(path).shape == (512, 512, 3)
    with PIL.Image.open(path) as image:
        edited = image.rotate(90)
    edited.save(path)
    predict("a.jpg", "--draw", path, status=2)


def test_the_same_command_replaces_its_own_files(predict, gaze_run, frames):
    write_video("clip.mp4", frames[:2])
    Path("labels.csv").write_text("image,pitch_deg,yaw_deg\na.jpg,1,2\n")
    for _ in range(2):
        predict("clip.mp4", "--out", "r.csv", "--draw", "drawn.mp4")
        predict("clip.mp4", "--out", "r.jsonl", "--draw", "drawn.avi")
        run("calibrate", gaze_run.folder, "labels.csv")


def test_only_written_files_are_announced(predict):
    cv2.imwrite("wide.png", np.zeros((8, 16_400, 3), np.uint8))  # WebP ends at 16,383.
    errors = predict("wide.png", "--draw", "d.webp", "--out", "r.csv", status=1).stderr
    assert "Wrote r.csv" in errors and "Wrote d.webp" not in errors
    assert "Wrote 1 drawing to d." in predict("a.jpg", "b.jpg", "--draw", "d", status=1).stderr


@pytest.fixture
def predictions(monkeypatch):
    """Counts the frames that are predicted, and presses Ctrl-C at frame `stop_at`."""
    honest = Predictor.from_landmarks

    def counted(*arguments):
        if counted.count == counted.stop_at:
            counted.stop_at = None
            raise KeyboardInterrupt
        counted.count += 1
        return honest(*arguments)

    counted.count, counted.stop_at = 0, None
    monkeypatch.setattr(Predictor, "from_landmarks", counted)
    monkeypatch.setattr(predicting._Job, "_depth", 0)  # Or frames that were begun would count.
    return counted


def test_a_stopped_job_resumes_to_the_same_bytes(predict, frames, astronaut, predictions):
    """A small face enters at frame 2, so when it is found depends on the tracker's state."""
    Path("in").mkdir()
    small = [cv2.resize(frame, (640, 360)) for frame in frames]
    for frame in small[2:]:
        frame[:200, :200] = cv2.resize(astronaut[:300, 80:380], (200, 200))
    write_video("in/b.avi", small, "MJPG")
    for name in ("a.jpg", "c.jpg", "d.jpg"):
        shutil.copy("a.jpg", f"in/{name}")
    Path("in/a0.jpg").write_text("damaged")

    def job(folder, status=1):
        return predict("in", "--out", f"{folder}/r.jsonl", "--draw", folder, status=status)

    whole = job("whole").stderr
    predictions.count = 0
    for predictions.stop_at in (1, 4, 7, 14):
        assert "again to finish" in job("resumed", status=130).stderr
        assert not Path("resumed/r.jsonl").exists()
    errors = job("resumed").stderr
    assert predictions.count == 15
    assert "Resuming" in errors and "Frames: 15," in errors and "Frames: 15," in whole
    written = [{p.name: p.read_bytes() for p in Path(f).iterdir()} for f in ("whole", "resumed")]
    assert written[0] == written[1]


@pytest.mark.parametrize("change", ["nothing", "a mistyped call", "a photo", "a setting"])
def test_only_a_changed_job_starts_over(predict, predictions, astronaut, change):
    shutil.copy("a.jpg", "b.jpg")
    words = ["a.jpg", "b.jpg", "--out", "r.csv"]
    predictions.stop_at = 1
    predict(*words, status=130)
    if change == "a mistyped call":
        predict("z.jpg", "--out", "r.csv", status=1)
    if change == "a photo":
        PIL.Image.fromarray(astronaut[:, ::-1]).save("a.jpg")
    words += ["--fov", 50] * (change == "a setting")
    predict(*words)
    assert predictions.count == (3 if change in ("a photo", "a setting") else 2)
    resumed = Path("r.csv").read_bytes()
    predict(*words)
    assert Path("r.csv").read_bytes() == resumed


def test_without_out_no_resuming_is_promised(predict, predictions):
    predictions.stop_at = 0
    assert "again to start over" in predict("a.jpg", status=130).stderr


@posix
def test_a_killed_job_resumes_past_a_torn_line(predict, gaze_run, frames, predictions):
    write_video("clip.avi", [cv2.resize(frame, (480, 270)) for frame in frames] * 8, "MJPG")
    process = start("predict", gaze_run.folder, "clip.avi", "--out", "r.csv")
    journal = Path(".r.csv.gazekit-resume/.frames.jsonl")
    wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 3, process)
    process.kill()
    finish(process)
    journal.write_bytes(journal.read_bytes()[:-9])
    kept = journal.read_bytes().count(b"\n") - 1
    predict("clip.avi", "--out", "r.csv")
    assert predictions.count == 96 - kept < 96
    assert not list(Path().glob(".*"))
    gazetrain.predict(gazetrain.load_predictor(gaze_run.folder), ["clip.avi"], out="whole.csv")
    assert Path("r.csv").read_bytes() == Path("whole.csv").read_bytes()


@posix
def test_control_characters_reach_neither_the_terminal_nor_a_cell(predict, gaze_run):
    Path("in").mkdir()
    shutil.copy("a.jpg", "in/a\r=1\n\x9b.jpg")
    Path("in/\x1b[2J\nError\u202e.jpg").write_text("damaged")
    errors = predict("in", "--out", "r\a.csv", status=1).stderr
    assert r"in/\x1b[2J\nError\u202e.jpg" in errors and r"Wrote r\x07.csv" in errors
    assert errors.replace("\n", "").isprintable()
    with Path("r\a.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["source", r"in/a\r=1\n\x9b.jpg"]
    Path("labels.csv").write_text("image,pitch_deg,yaw_deg\na.jpg,1,2\n")
    output = run("calibrate", gaze_run.folder, "labels.csv", "--out", "\x1b]0;c\a.json").stdout
    assert r"Wrote \x1b]0;c\x07.json" in output and output.replace("\n", "").isprintable()
    assert r"(\x1b)" in run("models", "\x1b", status=2).stderr


@posix
def test_linked_folders_are_read_once_and_unreadable_ones_are_named(predict, monkeypatch):
    for folder in ("in/real", "in/locked", "elsewhere"):
        Path(folder).mkdir(parents=True)
        shutil.copy("a.jpg", folder)
    links = {"alias": "real", "far": "../elsewhere", "real/loop": "..", "up": ".."}
    for name, target in (links | {"unplugged": "../gone", "self": "self"}).items():
        Path("in", name).symlink_to(target)
    honest = os.scandir

    def scandir(path):  # Permissions do not bind root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return honest(path)

    monkeypatch.setattr(os, "scandir", scandir)
    result = predict("in", "--draw", "drawn", status=1)
    assert sources(result) == ["in/far/a.jpg", "in/real/a.jpg"]
    assert "in/locked: Permission denied" in result.stderr
    assert "Cannot read in/unplugged" in result.stderr and "3 inputs failed" in result.stderr
