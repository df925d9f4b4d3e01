"""MPIIFaceGaze's layout: people at their screens, each seen by a calibrated webcam on top."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from .render import render
from .scene import FACE_CENTER_MM, Avatar, Camera, Floats, Scene, rotation_from_angles, unit
from .shot import Shot, draw_seed, write_file, write_jpeg, write_mat

_FRAME_PX = (1280, 720)
_VISIBLE_PX = np.array([512, 515])
_FRAMES_PER_DAY = 60

# A desktop's screen, not the real set's laptops, so that a few frames cover a wide range of gaze.
_SCREEN_PX = (1920, 1080)
_SCREEN_MM = (597.7, 336.2)


@dataclass(frozen=True, eq=False)
class ScreenPose:
    """The pose of a screen's top left corner in the camera's frame."""

    rotation: Rotation
    corner_mm: Floats

    def point_mm(self, pixel: tuple[int, int]) -> Floats:
        x_mm, y_mm = np.multiply(pixel, _SCREEN_MM) / _SCREEN_PX
        return self.rotation.apply((x_mm, y_mm, 0)) + self.corner_mm


@dataclass(frozen=True, eq=False)
class MpiiShot(Shot):
    MAX_SUBJECTS = 100

    screen: ScreenPose
    target_px: tuple[int, int]

    @classmethod
    def plan(cls, index: int, person: Avatar, frames: int, rng: np.random.Generator) -> list[Self]:
        subject, camera = f"p{index:02d}", _draw_camera(rng)
        screen = ScreenPose(
            Rotation.from_rotvec(rng.normal((0, np.pi - 0.04, 0), 0.012)),
            rng.normal((_SCREEN_MM[0] / 2, 10, 5), 3),
        )
        shots = []
        for frame in range(frames):
            day, number = divmod(frame, _FRAMES_PER_DAY)
            target_px = int(rng.integers(_SCREEN_PX[0])), int(rng.integers(_SCREEN_PX[1]))
            scene = _draw_scene(person, camera, screen.point_mm(target_px), rng)
            source = f"{subject}/day{day + 1:02d}/{number + 1:04d}.jpg"
            shots.append(cls(source, subject, scene, screen, target_px))
        return shots

    @classmethod
    def write_index(cls, root: Path, shots: Sequence[Self]) -> None:
        for subject, group in groupby(shots, lambda shot: shot.subject):
            own = list(group)
            rows = [shot._row(("left", "right")[n % 2]) for n, shot in enumerate(own)]
            write_file(root / subject / f"{subject}.txt", "".join(rows).encode())
            _write_calibration(root / subject / "Calibration", own[0].scene.camera, own[0].screen)

    def write(self, root: Path) -> None:
        corner = self.scene.landmarks_px.mean(axis=0).astype(int) - _VISIBLE_PX // 2
        (left, top), (right, bottom) = np.clip([corner, corner + _VISIBLE_PX], 0, _FRAME_PX)
        window = self.scene.camera.cropped(left, top, right, bottom)
        frame = np.zeros((_FRAME_PX[1], _FRAME_PX[0], 3), np.uint8)
        frame[top:bottom, left:right] = render(replace(self.scene, camera=window))
        write_jpeg(root / self.source, frame, quality=85)

    def _row(self, evaluated_eye: str) -> str:
        scene = self.scene
        pixels = (*self.target_px, *scene.landmarks_px.round().astype(int).ravel())
        pose = (*Rotation.from_matrix(scene.head_rotation).as_rotvec(), *scene.head_position_mm)
        reals = (f"{value:.6f}" for value in (*pose, *scene.face_center_mm, *scene.target_mm))
        path = self.source.removeprefix(f"{self.subject}/")
        return " ".join([path, *map(str, pixels), *reals, evaluated_eye]) + "\n"


def _draw_camera(rng: np.random.Generator) -> Camera:
    focal_px = rng.uniform(983, 1060)
    p1, p2 = rng.normal(0, 0.002, 2)
    return Camera(
        size_px=_FRAME_PX,
        focal_px=(focal_px, focal_px * rng.uniform(0.998, 1.005)),
        center_px=(rng.uniform(620, 654), rng.uniform(349, 374)),
        distortion=(rng.uniform(-0.19, 0.15), rng.uniform(0, 0.1), p1, p2, rng.uniform(0, 0.02)),
    )


def _draw_scene(
    person: Avatar, camera: Camera, target_mm: Floats, rng: np.random.Generator
) -> Scene:
    center_mm = rng.uniform(500, 680) * rng.uniform((-0.2, -0.08, 1), (0.2, 0.1, 1))
    # The head rotates part of the way from the camera to the target, plus a random offset.
    to_camera_deg, to_target_deg = _angles_deg(-center_mm), _angles_deg(target_mm - center_mm)
    followed_deg = to_camera_deg + 0.45 * (to_target_deg - to_camera_deg)
    pitch_deg, yaw_deg = followed_deg + rng.uniform((-15, -17), (13, 17))
    head_rotation = rotation_from_angles(pitch_deg, yaw_deg, rng.uniform(-10, 10))
    position_mm = center_mm - head_rotation @ FACE_CENTER_MM
    return Scene(person, camera, head_rotation, position_mm, center_mm, target_mm, draw_seed(rng))


def _angles_deg(direction: Floats) -> Floats:
    """The pitch and yaw that `rotation_from_angles` takes."""
    x, y, z = unit(direction)
    return np.degrees([np.arcsin(-y), np.arctan2(-x, -z)])


def _write_calibration(folder: Path, camera: Camera, screen: ScreenPose) -> None:
    lens = {"cameraMatrix": camera.matrix, "distCoeffs": np.array([camera.distortion])}
    chessboards = {"retval": 0.0, "rvecs": np.zeros((100, 3)), "tvecs": np.zeros((100, 3))}
    write_mat(folder / "Camera.mat", lens | chessboards)
    write_mat(
        folder / "monitorPose.mat",  # "rvects" is the real files' spelling.
        {"rvects": screen.rotation.as_rotvec()[:, None], "tvecs": screen.corner_mm[:, None]},
    )
    write_mat(
        folder / "screenSize.mat",
        {
            "width_pixel": np.uint16(_SCREEN_PX[0]),
            "height_pixel": np.uint16(_SCREEN_PX[1]),
            "width_mm": _SCREEN_MM[0],
            "height_mm": _SCREEN_MM[1],
        },
    )
