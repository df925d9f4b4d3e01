"""Checking stored labels against the pixels, on a sample of each subject."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..camera import Framing
from ..common.errors import GazekitError, counted, shortlist
from ..common.files import cache_folder, write_atomically
from ..common.serialization import digest, dump_json, load_json
from ..common.workers import library_versions, opencv_threads
from ..faces import builtin
from ..faces.finders import default_finder
from ..faces.iris import with_eye_landmarks
from ..faces.search import face_in_crop
from ..faces.weights import finder_files
from ..geometry import FloatArray, angles_deg, head_angles_deg
from ..mistakes import Finding, Verdict, diagnose
from ..normalize import Labels, frame_faces, gaze_in_camera, head_in_camera
from ..progress import note, progress
from ..shards.index import Shards
from ..shards.sample import Sample

MAX_SAMPLES, MAX_REMOTE_SHARDS = 1000, 16
MIN_PER_SUBJECT, MAX_PER_SUBJECT = 12, 80
MIN_OWN_SAMPLES, POOLED_PER_SUBJECT = 8, 3
"""Subjects with fewer samples are checked together."""
MAX_GAZE_HEAD_DEG, MAX_HEAD_DEG, MAX_UNCERTAINTY_DEG, HEAD_NOISE_DEG = 45, 60, 12.0, 6.0
FALSE_ALARM_RATE, MIN_Z = 0.02, 2.8
"""The rate is for a folder in which every estimate is noise. Real ones make it far smaller."""
ROW_SHIFTS = (-3, -2, -1, 1, 2, 3)
POOLED = "(subjects with few samples)"
LABELS = {"gaze": "gaze", "head_rotation": "head pose"}


@dataclass(frozen=True)
class Evidence:
    subject: str
    label: str
    """One of `LABELS`."""
    finding: Finding


@dataclass(frozen=True)
class LabelCheck:
    verdict: Verdict
    subjects: dict[str, Verdict]
    reason: str
    """The verdict in words, with the likely causes of any contradiction."""
    evidence: tuple[Evidence, ...] = ()


class Estimate(NamedTuple):
    """One label of one sample, and what the pixels show. The angles are the real camera's."""

    position: int
    label_deg: FloatArray
    estimate_deg: FloatArray
    uncertainty_deg: float
    in_crop: FloatArray
    """The estimate as a direction or a rotation, in the crop's frame."""


@dataclass(frozen=True)
class CheckedLabels:
    check: LabelCheck
    estimates: dict[tuple[str, str], list[Estimate]] = field(default_factory=dict)
    """By subject and label."""


def require_plausible_labels(shards: Shards) -> None:
    """Refuse labels that the pixels contradict. Each folder is checked only once."""
    if shards.is_remote and not _cache_path(shards).exists():
        shards = _first_shards(shards)
    try:
        check = load_json(LabelCheck, _cache_path(shards), 1, "")
    except (GazekitError, OSError):
        check = check_labels(shards).check
        if check.verdict != "inconsistent":
            note(f"The labels of {shards.folder} are {check.verdict}: {check.reason}")
    if check.verdict == "inconsistent":
        raise GazekitError(
            f"The labels of {shards.folder} contradict its images. {check.reason} See them with "
            "`gazekit inspect --report`, and fix them; for mirror images, normalize with "
            "--mirrored. If they are right, pass --trust-labels."
        )


def _first_shards(shards: Shards) -> Shards:
    """One of each of a few subjects, so that training can start before the download ends."""
    by_subject = {shard.groups[0].subject: shard for shard in reversed(shards.shards)}
    count = max(min(len(shards.shards) // 2, MAX_REMOTE_SHARDS), 1)
    return Shards(shards.folder, shards.manifest, list(by_subject.values())[-count:])


def check_labels(shards: Shards) -> CheckedLabels:
    framing = shards.manifest.settings.framing
    try:
        if framing.px_per_mm < builtin.MIN_PX_PER_MM:
            raise GazekitError(f"crops of {framing.size_px} px are too small to read the eyes in.")
        finder_files()
    except GazekitError as error:
        unchecked = dict.fromkeys(shards.subjects(), "unchecked")
        return CheckedLabels(LabelCheck("unchecked", unchecked, str(error)))  # type: ignore[arg-type]

    chosen, estimates = _choose_samples(shards), defaultdict(list)
    wanted = np.unique(np.add.outer(chosen, (0, *ROW_SHIFTS)) % len(shards)).tolist()
    samples = dict(zip(wanted, shards.read(wanted), strict=True))
    with opencv_threads() as pool, progress("Checking labels", len(chosen), "samples") as meter:
        for found in pool.map(lambda at: _estimate(samples[at], at, framing), chosen):
            for label, estimate in found.items():
                estimates[shards.subject_of[estimate.position], label].append(estimate)
            meter.advance(1)
    for (subject, label), own in list(estimates.items()):
        if len(own) < MIN_OWN_SAMPLES:
            estimates[POOLED, label] += estimates.pop((subject, label))[:POOLED_PER_SUBJECT]
    check = _judge(shards, samples, estimates)
    with suppress(GazekitError, OSError):  # Without a cache, the check is only repeated.
        _cache_path(shards).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_cache_path(shards), dump_json(check, 1))
    return CheckedLabels(check, dict(estimates))


def _cache_path(shards: Shards) -> Path:
    key = digest([shards.fingerprint, builtin.builtin_checksum(), library_versions()])
    return cache_folder() / "label-checks" / f"{key}.json"


def _choose_samples(shards: Shards) -> list[int]:
    """At random, since evenly spaced samples could all show the same dot of a grid."""
    rng, positions = np.random.default_rng(0), defaultdict(list)
    for position, subject in enumerate(shards.subject_of):
        positions[subject].append(position)
    each = np.clip(MAX_SAMPLES // len(positions), MIN_PER_SUBJECT, MAX_PER_SUBJECT)
    groups, chosen = list(positions.values()), list[int]()
    for number in rng.permutation(len(groups)):
        if len(chosen) < MAX_SAMPLES + MIN_PER_SUBJECT * 20:
            chosen += rng.permutation(groups[number])[:each].tolist()
    return sorted(chosen)


def _estimate(sample: Sample, position: int, framing: Framing) -> dict[str, Estimate]:
    """From the pixels alone: the crop is normalized again, as a photo would be."""
    image, stored, seen = sample.image, sample.labels, {}
    if (face := face_in_crop(default_finder(), image, framing)) is None:
        return {}
    assert face.head_rotation is not None
    turned_deg = np.hypot(*head_angles_deg(face.head_rotation)[:2])
    if stored.head_rotation is not None and turned_deg < MAX_HEAD_DEG:
        seen["head_rotation"] = face.head_rotation, HEAD_NOISE_DEG
    if stored.gaze is not None and turned_deg < MAX_GAZE_HEAD_DEG:
        (view,) = frame_faces([face], builtin.FRAMING)
        crop = view.crop(image)
        labels = with_eye_landmarks(crop, view.labels, builtin.FRAMING)
        reading = builtin.read_eyes(crop, builtin.FRAMING, labels.eye_landmarks)
        if reading.eyes == "open" and reading.uncertainty_deg < MAX_UNCERTAINTY_DEG:
            gaze = gaze_in_camera(replace(labels, gaze=reading.gaze), builtin.FRAMING)
            seen["gaze"] = gaze, reading.uncertainty_deg
    return {
        label: Estimate(
            position,
            _camera_angles_deg(stored, label, framing),
            _camera_angles_deg(replace(stored, **{label: value}), label, builtin.FRAMING),  # type: ignore[arg-type]
            uncertainty_deg,
            value,
        )
        for label, (value, uncertainty_deg) in seen.items()
    }


def _camera_angles_deg(labels: Labels, label: str, framing: Framing) -> FloatArray:
    """Labels are written in the real camera's frame, so their mistakes show most clearly there."""
    if labels.camera_to_normalized is None:
        labels = replace(labels, camera_to_normalized=np.eye(3))
    if label == "gaze":
        return angles_deg(gaze_in_camera(labels, framing))
    return head_angles_deg(head_in_camera(labels))


def _judge(
    shards: Shards, samples: dict[int, Sample], estimates: dict[tuple[str, str], list[Estimate]]
) -> LabelCheck:
    examined = {subject for subject, _ in estimates}
    min_z = max(MIN_Z, NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / max(len(examined), 1)))
    evidence = [
        Evidence(subject, label, _diagnose(shards, samples, own, label, min_z))
        for (subject, label), own in estimates.items()
    ]
    # A head pose that the face finder gave always agrees with it, and says nothing of a gaze.
    decisive = "gaze" if shards.with_label("gaze").any() else "head_rotation"
    verdicts: dict[str, Verdict] = dict.fromkeys([*shards.subjects(), POOLED], "unchecked")
    verdicts |= {e.subject: e.finding.verdict for e in evidence if e.label == decisive}
    wrong = [each for each in evidence if each.finding.cause]
    verdicts |= dict.fromkeys((each.subject for each in wrong), "inconsistent")
    agreeing = [subject for subject, verdict in verdicts.items() if verdict == "consistent"]
    del verdicts[POOLED]
    if wrong:
        return LabelCheck("inconsistent", verdicts, _causes(wrong), tuple(evidence))
    if not agreeing or 2 * len(agreeing) < len(examined):
        reason = "too few faces show readable eyes and a range of angles."
        return LabelCheck("unchecked", verdicts, reason, tuple(evidence))
    whom = [counted(len(set(agreeing) - {POOLED}), "subject")] * (agreeing != [POOLED])
    whom += ["the subjects with few samples, taken together"] * (POOLED in agreeing)
    reason = f"the {LABELS[decisive]} follows the images for {' and for '.join(whom)}."
    if others := [subject for subject in examined if verdicts.get(subject) == "unchecked"]:
        reason += f" It could not be checked for {shortlist(sorted(others), 3)}."
    return LabelCheck("consistent", verdicts, reason, tuple(evidence))


def _diagnose(
    shards: Shards, samples: dict[int, Sample], own: Sequence[Estimate], label: str, min_z: float
) -> Finding:
    def neighbor_deg(estimate: Estimate, shift: int) -> FloatArray:
        labels = samples[(estimate.position + shift) % len(shards)].labels
        if getattr(labels, label) is None:
            return estimate.label_deg
        return _camera_angles_deg(labels, label, shards.manifest.settings.framing)

    return diagnose(
        np.array([estimate.label_deg for estimate in own]),
        np.array([estimate.estimate_deg for estimate in own]),
        min_z,
        float(np.median([estimate.uncertainty_deg for estimate in own])),
        [np.array([neighbor_deg(estimate, shift) for estimate in own]) for shift in ROW_SHIFTS],
    )


def _causes(wrong: Sequence[Evidence]) -> str:
    subjects = defaultdict(list)
    for each in wrong:
        subjects[LABELS[each.label], each.finding.cause].append(each.subject)
    return " ".join(
        f"In the {label} of {shortlist(names, 5)}, it is likely that {cause}."
        for (label, cause), names in subjects.items()
    )
