"""A rendered dataset of one frame, with a chosen head pose and gaze."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from gazedata.synthetic import plan
from gazedata.synthetic.scene import Camera, Scene


def write_one_frame(dataset, folder, person, head_rotation, gaze):
    """The face lies on the camera's axis. `head_rotation` and `gaze` are in the camera's frame."""
    (shot,) = plan(dataset, subjects=1, frames=1)
    camera, distance_mm = shot.scene.camera, shot.scene.gaze_origin_mm[2]
    if dataset == "gaze360":  # Near enough to see the irises.
        camera, distance_mm = Camera((380, 405), camera.focal_px, (190.2, 202.5)), 1100.0
    elif dataset == "300wlp":
        angles_deg = Rotation.from_matrix(head_rotation).as_euler("XYZ", degrees=True)
        shot = replace(shot, angles_deg=angles_deg * (-1, 1, 1))
    origin_mm = np.array([0, 0, distance_mm])
    position_mm = origin_mm - head_rotation @ shot.scene.to_head(shot.scene.gaze_origin_mm)
    scene = Scene(person, camera, head_rotation, position_mm, origin_mm, origin_mm + 600 * gaze)
    shot = replace(shot, scene=scene)
    shot.write(folder)
    shot.write_index(folder, [shot])
    return shot
