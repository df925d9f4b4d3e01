"""From landmarks to a face in the camera's frame: one fit, for datasets and live faces."""

import numpy as np

from ..camera import Camera
from ..geometry import FloatArray
from ..normalize import Face, normalizing_rotation
from .base import Landmarks

# MPIIGaze's generic face (Zhang et al., 2015), in the order of `Landmarks.points_px`.
_SIX_POINTS_MM = np.array(
    [
        [-45.096768, -0.483773, 2.397030],
        [-21.312858, 0.483773, -2.397030],
        [21.312858, 0.483773, -2.397030],
        [45.096768, -0.483773, 2.397030],
        [-26.299577, 68.595035, 0],
        [26.299577, 68.595035, 0],
    ]
)
_FROM_CENTER_MM = _SIX_POINTS_MM - _SIX_POINTS_MM.mean(0)

# Where FaceMesh puts some of its points on rendered heads, on average, from the face centre and in
# the same frame. They span the head's depth, and leave out the jaw and the lids, which move.
_MIDLINE_MM = {
    10: (0, -75.0, -14.9),
    168: (0, -27.9, -18.1),
    4: (0, 10.1, -41.2),
    2: (0, 24.1, -22.9),
}
_PAIRS_MM = {
    (33, 263): (46.7, -24.0, 4.3),
    (133, 362): (17.9, -21.8, -1.6),
    (61, 291): (25.3, 45.8, -2.7),
    (162, 389): (71.5, -35.9, 43.9),
    (127, 356): (73.0, -20.3, 54.8),
    (234, 454): (72.2, -5.3, 60.0),
    (93, 323): (71.0, 10.1, 61.2),
    (132, 361): (68.3, 26.4, 59.3),
}
RIGID_POINTS = [*_MIDLINE_MM, *(number for pair in _PAIRS_MM for number in pair)]
RIGID_POINTS_MM = np.array(
    [
        *_MIDLINE_MM.values(),
        *((side * x, y, z) for x, y, z in _PAIRS_MM.values() for side in (-1, 1)),
    ]
)


def locate(landmarks: Landmarks, camera: Camera) -> Face | None:
    """The face to normalize, at the distance of one of average size. None if no pose fits.

    The rotation comes from the mesh in 3D, because six nearly coplanar points do not determine it.
    The position comes from those six, so that crops are framed as MPIIFaceGaze's are.
    """
    points_px = landmarks.points_px
    if not np.ptp(points_px, axis=0).min() > 0:
        return None
    rays = camera.rays(points_px)
    rotation = _rotation(landmarks.rigid_points_px, camera, rays.mean(0))
    center_mm = _translation_mm(_FROM_CENTER_MM @ rotation.T, rays)
    if not center_mm[2] > 0:
        return None
    return Face(camera, center_mm, rotation, eye_centers_px=points_px[:4].reshape(2, 2, 2).mean(1))


def _rotation(rigid_points_px: FloatArray, camera: Camera, sight_line: FloatArray) -> FloatArray:
    """Lift the points to 3D along their rays, and align the model with them (Kabsch)."""
    aim = normalizing_rotation(sight_line, np.eye(3))  # Depths run along the line of sight.
    rays = camera.rays(np.ascontiguousarray(rigid_points_px[:, :2])) @ aim.T
    distance_px = camera.matrix[0, 0] * (1 if camera.fisheye else np.linalg.norm(sight_line))
    points = rays / rays[:, 2:] * (distance_px + rigid_points_px[:, 2:])
    left, _, right = np.linalg.svd((points - points.mean(0)).T @ RIGID_POINTS_MM)
    left[:, 2] *= np.linalg.det(left @ right)  # A rotation, never a reflection.
    return aim.T @ left @ right


def _translation_mm(points_mm: FloatArray, rays: FloatArray) -> FloatArray:
    """The shift that puts each point on its ray, by linear least squares."""
    off_ray = np.zeros((len(rays), 2, 3))
    off_ray[:, :, :2], off_ray[:, :, 2] = np.eye(2), -rays[:, :2]
    offsets_mm = off_ray @ points_mm[..., None]
    solution = np.linalg.lstsq(off_ray.reshape(-1, 3), -offsets_mm.ravel(), rcond=None)[0]
    return np.asarray(solution, np.float64)
