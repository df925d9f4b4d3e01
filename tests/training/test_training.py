import csv
import json
import shutil

import numpy as np
import pytest
import torch

import gazetrain
from gazedata import GazekitError, UsageError, open_shards
from gazetrain.models import MODELS
from gazetrain.reports.pages import portraits
from support.browser import load_page
from support.commands import run
from support.rendered import TINY, TINY_FLAGS, rendered_shards


def rates_by_epoch(recipe, steps_an_epoch=10):
    steps = recipe.epochs * steps_an_epoch
    return np.reshape([recipe.lr_at(step, steps) for step in range(steps)], (recipe.epochs, -1))


def test_the_papers_schedules():
    mpii = rates_by_epoch(MODELS["three-branch"].recipes("mpiigaze")["paper"])
    np.testing.assert_allclose(mpii[:2].ravel(), np.linspace(0.05, 1.95, 20) * 1e-4)
    np.testing.assert_allclose(mpii[2:14], 2e-4)
    np.testing.assert_allclose(mpii[14:], np.full((4, 10), 1e-4))
    gaze360 = rates_by_epoch(MODELS["three-branch"].recipes("gaze360")["paper"])
    np.testing.assert_allclose(gaze360.T, [1e-4 * 0.97 ** np.arange(80)] * 10)
    gazetr = rates_by_epoch(MODELS["gazetr-hybrid"].recipes("mpiigaze")["paper"])
    np.testing.assert_allclose(gazetr[5:, 0], [5e-4] * 60 + [2.5e-4] * 15)


def test_the_main_job_from_the_command_line(people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("synth", "300W-LP", "raw", "--subjects", 4, "--frames", 8)
    run("normalize", "300wlp", "raw", "lp", "--size", 32)
    run("pretrain-head", "--shards", "lp", "--trunk", "resnet18", "--init", "none", "--epochs", 1)
    assert (
        json.loads(run("evaluate", "runs/head", "--shards", people, "--json").stdout)["mae_deg"] > 0
    )

    train = ("train", "--shards", people, "--test-subject", "p00", "--model", "three-branch-small")
    assert "Head branch: runs/head" in run(*train, "--epochs", 1).stderr
    assert "already finished" in run(*train, "--epochs", 1).stderr
    assert "lr was 0.0002, and is now" in run(*train, "--epochs", 1, "--lr", 1, status=1).stderr
    evaluate = ("evaluate", "runs/gaze", "--shards", people, "--json")
    cached = json.loads(run(*evaluate).stdout)
    scores = json.loads(run(*evaluate, "--precision", "float32").stdout)
    assert cached["mean_error_deg"] == pytest.approx(scores["mean_error_deg"], abs=0.02)
    assert (scores["samples"], scores["role"]) == (12, "test")
    assert scores["left_out_subjects"] == ["p01", "p02", "p03"]

    # The same error again, from the saved model and the stored samples alone.
    gaze, head = gazetrain.open_run("runs/gaze"), gazetrain.open_run("runs/head")
    samples = [sample for sample in open_shards(people) if sample.subject == "p00"]
    with torch.no_grad():
        answers = gaze.load_model()(torch.tensor(np.stack([s.image for s in samples]))).numpy()
    labels = np.array([sample.labels.gaze for sample in samples])
    errors_deg = np.degrees(np.arccos((answers * labels).sum(1)))
    assert scores["mean_error_deg"] == pytest.approx(errors_deg.mean(), abs=1e-3)
    with (tmp_path / scores["folder"] / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["key"] for row in rows] == [sample.key for sample in samples]
    for column, expected_rad in {
        "true_pitch_deg": np.arcsin(-labels[:, 1]),
        "predicted_yaw_deg": np.arctan2(-answers[:, 0], -answers[:, 2]),
    }.items():
        np.testing.assert_allclose(
            [float(r[column]) for r in rows], np.degrees(expected_rad), atol=1e-2
        )
    for name in ("trunk.conv1.weight", "trunk.bn1.running_mean"):
        assert torch.equal(gaze.weights()[name], head.weights()[name])
    page = load_page(tmp_path / scores["folder"] / "report.html")
    assert "Predicted against true" in page.texts("h2")


def test_the_reports_arrows_are_the_labels_and_the_answers(people, strangers, head_run, tmp_path):
    shards, rows = open_shards(people), np.arange(0, 48, 7)
    labels = [shards[row].labels for row in rows]
    images = torch.tensor(np.stack([shards[row].image for row in rows]))
    gaze_run = gazetrain.train(strangers, tmp_path / "gaze", **TINY)
    head_copy = gazetrain.open_run(shutil.copytree(head_run.folder, tmp_path / "head"))
    with torch.no_grad():
        gazes, heads = (trained.load_model()(images) for trained in (gaze_run, head_copy))
    for trained, true, predicted in (
        (gaze_run, [known.gaze for known in labels], gazes),
        (head_copy, [-known.head_rotation[:, 2] for known in labels], -heads[:, :, 2]),
    ):
        faces = portraits(gazetrain.evaluate(trained, people).predictions(), rows, shards)
        for name, expected in {"true": true, "predicted": predicted}.items():
            np.testing.assert_allclose([face.gazes[name] for face in faces], expected, atol=1e-3)


def test_a_model_learns_gaze_that_carries_to_other_people_and_to_gaze360(tmp_path):
    training = rendered_shards(tmp_path / "a", subjects=20, frames=50, size_px=64)
    options = TINY | {"epochs": 11, "batch_size": 32, "recipe": "strong"}
    options["config"] = {"augmentation": {"shift": 0, "zoom": 0, "blur": 0, "light": 0}}  # Sooner.
    trained = gazetrain.train(training, tmp_path / "run", test_subject="p00", **options)
    scores = gazetrain.evaluate(trained, training).scores
    assert scores.mean_error_deg < scores.constant_error_deg / 2

    other = rendered_shards(tmp_path / "b", "gaze360", subjects=19, frames=30, size_px=64)
    scores = gazetrain.evaluate(trained, other).scores
    front = scores.subsets[-1]
    assert front.name == "front-facing"
    assert front.mean_error_deg < 0.75 * front.constant_error_deg
    assert "framed differently" in scores.notes[0]


def test_gaze360_has_official_splits_its_own_recipe_and_three_subsets(recordings, tmp_path):
    from gazedata.synthetic import plan

    trained = gazetrain.train(recordings, tmp_path, **TINY)
    seen = {exposure.role: exposure.subjects for exposure in trained.record.lineage.exposures}
    assert seen == {"trained": ("rec_000", "rec_003"), "validated": ("rec_001",)}
    assert trained.settings.recipe.lr == 1e-4

    shots = [
        s
        for s in plan("gaze360", subjects=4, frames=20, seed=0)
        if s.split == "test" and s.has_face
    ]
    yaws_deg = np.abs(np.degrees([np.arctan2(-s.scene.gaze[0], -s.scene.gaze[2]) for s in shots]))
    scores = gazetrain.evaluate(trained, recordings).scores
    assert (scores.split, scores.role) == ("test", "test")
    assert [s.samples for s in scores.subsets] == [
        (yaws_deg <= most).sum() for most in (180, 90, 20)
    ]
    assert gazetrain.evaluate(trained, recordings, split="val").scores.role == "validation"
    with pytest.raises(GazekitError, match="Nobody is left"):
        gazetrain.evaluate(trained, recordings, split="train")


def test_the_best_validation_epoch_is_kept(people, tmp_path, monkeypatch):
    from gazetrain.training.trainer import Trainer

    errors, weights = iter([9.0, 5.0, 7.0]), []

    def validate(trainer, indices):
        weights.append(trainer.learner.model.out.weight.detach().clone())
        return next(errors), 20.0

    monkeypatch.setattr(Trainer, "_score", validate)
    trained = gazetrain.train(people, tmp_path, **TINY | {"epochs": 3})
    assert (trained.result.epoch, trained.result.validation_error_deg) == (2, 5.0)
    assert torch.equal(trained.weights()["out.weight"], weights[1])
    assert not torch.equal(weights[1], weights[2])


def test_a_finetuned_trunk_changes_and_init_carries_all_weights(people, head_run, tmp_path):
    options = TINY | {"head": head_run.folder, "config": {"model": {"finetune_head": True}}}
    first = gazetrain.train(people, tmp_path / "a", **options)
    name = "trunk.conv1.weight"
    assert not torch.equal(first.weights()[name], head_run.weights()[name])
    second = gazetrain.train(people, tmp_path / "b", init=first.folder, epochs=1, lr=1e-12, seed=5)
    assert second.settings.model_options == first.settings.model_options
    for name in ("trunk.conv1.weight", "out.weight"):
        torch.testing.assert_close(second.weights()[name], first.weights()[name])


def test_hopenets_recipe_keeps_the_stem(strangers, tmp_path, monkeypatch, head_run):
    from gazetrain.models.weights import strip_prefix

    stand_in = strip_prefix("trunk.", head_run.weights())
    monkeypatch.setattr("gazetrain.models.resnet.imagenet_weights", lambda name: stand_in)
    trained = gazetrain.pretrain_head(
        strangers, tmp_path, trunk="resnet18", recipe="hopenet", epochs=1
    )
    weights = strip_prefix("trunk.", trained.weights())
    assert trained.settings.model_options["output"] == "hopenet"
    assert torch.equal(weights["conv1.weight"], stand_in["conv1.weight"])
    assert not torch.equal(weights["layer1.0.conv1.weight"], stand_in["layer1.0.conv1.weight"])


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--test-subject", "p0"], 2, "Unknown subject 'p0'. Did you mean"),
        (["--model", "three-brnch"], 2, "Did you mean 'three-branch'"),
        (["--recipe", "hopenet"], 2, "Choose from: paper, strong"),
        (["--epochs", "0"], 2, "epochs must be from 1"),
        (["--lr", "nan"], 2, "lr must be above 0"),
        (["--device", "tpu"], 2, "Unknown device"),
        (["--device", "cuda:99"], 1, "finds no device"),
        (["--head", "nowhere"], 1, "nowhere is not a run"),
        (["--model", "gazetr-conv", "--head", "imagenet"], 2, "no head branch"),
        (["--shards", "nowhere"], 1, "nowhere does not exist"),
        (["--config", "nowhere.toml"], 1, "nowhere.toml"),
    ],
)
def test_a_wrong_call_gets_one_message_and_writes_nothing(people, tmp_path, flags, status, message):
    result = run(
        "train", "--shards", people, "--out", tmp_path / "run", *TINY_FLAGS, *flags, status=status
    )
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wieght_decay = 0", "Did you mean 'weight_decay'"),
        ("[model]\npconf = 'none'", "Did you mean 'pconv'"),
        ("[model]\npconv = 'some'", "'stride1'"),
        ("[augmentation]\nmiror = true", "Did you mean 'mirror'"),
        ("model = 'l2cs'", r"under \[model\]"),
        ("warmup = 'long'", "warmup"),
        ("warmup = ", "not valid TOML"),
    ],
)
def test_a_wrong_config_names_the_key(people, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        gazetrain.train(people, tmp_path / "run", config=tmp_path / "c.toml", **TINY)


def test_a_config_saved_on_windows_in_an_odd_folder_works_and_flags_win(people, tmp_path):
    folder = tmp_path / "实验 {1} [a].v2"
    shutil.copytree(people, folder / "sh{a}rds")
    (folder / "c.toml").write_bytes(
        b"\xef\xbb\xbfepochs = 9\r\nwarmup = 0.5\r\n[model]\r\naft = false"
    )
    trained = gazetrain.train(folder / "sh{a}rds", folder / "run", config=folder / "c.toml", **TINY)
    recipe = trained.settings.recipe
    assert (recipe.epochs, recipe.warmup, trained.settings.model_options["aft"]) == (2, 0.5, False)
    assert gazetrain.evaluate(folder / "run", folder / "sh{a}rds").scores.samples == 12


def test_shards_without_the_label_are_named(recordings, tmp_path):
    with pytest.raises(GazekitError, match="has no head_rotation labels"):
        gazetrain.pretrain_head(recordings, tmp_path, init="none")
    poses = rendered_shards(tmp_path / "lp", "300wlp", frames=2)
    with pytest.raises(GazekitError, match="has no gaze labels.*pretrain-head"):
        gazetrain.train(poses, tmp_path / "run", **TINY)
