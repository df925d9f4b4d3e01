"""The live path against the dataset path, and against the renderer's truth."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from gazedata import Framing, normalize_dataset, open_shards
from gazedata.camera import CalibratedCamera
from gazedata.faces import builtin, find_faces, locate
from gazedata.geometry import angle_between_deg, rotation_between_deg, unit
from gazedata.images import read_photo
from gazedata.normalize import frame_faces, normalize_faces
from gazedata.screen import Screen
from gazedata.sources import SOURCES, open_source
from gazedata.sources.rig import read_intrinsics, read_screen
from gazedata.synthetic import plan, synthesize
from gazetrain.inference.predictor import Predictor
from support.predictors import Stub, camera_of, posed_landmarks, true_landmarks
from support.real import real_path

BLANK = np.zeros((720, 1280, 3), np.uint8)
REAL_LANDMARKS_PX = [(551, 408), (603, 405), (698, 398), (755, 393), (603, 566), (724, 557)]
FRAMINGS = {
    f"{name} {preset}": framing
    for name in ("mpiifacegaze", "gaze360", "300wlp")
    for preset, framing in SOURCES[name].framings.items()
}
every_preset = pytest.mark.parametrize("preset", ["normalized", "benchmark"])
every_framing = pytest.mark.parametrize("framing", FRAMINGS.values(), ids=FRAMINGS)


@pytest.fixture(autouse=True)
def open_eyes(monkeypatch):
    """Also in a blank image."""
    read_eyes = builtin.read_eyes
    monkeypatch.setattr(builtin, "read_eyes", lambda *a: read_eyes(*a)._replace(eyes="open"))


def scenes_all_over_the_frame():
    shots = iter(plan("mpiifacegaze", subjects=9, frames=1))
    for x, distance_mm in ((-0.52, 400), (0, 900), (0.52, 650)):
        for y in (-0.26, 0, 0.26):
            scene = next(shots).scene
            shift_mm = distance_mm * np.array([x, y, 1]) - scene.face_center_mm
            yield replace(
                scene,
                head_position_mm=scene.head_position_mm + shift_mm,
                gaze_origin_mm=scene.gaze_origin_mm + shift_mm,
            )


def published_rotation(scene, framing):
    """Zhang et al. 2018, aimed at a point below the face centre."""
    sideways = scene.head_rotation[:, 0] if framing.remove_roll else [1, 0, 0]
    down = unit(np.cross(scene.face_center_mm, sideways))
    z = unit(scene.face_center_mm + framing.below_center_mm * down)
    y = unit(np.cross(z, sideways))
    return np.array([np.cross(y, z), y, z])


def predict_with(answer, framing, scene, **options):
    predictor = Predictor(
        Stub(answer, framing), None, CalibratedCamera(camera_of(scene)), **options
    )
    return predictor.from_landmarks(BLANK, [true_landmarks(scene)])[0]


@every_framing
def test_the_true_normalized_answer_comes_back_as_the_truth_anywhere_in_the_frame(framing):
    for scene in scenes_all_over_the_frame():
        turn, distance_mm = published_rotation(scene, framing), np.linalg.norm(scene.face_center_mm)
        scale = [1, 1, 600 / distance_mm if framing.gaze_labels == "2014" else 1]
        face = predict_with(unit(scale * (turn @ scene.gaze)), framing, scene)
        assert angle_between_deg(face.gaze, scene.gaze) < 0.01
        assert np.linalg.norm(face.origin_mm - scene.face_center_mm) < 0.5
        head = predict_with(turn @ scene.head_rotation, framing, scene)
        assert head.gaze is None
        assert rotation_between_deg(head.head_rotation, scene.head_rotation) < 0.05


@every_framing
def test_the_face_lies_in_the_crop_where_the_framing_says(framing):
    scene = plan("mpiifacegaze", subjects=1, frames=1)[0].scene
    roll = cv2.Rodrigues(np.radians([0.0, 0, 20]))[0]
    scene = replace(scene, head_rotation=roll, head_position_mm=roll @ [0, -22.865, 700])
    (view,) = frame_faces([locate(true_landmarks(scene), camera_of(scene))], framing)
    left_mm, right_mm = (view.labels.eye_centers_px - 112) / framing.px_per_mm
    turn = np.eye(2) if framing.remove_roll else roll[:2, :2]
    expected_mm = np.array([[-33.2, -22.9], [33.2, -22.9]]) @ turn.T - (0, framing.below_center_mm)
    assert np.abs([left_mm, right_mm] - expected_mm).max() < 0.2


@every_preset
def test_a_shards_label_gives_the_target_on_the_screen(preset, tmp_path):
    synthesize("mpiifacegaze", tmp_path / "raw", subjects=1, frames=3, workers=1)
    normalize_dataset("mpiifacegaze", tmp_path / "raw", tmp_path / "out", preset=preset, workers=1)
    shards, folder = open_shards(tmp_path / "out"), tmp_path / "raw" / "p00" / "Calibration"
    for number, shot in enumerate(plan("mpiifacegaze", subjects=1, frames=3)):
        sample = shards[number]
        stub = Stub(sample.labels.gaze, shards.manifest.settings.framing)
        predictor = Predictor(
            stub, None, read_intrinsics(folder / "Camera.mat"), read_screen(folder)
        )
        image = read_photo(tmp_path / "raw" / shot.source)
        (face,) = predictor.from_landmarks(image, [true_landmarks(shot.scene)])
        assert np.abs(face.screen_px - shot.target_px).max() < 0.5
        assert np.abs(stub.images[0].astype(int) - sample.image).mean() < 2  # The shard's JPEG.
        assert np.abs(stub.eye_centers_px[0] - sample.labels.eye_centers_px).max() < 1


def test_a_look_away_from_the_screen_has_no_point_on_it():
    scene = plan("mpiifacegaze", subjects=1, frames=1)[0].scene
    screen = Screen(300, 200, 1500, 1000, corner_mm=(150, 10, 0))
    assert predict_with((0, 0, 1), Framing(), scene, screen=screen).screen_px is None
    at_camera = predict_with((0, 0, -1), Framing(), scene, screen=screen)
    assert at_camera.screen_px == pytest.approx([750, -50], abs=0.01)


def real_frame(preset):
    root = real_path("MPIIFaceGaze")
    source = open_source("mpiifacegaze", root)
    (entry,), framing = source.entries(), source.framings[preset]
    (stored,) = normalize_faces([source.load(entry).face], framing)
    intrinsics = read_intrinsics(root / "p00" / "Calibration" / "Camera.mat")
    return (
        read_photo(root / entry.source),
        stored,
        Predictor(Stub(framing=framing), None, intrinsics),
    )


@every_preset
def test_the_same_pose_gives_the_same_pixels_on_a_real_frame(preset):
    image, stored, predictor = real_frame(preset)
    labels = stored.labels
    pose = labels.camera_to_normalized.T @ labels.head_rotation, labels.face_center_mm
    predictor.from_landmarks(image, [posed_landmarks(predictor.camera(image), *pose)])
    difference = np.abs(predictor.backend.images[0].astype(int) - stored.crop(image))
    # The stored pose is rounded, and OpenCV 4 turns that into steps of 1/32 px.
    assert difference.max() <= (3 if cv2.__version__.startswith("4") else 1)
    assert difference.mean() < 0.02


def test_found_landmarks_frame_a_real_face_like_the_dataset(finder):
    image, stored, predictor = real_frame("normalized")
    (found,) = find_faces(finder, image)
    (live,) = frame_faces([locate(found, predictor.camera(image))], Framing())
    flat_px = stored.camera.undistort(np.array(REAL_LANDMARKS_PX, float))[None]
    here, there = (cv2.perspectiveTransform(flat_px, view.homography) for view in (live, stored))
    assert 0 < np.linalg.norm(here - there, axis=-1).mean() < 5
