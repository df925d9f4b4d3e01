"""Gaze360's layout: heads cropped from the frames of a camera rig, facing any way.

The camera of each scene aims between the eyes, so its frame is Gaze360's eye frame except for the
signs of x and y.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from .render import render
from .scene import FACE_CENTER_MM, FORWARD, Avatar, Camera, Floats, Scene, rotation_from_angles
from .shot import Shot, draw_seed, write_jpeg, write_mat

_FRAME_PX = np.array([3382, 4096])
_FOCAL_PX = 1350.0
_FRAMES_PER_TRACK = 50

_SPLITS = ("train", "val", "test", "unused")
_SPLIT_CYCLE = ("train", "val", "test", "train", "train", "train", "train", "train")

_HEAD_CENTER_MM = np.array([0.0, 5.0, 60.0])
_FACE_BOX_MM, _FACE_BOX_DROP_MM, _EYE_BOX_MM = 150.0, 12.0, (36.0, 22.0)
_NO_BOX = np.full(4, -1.0)


@dataclass(frozen=True, eq=False)
class Gaze360Shot(Shot):
    MAX_SUBJECTS = 1000

    split: str
    has_face: bool
    has_eyes: tuple[bool, bool]
    """Whether each eye has a box, in the order of `Scene.eye_centers_px`."""
    corner_px: tuple[int, int]
    """Where the crop starts in the full frame."""
    bearing_rad: tuple[float, float]
    """The azimuth and the elevation of the eyes, seen from the rig."""

    @classmethod
    def plan(cls, index: int, person: Avatar, frames: int, rng: np.random.Generator) -> list[Self]:
        subject, split = f"rec_{index:03d}", _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]
        shots = []
        for frame in range(frames):
            # Quirks follow a fixed cycle, so that even a small dataset has them all.
            phase = frame % 20
            faces_away, off_center = phase in (4, 14), phase in (2, 12)
            found = (not faces_away and phase not in (5, 15), not faces_away and phase != 5)
            shot = cls(
                source=_source(subject, frame // _FRAMES_PER_TRACK, frame),
                subject=subject,
                scene=_draw_scene(person, faces_away, off_center, rng),
                split="unused" if phase == 3 else split,
                has_face=not faces_away,
                has_eyes=found,
                corner_px=(int(rng.integers(200, 2700)), int(rng.integers(1200, 2400))),
                bearing_rad=(rng.uniform(-np.pi, np.pi), rng.uniform(-0.25, 0.1)),
            )
            shots.append(shot)
        return shots

    @classmethod
    def write_index(cls, root: Path, shots: Sequence[Self]) -> None:
        rows = [shot._row() for shot in shots]
        # Like MATLAB, savemat makes a row (1, N) of N numbers.
        columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        recordings = np.array(sorted({shot.subject for shot in shots}), object)
        names = {"recordings": recordings, "splits": np.array(_SPLITS, object)}
        write_mat(root / "metadata.mat", names | columns)

    def write(self, root: Path) -> None:
        write_jpeg(root / self.source, render(self.scene), quality=92)

    def _row(self) -> dict[str, object]:
        scene, path = self.scene, Path(self.source)
        gaze_dir = scene.gaze * (-1, -1, 1)
        eyes_m, target_m = self._rig_points_m(gaze_dir)
        size_px = np.array(scene.camera.size_px)
        head = self._box((size_px - 1) / 2, size_px)
        face_px = scene.project(FACE_CENTER_MM[None])[0]
        px_per_mm = _FOCAL_PX / scene.face_center_mm[2]
        face_px[1] += _FACE_BOX_DROP_MM * px_per_mm
        face = self._box(face_px, np.full(2, _FACE_BOX_MM * px_per_mm))
        right_eye, left_eye = (  # The person's own right and left.
            self._box(center_px, np.multiply(_EYE_BOX_MM, px_per_mm)) if found else _NO_BOX
            for center_px, found in zip(scene.eye_centers_px, self.has_eyes, strict=True)
        )
        return {
            "recording": int(self.subject.removeprefix("rec_")),
            "person_identity": int(path.parent.name),
            "frame": int(path.stem),
            "ts": int(path.stem) / 8,
            "split": _SPLITS.index(self.split),
            "gaze_dir": gaze_dir,
            "person_head_bbox": head,
            "person_face_bbox": face if self.has_face else _NO_BOX,
            "person_eye_left_bbox": left_eye,
            "person_eye_right_bbox": right_eye,
            "person_body_bbox": head + head[[2, 3, 2, 3]] * (-0.4, 0, 0.8, 2.5),
            "person_eyes3d": eyes_m,
            "person_eyes2d": self._box(np.array(scene.camera.center_px), np.zeros(2))[:2],
            "person_cam": _rig_camera(eyes_m),
            "target_pos3d": target_m,
            "target_pos2d": (0.5, 0.5),  # A placeholder: the target is never drawn.
            "target_cam": _rig_camera(target_m),
        }

    def _box(self, center_px: Floats, size_px: Floats) -> Floats:
        """Left, top, width and height, in fractions of the full frame from its outer edge."""
        corner_px = self.corner_px + center_px + 0.5 - size_px / 2
        return np.concatenate([corner_px / _FRAME_PX, size_px / _FRAME_PX])

    def _rig_points_m(self, gaze_dir: Floats) -> tuple[Floats, Floats]:
        """The eyes and the target in the rig's frame, whose z is up."""
        (cos_a, cos_e), (sin_a, sin_e) = np.cos(self.bearing_rad), np.sin(self.bearing_rad)
        away = np.array([cos_e * cos_a, cos_e * sin_a, sin_e])
        left, up = (-sin_a, cos_a, 0), (-sin_e * cos_a, -sin_e * sin_a, cos_e)
        eyes_m = away * self.scene.gaze_origin_mm[2] / 1000
        reach_m = np.linalg.norm(self.scene.target_mm - self.scene.gaze_origin_mm) / 1000
        return eyes_m, eyes_m + reach_m * gaze_dir @ np.array([left, up, away])


def _source(recording: str, track: int, frame: int) -> str:
    return f"imgs/{recording}/head/{track:06d}/{frame:06d}.jpg"


def _rig_camera(point_m: Floats) -> int:
    return round(np.arctan2(point_m[1], point_m[0]) / (2 * np.pi) * 5) % 5


def _draw_scene(
    person: Avatar, faces_away: bool, off_center: bool, rng: np.random.Generator
) -> Scene:
    if faces_away:
        pitch_deg, yaw_deg = rng.uniform((-30, 130), (15, 230))
    elif rng.random() < 0.5:
        pitch_deg, yaw_deg = rng.uniform((-20, -20), (12, 20))
    else:
        pitch_deg, yaw_deg = rng.uniform((-35, -65), (18, 65))
    gaze = rotation_from_angles(pitch_deg, yaw_deg) @ FORWARD
    lag = 1.0 if faces_away else 0.75  # The eyes do the rest of the rotation.
    head_deg = np.array([0.6 * pitch_deg, lag * yaw_deg, 0]) + rng.uniform(-1, 1, 3) * (12, 16, 18)
    size_mm = rng.uniform(290, 330) * np.array([1, rng.uniform(1, 1.1)])
    head_rotation = rotation_from_angles(*head_deg)
    # From the eyes to the middle of the crop, across the line of sight.
    middle_mm = (head_rotation @ _HEAD_CENTER_MM)[:2] + rng.uniform(-10, 10, 2)
    if off_center:  # The eyes stay in the crop, but the face box crosses its edge.
        middle_mm[0] = np.copysign(size_mm[0] / 2 - 55, head_deg[1])
    distance_mm = rng.uniform(1100, 2500)
    eyes_mm = np.array([0, 0, distance_mm])
    px_per_mm = _FOCAL_PX / distance_mm
    width, height = (size_mm * px_per_mm).astype(int).tolist()
    center_x, center_y = (size_mm / 2 - middle_mm) * px_per_mm
    camera = Camera((width, height), (_FOCAL_PX, _FOCAL_PX), (center_x, center_y))
    target_mm = eyes_mm + 1500 * gaze
    return Scene(person, camera, head_rotation, eyes_mm, eyes_mm, target_mm, draw_seed(rng))
