"""Calibration: one person's correction to a model's gaze, its fit and its file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import require_apart, write_atomically
from gazedata.common.ownership import CALIBRATION, require_replaceable
from gazedata.common.serialization import dump_json, load_json
from gazedata.faces.search import NoMainFace, face_in_box, main_face
from gazedata.geometry import (
    FloatArray,
    angle_between_deg,
    angles_to_gaze,
    gaze_to_angles,
    wrap_rad,
)
from gazedata.images import read_photo
from gazedata.normalize import frame_faces
from gazedata.progress import note
from gazedata.sources.label_table import LabelRow, read_label_table
from gazedata.sources.rig import Rig

from .backends import ModelMetadata

if TYPE_CHECKING:
    from .predictor import Predictor

FORMAT_VERSION, MAX_POINTS = 1, 1000
_AGAIN = "Make one with `gazekit calibrate`."
USUAL_SCATTER_RAD, USUAL_BIAS_RAD = np.radians(3), np.radians(4)
SLOPE_SIZES = (0.02, 0.06, 0.18)
"""Some models need almost no slope, and fitting one would only add their scatter."""


@dataclass(frozen=True)
class Correction:
    """Adds `offset_rad + slopes @ (pitch, yaw)` to the normalized (pitch, yaw)."""

    offset_rad: tuple[float, float]
    slopes: tuple[tuple[float, float], tuple[float, float]]

    @classmethod
    def fit(cls, predicted: FloatArray, labels: FloatArray) -> Self:
        """Ridge regression on gazes (N, 3): few, bunched or scattered points correct less.

        The fits for each of `SLOPE_SIZES` are averaged by how well they explain the points.
        """
        angles_rad = pitch_and_yaw_rad(predicted)
        misses_rad = wrap_rad(pitch_and_yaw_rad(labels) - angles_rad)
        terms = np.column_stack([np.ones(len(predicted)), angles_rad - angles_rad.mean(0)])
        left_rad = misses_rad - terms @ np.linalg.lstsq(terms, misses_rad, rcond=None)[0]
        # Three points show no scatter, so the usual one counts as one more point.
        variance = ((left_rad**2).sum() / 2 + USUAL_SCATTER_RAD**2) / max(len(predicted) - 2, 1)
        fits = [_ridge_fit(terms, misses_rad, variance, size) for size in SLOPE_SIZES]
        candidates, evidence = map(np.array, zip(*fits, strict=True))
        weights = np.average(candidates, axis=0, weights=np.exp(evidence - evidence.max()))
        slopes = weights[1:].T
        offset_rad = weights[0] - slopes @ angles_rad.mean(0)
        first, second = slopes.tolist()
        return cls(tuple(offset_rad.tolist()), (tuple(first), tuple(second)))

    def __call__(self, gazes: FloatArray) -> FloatArray:
        angles_rad = pitch_and_yaw_rad(gazes)
        pitch_rad, yaw_rad = (angles_rad + self.offset_rad + angles_rad @ np.array(self.slopes).T).T
        return angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad)


def _ridge_fit(
    terms: FloatArray, misses_rad: FloatArray, variance: float, slope_size: float
) -> tuple[FloatArray, float]:
    """The weights (3, 2), and the log likelihood of the misses if slopes are about that size."""
    ridge = variance / np.array([USUAL_BIAS_RAD, slope_size, slope_size]) ** 2
    normal, moments = terms.T @ terms + np.diag(ridge), terms.T @ misses_rad
    weights = np.linalg.solve(normal, moments)
    explained = (weights * moments).sum() / (2 * variance)
    return weights, explained - np.log(np.linalg.det(normal) / ridge.prod())


def pitch_and_yaw_rad(gazes: FloatArray) -> FloatArray:
    return np.stack(gaze_to_angles(gazes), axis=-1)


@dataclass(frozen=True)
class Calibration:
    correction: Correction
    points: int
    error_before_deg: float
    error_after_deg: float | None
    """At each point, for a fit to the other points. None if there is only one."""
    weights_checksum: str

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, dump_json(self, FORMAT_VERSION))


def read_correction(path: Path, metadata: ModelMetadata) -> Correction:
    if not path.is_file():
        raise GazekitError(f"{path} is not a calibration file. {_AGAIN}")
    calibration = load_json(Calibration, path, FORMAT_VERSION, _AGAIN)
    if calibration.weights_checksum != metadata.weights_checksum:
        raise GazekitError(f"{path} corrects the errors of another model. {_AGAIN}")
    return calibration.correction


def calibrate(predictor: "Predictor", labels: str | Path, out: str | Path) -> Calibration:
    """Fit a correction to the images in the table `labels`, and save it for `load_predictor`.

    The table is that of a custom dataset. A row with no camera or screen has the predictor's.
    """
    path, metadata = Path(labels), predictor.backend.metadata
    if metadata.task != "gaze":
        raise UsageError("That model gives head pose. Calibrate a gaze model.")
    rows = read_label_table(path)
    _check_rows(path, rows)
    named = (name for row in rows for name in (row.image, row.camera, row.screen) if name)
    require_apart([Path(out)], [path, *(path.parent / name for name in named)])
    require_replaceable(Path(out), CALIBRATION)

    points, rigs = [], Rig(predictor.intrinsics, predictor.screen).for_rows(rows, path.parent)
    for row in rows:
        as_taken = replace(predictor, **vars(rigs[row.camera, row.screen]))
        try:
            points.append(_prediction_and_label(as_taken, row, path.parent))
        except NoMainFace as reason:
            note(f"{row.place}: left out, as {row.image} shows {reason}.")
        except GazekitError as error:
            raise GazekitError(f"{row.place}: {error}") from None
    if not points:
        raise GazekitError(f"No image in {path} shows one clear face. Take them again.")
    predicted, truths = map(np.array, zip(*points, strict=True))
    calibration = Calibration(
        Correction.fit(predicted, truths),
        points=len(points),
        error_before_deg=float(angle_between_deg(predicted, truths).mean()),
        error_after_deg=_leave_one_out_deg(predicted, truths) if len(points) > 1 else None,
        weights_checksum=metadata.weights_checksum,
    )
    calibration.save(Path(out))
    return calibration


def _check_rows(path: Path, rows: list[LabelRow]) -> None:
    if len(subjects := {row.subject for row in rows}) > 1:
        raise GazekitError(
            f"{path} has several subjects: {shortlist(map(repr, sorted(subjects)))}. "
            "A calibration is for one: keep only that person's rows."
        )
    if len(rows) > MAX_POINTS:
        raise GazekitError(
            f"{path} has {len(rows):,} rows, and a calibration takes up to {MAX_POINTS:,}. With "
            "so many, fine-tune instead: `gazekit normalize custom`, then `gazekit train --init`."
        )


def _prediction_and_label(
    predictor: "Predictor", row: LabelRow, folder: Path
) -> tuple[FloatArray, FloatArray]:
    image = read_photo(folder / row.image)
    finder, camera = predictor.finder, predictor.camera(image)
    if row.box_px:
        face = face_in_box(finder, image, camera, np.array(row.box_px))
        if face.eye_centers_px is None:
            raise NoMainFace("no face in its box")
    else:
        face = main_face(finder, image, camera)
    (view,) = frame_faces(
        [row.labelled(face, predictor.screen)], predictor.backend.metadata.framing
    )
    assert view.labels.gaze is not None
    return predictor.outputs(image, [view])["gaze"][0], view.labels.gaze


def _leave_one_out_deg(predicted: FloatArray, truths: FloatArray) -> float:
    corrected = [
        Correction.fit(predicted[others], truths[others])(predicted[~others])
        for others in ~np.eye(len(predicted), dtype=bool)
    ]
    return float(angle_between_deg(np.concatenate(corrected), truths).mean())
