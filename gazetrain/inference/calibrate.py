"""Adapting a model to one person, from a few labelled pictures."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gazedata.common.errors import GazekitError, UsageError, shortlist
from gazedata.common.files import require_apart
from gazedata.common.ownership import CALIBRATION, require_replaceable
from gazedata.faces.search import NoMainFace, face_in_box, main_face
from gazedata.geometry import FloatArray, angle_between_deg
from gazedata.images import read_photo
from gazedata.normalize import frame_faces
from gazedata.progress import note
from gazedata.sources.label_table import Row, read_label_table
from gazedata.sources.rig import Rig

from .calibration import Calibration
from .correction import Correction
from .predictor import Predictor

MAX_POINTS = 1000


def calibrate(predictor: Predictor, labels: str | Path, out: str | Path) -> Calibration:
    """Fit a correction to the pictures in the table `labels`, and save it for `load_predictor`.

    The table is that of a custom dataset. A row with no camera or screen has the predictor's.
    """
    path, card = Path(labels), predictor.network.card
    if card.task != "gaze":
        raise UsageError("That model gives head pose. Calibrate a gaze model.")
    rows = read_label_table(path)
    _check_rows(path, rows)
    named = (name for row in rows for name in (row.image, row.camera, row.screen) if name)
    require_apart([Path(out)], [path, *(path.parent / name for name in named)])
    require_replaceable(Path(out), CALIBRATION)

    points, rigs = [], Rig(predictor.optics, predictor.screen).for_rows(rows, path.parent)
    for row in rows:
        as_taken = replace(predictor, **vars(rigs[row.camera, row.screen]))
        try:
            points.append(_answer_and_label(as_taken, row, path.parent))
        except NoMainFace as reason:
            note(f"{row.place}: left out, as {row.image} shows {reason}.")
        except GazekitError as error:
            raise GazekitError(f"{row.place}: {error}") from None
    if not points:
        raise GazekitError(f"No picture in {path} shows one clear face. Take them again.")
    answers, truths = map(np.array, zip(*points, strict=True))
    calibration = Calibration(
        Correction.fit(answers, truths),
        points=len(points),
        error_before_deg=float(angle_between_deg(answers, truths).mean()),
        error_after_deg=_leave_one_out_deg(answers, truths) if len(points) > 1 else None,
        weights_checksum=card.weights_checksum,
    )
    calibration.save(Path(out))
    return calibration


def _check_rows(path: Path, rows: list[Row]) -> None:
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


def _answer_and_label(
    predictor: Predictor, row: Row, folder: Path
) -> tuple[FloatArray, FloatArray]:
    image = read_photo(folder / row.image)
    finder, camera = predictor.finder, predictor.camera(image)
    if row.box_px:
        face = face_in_box(finder, image, camera, np.array(row.box_px))
        if face.eye_centers_px is None:
            raise NoMainFace("no face in its box")
    else:
        face = main_face(finder, image, camera)
    (view,) = frame_faces([row.labelled(face, predictor.screen)], predictor.network.card.framing)
    assert view.labels.gaze is not None
    return predictor.answers(image, [view])[0], view.labels.gaze


def _leave_one_out_deg(answers: FloatArray, truths: FloatArray) -> float:
    corrected = [
        Correction.fit(answers[others], truths[others])(answers[~others])
        for others in ~np.eye(len(answers), dtype=bool)
    ]
    return float(angle_between_deg(np.concatenate(corrected), truths).mean())
