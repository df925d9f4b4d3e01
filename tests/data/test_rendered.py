"""The three raw layouts, against the renderer's own truth."""

import io
import shutil

import cv2
import numpy as np
import PIL.Image
import pytest
from scipy.io import loadmat, savemat
from scipy.spatial.transform import Rotation

from gazedata import normalize_dataset, open_shards
from gazedata.geometry import angle_between_deg, rotation_between_deg
from gazedata.sources import open_source
from gazedata.sources.base import Entry
from gazedata.synthetic import plan, synthesize
from gazedata.synthetic.scene import FORWARD, Avatar, rotation_from_angles
from support.posed import write_one_frame

SIZES = {"mpiifacegaze": (2, 4), "gaze360": (3, 20), "300wlp": (3, 8)}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rendered")
    for name, (subjects, frames) in SIZES.items():
        synthesize(name, folder / name, subjects=subjects, frames=frames, workers=1)
    return folder


def truth(dataset):
    subjects, frames = SIZES[dataset]
    return {shot.source: shot for shot in plan(dataset, subjects=subjects, frames=frames)}


def normalized(dataset, raw, out, **options):
    normalize_dataset(dataset, raw, out, workers=1, **options)
    return open_shards(out)


def test_mpiifacegaze_labels_rotate_back_to_the_true_ones(raw, tmp_path):
    shards, shots = (
        normalized("mpiifacegaze", raw / "mpiifacegaze", tmp_path),
        truth("mpiifacegaze"),
    )
    assert [sample.source for sample in shards] == list(shots)
    assert shards.manifest.dataset.rendering_seed == 0
    for sample in shards:
        labels, scene = sample.labels, shots[sample.source].scene
        back = labels.camera_to_normalized.T
        assert angle_between_deg(back @ labels.gaze, scene.gaze) < 1e-4
        assert rotation_between_deg(back @ labels.head_rotation, scene.head_rotation) < 1e-3
        assert labels.head_rotation[1, 0] == pytest.approx(0, abs=1e-9)


def test_a_red_frame_gives_a_red_crop(raw, tmp_path):
    root = shutil.copytree(raw / "mpiifacegaze", tmp_path / "raw")
    PIL.Image.new("RGB", (1280, 720), (200, 100, 0)).save(root / "p00/day01/0001.jpg")
    sample = normalized("mpiifacegaze", root, tmp_path / "out", size_px=32)[0]
    stored = PIL.Image.open(io.BytesIO(sample.jpeg))
    assert stored.getpixel((16, 16)) == pytest.approx((200, 100, 0), abs=3)


def test_evaluation_lists_mirror_right_lines_and_keep_repeats(raw, tmp_path):
    (tmp_path / "p00.txt").write_text("day01/0002.jpg left\n" + "day01/0002.jpg right\n" * 2)
    (tmp_path / "p01.txt").write_text("day01/0001.jpg left\nday09/0001.jpg left\n")
    options = {"evaluation_lists": tmp_path, "max_damaged": 0.5, "preset": "benchmark"}
    shards = normalized("mpiifacegaze", raw / "mpiifacegaze", tmp_path / "out", **options)
    left, right, repeat, _ = shards
    assert [sample.labels.mirrored for sample in shards] == [False, True, True, False]
    assert right.labels.gaze == pytest.approx(left.labels.gaze * (-1, 1, 1))
    assert cv2.absdiff(right.image, left.image[:, ::-1].copy()).mean() < 1
    assert repeat.jpeg == right.jpeg
    assert repeat.key != right.key
    assert shards.manifest.filtered == {"not in the evaluation list": 6}
    assert shards.manifest.damaged == {"listed but not annotated": 1}


def test_gaze360_gaze_rotates_with_the_eye_line(raw, tmp_path):
    shards, shots = normalized("gaze360", raw / "gaze360", tmp_path), truth("gaze360")
    assert shards.manifest.filtered == {"the unused split": 3, "no face": 6}
    assert len(shards) == 51
    unrotated = 0
    for sample in shards:
        shot = shots[sample.source]
        across_px, down_px = np.diff(shot.scene.eye_centers_px, axis=0)[0]
        has_eye_line = sample.labels.eye_centers_px is not None
        assert has_eye_line or not all(shot.has_eyes) or across_px < 35 * shot.scene.px_per_mm
        unrotated += not has_eye_line
        level = Rotation.from_euler("z", -np.arctan2(down_px, across_px) * has_eye_line)
        assert angle_between_deg(sample.labels.gaze, level.apply(shot.scene.gaze)) < 1e-6
        assert (sample.subject, sample.split) == (shot.subject, shot.split)
    assert shards.manifest.unrotated == unrotated >= 6


def test_gaze360_eyes_are_level_in_the_pixels(raw, tmp_path):
    """Each image is replaced by two spots at the true eye centres."""
    root, shots = shutil.copytree(raw / "gaze360", tmp_path / "raw"), truth("gaze360")
    for source, shot in shots.items():
        rows, columns = np.indices(shot.scene.camera.size_px[::-1])
        eyes_px = shot.scene.eye_centers_px
        spots = [np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8) for x, y in eyes_px]
        cv2.imwrite(str(root / source), (255 * np.maximum(*spots)).astype(np.uint8))
    shards = normalized("gaze360", root, tmp_path / "out")
    levelled = np.flatnonzero(shards.with_label("eye_centers_px"))
    assert len(levelled) > 30
    for sample in map(shards.__getitem__, levelled):
        centers_px = cv2.connectedComponentsWithStats(np.uint8(sample.image[..., 0] > 60))[3][1:]
        centers_px = centers_px[centers_px[:, 0].argsort()]
        assert abs(centers_px[0, 1] - centers_px[1, 1]) < 0.6
        assert centers_px == pytest.approx(sample.labels.eye_centers_px, abs=0.6)


def test_gaze360_benchmark_keeps_the_label_and_pads_at_the_edge(raw, tmp_path):
    shards = normalized("gaze360", raw / "gaze360", tmp_path, preset="benchmark")
    shots = truth("gaze360")
    for sample in shards:
        assert sample.labels.gaze == pytest.approx(shots[sample.source].scene.gaze)
    assert any(sample.image[:, [0, -1]].max(axis=(0, 2)).min() < 5 for sample in shards)


def test_gaze360_metadata_of_the_real_size_is_listed(raw, tmp_path):
    small = loadmat(raw / "gaze360/metadata.mat")
    rows = np.arange(197_588) % 60
    keys = [key for key in small if key.endswith("_bbox") or key == "gaze_dir"]
    large = {key: small[key][rows] for key in keys}
    large |= {key: small[key][:, rows] for key in ("recording", "person_identity", "split")}
    large |= {"recordings": small["recordings"], "frame": np.arange(len(rows))}
    savemat(tmp_path / "metadata.mat", large)
    (tmp_path / "imgs").symlink_to(raw / "gaze360/imgs")
    entries = list(open_source("gaze360", tmp_path).entries())
    usable = np.array([s.has_face and s.split != "unused" for s in truth("gaze360").values()])
    assert [isinstance(entry, Entry) for entry in entries] == usable[rows].tolist()
    assert entries[-1].place == "metadata.mat, row 197588"


@pytest.mark.parametrize("preset", ["normalized", "benchmark"])
def test_300w_lp_poses_are_true_and_the_fields_filter_applies(raw, tmp_path, preset):
    shards, shots = normalized("300wlp", raw / "300wlp", tmp_path, preset=preset), truth("300wlp")
    within = {source for source, shot in shots.items() if np.abs(shot.angles_deg).max() <= 99}
    assert {sample.source for sample in shards} == within != set(shots)
    assert len(shards.subjects()) == 3
    for sample in shards:
        labels, scene = sample.labels, shots[sample.source].scene
        rotation = labels.camera_to_normalized
        assert rotation[2] == pytest.approx([0, 0, 1])
        assert np.allclose(rotation, np.eye(3)) == (preset == "benchmark")
        assert rotation_between_deg(rotation.T @ labels.head_rotation, scene.head_rotation) < 1e-3
        assert labels.gaze is None


def test_aflw2000s_hidden_landmarks_do_not_move_the_crop(raw, tmp_path):
    """It stores them as -1, which spoils a box around `pt2d`."""
    frontal = min(truth("300wlp").values(), key=lambda shot: np.abs(shot.angles_deg).max())
    image = raw / "300wlp" / frontal.source
    variables = loadmat(image.with_suffix(".mat"), variable_names=["Pose_Para", "pt2d"])
    pose, points_px = variables["Pose_Para"], variables["pt2d"][:, :21]
    (tmp_path / "raw").mkdir()
    for hidden in (0, 7):
        points_px[:, :hidden] = -1
        shutil.copy(image, tmp_path / f"raw/image{hidden:05d}.jpg")
        savemat(tmp_path / f"raw/image{hidden:05d}.mat", {"Pose_Para": pose, "pt2d": points_px})
    whole, hiding = normalized("aflw2000", tmp_path / "raw", tmp_path / "out", preset="benchmark")
    assert hiding.jpeg == whole.jpeg


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, -1), (1, -1, -1)])
def test_one_pose_gives_the_same_labels_and_image_in_every_layout(tmp_path, signs):
    pose = rotation_from_angles(*np.multiply(signs, (10, 20, 15)))
    gaze = pose @ rotation_from_angles(*np.multiply(signs[:2], (12, 15))) @ FORWARD
    samples = []
    for dataset in SIZES:
        write_one_frame(dataset, tmp_path / dataset, Avatar.draw(0), pose, gaze)
        samples += normalized(dataset, tmp_path / dataset, tmp_path / f"{dataset}-out")
    mpii, gaze360, large_pose = (sample.labels for sample in samples)
    assert np.sign(mpii.gaze).tolist() == [-signs[1], -signs[0], -1]
    assert angle_between_deg(mpii.gaze, gaze360.gaze) < 0.5
    assert rotation_between_deg(mpii.head_rotation, large_pose.head_rotation) < 0.01
    assert mpii.eye_centers_px == pytest.approx(large_pose.eye_centers_px, abs=4)
    assert cv2.absdiff(samples[0].image, samples[2].image)[50:190, 60:160].mean() < 10
