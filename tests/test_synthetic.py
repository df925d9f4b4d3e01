"""The renderer and its layouts, checked against OpenCV, the files and the pixels."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.io import loadmat
from scipy.spatial.transform import Rotation

from gazedata import synthetic
from gazedata.common.errors import GazekitError, UsageError
from gazedata.synthetic import plan, render, synthesize
from gazedata.synthetic.scene import FORWARD, Avatar, Camera, Scene, rotation_from_angles
from support.posed import write_one_frame

MODEL_MM = np.array(
    [
        (-45.096768, -0.483773, 2.397030),
        (-21.312858, 0.483773, -2.397030),
        (21.312858, 0.483773, -2.397030),
        (45.096768, -0.483773, 2.397030),
        (-26.299577, 68.595035, 0),
        (26.299577, 68.595035, 0),
    ]
)
SIZE = {"subjects": 4, "frames": 8}
PALE = replace(Avatar.draw(0), skin=(240, 205, 185), iris=(60, 110, 200), eye_opening_mm=14)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rendered")
    return {name: synthesize(name, folder / name, **SIZE, workers=1) for name in synthetic.DATASETS}


def contents(root: Path) -> dict[Path, bytes]:
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("[!.]*.*")}


def rotation(axis: str, radians: float) -> np.ndarray:
    return cv2.Rodrigues(np.eye(3)["xyz".index(axis)] * float(radians))[0]


def opencv_px(camera: Camera, points_mm: np.ndarray) -> np.ndarray:
    zero = np.zeros(3)
    return cv2.projectPoints(points_mm, zero, zero, camera.matrix, camera.distortion)[0][:, 0]


def iris_center_px(image: np.ndarray, near_px: np.ndarray, reach_px: int) -> np.ndarray:
    """The centre of the blue disc near a point, with the pupil and the glint filled in."""
    left, top = near_px.astype(int) - reach_px
    patch = image[top : top + 2 * reach_px, left : left + 2 * reach_px].astype(float)
    blue = cv2.resize(patch[..., 2] / (patch[..., 0] + 1), None, fx=8, fy=8) > 1.4
    moments = cv2.moments(cv2.convexHull(cv2.findNonZero(blue.astype(np.uint8))))
    return (
        (np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5) / 8 - 0.5 + (left, top)
    )


def test_rotation_from_angles_follows_the_gaze_convention():
    pitch, yaw = np.radians([20, 35])
    expected = (-np.cos(pitch) * np.sin(yaw), -np.sin(pitch), -np.cos(pitch) * np.cos(yaw))
    assert rotation_from_angles(20, 35, 10) @ FORWARD == pytest.approx(expected)


@pytest.mark.parametrize(
    ("head_deg", "eyes_deg"),
    [((0, 0, 0), (0, 0)), ((10, 15, 12), (-4, -10)), ((-10, -12, -20), (5, 8))],
)
def test_the_irises_lie_on_the_optical_axes(head_deg, eyes_deg):
    # Far off the axis of a strong lens, which moves the face by more than 20 px.
    camera = Camera((400, 400), (1500, 1510), (-330, 60), (-0.35, 0.1, 0.004, -0.003, 0.02))
    eyes_mm = np.array([190.0, 45, 520])
    head = rotation_from_angles(5, 20) @ rotation_from_angles(*head_deg)
    target_mm = eyes_mm + 400 * head @ rotation_from_angles(*eyes_deg) @ FORWARD
    image = render(Scene(PALE, camera, head, eyes_mm, eyes_mm, target_mm))
    kappa = head @ cv2.Rodrigues(np.radians([*PALE.kappa_deg, 0]))[0] @ head.T
    for side in (-1, 1):
        ball_mm = eyes_mm + head @ (side * 33.2048, 0, 6.5)
        axis = kappa @ (target_mm - ball_mm) / np.linalg.norm(target_mm - ball_mm)
        iris_mm = ball_mm + axis * np.sqrt(12**2 - PALE.iris_radius_mm**2)
        expected_px = opencv_px(camera, iris_mm[None])[0]
        # A degree of gaze is half a pixel here.
        assert iris_center_px(image, expected_px, 24) == pytest.approx(expected_px, abs=0.4)


@pytest.mark.parametrize("seed", range(3))
def test_the_skin_passes_through_the_six_landmarks(seed):
    points_mm = synthetic.head.build_head(Avatar.draw(seed)).points_mm.reshape(-1, 1, 3)
    assert np.linalg.norm(points_mm - MODEL_MM, axis=2).min(axis=0).max() < 0.6


@pytest.mark.parametrize(("yaw_deg", "eyes"), [(0, 2), (30, 2), (-80, 1), (130, 0), (180, 0)])
def test_the_head_hides_the_eyes_that_face_away(yaw_deg, eyes):
    eyes_mm, head = np.array([0, 0, 900.0]), rotation_from_angles(0, yaw_deg)
    camera = Camera((300, 120), (1500, 1500), (150, 60))
    scene = Scene(PALE, camera, head, eyes_mm, eyes_mm, eyes_mm + 900 * head @ FORWARD)
    other = replace(scene, person=replace(PALE, iris=(200, 60, 60)))
    changed = cv2.absdiff(render(scene), render(other)).max(axis=2) > 30
    areas = cv2.connectedComponentsWithStats(changed.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    assert (areas > 10).sum() == eyes
    assert changed.any() == bool(eyes)


def test_people_differ_by_dataset_seed_and_index_alone():
    people = [
        shot.scene.person
        for name in synthetic.DATASETS
        for seed in (0, 1)
        for shot in plan(name, subjects=3, frames=1, seed=seed)
    ]
    assert len({person.skin for person in people}) == 18
    assert plan("mpiifacegaze", subjects=2, frames=5)[-1].scene.person == people[1]
    assert all(1 <= np.hypot(*person.kappa_deg) <= 2 for person in people)


def test_mpiifacegaze_rows_agree_with_the_calibration(roots):
    for shot in plan("mpiifacegaze", **SIZE):
        folder = roots["mpiifacegaze"] / shot.subject
        rows = map(str.split, (folder / f"{shot.subject}.txt").read_text().splitlines())
        (row,) = (row for row in rows if shot.source.endswith(row[0]))
        assert len(row) == 28
        landmarks_px = np.array(row[3:15], int).reshape(6, 2)
        rvec, tvec, center_mm, target_mm = np.array(row[15:27], float).reshape(4, 3)
        lens, pose, size = (
            loadmat(folder / "Calibration" / f"{name}.mat")
            for name in ("Camera", "monitorPose", "screenSize")
        )
        projected = cv2.projectPoints(
            MODEL_MM, rvec, tvec, lens["cameraMatrix"], lens["distCoeffs"]
        )
        assert projected[0][:, 0] == pytest.approx(landmarks_px, abs=0.501)
        head = cv2.Rodrigues(rvec)[0]
        assert head == pytest.approx(shot.scene.head_rotation, abs=1e-5)
        assert head @ MODEL_MM.mean(axis=0) + tvec == pytest.approx(center_mm, abs=1e-4)
        x_mm = int(row[1]) * size["width_mm"].item() / size["width_pixel"].item()
        y_mm = int(row[2]) * size["height_mm"].item() / size["height_pixel"].item()
        on_screen_mm = cv2.Rodrigues(pose["rvects"])[0] @ (x_mm, y_mm, 0) + pose["tvecs"][:, 0]
        assert on_screen_mm == pytest.approx(target_mm, abs=1e-4)


def test_mpiifacegaze_frames_are_black_around_the_head(roots):
    paths = list(roots["mpiifacegaze"].glob("p0[01]/day01/*.jpg"))
    assert 25e3 < np.mean([path.stat().st_size for path in paths]) < 45e3
    for path in paths:
        frame = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        assert frame.shape == (720, 1280)
        assert 0.7 < (frame < 6).mean() < 0.76


def test_mpiifacegaze_gaze_is_neither_constant_nor_the_heads_direction():
    scenes = [shot.scene for shot in plan("mpiifacegaze", subjects=5, frames=100)]
    gaze, facing = np.zeros((2, len(scenes), 3))
    for n, scene in enumerate(scenes):
        to_axis = Rotation.align_vectors([(0, 0, 1)], [scene.face_center_mm])[0]
        gaze[n], facing[n] = to_axis.apply([scene.gaze, scene.head_rotation @ FORWARD])
    constant = gaze.mean(axis=0) / np.linalg.norm(gaze.mean(axis=0))
    assert np.degrees(np.arccos(gaze @ constant)).mean() > 12
    assert np.degrees(np.arccos((gaze * facing).sum(axis=1))).mean() > 12


def test_gaze360_labels_agree_with_the_rig(roots):
    meta = loadmat(roots["gaze360"] / "metadata.mat")
    assert [cell[0] for cell in meta["splits"][0]] == ["train", "val", "test", "unused"]
    for n, shot in enumerate(plan("gaze360", **SIZE)):
        recording = meta["recordings"][0, meta["recording"][0, n]][0]
        track, frame = meta["person_identity"][0, n], meta["frame"][0, n]
        assert shot.source == f"imgs/{recording}/head/{track:06d}/{frame:06d}.jpg"
        eyes = meta["person_eyes3d"][n]
        z = eyes / np.linalg.norm(eyes)
        x = np.cross((0, 0, 1), z) / np.hypot(*z[:2])
        gaze = np.array([x, np.cross(z, x), z]) @ (meta["target_pos3d"][n] - eyes)
        assert meta["gaze_dir"][n] == pytest.approx(gaze / np.linalg.norm(gaze))
        assert meta["gaze_dir"][n] * (-1, -1, 1) == pytest.approx(shot.scene.gaze)


def test_gaze360_has_the_real_traps(roots):
    meta = loadmat(roots["gaze360"] / "metadata.mat", squeeze_me=True)
    used = meta["split"] != 3
    pairs = set(zip(meta["recording"][used], meta["split"][used], strict=True))
    assert pairs == {(0, 0), (1, 1), (2, 2), (3, 0)}
    assert not used.all()
    head, face = meta["person_head_bbox"], meta["person_face_bbox"]
    found = face[:, 0] != -1
    assert np.array_equal(found, meta["gaze_dir"][:, 2] < 0)
    assert (face[~found] == -1).all() and not found.all()
    assert (meta["person_eye_left_bbox"][found] == -1).any()
    assert face[found, 2] * 3382 == pytest.approx(face[found, 3] * 4096)
    over = (face[:, 0] < head[:, 0]) | (face[:, 0] + face[:, 2] > head[:, 0] + head[:, 2])
    assert 0 < over[found].mean() < 0.5
    assert len(set(head[:, 2])) > 10


def test_gaze360_eye_boxes_sit_on_the_eyes(tmp_path):
    person, head = replace(PALE, kappa_deg=(0, 0)), rotation_from_angles(0, 0, 15)
    shot = write_one_frame("gaze360", tmp_path, person, head, FORWARD)
    meta = loadmat(tmp_path / "metadata.mat", squeeze_me=True)
    image = cv2.imread(str(tmp_path / shot.source))[..., ::-1]
    crop = meta["person_head_bbox"]
    for side, truth_px in zip(("right", "left"), shot.scene.eye_centers_px, strict=True):
        box = meta[f"person_eye_{side}_bbox"]
        center_px = (box[:2] + box[2:] / 2 - crop[:2]) / crop[2:] * image.shape[1::-1] - 0.5
        assert center_px == pytest.approx(truth_px)
        assert iris_center_px(image, center_px, 14) == pytest.approx(center_px, abs=1)


def test_300wlp_pose_places_the_face(roots):
    for shot in plan("300wlp", **SIZE):
        meta = loadmat((roots["300wlp"] / shot.source).with_suffix(".mat"))
        assert (meta["Pose_Para"].shape, meta["Pose_Para"].dtype) == ((1, 7), np.float32)
        pitch, yaw, roll, tx, ty, _, scale = meta["Pose_Para"][0]
        head = rotation("x", -pitch) @ rotation("y", yaw) @ rotation("z", roll)
        assert head == pytest.approx(shot.scene.head_rotation, abs=1e-5)
        center_px = (tx, 451 - ty) + 1000 * scale * (head @ (-0.49, -3.43, -92.51))[:2]
        assert center_px - 1 == pytest.approx(shot.scene.landmarks_px.mean(axis=0), abs=0.01)
        if shot.source.endswith("_0.jpg") and "_Flip" not in shot.source:
            corners_px = meta["pt2d"].T[[36, 39, 42, 45, 48, 54]]
            assert corners_px - 1 == pytest.approx(shot.scene.landmarks_px)


def test_300wlp_has_the_real_traps(roots):
    root = roots["300wlp"]
    paths = [
        path for name in ("AFW", "HELEN", "IBUG", "LFPW") for path in root.glob(f"{name}/*.mat")
    ]
    assert len(paths) == 16
    assert any(" " in path.name for path in paths)
    angles_deg = np.degrees([loadmat(path)["Pose_Para"][0, :3] for path in paths])
    assert (np.abs(angles_deg[:, 1]) > 99).any() and (np.abs(angles_deg) > 300).any()
    first, second, twin = (
        loadmat(root / f"{folder}/AFW_0_1_{pose}.mat")["pt2d"]
        for folder, pose in (("AFW", 0), ("AFW", 1), ("AFW_Flip", 1))
    )
    assert np.array_equal(first, second)
    assert twin == pytest.approx(np.array([451 - first[0], first[1]]))
    plain, flipped = (cv2.imread(str(root / f"{f}/AFW_0_1_1.jpg")) for f in ("AFW", "AFW_Flip"))
    assert plain.shape == (450, 450, 3)
    assert cv2.absdiff(plain[:, ::-1], flipped).mean() < 3


@pytest.mark.parametrize("name", synthetic.DATASETS)
def test_two_workers_write_the_same_bytes(name, roots, tmp_path):
    assert contents(synthesize(name, tmp_path, **SIZE, workers=2)) == contents(roots[name])


def test_the_same_call_finishes_an_interrupted_folder(tmp_path):
    whole = contents(synthesize("MPIIFaceGaze", tmp_path, subjects=1, frames=3))
    marker = tmp_path / "gazekit-synth.json"
    settings = {"dataset": "mpiifacegaze", "seed": 0, "subjects": 1, "frames": 3}
    assert json.loads(marker.read_text()) == settings | {"finished": True}
    kept, cut, lost = sorted(tmp_path.rglob("*.jpg"))
    written_ns = kept.stat().st_mtime_ns
    cut.write_bytes(cut.read_bytes()[:999])
    lost.unlink()
    (tmp_path / "p00/p00.txt").unlink()

    synthesize("mpiifacegaze", tmp_path, subjects=1, frames=3)
    assert not lost.exists(), "a finished folder is left alone"
    marker.write_text(json.dumps(settings | {"finished": False}))
    assert contents(synthesize("mpiifacegaze", tmp_path, subjects=1, frames=3)) == whole
    assert kept.stat().st_mtime_ns == written_ns


def test_other_settings_and_other_files_are_refused(roots, tmp_path):
    with pytest.raises(GazekitError, match="seed was 0, and is now 5"):
        synthesize("300W-LP", roots["300wlp"], **SIZE, seed=5)
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(GazekitError, match=r"thesis\.tex"):
        synthesize("gaze360", tmp_path)


@pytest.mark.parametrize(
    ("name", "numbers", "message"),
    [
        ("gaze36", {}, "Did you mean 'gaze360'"),
        ("mpiifacegaze", {"subjects": 101}, "subjects must be from 1 to 100"),
        ("gaze360", {"frames": 0}, "frames must be from 1"),
        ("300wlp", {"subjects": 5000, "frames": 5000}, "subjects x frames"),
        ("300wlp", {"seed": -1}, "seed must be from 0"),
    ],
)
def test_a_wrong_call_writes_nothing(name, numbers, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        synthesize(name, tmp_path / "out", **numbers)
    assert not (tmp_path / "out").exists()
