"""The files that describe a camera and a screen."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..camera import USUAL_FOV_DEG, CalibratedCamera, Camera, FieldOfView, Intrinsics
from ..common.errors import GazekitError, UsageError, unknown_name
from ..common.inputs import read_toml
from ..common.serialization import parse
from ..screen import Screen
from .camera_file import read_camera_file
from .download import BadFile, Folder, RawStore
from .label_table import LabelRow
from .matlab import MatlabFile

POSE_FILE, SIZE_FILE = "monitorPose.mat", "screenSize.mat"
MAX_MATLAB_BYTES = 64 * 1024  # A compressed variable may unpack to a thousand times its size.
_MATLAB_SIZES = ("width_mm", "height_mm", "width_pixel", "height_pixel")
_FIELDS = [field.name for field in fields(Screen)]


@dataclass(frozen=True)
class Rig:
    intrinsics: Intrinsics
    screen: Screen | None

    def to_builtins(self) -> tuple[Any, Any]:
        """Every number, in a form that an entry's annotation can hold."""
        screen = astuple(self.screen) if self.screen else None
        if isinstance(self.intrinsics, FieldOfView):
            return float(self.intrinsics.degrees), screen
        camera = self.intrinsics.calibrated
        lens = None if camera.distortion is None else camera.distortion.tolist()
        return (camera.matrix.tolist(), lens, camera.fisheye, self.intrinsics.size_px), screen

    @classmethod
    def from_builtins(cls, values: tuple[Any, Any]) -> Self:
        intrinsics, screen = values[0], Screen(*values[1]) if values[1] else None
        if isinstance(intrinsics, float):
            return cls(FieldOfView(intrinsics), screen)
        matrix, lens, fisheye, size_px = intrinsics
        camera = Camera(np.array(matrix), None if lens is None else np.array(lens), fisheye)
        return cls(CalibratedCamera(camera, size_px), screen)

    def for_rows(self, rows: Iterable[LabelRow], folder: Path) -> dict[tuple[str, str], "Rig"]:
        """By a row's camera and screen: the files that it names, or else this rig's."""
        intrinsics = cache(lambda name: read_intrinsics(folder / name) if name else self.intrinsics)
        screen = cache(lambda name: read_screen(folder / name) if name else self.screen)
        rigs = {}
        for row in rows:
            rigs[row.camera, row.screen] = rig = Rig(intrinsics(row.camera), screen(row.screen))
            if row.needs_screen and rig.screen is None:
                raise GazekitError(
                    f"{row.place}: a point on a screen needs that screen. Name its file with "
                    "--screen, or in a column named screen."
                )
        return rigs


def choose_intrinsics(camera: str | Path | Camera | None, fov_deg: float | None) -> Intrinsics:
    if camera is None:
        return FieldOfView(USUAL_FOV_DEG if fov_deg is None else fov_deg)
    if fov_deg is not None:
        raise UsageError("A calibrated camera has its own field of view. Leave out --fov.")
    return CalibratedCamera(camera) if isinstance(camera, Camera) else read_intrinsics(Path(camera))


def read_intrinsics(path: Path) -> CalibratedCamera:
    """A calibration file as OpenCV's users save it, or MPIIFaceGaze's `Camera.mat`."""
    if path.suffix.lower() != ".mat":
        return read_camera_file(path)
    try:
        return CalibratedCamera(read_camera(Folder(path.parent), path.name))
    except BadFile as bad:
        raise GazekitError(
            f"{path}: {bad.detail or bad.reason}. A MATLAB camera file has cameraMatrix and "
            "distCoeffs, like MPIIFaceGaze's Camera.mat."
        ) from None


def read_camera(download: RawStore, name: str) -> Camera:
    """MPIIFaceGaze's `Camera.mat`."""
    file = _small_matlab_file(download, name, "cameraMatrix", "distCoeffs")
    try:
        return Camera.checked(file.numbers("cameraMatrix", 3, 3), file.numbers("distCoeffs", -1))
    except ValueError as error:
        raise BadFile(str(error), name) from None


def read_screen(path: Path) -> Screen:
    """A TOML file with `Screen`'s fields, or one of MPIIFaceGaze's `Calibration` folders."""
    try:
        screen = read_monitor(Folder(path)) if path.is_dir() else _screen_from_toml(path)
        screen.check_possible()
    except BadFile as bad:
        raise GazekitError(
            f"{path / bad.place}: {bad.reason}. Name a TOML file, or a folder with "
            f"{POSE_FILE} and {SIZE_FILE}."
        ) from None
    except ValueError as error:
        raise GazekitError(
            f"{path}: {str(error).lstrip(': ')}. A screen is a TOML file with width_mm, height_mm, "
            "width_px, height_px and corner_mm = [x, y, z]."
        ) from None
    return screen


def _screen_from_toml(path: Path) -> Screen:
    values = read_toml(path)
    for name in values.keys() - _FIELDS:
        raise GazekitError(f"{path}: {unknown_name('key', name, _FIELDS)}")
    return parse(Screen, values)


def read_monitor(calibration: RawStore) -> Screen:
    """The screen in one of MPIIFaceGaze's `Calibration` folders."""
    pose = _small_matlab_file(calibration, POSE_FILE, "rvects", "rvecs", "tvecs")
    # The dataset's readme says rvecs, and its files rvects.
    rotation_key = "rvecs" if "rvecs" in pose.variables else "rvects"
    size = _small_matlab_file(calibration, SIZE_FILE, *_MATLAB_SIZES)
    values = [size.numbers(key, 1).item() for key in _MATLAB_SIZES]
    values += [pose.numbers(key, 3).tolist() for key in ("tvecs", rotation_key)]
    try:
        return parse(Screen, dict(zip(_FIELDS, values, strict=True)))
    except ValueError:
        raise BadFile("not the size and pose of a screen", SIZE_FILE) from None


def _small_matlab_file(download: RawStore, name: str, *keys: str) -> MatlabFile:
    if (stamp := download.stamp(name)) and stamp[0] > MAX_MATLAB_BYTES:
        raise BadFile(f"file above the limit of {MAX_MATLAB_BYTES >> 10} KiB", name)
    return MatlabFile(download, name, *keys)
