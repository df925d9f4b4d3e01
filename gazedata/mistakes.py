"""Telling from estimated angles whether labels are right, and naming the mistake if they are not.

Every estimator has a bias for each person, so only correlations count. A mistake is named when
undoing it makes the labels follow the estimates, and far better than they do as they stand.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .geometry import FloatArray

Verdict = Literal["consistent", "inconsistent", "unchecked"]

MIN_SAMPLES, MIN_SPREAD_DEG, MIN_SLOPE = 5, 2.5, 0.3
CLEAR_CORRELATION, CLEAR_GAIN, CONSISTENT_CORRELATION, CONSISTENT_Z = 0.5, 0.3, 0.5, 2.5
MAX_CONSISTENT_BIAS_DEG = 30
RARE_MISTAKE_Z = 0.7
"""The further evidence needed for exchanged axes and shifted rows, which have many forms."""
MIN_UNRELATED_SAMPLES, UNRELATED_CORRELATION, UNRELATED_SPREAD_DEG = 40, 0.2, 7
MIN_POINT_SLOPES, MAX_POINT_SLOPE, POINT_NOISE_DEG = (0.0, 0.45), 2.5, 5.0
"""Of the estimates on the labels, in pitch and yaw. Reflecting glasses can flatten the pitch."""

REVERSED = (
    "pitch is reversed (up and down)",
    "yaw is reversed (left and right), or the images are mirrored",
    "roll is reversed",
)
EXCHANGED = "pitch and yaw are exchanged"
RADIANS_AS_DEGREES = "the angles are radians, and were read as degrees"
DEGREES_AS_RADIANS = "the angles are degrees, and were read as radians"
BACKWARDS = "the z axis is reversed, so that the labels point away from the camera"
SHIFTED = "the labels are shifted against the rows"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    cause: str | None
    samples: int
    pitch_correlation: float | None = None
    yaw_correlation: float | None = None


class _Candidate(NamedTuple):
    cause: str
    labels_deg: FloatArray
    """With the mistake undone."""
    changes: int
    extra_z: float = 0.0


def diagnose(
    labels_deg: FloatArray,
    estimates_deg: FloatArray,
    min_z: float,
    noise_deg: float = math.inf,
    neighbors_deg: Sequence[FloatArray] = (),
) -> Finding:
    """Compare (N, 2) pitches and yaws, or (N, 3) with rolls, of one person.

    A mistake needs a correlation of `min_z` standard errors. `noise_deg` is the estimates' usual
    error. `neighbors_deg` has the labels of the rows at several distances from these.
    """
    count = len(labels_deg)
    if count < MIN_SAMPLES:
        return Finding("unchecked", None, count)
    correlations = _correlations(labels_deg, estimates_deg)
    cause = (
        _wrong_units(labels_deg[:, :2], estimates_deg[:, :2], min_z)
        or _best_correction(labels_deg, estimates_deg, min_z, neighbors_deg)
        or _unrelated(labels_deg, estimates_deg, noise_deg)
    )
    varies = labels_deg.std(0) >= MIN_SPREAD_DEG
    follows = (correlations >= CONSISTENT_CORRELATION) & (_z(correlations, count) >= CONSISTENT_Z)
    bias_deg = np.abs(np.median(labels_deg - estimates_deg, axis=0)).max()
    # A yaw is easy to see, so one that follows only loosely may be wrong in some sessions.
    least = np.array([UNRELATED_CORRELATION, CONSISTENT_CORRELATION])
    agrees = (follows & varies)[:2].any() and (correlations[:2] > least)[varies[:2]].all()
    verdict: Verdict = (
        "consistent" if agrees and bias_deg < MAX_CONSISTENT_BIAS_DEG else "unchecked"
    )
    pitch, yaw = correlations[:2].round(3).tolist()
    return Finding("inconsistent" if cause else verdict, cause, count, pitch, yaw)


def are_unrelated(labels_deg: FloatArray, estimates_deg: FloatArray) -> bool:
    """For a few points (N, 2) that must all be right: whether the eyes clearly fail to follow."""
    labels_deg, estimates_deg = (angles - angles.mean(0) for angles in (labels_deg, estimates_deg))
    lengths_deg = np.linalg.norm(labels_deg, axis=0) + 1e-6
    slopes = (labels_deg * estimates_deg).sum(0) / lengths_deg**2
    margins = POINT_NOISE_DEG / lengths_deg
    return bool(
        ((slopes + margins < MIN_POINT_SLOPES) | (slopes - margins > MAX_POINT_SLOPE)).any()
    )


def _wrong_units(labels_deg: FloatArray, estimates_deg: FloatArray, min_z: float) -> str | None:
    """Degrees that are read as radians wrap around, and point in all directions."""
    count = len(labels_deg)
    away = (np.abs(labels_deg[:, 1]) > 90) & (np.abs(estimates_deg[:, 1]) < 45)
    if away.mean() > 0.9:
        return BACKWARDS
    if away.mean() > 0.25 and away.sum() >= 4:
        return DEGREES_AS_RADIANS
    if np.percentile(np.abs(labels_deg), 95, axis=0).max() < math.pi:
        undone_deg = np.degrees(labels_deg)
        is_clear = _z(_correlations(undone_deg, estimates_deg), count) >= min_z
        if (is_clear & _explains(undone_deg, estimates_deg)).any():
            return RADIANS_AS_DEGREES
    return None


def _best_correction(
    labels_deg: FloatArray,
    estimates_deg: FloatArray,
    min_z: float,
    neighbors_deg: Sequence[FloatArray],
) -> str | None:
    count, before = len(labels_deg), _correlations(labels_deg, estimates_deg)
    best, best_score = None, np.arctanh(before).sum()
    for candidate in _candidates(labels_deg, neighbors_deg):
        after = _correlations(candidate.labels_deg, estimates_deg)
        is_proof = _explains(candidate.labels_deg, estimates_deg) & (after - before >= CLEAR_GAIN)
        is_proof &= _z(after, count) >= min_z + candidate.extra_z
        is_proof &= _z(after, count) - _z(before, count) >= min_z + candidate.extra_z
        # Each change must pay for itself, or noise would add a second mistake to a real one.
        score = np.arctanh(after).sum() - candidate.changes * (0.2 + 2 / math.sqrt(count))
        if is_proof.any() and score > best_score:
            best, best_score = candidate.cause, score
    return best


def _candidates(
    labels_deg: FloatArray, neighbors_deg: Sequence[FloatArray]
) -> Iterator[_Candidate]:
    axes = labels_deg.shape[1]
    for flips in itertools.product((False, True), repeat=axes):
        signs, causes = np.where(flips, -1, 1), list(itertools.compress(REVERSED, flips))
        if causes:
            yield _Candidate("; ".join(causes), labels_deg * signs, len(causes))
        exchanged_deg = labels_deg[:, [1, 0, 2][:axes]] * signs
        yield _Candidate(EXCHANGED, exchanged_deg, 1 + len(causes), RARE_MISTAKE_Z)
    for shifted_deg in neighbors_deg:
        yield _Candidate(SHIFTED, shifted_deg, 1, RARE_MISTAKE_Z)


def _unrelated(labels_deg: FloatArray, estimates_deg: FloatArray, noise_deg: float) -> str | None:
    """The yaws vary far more than the estimates' noise does, and still have nothing in common."""
    label_spread_deg, spread_deg = labels_deg[:, 1].std(), estimates_deg[:, 1].std()
    varies = min(label_spread_deg, spread_deg) > max(UNRELATED_SPREAD_DEG, 1.5 * noise_deg)
    is_unrelated = (np.abs(_correlations(labels_deg, estimates_deg)) < UNRELATED_CORRELATION)[1]
    if len(labels_deg) >= MIN_UNRELATED_SAMPLES and varies and is_unrelated:
        return f"{SHIFTED}, or belong to other images"
    return None


def _explains(labels_deg: FloatArray, estimates_deg: FloatArray) -> np.ndarray:
    """For each axis, whether the labels vary, and the estimates clearly vary with them."""
    correlations, spread_deg = _correlations(labels_deg, estimates_deg), labels_deg.std(0)
    is_steep = correlations * estimates_deg.std(0) >= MIN_SLOPE * spread_deg
    return (correlations >= CLEAR_CORRELATION) & (spread_deg >= MIN_SPREAD_DEG) & is_steep


def _correlations(first: FloatArray, second: FloatArray) -> FloatArray:
    """For each axis. The most extreme twentieth at either end is clipped, so it cannot decide."""
    clipped = (values.clip(*np.percentile(values, [5, 95], axis=0)) for values in (first, second))
    a, b = ((values - values.mean(0)) / (values.std(0) + 1e-6) for values in clipped)
    return (a * b).mean(0).clip(-0.999, 0.999)


def _z(correlations: FloatArray, count: int) -> FloatArray:
    """Fisher's: how many standard errors each lies from zero."""
    return np.arctanh(correlations) * math.sqrt(count - 3)
