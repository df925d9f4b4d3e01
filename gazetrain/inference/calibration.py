"""The file that holds one person's correction for one model."""

from dataclasses import dataclass
from pathlib import Path

from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically
from gazedata.common.serialization import dump_json, load_json

from .correction import Correction
from .network import Card

FORMAT_VERSION = 1
_AGAIN = "Make one with `gazekit calibrate`."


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


def read_correction(path: Path, card: Card) -> Correction:
    if not path.is_file():
        raise GazekitError(f"{path} is not a calibration file. {_AGAIN}")
    calibration = load_json(Calibration, path, FORMAT_VERSION, _AGAIN)
    if calibration.weights_checksum != card.weights_checksum:
        raise GazekitError(f"{path} corrects the errors of another model. {_AGAIN}")
    return calibration.correction
