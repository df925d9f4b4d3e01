"""Finding and following faces, and getting the finder's files."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import cv2
import numpy as np
import pytest

from gazedata import GazekitError
from gazedata.common.files import cache_folder
from gazedata.faces import Tracker, find_faces, locate, open_finder, weights
from gazedata.faces.search import main_face
from gazedata.geometry import rotation_between_deg, rotation_to_euler
from gazedata.normalize import normalizing_rotation
from gazedata.synthetic import plan, render
from support.predictors import aflw_trials, camera_of, true_landmarks
from support.real import real_path

ASTRONAUT_EYES_PX = [[203, 101], [246, 104]]


def eyes_px(landmarks):
    return landmarks.points_px[:4].reshape(2, 2, 2).mean(1)


def crowd(astronaut, placings):
    """A 720p picture with a copy of the head at each (x, y, scale), and where its eyes are."""
    image, truths = np.full((720, 1280, 3), 128, np.uint8), []
    for x, y, scale in placings:
        head = cv2.resize(astronaut[:240, 110:340], None, None, scale, scale, cv2.INTER_AREA)
        image[y : y + head.shape[0], x : x + head.shape[1]] = head
        truths.append((np.array(ASTRONAUT_EYES_PX) - (110, 0)) * scale + (x, y))
    return image, truths


class Counting:
    def __init__(self, finder):
        self.finder, self.landmarks, self.detections = finder, finder.landmarks, 0
        self.likelihood = finder.likelihood

    def detect(self, image, window):
        self.detections += 1
        return self.finder.detect(image, window)


def test_finds_large_and_small_faces_once_each_and_the_largest_first(finder, astronaut):
    placings = [(20, 100, 2.2), (600, 20, 1.0), (900, 400, 0.6), (1180, 620, 0.4)]
    image, truths = crowd(astronaut, placings)
    found = find_faces(finder, image)
    assert len(found) == 4
    for landmarks, truth, (*_, scale) in zip(found, truths, placings, strict=True):
        assert np.abs(eyes_px(landmarks) - truth).max() < 1.5 + 2 * scale


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (480, 640)])
def test_noise_has_no_face(finder, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    assert find_faces(finder, noise) == []


def test_photos_of_things_have_no_face(finder):
    data = pytest.importorskip("skimage.data")
    assert [find_faces(finder, image) for image in (data.coffee(), data.rocket())] == [[], []]


def test_a_video_is_followed_and_not_searched(finder, frames):
    counting = Counting(finder)
    track = Tracker(counting)
    track(frames[0])
    counting.detections = 0
    for image in frames[1:]:
        (followed,) = track(image)
    assert counting.detections <= len(frames) // 4
    (afresh,), (at_first,) = find_faces(finder, frames[-1]), find_faces(finder, frames[0])
    assert np.abs(followed.points_px - afresh.points_px).max() < 3
    assert np.abs(followed.points_px - at_first.points_px).max() > 20


def test_faces_come_jump_and_go(finder, astronaut):
    large, small, moved = (20, 100, 2.0), (1180, 620, 0.4), (700, 50, 1.0)
    track = Tracker(finder)
    assert track(crowd(astronaut, [])[0]) == []
    assert len(track(crowd(astronaut, [large])[0])) == 1
    image, (truth,) = crowd(astronaut, [moved])
    assert np.abs(eyes_px(*track(image)) - truth).max() < 4
    image, truths = crowd(astronaut, [moved, small])
    both = next(faces for _ in range(200) if len(faces := track(image)) == 2)
    assert np.abs(np.array(list(map(eyes_px, both))) - truths).max() < 4
    assert track(crowd(astronaut, [])[0]) == []


def test_true_landmarks_give_the_true_pose():
    for shot in plan("mpiifacegaze", subjects=3, frames=10):
        scene = shot.scene
        face = locate(true_landmarks(scene), camera_of(scene))
        assert np.linalg.norm(face.center_mm - scene.face_center_mm) < 0.2
        assert rotation_between_deg(face.head_rotation, scene.head_rotation) < 0.2
    collapsed = replace(true_landmarks(scene), points_px=np.ones((6, 2)))
    assert locate(collapsed, camera_of(scene)) is None


def test_found_landmarks_give_a_frontal_head_no_false_turn(finder):
    """Six coplanar points alone turn a face that is narrower than the model to one side."""
    errors_deg = []
    for shot in plan("mpiifacegaze", subjects=8, frames=1, seed=3):
        facing_camera = normalizing_rotation(shot.scene.face_center_mm, np.eye(3)).T
        scene = replace(shot.scene, head_rotation=facing_camera)
        face = main_face(finder, render(scene), camera_of(scene))
        errors_deg.append(rotation_between_deg(face.head_rotation, facing_camera))
    assert np.median(errors_deg) < 5


def test_rendered_landmarks_are_found_in_order(finder):
    for shot in plan("mpiifacegaze", subjects=2, frames=1):
        (found,) = find_faces(finder, render(shot.scene))
        off_px = np.linalg.norm(found.points_px - shot.scene.landmarks_px, axis=1)
        assert off_px.max() / shot.scene.px_per_mm < 7


def test_real_faces_are_found_and_framed_like_the_dataset(finder):
    trials = aflw_trials(finder, real_path("AFLW2000", "test"))
    within_45 = [t[1:] for t in trials if np.degrees(np.abs(rotation_to_euler(t[0])).max()) <= 45]
    off_mm, pose_errors_deg = np.transpose(within_45)
    assert len(off_mm) == 197
    assert np.isfinite(off_mm).mean() >= 0.97
    assert np.nanmedian(off_mm) < 5
    assert np.nanmedian(pose_errors_deg) < 6


@pytest.fixture
def index(finder, tmp_path, monkeypatch):
    """An empty cache, and a pip that hands over a wheel of these files."""
    files, calls = weights.finder_files(), []

    def pip(command, cwd, **options):
        assert command[:4] == [sys.executable, "-m", "pip", "download"] and "shell" not in options
        calls.append(command)
        if files:
            with zipfile.ZipFile(cwd / "mediapipe.whl", "w") as wheel:
                for name, content in files.items():
                    wheel.writestr(f"mediapipe/modules/{name}", content)
        return subprocess.CompletedProcess(command, not files, b"", b"...\nNo module named pip\n")

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setenv("GAZEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(weights.FOLDER_VARIABLE, raising=False)
    return files, calls


def test_files_are_fetched_once_and_again_if_cut_short(index):
    files, calls = index
    assert weights.finder_files() == weights.finder_files() == files
    assert len(calls) == 1
    os.truncate(next(cache_folder().rglob(weights.MESH)), 1000)
    assert weights.finder_files() == files
    assert len(calls) == 2


def test_altered_files_are_never_kept(index):
    index[0][weights.MESH] += b"!"
    with pytest.raises(GazekitError, match=r"altered in .*: face_landmark\.tflite"):
        open_finder()
    assert {path.name for path in cache_folder().rglob("*.*")} == {weights.DETECTOR, weights.IRIS}


def test_without_pip_the_error_gives_the_manual_way_which_works(index, tmp_path, monkeypatch):
    files, calls = index
    weights.finder_files()
    shutil.move(cache_folder(), tmp_path / "by hand")
    files.clear()
    with pytest.raises(GazekitError, match=r"No module named pip.*pip download.*FACE_FINDER"):
        open_finder()
    monkeypatch.setenv("GAZEKIT_FACE_FINDER", str(tmp_path / "by hand"))
    assert len(weights.finder_files()) == 3 and len(calls) == 2


def test_fan_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "face_alignment", None)
    with pytest.raises(GazekitError, match=r'pip install "\.\[fan\]"'):
        open_finder("fan")


def test_fan_places_the_six_points(finder, astronaut, tmp_path, monkeypatch):
    """With random weights, so this checks the adapter and says nothing of its accuracy."""
    face_alignment = pytest.importorskip("face_alignment", reason="needs the fan extra")
    import torch

    file = tmp_path / "hub" / "checkpoints" / "2DFAN4-11f355bf06.pth.tar"
    file.parent.mkdir(parents=True)
    torch.save(face_alignment.models.FAN(4).state_dict(), file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (plain,), fan = find_faces(finder, astronaut), open_finder("fan")
    found = fan.landmarks(astronaut, plain.search_region)
    (all_px,) = fan._fan.get_landmarks_from_image(astronaut, [found.box_px])
    assert found.points_px.tolist() == all_px[[36, 39, 42, 45, 48, 54]].tolist()
    assert np.abs(found.box_px - plain.box_px).max() < 3
