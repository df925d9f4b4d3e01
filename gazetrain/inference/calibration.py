"""Calibration: one person's correction to a model's gaze, its fit and its file."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import require_apart, write_atomically
from gazedata.common.ownership import CALIBRATION, require_replaceable
from gazedata.common.serialization import dump_json, load_json
from gazedata.faces.builtin import FRAMING, Reading
from gazedata.faces.search import NoMainFace
from gazedata.geometry import (
    FloatArray,
    angle_between_deg,
    angles_deg,
    angles_to_gaze,
    gaze_to_angles,
    wrap_rad,
)
from gazedata.images import Image, read_photo
from gazedata.mistakes import are_unrelated, diagnose
from gazedata.normalize import Face, Labels, frame_faces, gaze_in_camera
from gazedata.progress import note
from gazedata.sources.custom import find_row_face
from gazedata.sources.label_table import LabelRow, read_label_table
from gazedata.sources.rig import Rig

from ..batch import UNCERTAINTY
from .backends import ModelMetadata

if TYPE_CHECKING:
    from .predictor import Predictor

FORMAT_VERSION, MAX_POINTS = 1, 1000
_AGAIN = "Make one with `gazekit calibrate`."
USUAL_SCATTER_RAD, USUAL_BIAS_RAD = np.radians(3), np.radians(4)
SLOPE_SIZES = (0.02, 0.06, 0.18)
"""Some models need almost no slope, and fitting one would only add their scatter."""
CUE_SIZES = (0.3, 0.3, 0.3, 0.3, 0.02, 0.03, 0.03, 0.03, 0.2, 0.2, 0.1, 0.1, 0.1, 0.3, 0.3, 0.3)
"""The usual weight of each of `calibration_cues`."""
CUE_PRIORS = ((0.5, 1.0), (1.5, 0.6), (1.5, 0.25))
"""Each is a factor on those sizes, with the fraction of the scatter that the cues leave."""
MAX_TRIED_POINTS, MIN_SCALING_POINTS, MIN_CHECKED_POINTS, MISTAKE_Z = 50, 5, 3, 2.3


def calibration_cues(labels: Labels, reading: Reading) -> FloatArray:
    """What a person's errors depend on, beside the gaze.

    These are two estimates by the builtin model; the iris, the lids and the head; and the face's
    position. A screen that is not where its file says gives errors that follow that position.
    Last come the gaze's second-order terms, as errors bend towards a screen's corners.
    """
    assert labels.eye_landmarks is not None
    iris_mm, upper_mm, lower_mm, nose = labels.eye_landmarks.mean(0)
    x_mm, y_mm, z_mm = (0, 0, 600) if labels.face_center_mm is None else labels.face_center_mm
    pitch, yaw = pitch_and_yaw_rad(reading.gaze)
    estimates_rad, bends = (pitch, yaw, *reading.network_rad), (pitch**2, yaw**2, pitch * yaw)
    position = np.array([x_mm, y_mm, 600]) / z_mm
    return np.array([*estimates_rad, *iris_mm, upper_mm[1], lower_mm[1], *nose, *position, *bends])


@dataclass(frozen=True)
class Correction:
    """Adds `offset_rad + slopes @ (pitch, yaw) + cue_weights @ cues` to the normalized angles."""

    offset_rad: tuple[float, float]
    slopes: tuple[tuple[float, float], tuple[float, float]]
    cue_weights: tuple[tuple[float, ...], ...] = ()
    uncertainty_scale: float = 1.0

    @classmethod
    def fit(
        cls,
        predicted: FloatArray,
        labels: FloatArray,
        cues: FloatArray | None = None,
        points: np.ndarray | None = None,
    ) -> Self:
        """Ridge regression on gazes (N, 3): few, bunched or scattered points correct less.

        `points` (N,) numbers each frame's target, where there are several frames of one.
        """
        terms = _terms(predicted, cues)
        misses_rad = wrap_rad(pitch_and_yaw_rad(labels) - terms[:, :2])
        # Frames of one point share much of their error, so they count as less than two points.
        trust = np.ones(len(terms)) if points is None else 2 / (1 + np.bincount(points)[points])
        centered = np.column_stack([np.ones(len(terms)), terms - terms.mean(0)])
        weights = _averaged_fit(centered, misses_rad, trust)
        if len(terms) >= MIN_SCALING_POINTS:  # A glance elsewhere must not bend the fit.
            left_rad = np.linalg.norm(misses_rad - centered @ weights, axis=1)
            limit_rad = max(2.5 * np.median(left_rad), USUAL_SCATTER_RAD)
            weights = _averaged_fit(
                centered, misses_rad, trust / np.maximum(left_rad / limit_rad, 1) ** 4
            )
        offset_rad = weights[0] - terms.mean(0) @ weights[1:]
        first, second = weights[1:3].T.tolist()
        cue_weights = () if cues is None else tuple(map(tuple, weights[3:].T.tolist()))
        return cls(tuple(offset_rad.tolist()), (tuple(first), tuple(second)), cue_weights)

    def __call__(self, gazes: FloatArray, cues: FloatArray | None = None) -> FloatArray:
        terms = _terms(gazes, cues if self.cue_weights else None)
        weights = np.hstack([self.slopes, self.cue_weights or np.zeros((2, 0))])
        pitch_rad, yaw_rad = (terms[:, :2] + self.offset_rad + terms @ weights.T).T
        return angles_to_gaze(pitch_rad=pitch_rad, yaw_rad=yaw_rad)


def _terms(gazes: FloatArray, cues: FloatArray | None) -> FloatArray:
    """The angles; then the cues, with the other estimates as differences from those angles."""
    angles_rad = pitch_and_yaw_rad(gazes)
    if cues is None:
        return angles_rad
    return np.hstack([angles_rad, wrap_rad(cues[:, :4] - np.tile(angles_rad, 2)), cues[:, 4:]])


def _averaged_fit(terms: FloatArray, misses_rad: FloatArray, trust: FloatArray) -> FloatArray:
    """The weights (terms, 2) of fits with several priors, averaged by their evidence."""
    mean_rad = np.average(misses_rad, axis=0, weights=trust)
    terms, misses_rad = (values * np.sqrt(trust)[:, None] for values in (terms, misses_rad))
    plain = terms[:, :3]
    left_rad = misses_rad - plain @ np.linalg.lstsq(plain, misses_rad, rcond=None)[0]
    # Three points show no scatter, so the usual one counts as one more point.
    variance = ((left_rad**2).sum() / 2 + USUAL_SCATTER_RAD**2) / max(trust.sum() - 2, 1)
    # A misplaced screen gives a far larger offset than a person does.
    bias_rad = np.sqrt(max(USUAL_BIAS_RAD**2, np.mean(mean_rad**2) - variance / trust.sum()))
    cue_sizes = np.array(CUE_SIZES[: terms.shape[1] - 3])
    fits = [
        _ridge_fit(
            terms, misses_rad, left * variance, np.r_[bias_rad, slope, slope, factor * cue_sizes]
        )
        for slope in SLOPE_SIZES
        for factor, left in (CUE_PRIORS if len(cue_sizes) and len(terms) > 3 else [(0.1, 1)])
    ]
    candidates, evidence = map(np.array, zip(*fits, strict=True))
    return np.average(candidates, axis=0, weights=np.exp(evidence - evidence.max()))


def _ridge_fit(
    terms: FloatArray, misses_rad: FloatArray, variance: float, sizes: FloatArray
) -> tuple[FloatArray, float]:
    """The weights, and the log likelihood of the misses if weights have about those sizes."""
    ridge = variance / sizes**2
    normal, moments = terms.T @ terms + np.diag(ridge), terms.T @ misses_rad
    weights = np.asarray(np.linalg.solve(normal, moments), np.float64)
    unexplained = ((misses_rad**2).sum() - (weights * moments).sum()) / (2 * variance)
    return weights, -unexplained - len(terms) * np.log(variance) - np.linalg.slogdet(normal)[
        1
    ] + np.log(ridge).sum()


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

    def to_json(self) -> str:
        return dump_json(self, FORMAT_VERSION)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.to_json())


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

    frames, rigs = [], Rig(predictor.intrinsics, predictor.screen).for_rows(rows, path.parent)
    for row in rows:
        as_taken = replace(predictor, **vars(rigs[row.camera, row.screen]))
        try:
            frames.append(examine_row(as_taken, row, path.parent))
        except NoMainFace as reason:
            note(f"{row.place}: left out, as {row.source} shows {reason}.")
        except GazekitError as error:
            raise GazekitError(f"{row.place}: {error}") from None
    if not frames:
        raise GazekitError(f"No image in {path} shows one clear face with open eyes. Take more.")
    calibration = fit_calibration(frames, metadata)
    calibration.save(Path(out))
    return calibration


class CalibrationFrame(NamedTuple):
    target: Hashable
    """It is the same for all frames of one point."""
    predicted: FloatArray
    label: FloatArray
    cues: FloatArray
    uncertainty_deg: float
    """NaN from a model that has none."""
    camera_angles_deg: FloatArray
    """(2, 2): of the label, and of the builtin model's estimate."""


def fit_calibration(frames: Sequence[CalibrationFrame], metadata: ModelMetadata) -> Calibration:
    targets, *columns = zip(*frames, strict=True)
    predicted, labels, cues, uncertainties_deg, camera_angles_deg = map(np.array, columns)
    numbers = {target: number for number, target in enumerate(dict.fromkeys(targets))}
    points = np.array([numbers[target] for target in targets])
    each_deg = [np.median(camera_angles_deg[points == n], axis=0) for n in numbers.values()]
    labels_deg, estimates_deg = np.array(each_deg).swapaxes(0, 1)
    if cause := diagnose(labels_deg, estimates_deg, MISTAKE_Z).cause:
        raise GazekitError(
            f"The points contradict their images: it is likely that {cause}. Check the labels and "
            "the screen, and whether the images are mirrored (--mirrored)."
        )
    if len(numbers) >= MIN_CHECKED_POINTS and are_unrelated(labels_deg, estimates_deg):
        raise GazekitError(
            "The eyes do not follow the points. The person must look at each one, and the images "
            "must not be mirrored. In a table, also check the order, the axes and the units."
        )
    correction, errors_deg = Correction.fit(predicted, labels, cues, points), None
    if len(numbers) > 1:
        errors_deg = np.empty(len(points))
        for group in np.unique(groups := points % MAX_TRIED_POINTS):
            left, kept = groups == group, groups != group
            without = Correction.fit(predicted[kept], labels[kept], cues[kept], points[kept])
            errors_deg[left] = angle_between_deg(without(predicted[left], cues[left]), labels[left])
        if len(numbers) >= MIN_SCALING_POINTS and np.isfinite(uncertainties_deg).all():
            scale = float(np.median(errors_deg / uncertainties_deg))
            correction = replace(correction, uncertainty_scale=scale)
    return Calibration(
        correction,
        points=len(numbers),
        error_before_deg=float(angle_between_deg(predicted, labels).mean()),
        error_after_deg=None if errors_deg is None else float(errors_deg.mean()),
        weights_checksum=metadata.weights_checksum,
    )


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


def examine_row(predictor: "Predictor", row: LabelRow, folder: Path) -> CalibrationFrame:
    try:
        is_photo = row.source == row.image
        image = read_photo(folder / row.image) if is_photo else row.video_frame(folder)
    except (ValueError, OSError) as error:
        raise GazekitError(f"Cannot read {row.source}: {error}.") from None
    face = find_row_face(predictor.finder, row, image, predictor.camera(image), predictor.mirrored)
    if face.eye_centers_px is None:
        raise NoMainFace("no face in its box")
    face, target = row.labelled(face, predictor.screen), (row.label, row.numbers, row.screen)
    return calibration_frame(predictor, predictor.as_seen(image), face, target)


def calibration_frame(
    predictor: "Predictor", image: Image, face: Face, target: Hashable
) -> CalibrationFrame:
    """Of a face whose true gaze is known."""
    (view,), outputs, (eyes,), cues = predictor.examine(image, [face], with_cues=True)
    if eyes != "open":
        raise NoMainFace(f"{eyes} eyes")
    assert cues is not None and face.gaze is not None and view.labels.gaze is not None
    (builtin_view,) = frame_faces([face], FRAMING)
    seen = angles_to_gaze(pitch_rad=cues[0, 0], yaw_rad=cues[0, 1])
    seen = gaze_in_camera(replace(builtin_view.labels, gaze=seen), FRAMING)
    return CalibrationFrame(
        target,
        outputs["gaze"][0],
        view.labels.gaze,
        cues[0],
        outputs[UNCERTAINTY][0] if UNCERTAINTY in outputs else np.nan,
        angles_deg(np.array([face.gaze, seen])),
    )
