"""The normalizer, against the published construction and against its own pixels."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gazedata import Camera, Face, Framing, normalize_faces
from gazedata.geometry import rotation_between_deg
from gazedata.normalize import normalizing_rotation
from gazedata.synthetic.scene import FACE_CENTER_MM, LANDMARKS_MM

MATRIX = np.array([[1000, 0, 630], [0, 1010, 355], [0, 0, 1.0]])
STRONG_LENS = np.array([-0.35, 0.12, 0.004, -0.003, 0.0])
ON_AXIS_MM = np.array([0, 0, 600.0])

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
centers_mm = st.tuples(st.floats(-150, 150), st.floats(-100, 100), st.floats(400, 900)).map(
    np.array
)


def head(pitch_deg, yaw_deg, roll_deg):
    return Rotation.from_euler("XYZ", [-pitch_deg, yaw_deg, roll_deg], degrees=True).as_matrix()


def zhang_rotation(center_mm, head_rotation):
    z = center_mm / np.linalg.norm(center_mm)
    y = np.cross(z, head_rotation[:, 0])
    y /= np.linalg.norm(y)
    return np.array([np.cross(y, z), y, z])


def spot_center_px(crop, near_px):
    rows, columns = np.indices(crop.shape[:2])
    weights = crop[..., 0] * (np.hypot(columns - near_px[0], rows - near_px[1]) < 14)
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


@quick
@given(centers_mm, st.floats(-40, 40), st.floats(-25, 25), st.floats(-180, 180))
def test_near_frontal_heads_follow_the_published_construction(center_mm, pitch, yaw, roll):
    pose = head(0, 0, roll) @ head(pitch, yaw, 0)
    assert normalizing_rotation(center_mm, pose) == pytest.approx(zhang_rotation(center_mm, pose))


@pytest.mark.parametrize("yaw_deg", [-99, -90, -80, 80, 90, 99, 170])
def test_profiles_stay_upright(yaw_deg):
    pose = head(0, 0, 25) @ head(10, yaw_deg, 0)
    down = (normalizing_rotation(ON_AXIS_MM, pose) @ pose)[:, 1]
    assert down[0] == pytest.approx(0, abs=1e-9)
    assert down[1] > 0.9


def test_the_roll_rule_has_no_jump_from_frontal_to_profile():
    poses = np.array([head(20, yaw_deg, 10) for yaw_deg in np.arange(-110, 110, 0.5)])
    rotations = normalizing_rotation(np.tile(ON_AXIS_MM, (len(poses), 1)), poses)
    assert rotation_between_deg(rotations[1:], rotations[:-1]).max() < 2


def landmark_errors_px(framing):
    """How far spots drawn through a strong lens lie, in the crop, from their ideal places."""
    center_mm, pose = np.array([210, -80, 520.0]), head(-12, 25, 15)
    points_mm = (LANDMARKS_MM - FACE_CENTER_MM) @ pose.T + center_mm
    seen_px = cv2.projectPoints(points_mm, np.zeros(3), np.zeros(3), MATRIX, STRONG_LENS)[0][:, 0]
    rows, columns = np.ogrid[:720, :1280]
    spots = sum(np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18) for x, y in seen_px)
    image = np.dstack([(255 * spots).round().astype(np.uint8)] * 3)

    face = Face(Camera(MATRIX, STRONG_LENS), center_mm, pose, eye_centers_px=seen_px[1:3])
    (view,) = normalize_faces([face], framing)
    rotated = (
        points_mm @ zhang_rotation(center_mm, pose).T * (1, 1, 600 / np.linalg.norm(center_mm))
    )
    ideal_px = (960 * rotated[:, :2] / rotated[:, 2:] + 112) * framing.size_px / 224
    crop = view.crop(image)
    drawn_px = np.array([spot_center_px(crop, place) for place in ideal_px])
    return (
        np.linalg.norm(drawn_px - ideal_px, axis=1).max(),
        np.linalg.norm(view.labels.eye_centers_px - ideal_px[1:3], axis=1).max(),
    )


@pytest.mark.parametrize("size_px", [112, 224, 300])
def test_landmarks_seen_through_a_strong_lens_land_in_their_place(size_px):
    assert max(landmark_errors_px(Framing(size_px))) < 0.1


def test_without_lens_correction_they_do_not():
    center_mm = np.array([210, -80, 520.0])
    face = Face(Camera(MATRIX, STRONG_LENS), center_mm)
    seen_px = cv2.projectPoints(center_mm, np.zeros(3), np.zeros(3), MATRIX, STRONG_LENS)[0]
    image = cv2.circle(np.zeros((720, 1280, 3), np.uint8), seen_px[0, 0].astype(int), 4, 255, -1)
    for correct_lens in (True, False):
        (view,) = normalize_faces([face], Framing(correct_lens=correct_lens))
        assert (view.crop(image)[112, 112, 0] == 255) == correct_lens


def test_2014_labels_scale_the_tangent_by_the_distance():
    face = Face(Camera(MATRIX), np.array([0, 0, 450.0]), gaze=np.array([-100, 0, -400.0]))
    for labels, tangent in (("2018", 0.25), ("2014", 0.25 * 450 / 600)):
        x, _, z = normalize_faces([face], Framing(gaze_labels=labels))[0].labels.gaze
        assert x / z == pytest.approx(tangent)


def test_a_large_photo_shrinks_without_aliasing():
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    face = Face(Camera.aimed_at(np.full(2, 750.0), px_per_mm=10))
    assert normalize_faces([face], Framing(64))[0].crop(noise).std() < 8


def test_mirrored_labels_are_those_of_the_mirrored_scene():
    def labels(sign):
        eyes_px = (630, 355) + np.array([[-20, -40], [80, -30.0]])[::sign] * (sign, 1)
        center_mm, gaze = np.array([20.0 * sign, 5, 550]), np.array([90.0 * sign, 40, -500])
        face = Face(Camera(MATRIX), center_mm, head(10, 30 * sign, 5 * sign), gaze, eyes_px)
        return normalize_faces([face], Framing())[0].labels

    mirrored, truth = labels(1).mirror(224), labels(-1)
    assert mirrored.mirrored
    assert mirrored.gaze == pytest.approx(truth.gaze)
    assert mirrored.head_rotation == pytest.approx(truth.head_rotation)
    # The virtual camera's axis is at pixel 112, and a flip mirrors about 111.5.
    assert mirrored.eye_centers_px == pytest.approx(truth.eye_centers_px - (1, 0))
