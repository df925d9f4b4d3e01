"""What an evaluation found, and the folder in a run where that is kept."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from gazedata.common.errors import GazekitError, shortlist
from gazedata.common.files import write_atomically, write_csv, writing
from gazedata.common.serialization import dump_json, load_json
from gazedata.shards.index import open_shards
from gazedata.shards.manifest import Dataset, ShardSettings

from .run import FORMAT_VERSION, Run, failure

EVALUATIONS_NAME = "evaluations"
SCORES_NAME, PREDICTIONS_NAME, REPORT_NAME = "scores.json", "predictions.csv", "report.html"
TEXT_COLUMNS = ("key", "subject", "source")
_AGAIN = "Run `gazekit evaluate` again."

Predictions = dict[str, np.ndarray]
"""The columns of `predictions.csv`, each with one value a sample."""


@dataclass(frozen=True)
class Score:
    name: str
    samples: int
    mean_error_deg: float
    constant_error_deg: float
    definition: str = ""


@dataclass(frozen=True)
class ScreenScore:
    samples: int
    """Those with a known screen, whose predicted ray meets its plane."""
    mean_error_mm: float
    median_error_mm: float
    misses: int
    """Those whose predicted ray leads away from the screen's plane."""
    baseline_error_mm: float | None = None
    """That of always predicting the mean of the true points, in the camera's frame."""

    def __str__(self) -> str:
        misses = f"; {self.misses:,} more never meet its plane" if self.misses else ""
        baseline = (
            f" (mean baseline: {self.baseline_error_mm:.1f})" if self.baseline_error_mm else ""
        )
        return (
            f"On the screen: {self.mean_error_mm:.1f} mm, median {self.median_error_mm:.1f}, "
            f"over {self.samples:,} samples{misses}{baseline}"
        )


@dataclass(frozen=True)
class CalibratedScore:
    """Means over the samples that were no calibration point, and over `DRAWS`."""

    points: int
    subjects: int
    """Those with more images than `points`."""
    error_before_deg: float
    error_after_deg: float
    bias_before_deg: float
    """The length of a person's mean error in pitch and yaw."""
    bias_after_deg: float

    def __str__(self) -> str:
        return (
            f"With calibration points ({self.points} a person, never scored): "
            f"{self.error_after_deg:.2f} deg, from {self.error_before_deg:.2f}; "
            f"a person's bias {self.bias_after_deg:.2f} deg, from {self.bias_before_deg:.2f}"
        )


@dataclass(frozen=True)
class UncertaintyScore:
    median_deg: float
    within: float
    """The fraction of the errors that lie within their `uncertainty_deg`. It should be a half."""
    most_certain_error_deg: float
    least_certain_error_deg: float
    """Each is the mean over a fifth of the samples."""

    def __str__(self) -> str:
        return (
            f"Uncertainty: {self.within:.0%} of the errors lie within it, where 50% should; the "
            f"most certain fifth has {self.most_certain_error_deg:.2f} deg, and the least certain "
            f"{self.least_certain_error_deg:.2f}"
        )


@dataclass(frozen=True)
class Scores:
    samples: int
    mean_error_deg: float
    """The angle to the true gaze or, for head pose, the geodesic error."""
    constant_error_deg: float
    """The same for always predicting the mean of the scored labels."""
    mae_deg: float | None
    """For head pose, the mean absolute error of the three Euler angles."""
    constant_mae_deg: float | None
    role: Literal["test", "validation"]
    """A validation score is on people who selected the checkpoint, and so a little flattering."""
    split: str | None
    subsets: tuple[Score, ...]
    subjects: tuple[Score, ...]
    left_out_subjects: tuple[str, ...]
    notes: tuple[str, ...]
    framing_matches: bool
    dataset: Dataset
    shard_settings: ShardSettings
    shards: str
    """Where they lay."""
    shards_checksum: str
    weights_checksum: str
    screen: ScreenScore | None = None
    calibrated: CalibratedScore | None = None
    gaze_labels: str | None = None
    """The convention of the scored labels. None in files whose labels follow the model's."""
    uncertainty: UncertaintyScore | None = None
    angle_errors_deg: dict[str, float] | None = None
    """For head pose, the mean absolute errors of the yaw, the pitch and the roll."""

    @property
    def failure(self) -> str | None:
        """A sentence, if the model has not clearly beaten the mean baseline."""
        data = shortlist((subject.name for subject in self.subjects), 3)
        return failure(self.mean_error_deg, self.constant_error_deg, data)


@dataclass(frozen=True)
class Evaluation:
    run: Run
    folder: Path
    scores: Scores

    @property
    def description(self) -> str:
        scores = self.scores
        split = f", {scores.split} split" if scores.split else ""
        return f"{scores.dataset}{split}, preset {scores.shard_settings.preset}"

    def present_checksum(self) -> str | None:
        """That of the shards which now lie where the scored ones did. None if there are none."""
        try:
            return open_shards(self.scores.shards, verify=False, offline=True).fingerprint
        except (GazekitError, OSError):
            return None

    def save(self, predictions: Predictions) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        columns = [
            (values.round(4) if values.dtype.kind == "f" else values).tolist()
            for values in predictions.values()
        ]
        write_csv(self.folder / PREDICTIONS_NAME, list(predictions), zip(*columns, strict=True))
        write_atomically(self.folder / SCORES_NAME, dump_json(self.scores, FORMAT_VERSION))

    def predictions(self) -> Predictions:
        path = self.folder / PREDICTIONS_NAME
        try:
            with path.open(encoding="utf-8", newline="") as file:
                header, *rows = csv.reader(file)
            if len(rows) != self.scores.samples:
                raise ValueError(f"it has {len(rows):,} rows for {self.scores.samples:,} samples")
            columns = zip(header, zip(*rows, strict=True), strict=True)
            return {name: _column(name, cells) for name, cells in columns}
        except (OSError, ValueError, csv.Error) as error:
            raise GazekitError(f"{path} is missing or damaged: {error}. {_AGAIN}") from None


def _column(name: str, cells: Sequence[str]) -> np.ndarray:
    if name in TEXT_COLUMNS:
        return np.array([cell.removeprefix("'") for cell in cells])  # See `write_csv`.
    return np.array(cells, float)


def saved_evaluations(run: Run) -> list[Evaluation]:
    """The evaluations of the run's present weights."""
    found = (
        Evaluation(run, path.parent, load_json(Scores, path, FORMAT_VERSION, _AGAIN))
        for path in sorted((run.folder / EVALUATIONS_NAME).glob(f"*/{SCORES_NAME}"))
    )
    return [e for e in found if e.scores.weights_checksum == run.result.weights_checksum]


def current_evaluations(run: Run) -> list[Evaluation]:
    """Those that no evaluation of the same shard folder has superseded, after it was rebuilt."""
    versions = defaultdict(list)
    for evaluation in saved_evaluations(run):
        scores = evaluation.scores
        versions[scores.shards, scores.dataset, scores.shard_settings, scores.split].append(
            evaluation
        )
    return [max(each, key=_recency) if len(each) > 1 else each[0] for each in versions.values()]


def _recency(evaluation: Evaluation) -> tuple[bool, int]:
    """Copying a run loses its files' times, so the shards as they are now count first."""
    is_current = evaluation.present_checksum() == evaluation.scores.shards_checksum
    return is_current, (evaluation.folder / SCORES_NAME).stat().st_mtime_ns
