"""300W-LP's layout: each photo's face at many poses, in weak perspective, and their mirrors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from .render import render
from .scene import (
    FACE_CENTER_MM,
    FORWARD,
    LANDMARKS_MM,
    Avatar,
    Camera,
    Floats,
    Scene,
    rotation_from_angles,
)
from .shot import Shot, draw_seed, write_jpeg, write_mat

_SIZE_PX = 450
_FAR_MM = 1e7
"""From here, perspective moves no point of a head by a hundredth of a pixel."""

_ORIGIN_MM = FACE_CENTER_MM + np.array([[0.49, 3.43, 92.51]])
"""The point inside the head that `Pose_Para` places."""

_PHOTO_NAMES = ("AFW_{}_1", "HELEN_{}_1", "IBUG_image_{:03d}", "LFPW_image_train_{:04d}")
_PHOTO_WITH_SPACE = 2


@dataclass(frozen=True, eq=False)
class LpShot(Shot):
    MAX_SUBJECTS = 10_000

    angles_deg: Floats
    """The stored pitch, yaw and roll, which need not be wrapped."""
    pt2d: Floats
    """(2, 68), 1-based. As in the real files, they stay where they were in the photo's pose 0."""
    mirrored: bool = False

    @classmethod
    def plan(cls, index: int, person: Avatar, frames: int, rng: np.random.Generator) -> list[Self]:
        photo = _PHOTO_NAMES[index % len(_PHOTO_NAMES)].format(index)
        face = f"{photo} _01" if index == _PHOTO_WITH_SPACE else photo
        folder = photo.partition("_")[0]
        shots: list[Self] = []
        for pose in range((frames + 1) // 2):
            angles_deg = _draw_angles_deg(index, pose, rng)
            scene = _draw_scene(person, angles_deg, rng)
            pt2d = shots[0].pt2d if shots else _pt2d(scene)
            shot = cls(f"{folder}/{face}_{pose}.jpg", photo, scene, angles_deg, pt2d)
            shots += [shot, shot._twin()]
        return shots[:frames]

    @classmethod
    def write_index(cls, root: Path, shots: Sequence[Self]) -> None:
        """300W-LP has none: each image has its own annotation."""

    def write(self, root: Path) -> None:
        write_mat((root / self.source).with_suffix(".mat"), self._annotation())
        # A face is not symmetric, so a twin is the other image flipped, not a new one.
        image = render(_mirror(self.scene))[:, ::-1] if self.mirrored else render(self.scene)
        write_jpeg(root / self.source, image, quality=90)

    def _twin(self) -> Self:
        x, y = self.pt2d
        return replace(
            self,
            source=self.source.replace("/", "_Flip/"),
            scene=_mirror(self.scene),
            angles_deg=self.angles_deg * (1, -1, -1),
            pt2d=np.array([_SIZE_PX + 1 - x, y]),  # Not renumbered, as in the real files.
            mirrored=True,
        )

    def _annotation(self) -> dict[str, object]:
        x, y = self.scene.project(_ORIGIN_MM)[0] + 1
        place = (x, _SIZE_PX + 1 - y, -95, self.scene.px_per_mm / 1000)
        return {
            "Pose_Para": np.array([[*np.radians(self.angles_deg), *place]], np.float32),
            "pt2d": self.pt2d,
            # The rest describe the photo and the morphable model, and there is neither.
            "roi": np.array([[300, -40, 870, 530]], np.int16),
            "Illum_Para": np.zeros((1, 10)),
            "Color_Para": np.zeros((1, 7), np.float32),
            "Tex_Para": np.zeros((199, 1)),
            "Shape_Para": np.zeros((199, 1)),
            "Exp_Para": np.zeros((29, 1)),
        }


def _draw_angles_deg(index: int, pose: int, rng: np.random.Generator) -> Floats:
    angles_deg = rng.uniform(-1, 1, 3) * ((30, 90, 25) if pose else (15, 25, 15))
    # Quirks follow a fixed cycle, so that even a small dataset has them all.
    phase = (pose + 7 * index) % 32 if pose else 0
    if phase == 2:  # The back of the head.
        angles_deg[1] = rng.choice([-1, 1]) * rng.uniform(110, 175)
    elif phase == 3:  # The right rotation, under an angle that was never wrapped.
        angles_deg[rng.choice([0, 2])] += rng.choice([-720, -360, 360, 720])
    return angles_deg


def _draw_scene(person: Avatar, angles_deg: Floats, rng: np.random.Generator) -> Scene:
    head_rotation = Rotation.from_euler("XYZ", angles_deg * (-1, 1, 1), degrees=True).as_matrix()
    eye_rotation = rotation_from_angles(rng.uniform(-15, 15), rng.uniform(-25, 25))
    gaze = head_rotation @ eye_rotation @ FORWARD
    center_px, px_per_mm = rng.uniform((205, 225), (245, 255)), rng.uniform(1.15, 1.45)
    focal_px = px_per_mm * _FAR_MM
    camera = Camera((_SIZE_PX, _SIZE_PX), (focal_px, focal_px), (center_px[0], center_px[1]))
    center_mm = np.array([0, 0, _FAR_MM])
    position_mm = center_mm - head_rotation @ FACE_CENTER_MM
    target_mm = center_mm + 2e3 * gaze
    return Scene(person, camera, head_rotation, position_mm, center_mm, target_mm, draw_seed(rng))


def _mirror(scene: Scene) -> Scene:
    flip = np.array([-1.0, 1.0, 1.0])
    center_x, center_y = scene.camera.center_px
    return replace(
        scene,
        camera=replace(scene.camera, center_px=(_SIZE_PX - 1 - center_x, center_y)),
        head_rotation=scene.head_rotation * np.outer(flip, flip),
        head_position_mm=scene.head_position_mm * flip,
        target_mm=scene.target_mm * flip,
    )


def _pt2d(scene: Scene) -> Floats:
    """The usual 68 landmarks. The eye and mouth corners are exact, and the others rough."""
    sweep = np.linspace(0, np.pi, 17)
    jaw = np.column_stack([-70 * np.cos(sweep), 10 + 100 * np.sin(sweep), 70 - 72 * np.sin(sweep)])
    parts = [
        jaw,
        np.linspace((-55, -18, 6), (-14, -18, -12), 5),
        np.linspace((14, -18, -12), (55, -18, 6), 5),
        np.linspace((0, 0, -13), (0, 37, -33), 4),
        np.linspace((-13, 47, -15), (13, 47, -15), 5),
        _loop(LANDMARKS_MM[0:2], 6, height_mm=5),
        _loop(LANDMARKS_MM[2:4], 6, height_mm=5),
        _loop(LANDMARKS_MM[4:6], 12, height_mm=8),
        _loop(LANDMARKS_MM[4:6] * (0.85, 1, 1), 8, height_mm=1),
    ]
    return scene.project(np.concatenate(parts)).T + 1


def _loop(corners_mm: Floats, count: int, height_mm: float) -> Floats:
    """Points around an eye or a mouth, from its first corner and over the top."""
    angle = np.linspace(0, 2 * np.pi, count, endpoint=False)[:, None]
    middle_mm = corners_mm.mean(axis=0)
    bulge_mm = np.sin(angle) * (0, height_mm, 0) + np.abs(np.sin(angle)) * (0, 0, 7)
    return middle_mm + np.cos(angle) * (corners_mm[0] - middle_mm) - bulge_mm
