"""The one normalizer: aim a virtual camera at the face, fix its distance, and remove the roll.

After Zhang, Sugano and Bulling, "Revisiting Data Normalization for Appearance-Based Gaze
Estimation" (ETRA 2018), with the lens correction in the same warp and profiles kept upright.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from .camera import VIRTUAL_DISTANCE_MM, Camera, Framing
from .geometry import (
    FloatArray,
    axis_rotation,
    mirror_gaze,
    mirror_rotation,
    rotate,
    unit,
    wrap_rad,
)
from .images import Image

LEVEL_UNTIL_RAD, UPRIGHT_FROM_RAD = math.radians(50), math.radians(75)
MAX_LINEAR_SHRINK = 2.0
MAX_SUPERSAMPLED_PX = 4096
_ON_AXIS_MM = np.array([0, 0, VIRTUAL_DISTANCE_MM])


@dataclass(frozen=True)
class Face:
    """A face as the real camera saw it. Vectors are in that camera's frame."""

    camera: Camera
    center_mm: FloatArray | None = None
    """None where the camera is `Camera.aimed_at` the face."""
    head_rotation: FloatArray | None = None
    gaze: FloatArray | None = None
    """From the face centre to the target, of any length."""
    eye_centers_px: FloatArray | None = None
    """(2, 2), image left first. Without a head rotation, their line gives the roll."""

    @property
    def position_mm(self) -> FloatArray:
        """The centre, or the point on the axis at 600 mm if it is unknown."""
        return _ON_AXIS_MM if self.center_mm is None else self.center_mm


@dataclass(frozen=True)
class Labels:
    """What is known of a normalized face, in the normalized camera's frame and the crop."""

    gaze: FloatArray | None = None
    head_rotation: FloatArray | None = None
    camera_to_normalized: FloatArray | None = None
    """The rotation before any mirroring. None if an already normalized dataset lacks it."""
    face_center_mm: FloatArray | None = None
    """In the real camera's frame."""
    eye_centers_px: FloatArray | None = None
    mirrored: bool = False
    eye_landmarks: FloatArray | None = None
    """(2, 4, 2), measured when a model needs them, and never stored. For each eye: the offsets in
    mm from the middle of its corners to its iris, upper lid and lower lid; then x and y of the
    direction in which the head faces."""

    def mirror(self, size_px: int) -> Self:
        """The labels of the crop flipped left to right."""
        gaze, head, eyes_px = self.gaze, self.head_rotation, self.eye_centers_px
        return replace(
            self,
            gaze=None if gaze is None else mirror_gaze(gaze),
            head_rotation=None if head is None else mirror_rotation(head),
            eye_centers_px=None if eyes_px is None else eyes_px[::-1] * [-1, 1] + [size_px - 1, 0],
            mirrored=not self.mirrored,
            eye_landmarks=None,
        )


@dataclass(frozen=True)
class View:
    """The geometry of a normalized face: its labels, and the warp that gives its crop."""

    labels: Labels
    camera: Camera
    homography: FloatArray
    """From the undistorted image to the crop."""
    size_px: int
    shrink: float
    """Pixels of the image to one pixel of the crop."""

    def crop(self, image: Image) -> Image:
        """Warp the face out of the image. What lies beyond the image is black."""
        # Linear interpolation aliases when it shrinks much: warp larger, then average.
        wanted = math.ceil(self.shrink / MAX_LINEAR_SHRINK)
        factor = min(wanted, MAX_SUPERSAMPLED_PX // self.size_px)
        if factor <= 1:
            return _warp(image, self.camera, self.homography, self.size_px)
        shift = (factor - 1) / 2
        enlarge = np.array([[factor, 0, shift], [0, factor, shift], [0, 0, 1]])
        large = _warp(image, self.camera, enlarge @ self.homography, self.size_px * factor)
        return cv2.resize(large, (self.size_px, self.size_px), interpolation=cv2.INTER_AREA)


def normalize_faces(faces: Sequence[Face], framing: Framing) -> list[View]:
    """Work out the geometry of many faces at once."""
    if not faces:
        return []
    cameras = [
        face.camera if framing.correct_lens else Camera(face.camera.matrix) for face in faces
    ]
    matrices = np.array([camera.matrix for camera in cameras])
    centers_mm = np.array([face.position_mm for face in faces])
    heads = np.array([_head_to_level(face) if framing.remove_roll else np.eye(3) for face in faces])

    rotations = normalizing_rotation(centers_mm, heads)
    scales = np.ones_like(centers_mm)
    scales[:, 2] = VIRTUAL_DISTANCE_MM / np.linalg.norm(centers_mm, axis=-1)
    scaled_rotations = scales[:, :, None] * rotations
    homographies = framing.camera.matrix @ scaled_rotations @ np.linalg.inv(matrices)
    shrinks = matrices[:, 0, 0] * scales[:, 2] / framing.camera.matrix[0, 0]

    gazes = np.array([_ON_AXIS_MM if face.gaze is None else face.gaze for face in faces])
    gazes = unit(rotate(scaled_rotations if framing.gaze_labels == "2014" else rotations, gazes))

    views = []
    for i, (face, camera) in enumerate(zip(faces, cameras, strict=True)):
        labels = Labels(
            gaze=None if face.gaze is None else gazes[i],
            head_rotation=None if face.head_rotation is None else rotations[i] @ face.head_rotation,
            camera_to_normalized=rotations[i],
            face_center_mm=face.center_mm,
            eye_centers_px=_eyes_in_crop(face.eye_centers_px, camera, homographies[i]),
        )
        views.append(View(labels, camera, homographies[i], framing.size_px, shrinks[i]))
    return views


def frame_faces(faces: Sequence[Face], framing: Framing) -> list[View]:
    """Normalize faces from their true centres, applying the framing's `below_center_mm`.

    `normalize_faces` ignores that offset, because a dataset's face boxes already include it.
    """
    views = normalize_faces(faces, framing)
    if not framing.below_center_mm:
        return views
    rotations = np.array([view.labels.camera_to_normalized for view in views])
    lowered = [
        replace(face, center_mm=face.position_mm + framing.below_center_mm * down)
        for face, down in zip(faces, rotations[:, 1], strict=True)
    ]
    return normalize_faces(lowered, framing)


def normalizing_rotation(center_mm: FloatArray, head_rotation: FloatArray) -> FloatArray:
    """Rotations (..., 3, 3) that aim the camera at face centres (..., 3) and remove the roll.

    The head's x axis is levelled. In a profile that axis points at the camera and tells nothing,
    so from 50 to 75 degrees sideways the rule blends into keeping the y axis upright.
    """
    z = unit(center_mm)
    y = unit(_cross(z, np.array([1.0, 0.0, 0.0])))
    aim = np.stack([_cross(y, z), y, z], axis=-2)
    head = aim @ head_rotation

    level_rad = np.arctan2(head[..., 1, 0], head[..., 0, 0])
    upright_rad = np.arctan2(-head[..., 0, 1], head[..., 1, 1])
    across_rad = np.arcsin(np.abs(head[..., 2, 0]).clip(max=1))
    # The x axis looks the same from behind: a head that faces away must stay upright, too.
    past_profile_rad = np.arcsin(-head[..., 2, 2].clip(-1, 1))
    sideways_rad = np.maximum(across_rad, UPRIGHT_FROM_RAD + past_profile_rad)
    t = np.clip((sideways_rad - LEVEL_UNTIL_RAD) / (UPRIGHT_FROM_RAD - LEVEL_UNTIL_RAD), 0, 1)
    roll_rad = level_rad + t * t * (3 - 2 * t) * wrap_rad(upright_rad - level_rad)
    return axis_rotation("z", -roll_rad) @ aim


def _cross(a: FloatArray, b: FloatArray) -> FloatArray:
    """`np.cross` takes several times as long for one face, and a video needs four a frame."""
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def gaze_as(labels: Labels, stored: Framing, wanted: Framing) -> FloatArray | None:
    """A gaze label in another convention. Where the distance is unknown, the two are equal."""
    center_mm = labels.face_center_mm
    if labels.gaze is None or center_mm is None or stored.gaze_labels == wanted.gaze_labels:
        return labels.gaze
    scale = VIRTUAL_DISTANCE_MM / np.linalg.norm(center_mm)
    return unit(labels.gaze * [1, 1, scale if wanted.gaze_labels == "2014" else 1 / scale])


def gaze_in_camera(labels: Labels, framing: Framing) -> FloatArray:
    """A gaze label back in the real camera's frame: unscaled, unmirrored and unrotated."""
    gaze = gaze_as(labels, framing, Framing(gaze_labels="2018"))
    assert gaze is not None and labels.camera_to_normalized is not None
    return (mirror_gaze(gaze) if labels.mirrored else gaze) @ labels.camera_to_normalized


def head_in_camera(labels: Labels) -> FloatArray:
    """The same for a head rotation."""
    head = labels.head_rotation
    assert head is not None and labels.camera_to_normalized is not None
    return labels.camera_to_normalized.T @ (mirror_rotation(head) if labels.mirrored else head)


def _head_to_level(face: Face) -> FloatArray:
    if face.head_rotation is not None:
        return face.head_rotation
    if face.eye_centers_px is None:
        return np.eye(3)
    across_px, down_px = face.eye_centers_px[1] - face.eye_centers_px[0]
    return axis_rotation("z", math.atan2(down_px, across_px))


def _eyes_in_crop(
    eyes_px: FloatArray | None, camera: Camera, homography: FloatArray
) -> FloatArray | None:
    if eyes_px is None:
        return None
    moved = cv2.perspectiveTransform(camera.undistort(eyes_px)[None], homography)[0]
    return moved if moved[0, 0] <= moved[1, 0] else moved[::-1]


def _warp(image: Image, camera: Camera, homography: FloatArray, size_px: int) -> Image:
    size = (size_px, size_px)
    if camera.distortion is None:
        return cv2.warpPerspective(image, homography, size)
    # One map undoes the lens and warps: one interpolation, and only the crop's pixels.
    make_map = (cv2.fisheye if camera.fisheye else cv2).initUndistortRectifyMap
    columns, rows = make_map(
        camera.matrix, camera.distortion, homography @ camera.matrix, np.eye(3), size, cv2.CV_32FC1
    )
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR)
