"""Directions and rotations, over any batch shape.

Every frame has OpenCV's axes: x to the image's right, y down, z into the scene. Looking into the
camera is (0, 0, -1). Positive pitch is up, and positive yaw is towards the image's left.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]

_MIRROR = np.array([-1.0, 1.0, 1.0])


class GazeAngles(NamedTuple):
    pitch_rad: FloatArray
    yaw_rad: FloatArray


class EulerAngles(NamedTuple):
    """Head pose as 300W-LP and AFLW2000 state it: Rx(-pitch) Ry(yaw) Rz(roll)."""

    pitch_rad: FloatArray
    yaw_rad: FloatArray
    roll_rad: FloatArray


def unit(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def rotate(rotation: FloatArray, vectors: FloatArray) -> FloatArray:
    """Rotate vectors (..., 3) by matrices (..., 3, 3)."""
    return (rotation @ vectors[..., None])[..., 0]


def gaze_to_angles(gaze: FloatArray) -> GazeAngles:
    """The angles (...) of directions (..., 3) of any length."""
    x, y, z = np.moveaxis(gaze, -1, 0)
    return GazeAngles(pitch_rad=np.arctan2(-y, np.hypot(x, z)), yaw_rad=np.arctan2(-x, -z))


def angles_to_gaze(*, pitch_rad: ArrayLike, yaw_rad: ArrayLike) -> FloatArray:
    """Unit vectors (..., 3) from angles of one shape (...)."""
    level = np.cos(pitch_rad)
    return -np.stack([level * np.sin(yaw_rad), np.sin(pitch_rad), level * np.cos(yaw_rad)], -1)


def angle_between_deg(first: FloatArray, second: FloatArray) -> FloatArray:
    """The angle between directions (..., 3). Unlike arccos, this form is exact near zero."""
    sine = np.linalg.norm(np.cross(first, second), axis=-1)
    return np.degrees(np.arctan2(sine, (first * second).sum(-1)))


def axis_rotation(axis: str, angle_rad: ArrayLike) -> FloatArray:
    """Right-handed rotations (..., 3, 3) about the axis "x", "y" or "z"."""
    k = "xyz".index(axis)
    i, j = (k + 1) % 3, (k + 2) % 3
    rotation = np.zeros((*np.shape(angle_rad), 3, 3))
    rotation[..., k, k] = 1
    rotation[..., i, i] = rotation[..., j, j] = np.cos(angle_rad)
    rotation[..., j, i] = np.sin(angle_rad)
    rotation[..., i, j] = -rotation[..., j, i]
    return rotation


def rotation_from_vector(rodrigues_rad: FloatArray) -> FloatArray:
    """The rotation (3, 3) about one vector (3,), by its length."""
    return np.asarray(cv2.Rodrigues(rodrigues_rad)[0], np.float64)


def euler_to_rotation(
    *, pitch_rad: ArrayLike, yaw_rad: ArrayLike, roll_rad: ArrayLike
) -> FloatArray:
    """Head-to-camera rotations (..., 3, 3); see `EulerAngles`."""
    nod = axis_rotation("x", np.negative(pitch_rad))
    return nod @ axis_rotation("y", yaw_rad) @ axis_rotation("z", roll_rad)


def rotation_to_euler(head_rotation: FloatArray) -> EulerAngles:
    """The angles of rotations (..., 3, 3). Each has two sets: this is the one nearer to zero."""
    m = head_rotation
    pitch_rad = np.arctan2(m[..., 1, 2], m[..., 2, 2])
    yaw_rad = np.arctan2(m[..., 0, 2], np.hypot(m[..., 0, 0], m[..., 0, 1]))
    roll_rad = np.arctan2(-m[..., 0, 1], m[..., 0, 0])
    first = np.stack([pitch_rad, yaw_rad, roll_rad])
    second = wrap_rad(np.stack([pitch_rad, -yaw_rad, roll_rad]) + np.pi)
    # A face that is upside down has a roll near 180 degrees, and not a pitch and a yaw.
    is_past_profile = (np.abs(second).max(0) < np.abs(first).max(0)) & (np.abs(yaw_rad) > np.pi / 4)
    return EulerAngles(*np.where(is_past_profile, second, first))


def facing_direction(head_rotation: FloatArray) -> FloatArray:
    """Where the nose of each head (..., 3, 3) points, as a gaze would."""
    return -head_rotation[..., :, 2]


def rotation_between_deg(first: FloatArray, second: FloatArray) -> FloatArray:
    """The geodesic distance: the angle of the rotation from one (..., 3, 3) to the other."""
    twice_sine = np.linalg.norm(np.cross(first, second).sum(-2), axis=-1)
    return np.degrees(np.arctan2(twice_sine, (first * second).sum((-2, -1)) - 1))


def wrap_rad(angle_rad: FloatArray) -> FloatArray:
    """The same angles, from -pi to pi."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def mirror_gaze(gaze: FloatArray) -> FloatArray:
    """Directions (..., 3) as the left-right mirror image shows them."""
    return gaze * _MIRROR


def mirror_rotation(head_rotation: FloatArray) -> FloatArray:
    """Head rotations (..., 3, 3) as the left-right mirror image shows them."""
    return head_rotation * np.outer(_MIRROR, _MIRROR)


def angles_deg(gaze: FloatArray) -> FloatArray:
    """The pitch and the yaw (..., 2) of directions (..., 3)."""
    return np.degrees(np.stack(gaze_to_angles(gaze), axis=-1))


def head_angles_deg(head_rotation: FloatArray) -> FloatArray:
    """(..., 3): the pitch and yaw of the facing direction, and the roll about that direction.

    300W-LP's Euler angles would give an upright profile any pitch and roll.
    """
    roll_deg = np.degrees(np.arctan2(head_rotation[..., 1, :1], head_rotation[..., 1, 1:2]))
    return np.concatenate([angles_deg(facing_direction(head_rotation)), roll_deg], axis=-1)
