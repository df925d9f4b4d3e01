"""The trainer's options, on a model small enough to work its steps out by hand."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import gazetrain
from gazedata import GazekitError, UsageError, open_shards
from gazetrain.models import MODELS
from gazetrain.models.base import GazeEstimate, GazeModel, ModelConfig, Recipe
from gazetrain.training.trainer import Trainer
from support.commands import run

PLAIN = {"model": "plain", "device": "cpu"}


class Plain(GazeModel):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(3, 2, bias=False)
        torch.nn.init.zeros_(self.out.weight)

    def estimate(self, faces):
        return GazeEstimate(*self.out(faces.images.float().mean((1, 2)) / 255).unbind(1))


@dataclass(frozen=True)
class PlainConfig(ModelConfig):
    def recipes(self, family):
        return {"paper": Recipe(2, 12, 0.01, loss="l2")}

    def build(self, size_px):
        return Plain()


@pytest.fixture(autouse=True)
def plain(monkeypatch):
    monkeypatch.setitem(MODELS, "plain", PlainConfig())


def train(shards, out, settings=(), **options):
    settings = {"precision": "float32"} | dict(settings)
    return gazetrain.train(shards, out, set=settings, **PLAIN | options)


@pytest.mark.parametrize(("parts", "clip_norm"), [(1, 0), (5, 0), (5, 0.001)])
def test_sgd_with_accumulation_and_clipping(people, tmp_path, parts, clip_norm):
    samples = list(open_shards(people))
    colors = np.array([sample.image.mean((0, 1)) / 255 for sample in samples])
    x, y, z = np.array([sample.labels.gaze for sample in samples]).T
    angles = np.column_stack([np.arcsin(-y), np.arctan2(-x, -z)])
    weight, velocity = np.zeros((2, 3)), 0
    for _ in range(3):
        gradient = (colors @ weight.T - angles).T @ colors / len(samples)
        if clip_norm:
            assert np.linalg.norm(gradient) > clip_norm
            gradient *= clip_norm / np.linalg.norm(gradient)
        velocity = 0.9 * velocity + gradient
        weight -= 0.5 * velocity

    settings = {"optimizer": "sgd", "accumulation_steps": parts, "clip_norm": clip_norm}
    options = {"epochs": 3, "batch_size": len(samples), "lr": 0.5, "all_subjects": True}
    trained = train(people, tmp_path, settings, **options)
    np.testing.assert_allclose(trained.weights()["out.weight"], weight, rtol=2e-3)


def test_early_stopping_keeps_the_best_epoch(people, tmp_path, monkeypatch):
    errors_deg = iter([9.0, 5.0, 7.0, 6.0])
    monkeypatch.setattr(Trainer, "_score", lambda *_: (next(errors_deg), 20.0))
    trained = train(people, tmp_path, {"patience": 2}, epochs=50, test_subject="p00")
    assert (len(trained.metrics()), trained.result.epoch) == (4, 2)
    assert (trained.settings.training_samples, trained.settings.validation_samples) == (24, 12)
    with pytest.raises(UsageError, match="patience needs a validation set"):
        train(people, tmp_path / "other", {"patience": 2}, all_subjects=True)


def test_more_epochs_go_on_from_a_finished_run_and_survive_a_stop(people, tmp_path):
    def stop(progress):
        if progress.epoch == 4:
            raise KeyboardInterrupt

    for name in ("whole", "stopped"):
        first = train(people, tmp_path / name, all_subjects=True)
    before, weights = first.metrics(), first.weights()
    whole = train(people, tmp_path / "whole", all_subjects=True, epochs=5)
    assert [epoch.step for epoch in whole.metrics()] == [4, 8, 12, 16, 20]
    assert [e.loss for e in whole.metrics()[:2]] == [e.loss for e in before]
    assert not torch.equal(whole.weights()["out.weight"], weights["out.weight"])

    options = {"all_subjects": True, "epochs": 5, "settings": {"checkpoint_every_s": 0}}
    with pytest.raises(KeyboardInterrupt):
        train(people, first.folder, callbacks=[stop], **options)
    torch.testing.assert_close(gazetrain.open_run(first.folder).weights(), weights, rtol=0, atol=0)
    resumed = train(people, first.folder, **options)
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
    with pytest.raises(GazekitError, match="epochs was 5"):
        train(people, first.folder, all_subjects=True, epochs=3)


def test_crossval_takes_more_epochs_too(people, tmp_path):
    for epochs in (1, 2):
        gazetrain.crossval(people, tmp_path, k=2, epochs=epochs, **PLAIN)
    folds = [gazetrain.open_run(path.parent) for path in tmp_path.rglob("run.json")]
    assert [len(fold.metrics()) for fold in folds] == [2, 2]
    tested = sorted(name for fold in folds for name in fold.settings.test_subjects)
    assert tested == ["p00", "p01", "p02", "p03"]
    assert [fold.settings.training_samples for fold in folds] == [24, 24]


def test_test_subjects_beside_validation_and_a_fraction_of_the_data(people, tmp_path):
    command = "train", "--shards", people, "--model", "plain", "--out", tmp_path
    command += "--test-subject", "p00", "--test-subject", "p01", "--val-subject", "p03"
    run(*command, "--set", "data_fraction=0.5", "--set", "augmentation.mirror=true")
    settings = gazetrain.open_run(tmp_path).settings
    assert (settings.training_samples, settings.validation_samples) == (6, 12)
    assert settings.recipe.augmentation.mirror
    assert set(gazetrain.evaluate(tmp_path, people).predictions()["subject"]) == {"p00", "p01"}
    assert "data_fraction" in run(*command, "--set", "data_fractoin=1", status=2).stderr


def test_tensorboard_and_callbacks_get_every_step_and_epoch(people, tmp_path):
    seen = []
    trained = train(people, tmp_path, callbacks=[seen.append])
    assert [p.step for p in seen] == [1, 2, 3, 3, 4, 5, 6, 6]
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    steps = [point.value for point in curves.Scalars("step/loss")]
    assert steps == pytest.approx([p.loss for p in seen if not p.ends_epoch])
    assert [np.mean(steps[:3]), np.mean(steps[3:])] == pytest.approx(
        [epoch.loss for epoch in trained.metrics()]
    )
    errors_deg = [point.value for point in curves.Scalars("epoch/validation_error_deg")]
    assert errors_deg == pytest.approx([e.validation_error_deg for e in trained.metrics()])
    assert not (
        train(people, tmp_path / "b", {"tensorboard": False}).folder / "tensorboard"
    ).exists()


def test_a_plain_data_loader_takes_the_dataset(people, recordings):
    dataset = gazetrain.open_dataset(people, exclude_subjects="p00")
    (batch,) = DataLoader(dataset, batch_size=100)
    samples = [sample for sample in open_shards(people) if sample.subject != "p00"]
    np.testing.assert_array_equal(batch["images"], [sample.image for sample in samples])
    np.testing.assert_allclose(batch["gaze"], [s.labels.gaze for s in samples], atol=1e-6)
    shards = open_shards(recordings)
    assert len(gazetrain.open_dataset(recordings)) == sum(s.split != "test" for s in shards)


def test_predictions_and_features_for_a_batch_of_crops(people, tmp_path):
    trained = train(people, tmp_path)
    backend = gazetrain.load_backend(trained, device="cpu")
    images = np.stack([sample.image for sample in open_shards(people)])
    features = backend.features(images)
    np.testing.assert_allclose(features, images.mean((1, 2)) / 255, atol=1e-5)
    pitch_rad = features @ trained.weights()["out.weight"][0].numpy()
    np.testing.assert_allclose(backend(images)["gaze"][:, 1], -np.sin(pitch_rad), atol=1e-5)
    for wrong, remedy in [
        (images.transpose(0, 3, 1, 2), "channels last"),
        (images / 255, "from 0 to 255"),
        (images[:, :16, :16], "--size 32"),
        (images[0], "Stack"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            backend(wrong)


def test_an_abandoned_extension_is_not_resumed_on_other_weights(people, tmp_path):
    def stop(progress):
        if progress.epoch == 4:
            raise KeyboardInterrupt

    options = {"settings": {"decay": "cosine", "checkpoint_every_s": 0}, "all_subjects": True}
    for name in ("abandoned", "straight"):
        train(people, tmp_path / name, epochs=2, **options)
    with pytest.raises(KeyboardInterrupt):
        train(people, tmp_path / "abandoned", epochs=8, callbacks=[stop], **options)
    for epochs in (6, 8):
        first, second = (
            train(people, each, epochs=epochs, **options) for each in tmp_path.iterdir()
        )
    assert first.result == second.result
    assert not list(tmp_path.glob("*/checkpoint*"))


def test_more_epochs_after_an_early_stop_get_fresh_patience(people, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_score", lambda self, indices: (10 + self.state.step, 9))
    for epochs, trained in ((10, 2), (20, 3)):
        finished = train(people, tmp_path, {"patience": 1}, epochs=epochs)
        assert len(finished.metrics()) == trained and "FAILED" in finished.result.failure


def test_a_failing_callback_does_not_cost_the_run(people, tmp_path, capsys):
    def tracker(progress):
        raise ConnectionError("down")

    assert train(people, tmp_path, callbacks=[tracker]).result.epoch == 2
    assert capsys.readouterr().err.count("The callback tracker failed") == 1
