"""Directions and rotations, against SciPy and values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gazedata import geometry

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
within_right_angle = st.floats(-1.5, 1.5)
any_angle = st.floats(-3.1, 3.1)
rotations = st.tuples(any_angle, any_angle, any_angle).map(Rotation.from_rotvec)


@pytest.mark.parametrize(
    ("gaze", "pitch_deg", "yaw_deg"),
    [((0, 0, -1), 0, 0), ((0, -1, -1), 45, 0), ((-1, 0, -1), 0, 45), ((2, 0, 2), 0, -135)],
)
def test_positive_pitch_is_up_and_positive_yaw_is_to_the_images_left(gaze, pitch_deg, yaw_deg):
    angles = geometry.gaze_to_angles(np.array(gaze, float))
    assert np.degrees([angles.pitch_rad, angles.yaw_rad]) == pytest.approx([pitch_deg, yaw_deg])


@quick
@given(within_right_angle, any_angle)
def test_angles_and_vectors_agree(pitch, yaw):
    gaze = geometry.angles_to_gaze(pitch_rad=pitch, yaw_rad=yaw)
    assert gaze == pytest.approx(Rotation.from_euler("YX", [yaw, -pitch]).apply([0, 0, -1]))
    assert geometry.gaze_to_angles(3 * gaze) == pytest.approx((pitch, yaw), abs=1e-9)


@quick
@given(within_right_angle, within_right_angle, within_right_angle)
def test_euler_angles_are_those_of_300w_lp(pitch, yaw, roll):
    head = geometry.euler_to_rotation(pitch_rad=pitch, yaw_rad=yaw, roll_rad=roll)
    assert head == pytest.approx(Rotation.from_euler("XYZ", [-pitch, yaw, roll]).as_matrix())
    assert geometry.rotation_to_euler(head) == pytest.approx((pitch, yaw, roll), abs=1e-9)


def test_a_head_past_profile_keeps_its_small_pitch_and_roll():
    head = Rotation.from_euler("XYZ", [-5, 97, 8], degrees=True).as_matrix()
    assert np.degrees(geometry.rotation_to_euler(head)) == pytest.approx([5, 97, 8])


@quick
@given(rotations, rotations)
def test_the_distance_between_rotations_is_geodesic(first, second):
    found_deg = geometry.rotation_between_deg(first.as_matrix(), second.as_matrix())
    assert found_deg == pytest.approx(np.degrees((first.inv() * second).magnitude()), abs=1e-9)


@pytest.mark.parametrize("angle_deg", [0, 1e-7, 30, 180])
def test_the_angle_between_directions_is_exact_near_zero(angle_deg):
    rotated = Rotation.from_euler("y", angle_deg, degrees=True).apply([0, 0, -5])
    assert geometry.angle_between_deg(np.array([0, 0, -1.0]), rotated) == pytest.approx(angle_deg)


@quick
@given(any_angle, any_angle, any_angle)
def test_mirroring_negates_yaw_and_roll(pitch, yaw, roll):
    head = Rotation.from_euler("XYZ", [pitch, yaw, roll]).as_matrix()
    twin = Rotation.from_euler("XYZ", [pitch, -yaw, -roll]).as_matrix()
    assert geometry.mirror_rotation(head) == pytest.approx(twin)
    assert geometry.mirror_gaze(geometry.facing_direction(head)) == pytest.approx(twin @ [0, 0, -1])


def test_a_batch_of_any_shape_gives_what_its_members_give():
    pitch, yaw, roll = np.random.default_rng(0).uniform(-1, 1, (3, 2, 4))
    heads = geometry.euler_to_rotation(pitch_rad=pitch, yaw_rad=yaw, roll_rad=roll)
    one = Rotation.from_euler("XYZ", [-pitch[1, 2], yaw[1, 2], roll[1, 2]])
    assert heads[1, 2] == pytest.approx(one.as_matrix())
    assert geometry.rotation_to_euler(heads).roll_rad == pytest.approx(roll)
    assert geometry.rotate(heads, np.ones((2, 4, 3)))[1, 2] == pytest.approx(one.apply([1, 1, 1]))
