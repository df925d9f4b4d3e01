"""The point on the screen, from the labels to ONNX."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch

import gazetrain
from gazedata import open_shards
from gazedata.geometry import angle_between_deg
from gazedata.synthetic import plan
from gazetrain.batch import Faces, read_fields
from gazetrain.models import MODELS
from support.rendered import rendered_shards

TRAINING = {"model": "gazetr-screen", "init": "none", "epochs": 1, "batch_size": 8}


@pytest.mark.parametrize("preset", ["normalized", "benchmark"])
def test_the_true_point_has_no_loss_and_gives_the_true_gaze(preset, tmp_path):
    shards = open_shards(rendered_shards(tmp_path, subjects=1, frames=4, preset=preset))
    scenes = [shot.scene for shot in plan("mpiifacegaze", subjects=1, frames=4)]
    rays = [(scene.face_center_mm, scene.gaze) for scene in scenes]
    points_mm = torch.tensor(np.array([(c - g * c[2] / g[2])[:2] for c, g in rays])).float()
    model = replace(MODELS["gazetr-screen"], layers=1).for_shards([shards]).build(32)
    model._point_mm = lambda faces: points_mm
    fields = read_fields([sample.labels for sample in shards], ["gaze", *model.inputs])
    batch = Faces(torch.zeros(4, 32, 32, 3), **{k: torch.tensor(v) for k, v in fields.items()})
    assert model.own_loss(batch) < 1e-3
    assert (
        angle_between_deg(model.estimate(batch).gaze.double().numpy(), fields["gaze"]).max() < 0.05
    )


def test_it_is_trained_scored_in_mm_exported_and_served(people, finder, tmp_path):
    config = {"model": {"layers": 1}}
    run = gazetrain.train(people, tmp_path / "run", test_subject="p00", config=config, **TRAINING)
    evaluation = gazetrain.evaluate(run, people)
    assert evaluation.scores.screen.baseline_error_mm > 0 < evaluation.scores.screen.mean_error_mm
    with (evaluation.folder / "predictions.csv").open() as file:
        assert "output_point_x_mm" in next(csv.reader(file))
    gazetrain.export(run, tmp_path / "screen.onnx")
    photo = people.parent / "raw" / open_shards(people)[0].source
    for model in (run.folder, tmp_path / "screen.onnx"):
        (face,) = gazetrain.load_predictor(model)(photo)
        hit_mm = face.origin_mm - face.gaze * face.origin_mm[2] / face.gaze[2]
        assert hit_mm[:2] == pytest.approx(list(face.outputs.values()), abs=0.1)
