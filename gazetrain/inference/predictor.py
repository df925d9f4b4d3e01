"""From an image to each face's gaze, through the normalizer that made the training data."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gazedata.camera import Camera, FieldOfView, Intrinsics
from gazedata.common.errors import GazekitError, UsageError
from gazedata.common.inputs import read_bytes
from gazedata.faces import FaceFinder, Landmarks, Tracker, builtin, find_faces, locate, open_finder
from gazedata.faces.builtin import EyeState
from gazedata.faces.iris import with_eye_landmarks
from gazedata.geometry import FloatArray, gaze_to_angles
from gazedata.images import Image, mirror_box, mirror_image, read_photo
from gazedata.normalize import Face, View, frame_faces, gaze_in_camera
from gazedata.screen import Screen
from gazedata.sources.rig import choose_intrinsics, read_screen

from ..batch import UNCERTAINTY, measured_fields, read_fields
from ..tasks import TASKS
from .backends import MAX_ONNX_BYTES, Backend, BuiltinBackend, OnnxBackend
from .calibration import Correction, calibration_cues, read_correction
from .smoothing import Smoother


@dataclass(frozen=True)
class Prediction:
    """One face. Vectors are in the real camera's frame: x right, y down, z into the scene."""

    box_px: FloatArray
    """Left, top, right, bottom."""
    confidence: float
    """That this is a face. It says nothing of the gaze."""
    landmarks_px: FloatArray
    """(6, 2): the eye corners from image left to right, then the mouth corners."""
    origin_mm: FloatArray
    """The face centre, where the gaze ray starts."""
    head_rotation: FloatArray
    """Head to camera: a head-pose model's prediction or, beside a gaze, a fit to the landmarks."""
    gaze: FloatArray | None = None
    """A unit vector. None from a head-pose model, and unless the eyes are open."""
    screen_px: FloatArray | None = None
    """Where the ray meets the screen's plane. None without a screen, or looking away from it."""
    outputs: dict[str, float] = field(default_factory=dict)
    """Any further outputs of the model, by name."""
    eyes: EyeState = "open"
    """Or "closed", or "hidden": covered, or outside the image. One open eye is enough."""
    uncertainty_deg: float | None = None
    """The true gaze lies within this angle half of the time. None from a model that has none."""
    track_id: int | None = None
    """One person's in one video, and never another's. None in a photo."""

    @property
    def side_px(self) -> float:
        """The longer side of its box."""
        return float(np.ptp(self.box_px.reshape(2, 2), axis=0).max())

    @property
    def pitch_deg(self) -> float | None:
        """Of the gaze. Positive is up."""
        return None if self.gaze is None else float(np.degrees(gaze_to_angles(self.gaze).pitch_rad))

    @property
    def yaw_deg(self) -> float | None:
        """Of the gaze. Positive is towards the image's left."""
        return None if self.gaze is None else float(np.degrees(gaze_to_angles(self.gaze).yaw_rad))


class Examined(NamedTuple):
    """Each has a row for each face."""

    views: list[View]
    outputs: dict[str, FloatArray]
    """The model's own, in the frames of the `views`."""
    eyes: list[EyeState]
    cues: FloatArray | None


@dataclass(frozen=True)
class Predictor:
    """Call it with a photo's path or a uint8 RGB array. Threads may share it."""

    backend: Backend
    finder: FaceFinder
    intrinsics: Intrinsics = field(default_factory=FieldOfView)
    screen: Screen | None = None
    correction: Correction | None = None
    mirrored: bool = False
    """Whether the images are mirror images. Only results in pixels then follow them."""

    def __call__(self, picture: str | Path | Image) -> list[Prediction]:
        """A prediction for each face, the largest first."""
        image = read_photo(Path(picture)) if isinstance(picture, str | Path) else _checked(picture)
        image = self.as_seen(image)
        return self.from_landmarks(image, find_faces(self.finder, image))

    def video(self, smooth: bool = False) -> Callable[..., list[Prediction]]:
        """A function for the frames of one video, which follows people from frame to frame.

        It takes an image and its `time_s`, by default a thirtieth of a second after the last.
        """
        track, smoother = Tracker(self.finder), Smoother(self.screen)

        def predict(image: Image, time_s: float | None = None) -> list[Prediction]:
            image = self.as_seen(_checked(image))
            faces = self.from_landmarks(image, track(image, time_s))
            return smoother(faces, track.time_s) if smooth else faces

        return predict

    def as_seen(self, image: Image) -> Image:
        """As the camera saw it."""
        return mirror_image(image) if self.mirrored else image

    def from_landmarks(self, image: Image, found: Sequence[Landmarks]) -> list[Prediction]:
        """Both are of the image `as_seen`."""
        camera = self.camera(image)
        placed = [(marks, face) for marks in found if (face := locate(marks, camera))]
        if not placed:
            return []
        seen = self.examine(image, [face for _, face in placed])
        outputs = dict(seen.outputs)
        predicted = outputs.pop(TASKS[self.backend.metadata.task].label)
        uncertainties_deg = outputs.pop(UNCERTAINTY, None)
        if self.correction:
            predicted = self.correction(predicted, seen.cues)
        predictions = []
        for n, (marks, face) in enumerate(placed):
            prediction = replace(
                self._in_camera(marks, face, seen.views[n], predicted[n]),
                outputs={name: float(values[n]) for name, values in outputs.items()},
                eyes=seen.eyes[n],
                track_id=marks.track_id,
            )
            if self.mirrored:
                prediction = _in_mirror_image(prediction, image.shape[1])
            if prediction.eyes != "open":
                prediction = replace(prediction, gaze=None, screen_px=None)
            elif uncertainties_deg is not None:
                scale = self.correction.uncertainty_scale if self.correction else 1
                prediction = replace(
                    prediction, uncertainty_deg=float(scale * uncertainties_deg[n])
                )
            predictions.append(prediction)
        return predictions

    def camera(self, image: Image) -> Camera:
        try:
            return self.intrinsics.camera(image.shape[1], image.shape[0])
        except ValueError as error:
            raise GazekitError(
                f"The image is not from that camera: {error}. Use its own calibration, or none."
            ) from None

    def examine(self, image: Image, faces: Sequence[Face], with_cues: bool = False) -> Examined:
        """Run the model on these faces, and the builtin one to see whether their eyes are open."""
        is_builtin = isinstance(self.backend, BuiltinBackend)
        with_cues = with_cues or bool(self.correction and self.correction.cue_weights)
        views, readings, cues = frame_faces(faces, builtin.FRAMING), [], []
        for view in views:
            crop, labels = view.crop(image), view.labels
            if is_builtin or with_cues:
                labels = with_eye_landmarks(crop, labels, builtin.FRAMING)
            readings.append(builtin.read_eyes(crop, builtin.FRAMING, labels.eye_landmarks))
            cues += [calibration_cues(labels, readings[-1])] if with_cues else []
        eyes = [
            reading.eyes if _shows_an_eye(image, face) else "hidden"
            for reading, face in zip(readings, faces, strict=True)
        ]
        if is_builtin:
            outputs = BuiltinBackend.outputs_of(readings)
        else:
            views = frame_faces(faces, self.backend.metadata.framing)
            outputs = self._outputs(image, views)
        return Examined(views, outputs, eyes, np.array(cues) if with_cues else None)

    def _outputs(self, image: Image, views: Sequence[View]) -> dict[str, FloatArray]:
        crops, labels = [view.crop(image) for view in views], [view.labels for view in views]
        fields = measured_fields(crops, self.backend.metadata.framing, self.backend.inputs, labels)
        fields |= read_fields(labels, (name for name in self.backend.inputs if name not in fields))
        outputs = self.backend(np.stack(crops), **fields)
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise GazekitError(
                "The model predicts non-finite values. Train again with a lower --lr."
            )
        return outputs

    def _in_camera(
        self, marks: Landmarks, face: Face, view: View, prediction: FloatArray
    ) -> Prediction:
        metadata, rotation = self.backend.metadata, view.labels.camera_to_normalized
        assert rotation is not None and face.head_rotation is not None
        seen = functools.partial(
            Prediction, marks.box_px, marks.confidence, marks.points_px, face.position_mm
        )
        if metadata.task == "head-pose":
            return seen(head_rotation=rotation.T @ prediction)
        gaze = gaze_in_camera(replace(view.labels, gaze=prediction), metadata.framing)
        screen_px = self.screen.hit_px(face.position_mm, gaze) if self.screen else None
        return seen(face.head_rotation, gaze, screen_px)


def load_predictor(
    model: str | Path,
    *,
    camera: str | Path | Camera | None = None,
    fov_deg: float | None = None,
    screen: str | Path | Screen | None = None,
    calibration: str | Path | None = None,
    mirrored: bool = False,
    landmarker: str = "mesh",
    device: str = "auto",
) -> Predictor:
    """A predictor for "builtin", a run's folder, or an ONNX file from `export`.

    `camera` is a calibration file; without one, `fov_deg` across the longer side is assumed, by
    default 65. `screen` describes a screen, and `calibration` is a file from `calibrate`.
    `mirrored` says that the images are mirror images.
    """
    intrinsics = choose_intrinsics(camera, fov_deg)
    described = read_screen(Path(screen)) if isinstance(screen, str | Path) else screen
    backend = load_backend(Path(model), device)
    if backend.metadata.task != "gaze" and (screen or calibration):
        raise UsageError(f"{model} gives head pose. A screen or a calibration needs a gaze model.")
    correction = read_correction(Path(calibration), backend.metadata) if calibration else None
    return Predictor(backend, open_finder(landmarker), intrinsics, described, correction, mirrored)


def _in_mirror_image(face: Prediction, width_px: int) -> Prediction:
    landmarks_px = face.landmarks_px[[3, 2, 1, 0, 5, 4]] * [-1, 1] + [width_px - 1, 0]
    return replace(face, box_px=mirror_box(face.box_px, width_px), landmarks_px=landmarks_px)


def _shows_an_eye(image: Image, face: Face) -> bool:
    assert face.eye_centers_px is not None
    is_inside = (face.eye_centers_px >= 0) & (face.eye_centers_px < image.shape[1::-1])
    return bool(is_inside.all(1).any())


def _checked(image: Image) -> Image:
    is_rgb = isinstance(image, np.ndarray) and image.shape[2:] == (3,) and image.dtype == np.uint8
    if not (is_rgb and image.size):
        raise UsageError("An image is a path, or a uint8 RGB array of shape (height, width, 3).")
    return np.ascontiguousarray(image)


def load_backend(run_or_onnx: str | os.PathLike[str], device: str = "auto") -> Backend:
    """A model for normalized crops: "builtin", a run's folder or an ONNX file."""
    model = Path(run_or_onnx)
    is_builtin = builtin.is_builtin(model)
    if model.is_dir() and not is_builtin:
        from ..runs.run import open_run
        from .torch_backend import TorchBackend

        return TorchBackend(open_run(model), device)
    if not (is_builtin or model.is_file()):
        raise GazekitError(f"{model} does not exist. Name a run's folder, an ONNX file or builtin.")
    if device.lower() not in ("auto", "cpu"):
        raise UsageError(f"{model} runs on the CPU. Leave out --device, or name a run's folder.")
    if is_builtin:
        return BuiltinBackend()
    return OnnxBackend(read_bytes(model, MAX_ONNX_BYTES), model)
