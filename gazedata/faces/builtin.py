"""The builtin gaze model, run by OpenCV. `gazetrain.models.eye_net` defines it."""

import functools
import hashlib
from importlib import resources
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

from ..camera import Framing
from ..common.workers import per_thread
from ..geometry import FloatArray, angles_to_gaze
from ..images import Image

BUILTIN = "builtin"
FRAMING = Framing()
TERMS = (
    "builtin: gazekit's own terms, as it has learned from gazekit's rendered faces alone; it also "
    "runs Google's iris network (Apache-2.0)"
)
EyeState = Literal["open", "closed", "hidden"]
EYE_STATES: tuple[EyeState, ...] = get_args(EyeState)
MIN_OPEN_PROBABILITY = 0.5
"""For the more open eye."""
MIN_MIDDLE_CONTRAST, _EYE_MIDDLE = 0.1, np.s_[:, 15:25, 22:42]
"""As a fraction of the whole patch's."""
ONE_EYE_DOUBT = 0.8
"""With one eye covered, real errors exceed the model's own uncertainty by this fraction."""

MIN_PX_PER_MM = 0.4
"""In a coarser crop, an iris is under 5 px wide."""

PATCH_PX, PATCH_WIDTH_MM = (64, 40), 44.0
EYE_LANDMARKS_SHAPE = (2, 4, 2)
INPUTS = ("patches", "eye_landmarks")
OUTPUTS = ("angles_rad", "uncertainty_deg", "states", "network_rad")
FILE_NAME = "builtin.onnx"


class Reading(NamedTuple):
    """What the builtin model sees in one normalized face."""

    gaze: FloatArray
    uncertainty_deg: float
    eyes: EyeState
    network_rad: FloatArray
    """The pitch and yaw from its network alone, without the iris landmarks."""


def is_builtin(model: object) -> bool:
    """Whether it names the builtin model. A user's own run or file of that name comes first."""
    own = Path(BUILTIN)
    return str(model) == BUILTIN and not (own.is_file() or (own / "run.json").exists())


def read_eyes(crop: Image, framing: Framing, eye_landmarks: FloatArray | None = None) -> Reading:
    """Without the landmarks from `with_eye_landmarks`, only `eyes` and `network_rad` are valid."""
    step = np.eye(2) * PATCH_WIDTH_MM / PATCH_PX[0] * framing.px_per_mm
    patches = eye_patches(crop, framing.average_eyes_px - 0.5, step)
    landmarks = np.zeros(EYE_LANDMARKS_SHAPE) if eye_landmarks is None else eye_landmarks
    network = _network()
    for name, values in zip(INPUTS, (patches, landmarks), strict=True):
        network.setInput(np.ascontiguousarray(values, np.float32), name)
    angles_rad, uncertainty_deg, states, network_rad = (
        np.squeeze(values).astype(np.float64) for values in network.forward(OUTPUTS)
    )
    gaze = angles_to_gaze(pitch_rad=angles_rad[0], yaw_rad=angles_rad[1])
    states[_is_blank(patches)] = (0, 0, 1)
    is_open = states[:, 0].max() >= MIN_OPEN_PROBABILITY
    eyes = EYE_STATES[0 if is_open else 1 + states[:, 1:].sum(0).argmax()]
    uncertainty_deg *= 1 + ONE_EYE_DOUBT * states[:, 2].max()
    return Reading(gaze, float(uncertainty_deg), eyes, network_rad)


def _is_blank(patches: np.ndarray) -> np.ndarray:
    """For each eye, whether its middle has no detail. The network can overlook plain paint."""
    green = patches[:, 1]
    return green[_EYE_MIDDLE].std((1, 2)) <= MIN_MIDDLE_CONTRAST * green.std((1, 2))


def eye_patches(image: Image, centers_px: FloatArray, step: FloatArray) -> np.ndarray:
    """(2, 3, H, W), the second mirrored. `step` (2, 2) maps a patch's pixels to the image's."""
    flags, patches = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, []
    for center_px, linear in zip(centers_px, (step, step * [-1, 1]), strict=True):
        matrix = np.column_stack([linear, center_px - linear @ np.subtract(PATCH_PX, 1) / 2])
        patches.append(cv2.warpAffine(image, matrix, PATCH_PX, None, flags, cv2.BORDER_REFLECT))
    return np.stack(patches).transpose(0, 3, 1, 2)


@functools.cache
def _content() -> bytes:
    return (resources.files(__package__) / FILE_NAME).read_bytes()


def builtin_checksum() -> str:
    return hashlib.sha256(_content()).hexdigest()


@per_thread
def _network() -> cv2.dnn.Net:
    return cv2.dnn.readNetFromONNX(np.frombuffer(_content(), np.uint8))
