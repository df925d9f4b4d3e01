"""A score means the same whichever model, file or command it comes from."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import gazetrain
from gazedata import GazekitError, normalize_dataset, open_shards
from support.commands import run
from support.predictors import untrained_run
from support.rendered import TINY, relabelled


def test_predictions_are_converted_and_a_benchmarks_labels_never_change(people, tmp_path):
    scaled = tmp_path / "2014"
    normalize_dataset("mpiifacegaze", people.parent / "raw", scaled, preset="benchmark", size_px=32)
    trained = untrained_run(tmp_path / "2018", "gazetr-conv", 32)
    found, samples = gazetrain.evaluate(trained, scaled).predictions(), list(open_shards(scaled))

    x, _, z = np.transpose([sample.labels.gaze for sample in samples])
    np.testing.assert_allclose(found["true_yaw_deg"], np.degrees(np.arctan2(-x, -z)), atol=1e-3)
    with torch.no_grad():
        x, _, z = trained.load_model()(torch.tensor(np.stack([s.image for s in samples]))).numpy().T
    z = z * 600 / np.linalg.norm([sample.labels.face_center_mm for sample in samples], axis=1)
    np.testing.assert_allclose(
        found["predicted_yaw_deg"], np.degrees(np.arctan2(-x, -z)), atol=0.01
    )

    heads = Rotation.from_matrix([sample.labels.head_rotation for sample in samples])
    columns = [found[f"head_{name}_deg"] for name in ("pitch", "yaw", "roll")]
    np.testing.assert_allclose(
        np.transpose(columns) * [-1, 1, 1], heads.as_euler("XYZ", True), atol=1e-3
    )


def test_dilated_net_never_gets_invented_eye_centres(people, tmp_path):
    without = relabelled(people, tmp_path / "shards")
    options = {"model": "dilated-net", "epochs": 1, "batch_size": 2, "all_subjects": True}
    model = gazetrain.train(f"{without}/p00*", tmp_path / "run", **options).load_model()
    images = torch.tensor(open_shards(people)[0].image)[None]
    assert not model.inputs
    assert torch.equal(model(images, torch.zeros(1, 2, 2)), model(images))
    with pytest.raises(GazekitError, match="48 of these 48 faces have none"):
        gazetrain.evaluate(untrained_run(tmp_path / "live", "dilated-net", 32), without)


def test_compare_shows_only_the_evaluation_of_the_corrected_labels(people, tmp_path):
    shards, trained = tmp_path / "shards", untrained_run(tmp_path / "run", "gazetr-conv", 32)
    gazetrain.evaluate(trained, relabelled(people, shards, pitch_deg=30))
    relabelled(people, shards)
    assert "out of date" in run("compare", trained.folder, "--out", tmp_path / "a").stdout
    current = gazetrain.evaluate(trained, shards).scores
    (benchmark,) = gazetrain.compare(trained, tmp_path / "b").benchmarks
    assert benchmark.results[0].mean_error_deg == pytest.approx(current.mean_error_deg)


@pytest.mark.parametrize(
    ("names", "folds"), [(["1", "2", "3"], [0, 1, 2]), (["a b", "a.b", "a_b"], ["A B", 1, 2])]
)
def test_a_job_array_gives_each_subject_one_fold_and_one_folder(people, tmp_path, names, folds):
    shards = relabelled(f"{people}/p0[012]*", tmp_path / "shards", names)
    for fold in folds:
        found = gazetrain.crossval(shards, tmp_path / "cv", folds=[fold], **TINY | {"epochs": 1})
    assert [score.name for score in found.benchmarks[0].results[0].subjects] == names
