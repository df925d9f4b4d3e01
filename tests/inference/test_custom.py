"""`gazekit normalize custom`, against the same frames in MPIIFaceGaze's layout."""

import pickle
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from gazedata import open_shards
from gazedata.faces import find_faces
from gazedata.geometry import angle_between_deg
from gazedata.sources import custom
from gazedata.sources.label_table import BOX_PX
from gazedata.synthetic import plan
from gazetrain.inference.predictor import Predictor
from gazetrain.runs.lineage import Exposure, Lineage
from support.commands import run
from support.predictors import Stub, labels_of, write_table

SHOTS = plan("mpiifacegaze", subjects=4, frames=12)[:24:12]
ANGLES = {"pitch_deg": 0, "yaw_deg": 0}


@pytest.fixture
def normalize(finder, tmp_path):
    def call(rows, *options, status=0, out="out"):
        table = write_table(tmp_path / "labels.csv", rows)
        return run("normalize", "custom", table, tmp_path / out, *options, status=status)

    return call


@pytest.fixture
def portrait(astronaut, tmp_path):
    PIL.Image.fromarray(astronaut[:300, 50:400]).save(tmp_path / "a.png")
    return {"image": "a.png", "subject": "Anna", **ANGLES}


@pytest.mark.parametrize("label", ["target_mm", "screen_px", "screen_mm", "deg", "rad"])
def test_each_kind_of_label_gives_the_datasets_own(normalize, people, tmp_path, label):
    rows = [labels_of(shot, people.parent / "raw", label) for shot in SHOTS]
    normalize(rows, "--size", 32, "--workers", 2 if label == "deg" else 1)
    custom, stored = open_shards(tmp_path / "out"), open_shards(people)
    assert custom.manifest.screens == {
        name: stored.manifest.screens[name] for name in ("p00", "p01")
    }
    for found, expected, shot in zip(custom, (stored[0], stored[12]), SHOTS, strict=True):
        labels = found.labels
        in_camera = labels.gaze @ labels.camera_to_normalized
        aim = (
            shot.scene.gaze
            if label in ("deg", "rad")
            else shot.scene.target_mm - labels.face_center_mm
        )
        assert angle_between_deg(in_camera, aim) < 1e-3
        # The face's distance is estimated here, and known there.
        assert angle_between_deg(labels.gaze, expected.labels.gaze) < 3
        assert np.abs(labels.eye_centers_px - expected.labels.eye_centers_px).max() < 1.5


def test_crops_are_those_that_predict_sees(normalize, portrait, finder, tmp_path):
    tags = PIL.Image.Exif()
    tags[0x0112] = 8
    upright = PIL.Image.open(tmp_path / "a.png")
    upright.rotate(-90, expand=True).save(tmp_path / "a_png 10:00.jpg", exif=tags, quality=98)
    normalize([portrait, portrait | {"image": "a_png 10:00.jpg"}])
    Predictor(stub := Stub(), finder)(tmp_path / "a.png")
    plain, turned = (sample.image.astype(int) for sample in open_shards(tmp_path / "out"))
    assert np.abs(plain - stub.images[0]).mean() < 2
    assert np.abs(turned - plain).mean() < 4


def test_every_row_is_kept_or_named(normalize, portrait, tmp_path):
    one = np.array(PIL.Image.open(tmp_path / "a.png"))
    PIL.Image.fromarray(np.hstack([one, one])).save(tmp_path / "two.png")
    PIL.Image.fromarray(0 * one).save(tmp_path / "nobody.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:999])
    names = ["a.png", "two.png", "nobody.png", "cut.png", "=missing.png", "a.png"]
    rows = [portrait | {"image": name} for name in names]
    assert "3 of 6 frames are damaged" in normalize(rows, status=1).stderr
    assert "kept 1 of 6" in normalize(rows, "--max-damaged", 1).stdout
    skipped = (tmp_path / "out" / "skipped.csv").read_text().splitlines()[1:]
    assert sorted(line.split(",")[:3] for line in skipped) == [
        ["'=missing.png", "damaged", "missing file"],
        ["a.png", "damaged", "duplicate row"],
        ["cut.png", "damaged", "undecodable image"],
        ["nobody.png", "filtered", "no face"],
        ["two.png", "filtered", "several faces of similar size"],
    ]


def test_a_changed_label_or_camera_rebuilds_its_shard(normalize, portrait, tmp_path):
    other = portrait | {"subject": "bo", "image": f"../{tmp_path.name}/a.png"}
    normalize([portrait, other], "--workers", 1)
    assert "up to date" in normalize([portrait, other], "--workers", 1).stdout
    rows = [portrait, other | {"yaw_deg": 5}]
    assert "Wrote 1 of 2" in normalize(rows, "--workers", 1).stdout
    assert "Wrote 2 of 2" in normalize(rows, "--workers", 1, "--fov", 50).stdout


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"subject": ""}, "line 3: no subject"),
        ({"split": "Train"}, {"subject": "ANNA", "split": "test"}, "anna is in test here"),
        ({"split": "train"}, {"subject": "bo", "split": ""}, "line 3: the split is ''"),
        ({"dataset": "a"}, {"dataset": "b"}, "several datasets"),
        ({"camera": ""}, {"camera": "none.yml"}, "none.yml is not a file"),
    ],
)
def test_tables_that_could_mislead_are_refused(normalize, tmp_path, first, second, message):
    row = {"image": "a.png", "subject": "Anna", **ANGLES}
    assert message in normalize([row | first, row | second], status=1).stderr
    assert not (tmp_path / "out").exists()


def test_screens_and_cameras_must_fit(normalize, portrait, people, tmp_path):
    row = {"image": "a.png", "subject": "a", "screen_x_px": 1, "screen_y_px": 2}
    assert "--screen" in normalize([row], status=1).stderr
    camera = people.parent / "raw" / "p00" / "Calibration" / "Camera.mat"
    assert "not from that camera" in normalize([portrait], "--camera", camera, status=1).stderr
    run("normalize", "mpiifacegaze", people.parent / "raw", tmp_path / "b", "--fov", 60, status=2)


def test_only_two_named_datasets_are_taken_for_other_people(normalize, portrait, tmp_path):
    shards = {}
    for name in ("", "lab", "lab 2"):
        normalize([portrait | {"dataset": name}], out=f"out {name}")
        shards[name] = open_shards(tmp_path / f"out {name}")
    seen = {
        name: Lineage.of(Exposure(trained.manifest.dataset, "trained", ("anna",))).seen
        for name, trained in shards.items()
    }
    apart = {(a, b) for a in shards for b in shards if not seen[a](shards[b])}
    assert apart == {("lab", "lab 2"), ("lab 2", "lab")}
    dataset = shards[""].manifest.dataset
    assert not dataset.has_people_of(replace(dataset, family="customers"))


def head_in_camera(sample):
    return sample.labels.camera_to_normalized.T @ sample.labels.head_rotation


HALF, ROOT = 0.5, 0.75**0.5


@pytest.mark.parametrize(
    ("angles", "nose", "chin"),
    [
        ({"head_pitch_deg": 30, "head_yaw_deg": 0}, (0, -HALF, -ROOT), (0, ROOT, -HALF)),
        ({"head_pitch_deg": 30, "head_yaw_deg": 90}, (-1, 0, 0), (0, ROOT, -HALF)),
        ({"head_tilt_deg": 30, "head_pan_deg": 90}, (-ROOT, -HALF, 0), (-HALF, ROOT, 0)),
        (
            {"head_pitch_rad": 0, "head_yaw_rad": 0, "head_roll_rad": np.pi / 6},
            (0, 0, -1),
            (-HALF, ROOT, 0),
        ),
    ],
)
def test_a_head_pose_is_stored_as_labelled(normalize, portrait, tmp_path, angles, nose, chin):
    result = normalize([{"image": "a.png", "subject": "a", **angles}], "--size", 32)
    assert ("head_pan_deg" in result.stderr) == (angles.get("head_yaw_deg") == 90)
    (sample,) = open_shards(tmp_path / "out")
    assert sample.labels.gaze is None
    assert -head_in_camera(sample)[:, 2] == pytest.approx(nose, abs=1e-5)
    assert head_in_camera(sample)[:, 1] == pytest.approx(chin, abs=1e-5)


def test_a_box_says_which_face_is_meant(normalize, portrait, finder, tmp_path):
    one = np.array(PIL.Image.open(tmp_path / "a.png"))
    PIL.Image.fromarray(np.hstack([one, one])).save(tmp_path / "two.png")
    box_px = find_faces(finder, one)[0].box_px
    boxes = [box_px + np.array([350, 0, 350, 0]), box_px + 9, [""] * 4]
    rows = [portrait | {"image": "two.png"} | dict(zip(BOX_PX, b, strict=True)) for b in boxes]
    assert "1 filtered: several faces" in normalize(rows, "--size", 32).stdout
    right, left = (sample.labels for sample in open_shards(tmp_path / "out"))
    assert left.face_center_mm[0] < -100 and right.face_center_mm[0] > 100
    assert left.eye_centers_px is not None and right.eye_centers_px is not None


def test_a_box_alone_gives_nearly_the_finders_crop(
    normalize, portrait, finder, tmp_path, monkeypatch
):
    box_px = find_faces(finder, np.array(PIL.Image.open(tmp_path / "a.png")))[0].box_px
    row = portrait | {"head_pitch_deg": 0, "head_yaw_deg": 0}
    rows = [row | dict(zip(BOX_PX, box_px, strict=True))]
    normalize(rows, "--size", 32, "--workers", 1)
    monkeypatch.setattr(type(finder), "landmarks", lambda *_: None)
    normalize(rows, "--size", 32, "--workers", 1, out="missed")
    (found,), (missed,) = open_shards(tmp_path / "out"), open_shards(tmp_path / "missed")
    assert missed.labels.eye_centers_px is None
    assert head_in_camera(missed) == pytest.approx(np.eye(3), abs=1e-5)
    centers_mm = found.labels.face_center_mm, missed.labels.face_center_mm
    assert angle_between_deg(*centers_mm) < 1.5
    assert centers_mm[1][2] == pytest.approx(centers_mm[0][2], rel=0.15)


@pytest.fixture
def crop(tmp_path, monkeypatch):
    """A row for a face that is already normalized, where no finder can be had."""
    monkeypatch.setenv("GAZEKIT_FACE_FINDER", str(tmp_path))
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:, 32:] = 200
    PIL.Image.fromarray(pixels).save(tmp_path / "a.png")
    labels = {"pitch_deg": 0, "yaw_deg": 30, "head_pitch_deg": 30, "head_yaw_deg": 0}
    return {"image": "a.png", "subject": "a", "normalized": "yes", **labels}


def test_normalized_faces_are_only_resized(crop, tmp_path):
    table = write_table(tmp_path / "labels.csv", [crop])
    run("normalize", "custom", table, tmp_path / "out", "--size", 32)
    (sample,) = shards = open_shards(tmp_path / "out")
    assert shards.manifest.dataset.already_cut
    assert np.abs(sample.image[..., 0] - np.repeat([0, 200], 16)).max() <= 2
    assert sample.labels.gaze == pytest.approx([-HALF, 0, -ROOT], abs=1e-5)
    assert -sample.labels.head_rotation[:, 2] == pytest.approx([0, -HALF, -ROOT], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "options", "status", "message"),
    [
        ({"normalized": ""}, (), 1, "line 3: other rows are normalized"),
        ({"normalized": "maybe"}, (), 1, "Write yes or no"),
        ({"camera": "c.yml"}, (), 1, "line 3: a normalized face has no"),
        ({}, ("--fov", 60), 2, "Leave out --camera, --fov"),
    ],
)
def test_normalized_faces_have_no_camera(crop, tmp_path, changes, options, status, message):
    row = crop | {"camera": ""}
    table = write_table(tmp_path / "labels.csv", [row, row | changes])
    result = run("normalize", "custom", table, tmp_path / "out", *options, status=status)
    assert message in result.stderr


def test_a_job_carries_no_other_persons_rig(finder, tmp_path):
    def pickled_bytes(people):
        for n in range(people):
            (tmp_path / f"{n}.yml").write_text(f"K: [{50 + n},0,32,0,50,18,0,0,1]\nD: [0,0,0,0,0]")
        rows = [{"image": n, "subject": n, "camera": f"{n}.yml", **ANGLES} for n in range(people)]
        return len(pickle.dumps(custom.Custom(write_table(tmp_path / "labels.csv", rows))))

    assert pickled_bytes(20) == pickled_bytes(1)
