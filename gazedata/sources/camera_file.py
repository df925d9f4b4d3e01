"""Calibration files as OpenCV, ROS, `yaml.dump`, `json.dump` and `numpy.savez` write them."""

import base64
import itertools
import math
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..camera import CalibratedCamera, Camera, field_of_view_deg
from ..common.errors import GazekitError
from ..common.inputs import read_text, read_zip
from ..geometry import FloatArray

MAX_TEXT_BYTES, MAX_NPZ_BYTES = 1024**2, 64 * 1024**2
MAX_YAML_DEPTH, MAX_YAML_ITEMS = 20, 100_000
MAX_ITEMS = 64
"""Under one key, lists included. YAML aliases can nest billions in a few lines."""
MAX_OFF_CENTER = 0.4
"""Of the principal point, as a fraction of a side. Only a cropped image comes near it."""
MAX_ORDINARY_FOV_DEG = 75
MAX_ORDINARY_COEFFICIENTS = (0.2, math.inf, 0.01, 0.01)

# Letter case and underscores do not count.
MATRIX = ("camera_matrix", "cam_matrix", "intrinsic_matrix", "intrinsics", "mtx", "K", "arr_0")
DISTORTION = (
    *("distortion_coefficients", "distortion_coeffs", "distortion", "dist_coeffs", "dist_coeff"),
    *("dist_coefs", "dist_coef", "dist", "D", "arr_1"),
)
WIDTH, HEIGHT, SIZE = ("image_width",), ("image_height",), ("image_size", "img_size", "DIM")
MODEL, FISHEYE_FLAG = ("distortion_model",), ("fisheye_model",)
IS_FISHEYE = {
    **dict.fromkeys(("pinhole", "plumb_bob", "rational_polynomial", "radtan"), False),
    **dict.fromkeys(("fisheye", "equidistant", "kannala_brandt"), True),
}
_KEYS = (*MATRIX, *DISTORTION, *WIDTH, *HEIGHT, *SIZE, *MODEL, *FISHEYE_FLAG)
_CHECK_NUMBERS = "Copy the numbers as the calibration gave them, with lengths in pixels"
_NAME_THE_MODEL = (
    'Name the lens model in the file: set distortion_model to "fisheye" if cv2.fisheye made it, '
    'or else to "pinhole"'
)
_OPENCV_ONLY_LINES = re.compile(r"^(%YAML| *//).*", re.MULTILINE)


def read_camera_file(path: Path) -> CalibratedCamera:
    try:
        fields = _Fields(_read_npz(path) if path.suffix.lower() == ".npz" else _read_markup(path))
        return _calibration(fields)
    except ValueError as error:
        raise GazekitError(f"{path}: {error}.") from None


def _calibration(fields: "_Fields") -> CalibratedCamera:
    matrix = fields.numbers(MATRIX, [9]).reshape(3, 3)
    distortion, fisheye = fields.numbers(DISTORTION, range(4, 15)), _declares_fisheye(fields)
    if (distortion != 0).any() and (distortion % 1 == 0).all():
        raise ValueError(
            f"the distortion coefficients are whole numbers: {distortion.tolist()}. Write "
            "decimals with a point, as in 0.1"
        )
    if fisheye and not distortion[4:].any():  # ROS pads the four with a zero.
        distortion = distortion[:4]
    try:
        camera = Camera.checked(matrix, distortion, bool(fisheye))
    except ValueError as error:
        advice = _NAME_THE_MODEL if fisheye is None and len(distortion) == 4 else _CHECK_NUMBERS
        raise ValueError(f"{error}. {advice}") from None
    if fisheye is None and _may_be_fisheye(camera):
        raise ValueError(f"its four coefficients fit two lens models. {_NAME_THE_MODEL}")
    intrinsics = CalibratedCamera(camera, _size_px(fields, camera))
    _check_against_size(intrinsics)
    return intrinsics


def _declares_fisheye(fields: "_Fields") -> bool | None:
    if fields.has(MODEL):
        model = fields.text(MODEL).lower()
        if model not in IS_FISHEYE:
            raise ValueError(
                f"distortion_model is {model[:40]!r}. gazekit knows {', '.join(IS_FISHEYE)}"
            )
        return IS_FISHEYE[model]
    return bool(fields.numbers(FISHEYE_FLAG, [1])[0]) if fields.has(FISHEYE_FLAG) else None


def _may_be_fisheye(camera: Camera) -> bool:
    """Four coefficients count as a pinhole's only if they and the lens are both ordinary.

    The fisheye model of an ordinary lens has a first coefficient near 1/3.
    """
    assert camera.distortion is not None
    return len(camera.distortion) == 4 and bool(
        field_of_view_deg(camera, 2 * camera.matrix[:2, 2].max()) > MAX_ORDINARY_FOV_DEG
        or (np.abs(camera.distortion) > MAX_ORDINARY_COEFFICIENTS).any()
    )


def _size_px(fields: "_Fields", camera: Camera) -> tuple[int, int] | None:
    if fields.has(WIDTH + HEIGHT):
        (width_px,), (height_px,) = fields.numbers(WIDTH, [1]), fields.numbers(HEIGHT, [1])
    elif fields.has(SIZE):
        # OpenCV's sizes have the width first, and NumPy's shapes the height.
        is_wide = bool(camera.matrix[0, 2] > camera.matrix[1, 2])
        width_px, height_px = sorted(fields.numbers(SIZE, [2, 3])[:2], reverse=is_wide)
    else:
        return None
    return round(width_px), round(height_px)


def _check_against_size(intrinsics: CalibratedCamera) -> None:
    x_px, y_px = intrinsics.calibrated.matrix[:2, 2].tolist()
    width_px, height_px = intrinsics.size_px or (round(2 * x_px), round(2 * y_px))
    if not (
        min(width_px, height_px) >= 16
        and max(abs(x_px / width_px - 0.5), abs(y_px / height_px - 0.5)) <= MAX_OFF_CENTER
    ):
        raise ValueError(
            f"no camera has a principal point of ({x_px:g}, {y_px:g}) in an image of "
            f"{width_px}x{height_px}. {_CHECK_NUMBERS}"
        )
    try:
        intrinsics.camera(width_px, height_px)
    except ValueError as error:
        raise ValueError(f"{error}. {_CHECK_NUMBERS}") from None


class _Fields:
    """A file's values, under whichever of several keys it uses."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {_plain(key): value for key, value in values.items()}

    def has(self, keys: tuple[str, ...]) -> bool:
        return any(_plain(key) in self._values for key in keys)

    def text(self, keys: tuple[str, ...]) -> str:
        return " ".join(item for item in self._scalars(keys) if isinstance(item, str)).strip('" ')

    def numbers(self, keys: tuple[str, ...], counts: Container[int]) -> FloatArray:
        scalars = self._scalars(keys)
        try:
            numbers = np.array([float(item) for item in scalars])
        except (ValueError, TypeError):
            numbers = np.empty(0)
        if len(numbers) not in counts or not np.isfinite(numbers).all():
            raise ValueError(
                f"{keys[0]} has too many or too few numbers, or something else. Write plain "
                "numbers with a decimal point, as in 0.1"
            )
        return numbers

    def _scalars(self, keys: tuple[str, ...]) -> list[Any]:
        """Under the first of `keys` that is there. Empty if they are too many, or malformed."""
        if not self.has(keys):
            raise ValueError(
                f"{keys[0]} is missing. A camera file has camera_matrix and "
                "distortion_coefficients, and may have image_width and image_height"
            )
        value = next(self._values[key] for key in map(_plain, keys) if key in self._values)
        try:
            items = list(itertools.islice(_items(value), MAX_ITEMS + 1))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return []
        return [item for item in items if item is not None] if len(items) <= MAX_ITEMS else []


def _plain(key: str) -> str:
    """OpenCV's own samples write camera_matrix, Camera_Matrix and cameraMatrix."""
    return re.sub("[_ -]", "", key.lower())


def _items(value: Any) -> Iterator[Any]:
    """The scalars within a value, and a None for each list, so that the caller can stop in time."""
    match value:
        case {"data": data}:  # OpenCV's and ROS's matrices.
            yield from _items(data)
        case {"state": [_, [*shape], dtype, is_fortran, str(encoded)]}:  # An array, by `yaml.dump`.
            order: Any = "F" if is_fortran == "true" else "C"
            yield from _unpack(dtype, encoded).reshape(list(map(int, shape)), order=order).flat
        case [{"state": _} as dtype, str(encoded)]:  # One of NumPy's scalars.
            yield from _unpack(dtype, encoded)
        case list():
            yield None
            for item in value:
                yield from _items(item)
        case _:
            yield value


def _unpack(dtype: Any, encoded: str) -> np.ndarray:
    """NumPy's bytes as plain numbers. Nothing that the file names is imported or called."""
    code, byte_order = dtype["args"][0], dtype["state"][1]
    if not re.fullmatch("[<>|][fiu][1248]", byte_order + code):
        raise ValueError
    return np.frombuffer(base64.b64decode(encoded), byte_order + code)


def _read_npz(path: Path) -> dict[str, Any]:
    content, wanted = read_zip(path, MAX_NPZ_BYTES), set(map(_plain, _KEYS))
    try:
        with np.load(content, allow_pickle=False) as file:
            return {k: file[k].flat[:MAX_ITEMS].tolist() for k in file if _plain(k) in wanted}
    except Exception as error:  # The zip and array readers have no common error type.
        raise ValueError(f"{error}. Save plain arrays of numbers with numpy.savez") from None


def _read_markup(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TEXT_BYTES)
    return _from_xml(text.lstrip()) if text.lstrip().startswith("<") else _from_yaml(text)


def _from_xml(text: str) -> dict[str, Any]:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML: {error}") from None
    texts = {node.tag: " ".join(next(node.iter("data"), node).itertext()) for node in root}
    return {key: text.split(maxsplit=MAX_ITEMS) for key, text in texts.items()}


def _from_yaml(text: str) -> dict[str, Any]:
    """JSON too. The base loader ignores tags, and leaves numbers as text, so 0500 is not octal."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text, depth = _OPENCV_ONLY_LINES.sub("", text.replace("\t", " ")), 0
    try:
        for count, event in enumerate(yaml.parse(text, loader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH or count > MAX_YAML_ITEMS:
                raise ValueError(
                    f"it is above the limit of {MAX_YAML_ITEMS:,} items or {MAX_YAML_DEPTH} "
                    "levels. Keep only camera_matrix, distortion_coefficients and the image's size"
                )
        documents = [document for document in yaml.load_all(text, loader) if document]
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ValueError(f"not valid YAML or JSON: {reason}") from None
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents. Keep one camera in a file")
    return documents[0] if documents and isinstance(documents[0], dict) else {}
