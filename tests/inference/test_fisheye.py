"""A fisheye lens, against the equidistant model written out by hand."""

import cv2
import numpy as np
import pytest

from gazedata import Camera, Framing, open_shards
from gazedata.geometry import angle_between_deg
from gazedata.normalize import Face, normalize_faces
from support.commands import run
from support.predictors import write_table

FOCAL_PX, K1 = 400, -0.02
MATRIX = np.array([[FOCAL_PX, 0, 479.5], [0, FOCAL_PX, 269.5], [0, 0, 1]])
FISHEYE = Camera(MATRIX, np.array([K1, 0, 0, 0]), fisheye=True)


def seen_px(points_mm):
    radius_mm = np.hypot(points_mm[..., 0], points_mm[..., 1])[..., None]
    angle_rad = np.arctan2(radius_mm, points_mm[..., 2:])
    radius_px = FOCAL_PX * angle_rad * (1 + K1 * angle_rad**2)
    return MATRIX[:2, 2] + radius_px * points_mm[..., :2] / radius_mm


def test_a_point_far_off_the_axis_lands_in_the_middle_of_its_crop():
    center_mm = np.array([700.0, 100, 400])
    (center_px,) = FISHEYE.project(center_mm[None])
    assert center_px == pytest.approx(seen_px(center_mm))
    flat_px = FISHEYE.undistort(center_px[None])[0]
    assert flat_px == pytest.approx([479.5 + 700, 269.5 + 100])
    image = np.zeros((540, 960, 3), np.uint8)
    cv2.circle(image, np.round(16 * center_px).astype(int), 80, (255,) * 3, -1, shift=4)
    (view,) = normalize_faces([Face(FISHEYE, center_mm)], Framing(64))
    assert np.argwhere(view.crop(image)[..., 0] > 127).mean(0) == pytest.approx([32, 32], abs=1)


def test_a_face_is_placed_through_the_lens(finder, astronaut, tmp_path):
    """One portrait hangs square to the line of sight: ahead, and then 55 degrees to the right."""
    rows, portrait = [], np.ascontiguousarray(astronaut[:256, 100:356, ::-1])
    corners_px = np.indices((256, 256), float)[::-1].transpose(1, 2, 0)
    for name, angle_rad in (("ahead.png", 0.0), ("aside.png", np.radians(55))):
        flat_mm = np.dstack([1.5 * (corners_px - 127.4), np.full((256, 256), 450)])
        points_px = seen_px(flat_mm @ cv2.Rodrigues(np.array([0, angle_rad, 0]))[0].T)
        image = np.zeros((540, 960, 3), np.uint8)
        columns, lines = np.round(points_px).astype(int).transpose(2, 0, 1)
        image[lines, columns.clip(max=959)] = portrait
        cv2.imwrite(str(tmp_path / name), cv2.morphologyEx(image, cv2.MORPH_CLOSE, np.ones((2, 2))))
        rows.append({"image": name, "subject": "a", "pitch_deg": 0, "yaw_deg": 0})
    camera = tmp_path / "camera.yml"
    camera.write_text(f"K: {MATRIX.tolist()}\nD: [{K1}, 0, 0, 0]\ndistortion_model: fisheye")
    table = write_table(tmp_path / "labels.csv", rows)
    run("normalize", "custom", table, tmp_path / "out", "--camera", camera, "--size", 32)
    ahead_mm, aside_mm = (sample.labels.face_center_mm for sample in open_shards(tmp_path / "out"))
    assert angle_between_deg(ahead_mm, aside_mm) == pytest.approx(55, abs=1)
    assert np.linalg.norm(aside_mm) == pytest.approx(np.linalg.norm(ahead_mm), rel=0.1)
