"""The files that describe a camera and a screen."""

import tomllib
from collections.abc import Container, Iterable
from dataclasses import dataclass, fields
from pathlib import Path

import cv2
import numpy as np

from ..camera import Camera
from ..errors import GazekitError, UsageError, unknown_name
from ..inputs import read_text
from ..optics import USUAL_FOV_DEG, CalibratedCamera, FieldOfView, Optics
from ..records import parse
from ..screen import Screen
from ..sheet import Row
from .download import BadFile, Download, Folder
from .matlab import MatlabFile

POSE_FILE, SIZE_FILE = "monitorPose.mat", "screenSize.mat"
_MATLAB_SIZES = ("width_mm", "height_mm", "width_pixel", "height_pixel")
_FIELDS = [field.name for field in fields(Screen)]
_REMEDY = (
    "Name MPIIFaceGaze's Camera.mat, or OpenCV's YAML, XML or JSON file with camera_matrix and "
    "distortion_coefficients."
)


@dataclass(frozen=True)
class Rig:
    optics: Optics
    screen: Screen | None

    @property
    def numbers(self) -> str:
        """Text that changes whenever a number does."""
        with np.printoptions(floatmode="unique"):
            return repr(self)

    def for_rows(self, rows: Iterable[Row], folder: Path) -> dict[tuple[str, str], "Rig"]:
        """By a row's camera and screen: the files that it names, or else this rig's."""
        rigs: dict[tuple[str, str], Rig] = {}
        for row in rows:
            if (row.camera, row.screen) in rigs:
                continue
            optics = read_optics(folder / row.camera) if row.camera else self.optics
            screen = read_screen(folder / row.screen) if row.screen else self.screen
            if row.needs_screen and screen is None:
                raise GazekitError(
                    f"{row.place}: a point on a screen needs that screen. Name its file with "
                    "--screen, or in a column named screen."
                )
            rigs[row.camera, row.screen] = Rig(optics, screen)
        return rigs


def choose_optics(camera: str | Path | Camera | None, fov_deg: float | None) -> Optics:
    if camera is None:
        return FieldOfView(USUAL_FOV_DEG if fov_deg is None else fov_deg)
    if fov_deg is not None:
        raise UsageError("A calibrated camera has its own field of view. Leave out --fov.")
    return CalibratedCamera(camera) if isinstance(camera, Camera) else read_optics(Path(camera))


def read_optics(path: Path) -> CalibratedCamera:
    """An OpenCV calibration file, or MPIIFaceGaze's `Camera.mat`."""
    try:
        if path.suffix.lower() == ".mat":
            return CalibratedCamera(read_camera(Folder(path.parent), path.name))
        return _from_opencv(read_text(path))
    except BadFile as bad:
        raise GazekitError(f"{path}: {bad.detail or bad.reason}. {_REMEDY}") from None
    except ValueError as error:
        raise GazekitError(f"{path}: {error}. {_REMEDY}") from None


def read_camera(download: Download, name: str) -> Camera:
    """MPIIFaceGaze's `Camera.mat`."""
    file = MatlabFile(download, name, "cameraMatrix", "distCoeffs")
    try:
        return Camera.checked(file.numbers("cameraMatrix", 3, 3), file.numbers("distCoeffs", -1))
    except ValueError as error:
        raise BadFile(str(error), name) from None


def _from_opencv(text: str) -> CalibratedCamera:
    storage = cv2.FileStorage()
    try:
        storage.open(text.lstrip(), cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        nodes = {_plain(key): storage.getNode(key) for key in storage.root().keys()}  # noqa: SIM118
    except (cv2.error, SystemError):
        raise ValueError("OpenCV cannot parse it") from None

    def numbers(counts: Container[int], *keys: str) -> list[float]:
        """Under the first of `keys` that is there."""
        node = next((nodes[key] for key in map(_plain, keys) if key in nodes), None)
        found = _flatten(node) if node else []
        if len(found) not in counts or not np.isfinite(found).all():
            raise ValueError(f"{keys[0]} is missing, or lacks some of its numbers")
        return found

    is_fisheye = "fisheyemodel" in nodes and nodes["fisheyemodel"].real()
    model = nodes["distortionmodel"].string() if "distortionmodel" in nodes else ""
    if is_fisheye or model in ("equidistant", "fisheye"):
        raise ValueError("a fisheye calibration, where gazekit needs OpenCV's pinhole model")
    matrix = np.reshape(numbers([9], "camera_matrix"), (3, 3))
    distortion = np.array(numbers(range(4, 15), "distortion_coefficients", "dist_coeffs"))
    camera = Camera.checked(matrix, distortion)
    if not nodes.keys() & {"imagewidth", "imageheight"}:
        return CalibratedCamera(camera)
    (width_px,), (height_px,) = numbers([1], "image_width"), numbers([1], "image_height")
    if min(width_px, height_px) < 1:
        raise ValueError("image_width and image_height must be positive")
    return CalibratedCamera(camera, (round(width_px), round(height_px)))


def _plain(key: str) -> str:
    """OpenCV's own samples write camera_matrix, Camera_Matrix and cameraMatrix."""
    return key.lower().replace("_", "")


def _flatten(node: cv2.FileNode, depth: int = 3) -> list[float]:
    """The numbers of an `opencv-matrix` or of plain lists, with NaN for anything else."""
    if depth and node.isMap():
        return _flatten(node.getNode("data"), depth - 1)
    if depth and node.isSeq():
        return [value for i in range(node.size()) for value in _flatten(node.at(i), depth - 1)]
    return [node.real() if node.isInt() or node.isReal() else np.nan]


def read_screen(path: Path) -> Screen:
    """A TOML file with `Screen`'s fields, or one of MPIIFaceGaze's `Calibration` folders."""
    if path.is_dir():
        try:
            return read_monitor(Folder(path))
        except BadFile as bad:
            raise GazekitError(
                f"{path / bad.place}: {bad.reason}. Name a TOML file, or a folder with "
                f"{POSE_FILE} and {SIZE_FILE}."
            ) from None
    try:
        values = tomllib.loads(read_text(path))
        for name in values.keys() - _FIELDS:
            raise GazekitError(f"{path}: {unknown_name('key', name, _FIELDS)}")
        return parse(Screen, values)
    except (ValueError, RecursionError) as error:
        raise GazekitError(
            f"{path}: {str(error).lstrip(': ')}. A screen is a TOML file with width_mm, height_mm, "
            "width_px, height_px and corner_mm = [x, y, z]."
        ) from None


def read_monitor(calibration: Download) -> Screen:
    """The screen in one of MPIIFaceGaze's `Calibration` folders."""
    pose = MatlabFile(calibration, POSE_FILE, "rvects", "rvecs", "tvecs")
    turn_key = "rvecs" if "rvecs" in pose.variables else "rvects"  # The readme's, and the files'.
    size = MatlabFile(calibration, SIZE_FILE, *_MATLAB_SIZES)
    values = [size.numbers(key, 1).item() for key in _MATLAB_SIZES]
    values += [pose.numbers(key, 3).tolist() for key in ("tvecs", turn_key)]
    try:
        return parse(Screen, dict(zip(_FIELDS, values, strict=True)))
    except ValueError:
        raise BadFile("not the size and pose of a screen", SIZE_FILE) from None
