"""Runs, networks and pictures for trying `predict` without training."""

import csv
from dataclasses import asdict, replace

import cv2
import numpy as np

from gazedata import Camera, Framing
from gazedata.camera import FieldOfView
from gazedata.faces import Landmarks, Square, find_faces, locate
from gazedata.faces.pose import RIGID_POINTS_MM
from gazedata.geometry import rotation_between_deg, unit
from gazedata.images import read_photo
from gazedata.normalize import normalize_faces, normalizing_rotation
from gazedata.sources import open_source
from gazedata.sources.base import Filtered
from gazedata.synthetic import plan, render
from gazedata.synthetic.scene import FACE_CENTER_MM, LANDMARKS_MM
from gazetrain.batch import trial_arrays
from gazetrain.inference.backends import ModelMetadata
from gazetrain.tasks import TASKS


class Stub:
    """Stands in for a network: it gives every face one answer, and keeps the last crops."""

    inputs, output_names = ("eye_centers_px",), ("the label",)

    def __init__(self, answer=(0, 0, -1), framing=Framing()):  # noqa: B008
        self.answer = np.array(answer, float)
        task = "gaze" if self.answer.ndim == 1 else "head-pose"
        self.metadata = ModelMetadata("stub", task, "normalized", framing, (), False, False, "stub")

    def __call__(self, images, eye_centers_px):
        self.images, self.eye_centers_px = images, eye_centers_px
        return {TASKS[self.metadata.task].label: np.stack([self.answer] * len(images))}


def camera_fields(network, count):
    """Made-up values for the inputs that a model cannot measure in its images."""
    import torch

    names = set(network.inputs) - {"eye_centers_px", "eye_landmarks"}
    return {k: torch.tensor(v) for k, v in trial_arrays(count, 32, names).items() if k in names}


def untrained_run(folder, model, size_px=64, lineage=None, **options):
    """A finished run whose random weights answer differently to different pictures."""
    import torch

    from gazetrain.models import find_model
    from gazetrain.runs.lineage import Lineage
    from gazetrain.runs.run import Settings, new_run

    torch.manual_seed(0)
    config = replace(find_model(model), **options)
    network = config.build(size_px)
    with torch.no_grad():
        for parameter in network.parameters():  # Layers that start at zero would hide others.
            parameter += 0.01 * torch.randn_like(parameter)
        for module in network.train().modules():
            if hasattr(module, "running_mean"):
                module.train().momentum = None
        blotches = torch.randint(256, (8, 4, 4, 3), dtype=torch.uint8)
        images = blotches.repeat_interleave(size_px // 4, 1).repeat_interleave(size_px // 4, 2)
        eyes_px = torch.full((8, 2, 2), size_px / 2)
        network(images, eyes_px, **camera_fields(network, 8))  # Sets the batch norms.
    folder.mkdir(parents=True)
    settings = Settings(model, asdict(config), "normalized", Framing(size_px), "untrained")
    return new_run(folder, settings, {}, lineage or Lineage()).finish(network.state_dict(), 0, None)


def camera_of(scene):
    return Camera(scene.camera.matrix, np.array(scene.camera.distortion))


def posed_landmarks(camera, head_rotation, center_mm):
    """Those of an average face in that pose, projected by OpenCV."""
    in_head_mm = np.concatenate([LANDMARKS_MM - FACE_CENTER_MM, RIGID_POINTS_MM])
    from_center_mm, zero = in_head_mm @ head_rotation.T, np.zeros(3)
    lens = camera.matrix, camera.distortion
    all_px = cv2.projectPoints(from_center_mm + center_mm, zero, zero, *lens)[0][:, 0]
    depths_px = from_center_mm @ unit(center_mm) * camera.matrix[0, 0] / center_mm[2]
    points_px, rigid_px = all_px[:6], np.column_stack([all_px, depths_px])[6:]
    box_px = np.concatenate([points_px.min(0), points_px.max(0)])
    return Landmarks(points_px, rigid_px, box_px, 1, Square(points_px[0], 1))


def true_landmarks(scene):
    return posed_landmarks(camera_of(scene), scene.head_rotation, scene.face_center_mm)


def moving_face(frames):
    """720p frames of one rendered person, who sways from side to side and comes back."""
    image = render(plan("mpiifacegaze", subjects=1, frames=1)[0].scene)
    for phase in np.linspace(0, 2 * np.pi, frames, endpoint=False):
        turn = cv2.getRotationMatrix2D((640, 500), 8 * np.sin(phase), 1)
        turn[0, 2] += 60 * np.sin(phase)
        yield cv2.warpAffine(image, turn, (1280, 720), borderMode=cv2.BORDER_REFLECT)


def write_video(path, frames, codec="mp4v"):
    writer = cv2.VideoWriter()
    for image in frames:
        if not writer.isOpened():
            assert writer.open(str(path), cv2.VideoWriter.fourcc(*codec), 25, image.shape[1::-1])
        writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def labels_of(shot, raw, label):
    """A rendered MPIIFaceGaze frame as a row of a user's table."""
    x, y, z = shot.scene.gaze
    pitch_rad, yaw_rad, (x_px, y_px) = np.arcsin(-y), np.arctan2(-x, -z), shot.target_px
    labels = {
        "target_mm": {
            f"target_{k}_mm": v for k, v in zip("xyz", shot.scene.target_mm, strict=True)
        },
        "screen_px": {"screen_x_px": x_px, "screen_y_px": y_px},
        "screen_mm": {"screen_x_mm": x_px * 597.7 / 1920, "screen_y_mm": y_px * 336.2 / 1080},
        "deg": {"yaw_deg": np.degrees(yaw_rad), "pitch_deg": np.degrees(pitch_rad)},
        "rad": {"pitch_rad": pitch_rad, "yaw_rad": yaw_rad},
    }
    screen = raw / shot.subject / "Calibration"
    files = {"image": raw / shot.source, "camera": screen / "Camera.mat", "screen": screen}
    return files | {"subject": shot.subject} | labels[label]


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def aflw_trials(finder, root):
    """For each face of AFLW2000: its true rotation, the live crop's distance in mm from the
    dataset's, and the error in degrees of the landmarks' head pose. Both are NaN if not found."""
    source, framing = open_source("aflw2000", root), Framing()
    for entry in source.entries():
        try:
            truth = source.load(entry).face
        except Filtered:
            continue
        image = read_photo(root / entry.source)
        camera, center_px = FieldOfView().camera(*image.shape[1::-1]), truth.camera.matrix[:2, 2]
        found = next((f for f in find_faces(finder, image) if f.covers(center_px)), None)
        off_mm = error_deg = np.nan
        if found and (face := locate(found, camera)):
            live, stored = normalize_faces([face, truth], framing)
            x, y, w = stored.homography @ np.linalg.solve(live.homography, [112, 112, 1])
            off_mm = np.hypot(x / w - 112, y / w - 112) / framing.px_per_mm
            # The dataset's rotation is that seen along the line of sight.
            seen = normalizing_rotation(face.center_mm, np.eye(3)) @ face.head_rotation
            error_deg = rotation_between_deg(seen, truth.head_rotation)
        yield truth.head_rotation, off_mm, error_deg
