"""`gazekit predict`: its inputs, its outputs and its refusals."""

import csv
import json
import os
import signal
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

import gazetrain
from gazedata import UsageError
from gazetrain.inference import media
from gazetrain.inference.drawing import YELLOW, draw
from gazetrain.inference.predictor import Predictor
from support.commands import run
from support.predictors import Stub, untrained_run, write_video


@pytest.fixture
def predict(finder, gaze_run, astronaut, tmp_path, monkeypatch):
    """The command, in a folder that holds `a.jpg`."""
    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(astronaut).save("a.jpg")
    return lambda *words, status=0: run("predict", gaze_run.folder, *words, status=status)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def frame_count(path):
    capture = cv2.VideoCapture(str(path))
    return sum(1 for _ in iter(capture.grab, False))


def test_three_lines_of_python_give_what_the_command_prints(predict, gaze_run):
    predictor = gazetrain.load_predictor(gaze_run.folder)
    (face,) = predictor("a.jpg")

    (line,) = lines(predict("a.jpg").stdout)
    assert (line["source"], line["frame"]) == ("a.jpg", 0)
    (printed,) = line["faces"]
    for name in ("box_px", "gaze", "pitch_deg", "yaw_deg", "origin_mm", "head_rotation"):
        assert np.allclose(printed[name], getattr(face, name), atol=0.05)
    x, y, z = printed["gaze"]
    assert printed["pitch_deg"] == pytest.approx(np.degrees(np.arcsin(-y)), abs=0.001)
    assert printed["yaw_deg"] == pytest.approx(np.degrees(np.arctan2(-x, -z)), abs=0.001)
    with pytest.raises(UsageError, match="uint8 RGB"):
        predictor(np.zeros((8, 8, 3)))


def test_a_head_pose_run_gives_head_pose(predict, tmp_path):
    untrained_run(tmp_path / "head", "head-pose", 32, trunk="resnet18")
    (face,) = lines(run("predict", "head", "a.jpg", "--draw", "b.png").stdout)[0]["faces"]
    assert face["gaze"] is face["pitch_deg"] is None
    assert np.linalg.det(face["head_rotation"]) == pytest.approx(1, abs=1e-4)
    assert "head pose" in run("predict", "head", "a.jpg", "--calibration", "c", status=2).stderr


def test_every_kind_of_picture_shows_the_same_face(finder, astronaut, tmp_path):
    photo, tags = PIL.Image.fromarray(astronaut[:400]), PIL.Image.Exif()
    tags[0x0112] = 6  # To be turned clockwise.
    photo.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=tags)
    photo.convert("RGBA").save(tmp_path / "alpha.png")
    photo.convert("L").save(tmp_path / "grey.jpg")
    photo.convert("CMYK").save(tmp_path / "print.jpg")
    photo.convert("P").save(tmp_path / "palette.png")
    photo.save(tmp_path / "größe 顔.webp")
    cv2.imwrite(str(tmp_path / "deep.png"), astronaut[:400, :, 1].astype(np.uint16) * 257)
    predictor = Predictor(stub := Stub(), finder)
    (expected,), crop = predictor(astronaut[:400]), stub.images
    for path in tmp_path.iterdir():
        (face,) = predictor(path)
        assert np.abs(face.landmarks_px - expected.landmarks_px).max() < 2, path
    predictor(tmp_path / "alpha.png")
    assert np.array_equal(stub.images, crop)


def test_48_megapixels(finder, astronaut, tmp_path):
    huge = np.zeros((6000, 8000, 3), np.uint8)
    huge[1000:3048, 5000:7048] = cv2.resize(astronaut[..., ::-1], None, fx=4, fy=4)
    cv2.imwrite(str(tmp_path / "huge.jpg"), huge)
    predictor = Predictor(Stub(), finder)
    (large,), (small,) = predictor(tmp_path / "huge.jpg"), predictor(astronaut)
    assert np.abs((large.landmarks_px - (5000, 1000)) / 4 - small.landmarks_px).max() < 2


def test_bad_files_are_named_and_the_rest_go_on(predict):
    whole, png = (
        Path("a.jpg").read_bytes(),
        cv2.imencode(".png", np.zeros((9, 9), "u1"))[1].tobytes(),
    )
    header = png[12:16] + struct.pack(">II", 9000, 9000) + png[24:29]
    bad = {
        "cut.jpg": whole[: len(whole) // 2],
        "empty.png": b"",
        "text.mp4": b"no video",
        "vast.png": png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    }
    for name, content in (bad | {"nobody.png": png, "z.JPG": whole, "._z.jpg": b""}).items():
        Path(name).write_bytes(content)
    result = predict(".", "missing.jpg", status=1)
    found = {line["source"]: len(line["faces"]) for line in lines(result.stdout)}
    assert found == {"a.jpg": 1, "nobody.png": 0, "z.JPG": 1}
    assert all(result.stderr.count(name) == 1 for name in [*bad, "missing.jpg"])
    assert "64,000,000 pixels" in result.stderr and "5 inputs failed" in result.stderr


def test_csv_has_a_row_a_face_and_text_stays_text(predict, astronaut):
    PIL.Image.fromarray(np.hstack([astronaut, astronaut])).save("=1+1.png")
    PIL.Image.new("RGB", (64, 64)).save("nobody.png")
    two, _ = lines(predict("=1+1.png", "nobody.png").stdout)
    assert predict("=1+1.png", "nobody.png", "--out", "new/r.csv").stdout == ""
    rows = list(csv.DictReader(Path("new/r.csv").read_text().splitlines()))
    assert [(row["source"], row["face"]) for row in rows] == [
        ("'=1+1.png", "0"),
        ("'=1+1.png", "1"),
        ("nobody.png", ""),
    ]
    for row, face in zip(rows, two["faces"], strict=False):
        assert [float(row[f"gaze_{axis}"]) for axis in "xyz"] == face["gaze"]
        assert float(row["box_top_px"]) == face["box_px"][1]
        assert float(row["yaw_deg"]) == face["yaw_deg"]


def test_a_video_gives_a_line_and_a_drawing_for_each_frame(predict, frames):
    write_video("clip.mp4", [*frames[:5], 0 * frames[0], *frames[5:]])
    predict("clip.mp4", "--out", "r.jsonl", "--draw", "drawn.mp4")
    found = lines(Path("r.jsonl").read_text())
    assert [line["frame"] for line in found] == list(range(13))
    assert [len(line["faces"]) for line in found] == [1] * 5 + [0] + [1] * 7
    assert frame_count("drawn.mp4") == 13
    assert len(lines(predict("clip.mp4", "--max-frames", 3).stdout)) == 3
    assert not list(Path().glob(".*"))


def test_a_phones_video_is_turned_upright(predict, frames):
    (expected,) = lines(predict(write_video("upright.mp4", frames[:1])).stdout)
    path = write_video(Path("phone.mp4"), [np.rot90(frames[0])])
    content = bytearray(path.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(content)
    (found,) = lines(predict(path).stdout)
    assert found["faces"][0]["box_px"] == pytest.approx(expected["faces"][0]["box_px"], abs=3)


def test_a_video_that_is_cut_short_is_reported(predict, frames):
    path = write_video(Path("clip.avi"), frames, "MJPG")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "is cut short" in predict(path, "--out", "r.jsonl", status=1).stderr
    assert 4 < len(lines(Path("r.jsonl").read_text())) < 8


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_videos_name_may_be_odd(predict, frames):
    for name in ("10:00 %d é.mp4", os.fsdecode(b"caf\xe9.mp4")):
        write_video(Path("clip.mp4"), frames[:2]).rename(name)
    sources = [line["source"] for line in lines(predict(".", "--draw", "drawn").stdout)]
    assert sources == ["10:00 %d é.mp4"] * 2 + ["a.jpg"] + [os.fsdecode(b"caf\xe9.mp4")] * 2
    assert len(list(Path("drawn").iterdir())) == 3


def test_ctrl_c_ends_a_camera_and_keeps_its_results(predict, frames, monkeypatch):
    clip = str(write_video("clip.avi", frames, "MJPG"))
    monkeypatch.setattr(media, "_capture", lambda location: cv2.VideoCapture(clip))
    honest, calls = Predictor.from_landmarks, []

    def interrupted(*given):
        calls.append(None)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGINT)
        return honest(*given)

    monkeypatch.setattr(Predictor, "from_landmarks", interrupted)
    predict("0", "--out", "r.jsonl", "--draw", "drawn.avi")
    assert [line["source"] for line in lines(Path("r.jsonl").read_text())] == ["camera 0"] * 4
    assert frame_count("drawn.avi") == 4

    calls.clear()  # Half the results of a file must not pass for all of them.
    earlier = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    predict(clip, "--out", "r.jsonl", "--draw", "drawn.avi", status=130)
    assert {path: path.read_bytes() for path in Path().glob("[!.]*")} == earlier


def test_a_folder_is_drawn_into_a_folder_even_among_its_inputs(predict, astronaut):
    Path("day").mkdir()
    for name in ("a.png", "day/a.jpg"):
        PIL.Image.fromarray(astronaut).save(name)
    for _ in range(2):
        assert len(lines(predict(".", "--draw", "drawn").stdout)) == 3
    drawn = sorted(path.as_posix() for path in Path("drawn").rglob("*.*"))
    assert drawn == [f"drawn/{name}-drawn.jpg" for name in ("a.jpg", "a.png", "day/a.jpg")]


@pytest.mark.parametrize(("gaze", "signs"), [((-0.5, 0, -1), (-1, 0)), ((0, -0.5, -1), (0, -1))])
def test_arrows_point_the_way_of_the_gaze(finder, astronaut, gaze, signs):
    (face,) = Predictor(Stub(gaze, Stub().metadata.framing), finder)(astronaut)
    ink_px = np.argwhere((draw(0 * astronaut, [face], "gaze") == YELLOW).all(-1)).mean(0)[::-1]
    assert (ink_px - face.landmarks_px[:4].mean(0)) / 28 == pytest.approx(signs, abs=0.3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.jpg --draw a.jpg", "would replace an input"),
        ("link.jpg --draw ./a.jpg", "would replace an input"),
        ("a.jpg --camera c.jsonl --out c.jsonl", "would replace an input"),
        ("a.jpg day/a.jpg --draw drawn", "would replace another output"),
        ("a.jpg link.jpg --draw b.jpg", "must name a folder"),
        ("a.jpg --draw b.mp4", "must end in"),
        ("a.jpg --out r.txt", "must end in .jsonl or .csv"),
        ("a.jpg --fov nan", "from 1 to 150"),
        ("a.jpg --fov 60 --camera c.jsonl", "Leave out --fov"),
    ],
)
def test_wrong_calls_change_nothing(predict, words, message):
    Path("link.jpg").symlink_to("a.jpg")
    before = Path("a.jpg").read_bytes()
    assert message in predict(*words.split(), status=2).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["a.jpg", "link.jpg"]
    assert Path("a.jpg").read_bytes() == before


def test_earlier_results_outlast_a_mistyped_input(predict):
    predict("a.jpg", "--out", "r.csv")
    earlier = Path("r.csv").read_text()
    assert predict("b.jpg", "--out", "r.csv", status=1).stderr.count("b.jpg") == 1
    assert Path("r.csv").read_text() == earlier
