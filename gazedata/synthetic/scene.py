"""The ground truth of one image: the person, the camera, the head pose and the gaze target.

Camera axes are OpenCV's: x right, y down, z into the scene. The head's axes equal them when it
faces the camera, and start between the eyes. Pixel (0, 0) is the centre of the top left pixel.
"""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from .traits import Color, EyeShape, Glasses

_SKINS = [(240, 202, 182), (222, 174, 144), (196, 146, 108), (152, 104, 74), (104, 70, 52)]
_IRISES = [(52, 34, 26), (92, 58, 34), (112, 94, 52), (84, 112, 88), (92, 124, 156)]
_HAIRS = [(24, 21, 21), (44, 32, 27), (88, 58, 38), (168, 128, 78), (150, 146, 142)]

Floats = NDArray[np.floating]
RgbArray = NDArray[np.uint8]
Indices = NDArray[np.integer]
Complexes = NDArray[np.complexfloating]

LANDMARKS_MM = np.array(
    [
        (-45.096768, -0.483773, 2.397030),
        (-21.312858, 0.483773, -2.397030),
        (21.312858, 0.483773, -2.397030),
        (45.096768, -0.483773, 2.397030),
        (-26.299577, 68.595035, 0.0),
        (26.299577, 68.595035, 0.0),
    ]
)
"""MPIIGaze's face model: four eye corners, then two mouth corners, each from the image's left."""

FACE_CENTER_MM = LANDMARKS_MM.mean(axis=0)
EYE_CENTERS_MM = LANDMARKS_MM[:4].reshape(2, 2, 3).mean(axis=1)
FORWARD = np.array([0.0, 0.0, -1.0])


@dataclass(frozen=True)
class Avatar:
    """A rendered person's appearance. The eye and mouth corners are always `LANDMARKS_MM`."""

    skin: Color
    iris: Color
    hair: Color
    shirt: Color
    face_width: float
    jaw_width: float
    chin_y_mm: float
    nose_height_mm: float
    nose_width_mm: float
    lip_height_mm: float
    lip_redness: float
    brow_y_mm: float
    brow_thickness_mm: float
    hairline_y_mm: float
    hair_depth_mm: float
    long_hair: bool
    stubble: float
    eye_opening_mm: float
    iris_radius_mm: float
    kappa_deg: tuple[float, float]
    """The rotation from the visual to the optical axis of both eyes, about the head's x and y."""
    seed: int
    """Seeds the grain of the skin and the hair."""
    eyes: EyeShape = field(default_factory=EyeShape)
    glasses: Glasses | None = None

    @classmethod
    def draw(cls, seed: int | list[int]) -> "Avatar":
        rng = np.random.default_rng(seed)
        kappa_deg, kappa_heading = rng.uniform(1, 2), rng.uniform(0, 2 * np.pi)
        long_hair = rng.random() < 0.35
        return cls(
            skin=_shade_from(_SKINS, rng.random()),
            iris=_shade_from(_IRISES, rng.random() ** 1.4),
            hair=_shade_from(_HAIRS, rng.random() ** 1.6),
            shirt=(rng.uniform(30, 170), rng.uniform(30, 170), rng.uniform(30, 190)),
            face_width=rng.uniform(0.95, 1.06),
            jaw_width=rng.uniform(0.92, 1.08),
            chin_y_mm=rng.uniform(106, 117),
            nose_height_mm=rng.uniform(18, 26),
            nose_width_mm=rng.uniform(14.5, 19.5),
            lip_height_mm=rng.uniform(6, 10),
            lip_redness=rng.uniform(0.6, 1.3),
            brow_y_mm=rng.uniform(-22, -16),
            brow_thickness_mm=rng.uniform(2, 4.2),
            hairline_y_mm=rng.uniform(-74, -48),
            hair_depth_mm=rng.uniform(8, 14) if long_hair else rng.uniform(2, 10),
            long_hair=long_hair,
            stubble=0.0 if long_hair else max(0.0, rng.uniform(-0.5, 0.55)),
            eye_opening_mm=rng.uniform(8.8, 11.8),
            iris_radius_mm=rng.uniform(5.5, 6.2),
            kappa_deg=(kappa_deg * np.cos(kappa_heading), kappa_deg * np.sin(kappa_heading)),
            seed=int(rng.integers(2**63)),
        )


def _shade_from(palette: list[tuple[int, int, int]], fraction: float) -> Color:
    stops = np.linspace(0, 1, len(palette))
    red, green, blue = (float(np.interp(fraction, stops, c)) for c in np.transpose(palette))
    return red, green, blue


def rotation_from_angles(pitch_deg: float, yaw_deg: float, roll_deg: float = 0.0) -> Floats:
    """The rotation that points `FORWARD` up by the pitch and to the image's left by the yaw."""
    return Rotation.from_euler("YXZ", (yaw_deg, -pitch_deg, roll_deg), degrees=True).as_matrix()


def unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@dataclass(frozen=True)
class Camera:
    """A pinhole behind OpenCV's lens. From far enough away, that is a weak perspective."""

    size_px: tuple[int, int]
    """Width and height."""
    focal_px: tuple[float, float]
    center_px: tuple[float, float]
    distortion: tuple[float, float, float, float, float] = (0.0, 0.0, 0.0, 0.0, 0.0)

    @property
    def matrix(self) -> Floats:
        (fx, fy), (cx, cy) = self.focal_px, self.center_px
        return np.array([(fx, 0, cx), (0, fy, cy), (0, 0, 1.0)])

    def project(self, points_mm: Floats) -> Floats:
        """Points (N, 3) in the camera's frame to pixels (N, 2)."""
        k1, k2, p1, p2, k3 = self.distortion
        x, y = points_mm[:, 0] / points_mm[:, 2], points_mm[:, 1] / points_mm[:, 2]
        r2 = x * x + y * y
        gain = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * (p1 * y + p2 * x)
        bent = np.stack([x * gain + p2 * r2, y * gain + p1 * r2], axis=1)
        return bent * self.focal_px + self.center_px

    def rays(self, points_px: Floats) -> Floats:
        """Unit vectors (N, 3) that the pixels (N, 2) see along."""
        flat = (
            cv2.undistortPoints(points_px[:, None], self.matrix, np.array(self.distortion))
            if any(self.distortion)
            else (points_px - self.center_px) / self.focal_px
        )
        return unit(np.column_stack([flat.reshape(-1, 2), np.ones(len(points_px))]))

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Camera":
        cx, cy = self.center_px
        return replace(self, size_px=(right - left, bottom - top), center_px=(cx - left, cy - top))

    def enlarged(self, factor: int) -> "Camera":
        (width, height), (fx, fy), (cx, cy) = self.size_px, self.focal_px, self.center_px
        return replace(
            self,
            size_px=(width * factor, height * factor),
            focal_px=(fx * factor, fy * factor),
            center_px=((cx + 0.5) * factor - 0.5, (cy + 0.5) * factor - 0.5),
        )


@dataclass(frozen=True, eq=False)
class Scene:
    """A person who looks at a target. All vectors are in the camera's frame."""

    person: Avatar
    camera: Camera
    head_rotation: Floats
    """(3, 3), head to camera."""
    head_position_mm: Floats
    """The point between the eyes."""
    gaze_origin_mm: Floats
    """Where the dataset starts its gaze vector: at the face centre, or between the eyes."""
    target_mm: Floats
    seed: int = 0
    """Seeds the light, the room and the sensor's noise."""
    lid_closure: float = 0.0
    """From 0 for open eyes to 1 for closed ones."""
    hard_light: float = 0.0
    """From 0 for an evenly lit room to 1 for one lamp on any side."""

    @property
    def gaze(self) -> Floats:
        return unit(self.target_mm - self.gaze_origin_mm)

    @property
    def face_center_mm(self) -> Floats:
        return self.to_camera(FACE_CENTER_MM)

    @property
    def landmarks_px(self) -> Floats:
        return self.project(LANDMARKS_MM)

    @property
    def eye_centers_px(self) -> Floats:
        """(2, 2): midway between each eye's corners, first the eye on a frontal image's left."""
        return self.project(EYE_CENTERS_MM)

    @property
    def px_per_mm(self) -> float:
        return float(self.camera.focal_px[0] / self.gaze_origin_mm[2])

    def to_camera(self, head_points_mm: Floats) -> Floats:
        return head_points_mm @ self.head_rotation.T + self.head_position_mm

    def to_head(self, camera_points_mm: Floats) -> Floats:
        return (camera_points_mm - self.head_position_mm) @ self.head_rotation

    def project(self, head_points_mm: Floats) -> Floats:
        return self.camera.project(self.to_camera(head_points_mm))

    def window(self, head_points_mm: Floats) -> tuple[slice, slice]:
        """The rows and columns of the image that these points span."""
        points_px = self.project(head_points_mm)
        bounds_px = np.clip([points_px.min(0), points_px.max(0) + 1], 0, self.camera.size_px)
        (left, top), (right, bottom) = bounds_px.astype(int).tolist()
        return slice(top, bottom), slice(left, right)
