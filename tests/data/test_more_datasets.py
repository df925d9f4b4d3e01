"""EYEDIAP, RT-GENE, Columbia Gaze and BIWI, in fixtures that follow their authors' formulas."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import gazetrain
from gazedata import GazekitError, inspect_shards, normalize_dataset, open_shards
from gazedata.geometry import angle_between_deg, rotation_between_deg
from gazedata.normalize import gaze_in_camera, head_in_camera
from gazedata.synthetic import render
from gazedata.synthetic.scene import FACE_CENTER_MM, Avatar, Camera, Scene
from support.rendered import TINY


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image[..., ::-1])


def write_labels(raw, label_file, header, folder, subject, seed, count=4):
    """As GazeHub writes them. Returns each face's true direction."""
    rng, lines, gazes = np.random.default_rng(seed), [header], {}
    for number in range(count):
        face = f"{folder}/{number}.jpg"
        write_image(raw / "Image" / face, rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
        gaze = np.append(rng.uniform(-0.5, 0.5, 2), -1)
        gaze = gazes[f"Image/{face}"] = gaze / np.linalg.norm(gaze)
        yaw, pitch = np.arctan2(-gaze[0], -gaze[2]), np.arcsin(-gaze[1])
        values = {"Face": face, "Origin": subject, "2DGaze": f"{yaw},{pitch}"}
        values |= {"Rvec": "0.1,-0.2,0.05", "Svec": "1,1,0.75"}
        lines.append(" ".join(values.get(column, "0,0,0") for column in header.split()))
    (path := raw / label_file).parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(*lines[bool(file.tell()) :], sep="\n", file=file)
    return gazes


def eyediap(raw):
    header = "Face Left Right metapath 3DGaze 3DHead 2DGaze 2DHead Rvec Svec GazeOrigin"
    files = [
        write_labels(raw, f"Label/p{n}.label", header, f"p{n}/face", "", n) for n in (1, 2, 6, 15)
    ]
    return {face: gaze for gazes in files for face, gaze in gazes.items()}


def rt_gene(raw):
    header, gazes = "Face Left Right Origin 3DGaze 3DHead 2DGaze 2DHead", {}
    for name, number in (("train1", 1), ("train1", 8), ("train2", 3), ("valid", 14)):
        folder, subject = f"s{number:03}_glasses/original/face", f"s{number:03}"
        gazes |= write_labels(raw, f"Label/test/{name}.label", header, folder, subject, number)
    return gazes


@pytest.mark.parametrize(
    ("name", "write", "folds"),
    [
        ("eyediap", eyediap, {"fold-0": ("p2", "p6"), "fold-1": ("p1", "p15")}),
        ("rt-gene", rt_gene, {"fold-0": ("s001", "s008"), "fold-1": ("s003",)}),
    ],
)
def test_gazehubs_labels_and_the_published_folds(name, write, folds, tmp_path):
    gazes = write(tmp_path / "raw")
    for reader in (name, "gazehub"):
        normalize_dataset(reader, tmp_path / "raw", tmp_path / reader, size_px=32, workers=1)
    shards = open_shards(tmp_path / name)
    assert shards.fingerprint == open_shards(tmp_path / "gazehub").fingerprint
    assert {sample.source for sample in shards} == set(gazes)
    assert max(angle_between_deg(s.labels.gaze, gazes[s.source]) for s in shards) < 0.01
    if name == "eyediap":
        assert np.linalg.norm(shards[0].labels.face_center_mm) == pytest.approx(800, abs=0.1)

    gazetrain.crossval(tmp_path / name, tmp_path / "cv", **TINY | {"epochs": 1})
    for fold, subjects in folds.items():
        run = gazetrain.open_run(tmp_path / "cv/seed-0" / fold)
        assert run.settings.test_subjects == subjects
        assert run.settings.validation_samples == (4 if name == "rt-gene" else 0)


def portrait(camera, head, center_mm, target_mm, person=3):
    position_mm = center_mm - head @ FACE_CENTER_MM
    scene = Scene(Avatar.draw(person), camera, head, position_mm, center_mm, target_mm, person)
    return render(scene)


def test_columbias_names_give_the_gaze(finder, tmp_path):
    focal_px, center_mm, gazes = 1296 * 85 / 22.3, np.array([0, 0, 2000.0]), {}
    camera = Camera((1296, 864), (focal_px, focal_px), (647.5, 431.5))
    for up, right in ((v, h) for v in (-10, 0, 10) for h in (-15, -10, -5, 0, 5, 10, 15)):
        v, h, name = np.radians(up), np.radians(right), f"0001/0001_2m_0P_{up}V_{right}H.jpg"
        gazes[name] = np.array([np.cos(v) * np.sin(h), -np.sin(v), -np.cos(v) * np.cos(h)])
        image = portrait(camera, np.eye(3), center_mm, center_mm + 2500 * gazes[name])
        write_image(tmp_path / "raw" / name, image)
    normalize_dataset("columbia", tmp_path / "raw", tmp_path / "out", size_px=128, workers=1)
    shards = open_shards(tmp_path / "out")
    assert len(shards) == 21
    for sample in shards:
        gaze = gaze_in_camera(sample.labels, shards.manifest.settings.framing)
        # The names count from the direction to the camera, and the finder is a pixel or so off.
        to_camera = -sample.labels.face_center_mm
        expected_deg = angle_between_deg(gazes[sample.source], -center_mm)
        assert angle_between_deg(gaze, to_camera) == pytest.approx(expected_deg, abs=0.01)
        assert angle_between_deg(gaze, gazes[sample.source]) < 0.3
    assert inspect_shards(tmp_path / "out").label_check.verdict == "consistent"


def rows(*matrices):
    blocks = (np.atleast_2d(matrix) for matrix in matrices)
    return "".join("".join(" ".join(map(str, r)) + " \n" for r in b) + "\n" for b in blocks)


@pytest.fixture(scope="module")
def biwi(finder, tmp_path_factory):
    """Its folder, and by image the head's rotation in the depth and in the colour camera."""
    raw, rng, truth = tmp_path_factory.mktemp("biwi"), np.random.default_rng(0), {}
    camera = Camera((640, 480), (517.7, 517.7), (320, 240.5))
    to_color, shift_mm = Rotation.from_rotvec([0.02, -0.03, 0.01]).as_matrix(), [-20.0, -4, -5]
    for folder in ("03", "15"):
        for number in range(3, 12):
            stored = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (25, 35, 15), degrees=True)
            stem, head_mm = f"{folder}/frame_{number:05}", rng.normal((60, 10, 900), 30)
            head = to_color @ stored.as_matrix()
            face_mm = to_color @ head_mm + shift_mm - 70 * head[:, 2]
            write_image(raw / f"{stem}_rgb.png", portrait(camera, head, face_mm, np.zeros(3)))
            (raw / f"{stem}_pose.txt").write_text(rows(stored.as_matrix(), head_mm))
            truth[f"{stem}_rgb.png"] = stored.as_matrix(), head
        calibration = rows(camera.matrix, [0] * 4, to_color, shift_mm, [640, 480])
        (raw / folder / "rgb.cal").write_text(calibration)
    return raw, truth


@pytest.mark.parametrize("preset", ["normalized", "benchmark"])
def test_biwis_poses(preset, biwi, tmp_path):
    raw, truth = biwi
    normalize_dataset("biwi", raw, tmp_path, preset=preset, size_px=128, workers=1)
    shards = open_shards(tmp_path)
    assert (len(shards), shards.subjects()) == (18, ["03"])  # Sequence 15 shows the same person.
    for sample in shards:
        stored, in_color = truth[sample.source]
        if preset == "benchmark":
            assert rotation_between_deg(sample.labels.head_rotation, stored) < 0.01
        else:
            assert rotation_between_deg(head_in_camera(sample.labels), in_color) < 0.01
    assert inspect_shards(tmp_path).label_check.verdict == "consistent"


@pytest.mark.parametrize(("text", "reason"), [("1 0 0", "not 12 numbers"), ("2 " * 12, "rotation")])
def test_a_bad_pose_file_is_named(text, reason, biwi, tmp_path):
    (tmp_path / "raw/01").mkdir(parents=True)
    for name in ("rgb.cal", "frame_00003_rgb.png"):
        (tmp_path / "raw/01" / name).write_bytes((biwi[0] / "03" / name).read_bytes())
    (tmp_path / "raw/01/frame_00003_pose.txt").write_text(text)
    with pytest.raises(GazekitError, match=f"frame_00003_pose.txt.*{reason}"):
        normalize_dataset("biwi", tmp_path / "raw", tmp_path / "out", workers=1)
