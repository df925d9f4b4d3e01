"""The builtin model, the state of the eyes, and uncertainty."""

import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import gazetrain
from gazedata import UsageError, open_shards
from gazedata.faces import builtin
from gazedata.faces.iris import with_eye_landmarks
from gazedata.geometry import angle_between_deg, angles_deg, mirror_gaze
from gazedata.synthetic import plan, render
from gazedata.synthetic.traits import Glasses
from gazetrain.batch import Faces, read_fields
from gazetrain.config import Augmentation, Recipe
from gazetrain.data.augment import augment, draw_changes
from gazetrain.models.eye_net import WEIGHTS_FILE
from gazetrain.training import builtin as making
from support.commands import run
from support.predictors import camera_of
from support.rendered import TINY, relabelled, rendered_shards

SCENES = [shot.scene for shot in plan("mpiifacegaze", subjects=8, frames=3, seed=5)]


@pytest.fixture(scope="module")
def predictor(finder):
    return gazetrain.load_predictor("builtin")


@pytest.fixture(scope="module")
def shards(finder, tmp_path_factory):
    return rendered_shards(tmp_path_factory.mktemp("sharp"), subjects=3, frames=10, size_px=224)


def test_it_follows_rendered_gazes(finder):
    pairs = []
    for scene in SCENES:
        (face,) = gazetrain.load_predictor("builtin", camera=camera_of(scene))(render(scene))
        assert face.eyes == "open" and 1 < face.uncertainty_deg < 15
        pairs.append(angles_deg(np.array([face.gaze, scene.gaze])))
    (pitch, yaw), (true_pitch, true_yaw) = np.transpose(pairs, (1, 2, 0))
    assert np.corrcoef(pitch, true_pitch)[0, 1] > 0.8
    assert np.abs(yaw - true_yaw).mean() < 5


def test_a_real_look_into_the_camera(predictor, astronaut):
    (face,) = predictor(astronaut)
    assert angle_between_deg(face.gaze, -face.origin_mm) < 12


def test_the_command_imports_neither_torch_nor_an_extra(finder, astronaut, tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), astronaut[..., ::-1])
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gazekit_cli",
        "predict",
        "builtin",
        "a.jpg",
    ]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert json.loads(done.stdout)["faces"][0]["eyes"] == "open"
    assert "torch" not in done.stderr and "onnx" not in done.stderr
    assert "do not trust" not in done.stderr


def painted(image, landmarks_px, color):
    image = image.copy()
    for left_px, right_px in landmarks_px[:4].reshape(2, 2, 2):
        radius_px = round(0.7 * np.linalg.norm(right_px - left_px))
        cv2.circle(image, ((left_px + right_px) / 2).astype(int), radius_px, color, -1)
    return image


def test_closed_and_covered_eyes_have_no_gaze(predictor, astronaut):
    cases = []
    for scene in SCENES[::3]:
        shaded = replace(scene.person, glasses=Glasses(tint=1, lens_mm=(26, 20)))
        cases += [(render(replace(scene, lid_closure=1)), "closed")]
        cases += [(render(replace(scene, person=shaded)), "hidden")]
    (face,) = predictor(astronaut)
    for color in ((0, 0, 0), (205, 165, 140), (255, 255, 255)):
        cases += [(painted(astronaut, face.landmarks_px, color), "hidden")]
    found = [(face, eyes) for image, eyes in cases for face in predictor(image)]
    assert len(found) > 0.8 * len(cases)
    for face, eyes in found:
        assert (face.eyes, face.gaze, face.pitch_deg, face.uncertainty_deg) == (eyes, *[None] * 3)


def test_every_model_reports_the_eyes(finder, gaze_run, tmp_path):
    for name, closure in (("a", 0), ("b", 1)):
        image = render(replace(SCENES[0], lid_closure=closure))
        cv2.imwrite(str(tmp_path / f"{name}.png"), image[..., ::-1])
    lines = run("predict", gaze_run.folder, tmp_path).stdout.splitlines()
    (opened,), (closed,) = (json.loads(line)["faces"] for line in lines)
    assert (opened["eyes"], opened["uncertainty_deg"]) == ("open", None) and opened["gaze"]
    assert (closed["eyes"], closed["gaze"]) == ("closed", None)


def test_opencv_and_torch_agree_and_evaluate_scores_the_uncertainty(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert "of the errors lie within" in run("evaluate", "builtin", "--shards", shards).stdout
    evaluation = gazetrain.evaluate("builtin", shards)
    table, scored = evaluation.predictions(), evaluation.scores.uncertainty
    assert scored.within == np.mean(table["error_deg"] <= table["uncertainty_deg"])
    for row, sample in enumerate(open_shards(shards)):
        labels = with_eye_landmarks(sample.image, sample.labels, builtin.FRAMING)
        reading = builtin.read_eyes(sample.image, builtin.FRAMING, labels.eye_landmarks)
        in_torch = [table[f"predicted_{angle}_deg"][row] for angle in ("pitch", "yaw")]
        assert angles_deg(reading.gaze) == pytest.approx(in_torch, abs=0.3)
        assert reading.uncertainty_deg == pytest.approx(table["uncertainty_deg"][row], rel=0.05)


def test_the_landmarks_follow_a_mirrored_image(shards):
    samples = list(open_shards(shards))[:4]
    plain = [with_eye_landmarks(s.image, s.labels, builtin.FRAMING) for s in samples]
    flipped = [s.image[:, ::-1].copy() for s in samples]
    pairs = zip(flipped, (s.labels.mirror(224) for s in samples), strict=True)
    expected = [with_eye_landmarks(*pair, builtin.FRAMING).eye_landmarks for pair in pairs]
    fields = {k: torch.from_numpy(v) for k, v in read_fields(plain, ["eye_landmarks"]).items()}
    batch = Faces(torch.from_numpy(np.stack([s.image for s in samples])), **fields)
    draws = -np.abs(draw_changes(np.random.default_rng(0), 4))
    mirrored = augment(batch, Augmentation(mirror=True), draws)
    assert mirrored.eye_landmarks.numpy() == pytest.approx(np.array(expected), abs=0.1)
    backend = gazetrain.load_backend("builtin")
    gazes = [backend(b.images, eye_landmarks=b.eye_landmarks)["gaze"] for b in (batch, mirrored)]
    assert angle_between_deg(gazes[0], mirror_gaze(gazes[1])).max() < 0.01


def test_custom_data_starts_from_it_and_learns_its_labels(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    custom = relabelled(shards, tmp_path / "custom", pitch_deg=10)
    result = run("train", "--shards", custom, "--test-subject", "p00", "--epochs", 20, "--lr", 1e-3)
    assert "Starting weights: builtin" in result.stderr
    before, after = (gazetrain.evaluate(name, custom).scores for name in ("builtin", "runs/gaze"))
    assert after.mean_error_deg < 0.7 * before.subjects[0].mean_error_deg
    crops = np.stack([sample.image for sample in open_shards(custom)][:2])
    run("export", "runs/gaze", "gaze.onnx")
    with torch.no_grad():
        expected = gazetrain.open_run("runs/gaze").load_model()(torch.from_numpy(crops)).numpy()
    assert (
        angle_between_deg(gazetrain.load_backend("gaze.onnx")(crops)["gaze"], expected).max() < 0.01
    )


def test_any_model_learns_an_uncertainty_that_covers_half_of_the_validation_errors(
    people, tmp_path
):
    options = TINY | {"set": {"uncertainty": True}, "val_subject": "p01"}
    trained = gazetrain.train(people, tmp_path / "a", **options)
    assert gazetrain.evaluate(trained, people).scores.uncertainty.within == pytest.approx(
        0.5, abs=0.1
    )
    gazetrain.export(trained, tmp_path / "a.onnx")
    assert gazetrain.load_backend(tmp_path / "a.onnx").output_names == ["gaze", "uncertainty_deg"]
    assert gazetrain.train(people, tmp_path / "a", **options | {"epochs": 3}).result
    plain = gazetrain.train(people, tmp_path / "b", init=trained, epochs=1, val_subject="p01")
    assert gazetrain.load_backend(plain).output_names == ["gaze"]
    with pytest.raises(UsageError, match="uncertainty needs a validation set"):
        gazetrain.train(people, tmp_path / "c", all_subjects=True, set=options["set"], **TINY)


def test_the_files_are_small_and_can_be_made_again(tmp_path):
    shipped = builtin._content()
    assert len(shipped) + WEIGHTS_FILE.stat().st_size < 6e6
    bands = making.render_bands(3, workers=1)
    network = making.train_network(bands, Recipe(20, 16, 3e-3, warmup=0.1, decay="cosine"))
    opened = [band for band in bands if band.state == 0]
    rng = np.random.default_rng(0)
    patches, gazes, _ = map(np.array, zip(*(making._example(b, rng) for b in opened), strict=True))
    with torch.no_grad():
        yaws_rad = network(torch.from_numpy(patches).flatten(0, 1).float()).angles_rad[:, 1]
    assert np.corrcoef(yaws_rad, angles_deg(gazes)[:, 1])[0, 1] > 0.5
