"""Video as people have it: times, damage, pixel shapes, ids, smoothing, and frames as data."""

import json
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import gazetrain
from gazedata import GazekitError, normalize_dataset, open_shards
from gazedata.faces import Tracker
from gazedata.geometry import angle_between_deg, angles_deg, angles_to_gaze
from gazedata.synthetic import plan, render
from gazedata.video import frame_picker, open_video
from gazetrain.inference.predictor import Prediction
from gazetrain.inference.smoothing import Smoother
from support.commands import run
from support.crossings import crossing, people_by_id
from support.predictors import camera_of, write_table

UNEVEN_S = [round(n / 30 + 0.05 * (n // 4), 3) for n in range(20)]
EVEN_S = [n / 25 for n in range(20)]
SCENE = plan("mpiifacegaze", subjects=1, frames=1)[0].scene


def encode(path, images, times_s, codec="libx264", sound_s=0, aspect=None, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base = tick_s = Fraction(1, 25 if times_s is EVEN_S else 1000)
        stream.codec_context.gop_size = 8
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        sound = container.add_stream("aac", 8000, layout="mono") if sound_s else None
        for image, time_s in zip(images, times_s, strict=False):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = round(time_s / tick_s), tick_s
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_s), "f"), "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux([*sound.encode(frame), *sound.encode()])
    return path


def greys(count=20):
    """Frame n has the grey level 10n, over a texture that gives it some bytes."""
    texture = np.random.default_rng(0).integers(0, 8, (count, 48, 64, 1), np.uint8).repeat(3, 3)
    return [texture[n] + np.uint8(10 * n) for n in range(count)]


def level(image):
    return round((image.mean() - 3.5) / 10)


def predicted(*words, status=0):
    result = run("predict", "builtin", *words, status=status)
    return list(map(json.loads, result.stdout.splitlines())), result.stderr


@pytest.fixture(autouse=True)
def in_a_folder(finder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.webm", {"codec": "libvpx-vp9"}), ("a.mkv", {"sound_s": 3})],
)
def test_uneven_times_are_read_and_drawn(name, options):
    encode(name, greys(), UNEVEN_S, **options)
    lines, _ = predicted(name, "--draw", "drawn.mp4")
    assert [line["time_s"] for line in lines] == pytest.approx(UNEVEN_S, abs=0.001)
    with av.open("drawn.mp4") as drawn:
        assert [frame.time for frame in drawn.decode()] == pytest.approx(UNEVEN_S, abs=0.001)
        codec = drawn.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")


def test_an_edit_list_hides_the_frames_before_the_start():
    lines, _ = predicted(encode("a.mp4", greys(), [time_s - 0.2 for time_s in EVEN_S]))
    assert [line["time_s"] for line in lines] == pytest.approx(EVEN_S[:15], abs=0.001)


def test_a_camcorders_file_is_found_in_a_folder_and_any_name_will_do():
    encode("00001.MTS", greys(), EVEN_S)
    assert len(predicted(".")[0]) == 20
    assert len(predicted(Path("00001.MTS").rename("take.dat"))[0]) == 20
    Path("list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ntake.dat\n")
    Path("notes.txt").write_text("Not a video.\n" * 200)
    assert predicted("list.m3u8", "notes.txt", status=1)[0] == []


def test_a_damaged_frame_is_named_and_later_frames_keep_their_numbers():
    path = encode(Path("a.mov"), greys(), EVEN_S, "mjpeg")
    with av.open(str(path)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][7]
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * size + content[start + size :])
    lines, errors = predicted(path)
    assert [line["frame"] for line in lines] == [n for n in range(20) if n != 7]
    assert "left out: 7." in errors
    with open_video(path) as video:
        assert all(level(frame.image) == frame.number for frame in video)
    with pytest.raises(ValueError, match="frame 7 is damaged"):
        frame_picker(path).image(frame_picker(path).number_at(0.29))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_file_that_is_cut_short_is_never_taken_for_whole(name):
    path = encode(
        Path(name), greys(), EVEN_S, "mpeg4", **{"movflags": "faststart"} if "4" in name else {}
    )
    predicted(path)
    path.write_bytes(path.read_bytes()[:-401])
    assert "cut short" in predicted(path, status=1)[1]


def test_wide_pixels_give_the_same_distance():
    image = render(SCENE)
    encode("square.mp4", [image], EVEN_S)
    encode("wide.mp4", [cv2.resize(image, (960, 720))], EVEN_S, aspect=Fraction(4, 3))
    square, wide = (line["faces"][0] for line in predicted("square.mp4", "wide.mp4")[0])
    assert wide["origin_mm"] == pytest.approx(square["origin_mm"], abs=8)


@pytest.mark.parametrize("seed", range(4))
def test_people_who_cross_and_return_keep_their_ids(finder, seed):
    people = people_by_id(finder, crossing(seed))
    assert sorted(map(tuple, people.values())) == [(n,) for n in range(2 + seed % 2)]


def test_someone_else_in_the_same_place_gets_another_id(finder, astronaut):
    other = cv2.resize(render(SCENE)[100:620, 380:900], (256, 256))
    first, nobody = astronaut[:256, 100:356].copy(), np.zeros((256, 256, 3), np.uint8)
    track, ids = Tracker(finder), []
    for time_s, image in [(0, first), (0.1, nobody), (2, first), (2.03, other), (2.07, other)]:
        ids.append([face.track_id for face in track(image, time_s)])
    assert ids[:3] == [[0], [], [0]] and ids[4] and 0 not in ids[3] + ids[4]


def test_eyes_that_leave_the_image_are_hidden():
    image, watch = render(SCENE), gazetrain.load_predictor("builtin").video()
    eyes_y = int(SCENE.eye_centers_px[:, 1].max())
    states = {top: watch(image[eyes_y + top :][:300]) for top in range(-100, 31, 10)}
    assert states[-100][0].eyes == "open" and states[10]
    assert all(face.eyes == "hidden" and face.gaze is None for face in states[10] + states[30])


def looking(yaw_deg, track_id=0):
    gaze = None if yaw_deg is None else angles_to_gaze(pitch_rad=0, yaw_rad=np.radians(yaw_deg))
    return Prediction(None, 1, None, np.array([0, 0, 500.0]), np.eye(3), gaze, track_id=track_id)


@pytest.mark.parametrize("rate", [20, 30, 120])
def test_smoothing_halves_the_jitter_and_follows_a_saccade(rate):
    times_s, smooth = np.arange(6 * rate) / rate, Smoother()
    yaws_deg = 20 * (times_s >= 5) + np.random.default_rng(0).normal(0, 1, len(times_s))
    faces = [
        smooth([looking(y), looking(-30, 1)], t) for y, t in zip(yaws_deg, times_s, strict=True)
    ]
    steady_deg = np.array([first.yaw_deg for first, _ in faces])
    assert steady_deg[rate : 5 * rate].std() < 0.5 * yaws_deg[rate : 5 * rate].std()
    assert steady_deg[5 * rate + round(rate / 10)] > 18
    assert all(other.yaw_deg == pytest.approx(-30) for _, other in faces)


def test_smoothing_does_not_bridge_a_blink():
    smooth = Smoother()
    yaws_deg = [smooth([looking(yaw)], n / 30)[0].yaw_deg for n, yaw in enumerate([0, 0, None, 3])]
    assert yaws_deg == [0, 0, None, pytest.approx(3)]


def test_result_files_are_raw_unless_asked():
    camera = SCENE.camera.cropped(400, 140, 880, 620)
    image, rng = render(replace(SCENE, camera=camera)), np.random.default_rng(0)
    noisy = [(image + rng.normal(0, 6, image.shape)).clip(0, 255).astype("u1") for _ in range(20)]
    encode("a.avi", noisy, EVEN_S, "mjpeg")
    raw, drawn, smooth = (
        [line["faces"][0]["gaze"] for line in predicted("a.avi", *words)[0]]
        for words in ((), ("--draw", "b.mp4"), ("--smooth",))
    )
    steps = [np.abs(np.diff(angles_deg(np.array(gazes)), axis=0)).mean() for gazes in (raw, smooth)]
    assert raw == drawn and steps[1] < 0.5 * steps[0]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.avi"])
def test_frames_are_picked_in_any_order(name):
    picker = frame_picker(encode(Path(name), greys(), EVEN_S))
    order = [19, 3, 4, 4, 12, 0, 9]
    assert [level(picker.image(number)) for number in order] == order


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_table_may_name_a_video_with_a_frame_or_a_time(mirrored):
    scenes = [shot.scene for shot in plan("mpiifacegaze", subjects=1, frames=4)]
    images = [np.ascontiguousarray(render(scene)[:, :: -1 if mirrored else 1]) for scene in scenes]
    encode("a.mp4", images, UNEVEN_S)
    moments = [("2", ""), ("", "0.034"), ("0", "9"), ("", "0.11"), ("7", "")]
    rows = [
        {"Video": "a.mp4", "frame": frame, "Time (s)": time_s, "subject": "anna"}
        | dict(zip(("pitch_deg", "yaw_deg"), angles_deg(scenes[n].gaze), strict=True))
        for n, (frame, time_s) in zip((2, 1, 0, 3, 0), moments, strict=True)
    ]
    table, options = (
        write_table(Path("t.csv"), rows),
        {"camera": camera_of(SCENE), "mirrored": mirrored},
    )
    summary = normalize_dataset("custom", table, "shards", max_damaged=0.5, workers=1, **options)
    assert "its last frame is 3" in str(*summary.damaged)
    for sample, n in zip(open_shards("shards"), (2, 1, 0, 3), strict=True):
        assert sample.labels.face_center_mm[:2] == pytest.approx(
            scenes[n].face_center_mm[:2], abs=8
        )
    predictor = gazetrain.load_predictor("builtin", **options)
    assert gazetrain.calibrate(predictor, write_table(table, rows[:4]), "c.json").points == 4
    write_table(table, [rows[0] | {"frame": ""}])
    with pytest.raises(GazekitError, match="which frame"):
        normalize_dataset("custom", table, "other")


def test_a_mirror_image_gives_the_same_gaze_at_the_mirrored_place(astronaut):
    cv2.imwrite("a.png", astronaut[..., ::-1])
    cv2.imwrite("b.png", astronaut[:, ::-1, ::-1])
    (plain,), (mirrored,) = (
        predicted(*w)[0][0]["faces"] for w in (["a.png"], ["b.png", "--mirrored"])
    )
    assert angle_between_deg(np.array(plain["gaze"]), np.array(mirrored["gaze"])) < 0.01
    assert mirrored["origin_mm"] == plain["origin_mm"]
    assert mirrored["box_px"][0] == pytest.approx(511 - plain["box_px"][2], abs=0.11)


def test_joined_clips_are_picked_by_number_and_never_stretched():
    wide, tall = greys()[:10], [np.ascontiguousarray(image[:, :32]) for image in greys()[10:]]
    clips = [encode(Path(f"{n}.ts"), clip, EVEN_S[:10]) for n, clip in enumerate((wide, tall))]
    Path("joined.ts").write_bytes(b"".join(clip.read_bytes() for clip in clips))
    picker = frame_picker(Path("joined.ts"))
    assert [level(picker.image(number)) for number in (13, 3, 3, 19)] == [13, 3, 3, 19]
    assert picker.image(13).shape == tall[0].shape != wide[0].shape
    with pytest.raises(ValueError, match="by its number"):
        picker.number_at(0.1)
