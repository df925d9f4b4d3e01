"""What a command chooses when options are left out, and what a resumed run keeps."""

import json
import shutil

import pytest
import torch

import gazetrain
from gazedata import GazekitError
from gazetrain import config
from gazetrain.models import eye_net
from gazetrain.models.resnet import ResNet
from gazetrain.training.checkpoint import Checkpointer
from support.browser import load_page
from support.commands import run
from support.rendered import TINY, TINY_FLAGS, relabelled, rendered_shards

HEAD = {"trunk": "resnet18", "init": "none", "epochs": 1}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = lambda name: ResNet(name).state_dict()  # noqa: E731
    monkeypatch.setattr("gazetrain.models.resnet.imagenet_weights", weights)


@pytest.fixture(scope="module")
def custom(people, tmp_path_factory):
    return relabelled(people, tmp_path_factory.mktemp("custom") / "shards")


def stop_after_an_epoch(monkeypatch, train):
    add_epoch = Checkpointer.add_epoch

    def stopping(checkpointer, *arguments, **options):
        add_epoch(checkpointer, *arguments, **options)
        checkpointer.save()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "add_epoch", stopping)
        train()


def test_custom_data_gets_eye_net_and_enough_steps(custom, finder, monkeypatch):
    monkeypatch.setattr(config, "MIN_STEPS", 42)
    result = run("train", "--shards", custom, "--test-subject", "p00")
    assert "Using eye-net" in result.stderr
    trained = gazetrain.open_run("runs/gaze")
    settings = trained.settings
    assert (settings.model, settings.recipe_name, settings.init) == (
        "eye-net",
        "strong",
        "builtin",
    )
    assert trained.metrics()[-1].step >= 42


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("people", {}),
        ("custom", {"recipe": "paper"}),
        ("custom", {"config": {"model": {"aft": 0}}}),
    ],
)
def test_other_data_and_other_options_get_the_papers_model(data, options, request, monkeypatch):
    jobs = []
    monkeypatch.setattr("gazetrain.training.job.TrainingJob.fit", lambda t, *a, **k: jobs.append(t))
    gazetrain.train(request.getfixturevalue(data), **options)
    (job,) = jobs
    assert (job.init.model, job.recipe_name) == ("three-branch", "paper")
    assert (job.recipe.epochs == 18) == ("config" not in options)


def test_a_resumed_run_keeps_its_model_and_recipe_when_the_defaults_change(custom, monkeypatch):
    whole = gazetrain.train(custom, "whole", epochs=2)
    stop_after_an_epoch(monkeypatch, lambda: gazetrain.train(custom, epochs=2))
    monkeypatch.setattr("gazetrain.training.defaults.CUSTOM_DATA_MODEL", "gazetr-conv")
    monkeypatch.setattr(
        eye_net.EyeNetConfig, "recipes", lambda *_: {"strong": config.Recipe(2, 4, 1)}
    )
    assert gazetrain.train(custom, epochs=2).result == whole.result


def test_a_dropped_option_asks_for_another_run(people):
    gazetrain.train(people, config={"model": {"aft": False}}, **TINY)
    with pytest.raises(GazekitError, match="aft was false, and is now true"):
        gazetrain.train(people, **TINY)


@pytest.mark.parametrize("command", ["train", "crossval"])
def test_resuming_keeps_the_head_branch_when_runs_head_is_replaced(
    command, people, strangers, head_run, monkeypatch
):
    def train(out):
        options = {k: v for k, v in TINY.items() if k != "head"}
        if command == "train":
            return gazetrain.train(people, out, **options)
        gazetrain.crossval(people, out, folds=["p00"], **options)
        return gazetrain.open_run(f"{out}/seed-0/p00")

    shutil.copytree(head_run.folder, "runs/head")
    whole = train("whole")
    stop_after_an_epoch(monkeypatch, lambda: train("stopped"))
    shutil.rmtree("runs/head")
    gazetrain.pretrain_head(strangers, seed=1, **HEAD)
    for _ in range(2):  # The second time, it is finished.
        assert train("stopped").result == whole.result
    name = "trunk.conv1.weight"
    assert torch.equal(whole.weights()[name], head_run.weights()[name])


def test_pretrain_head_finds_the_one_folder_of_head_pose_shards(people, tmp_path):
    command = ("pretrain-head", "--trunk", "resnet18", "--epochs", 1)
    shutil.copytree(people, "shards/mpii")
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert "gazekit normalize 300wlp" in run(*command, status=2).stderr
    rendered_shards(tmp_path / "lp", "300wlp", frames=2)
    assert "Using the head-pose shards in lp/shards" in run(*command).stderr
    shutil.copytree("lp/shards", "more")
    assert "more, lp/shards" in run(*command, status=2).stderr.replace(
        "lp/shards, more", "more, lp/shards"
    )


def test_a_model_that_has_learned_nothing_is_called_failed_first(people, tmp_path):
    flags = ("--shards", people, *TINY_FLAGS, "--lr", 1e-9)
    assert run("train", *flags, "--out", "a").stdout.startswith("FAILED: on the validation set")
    assert run("train", *flags, "--test-subject", "p00").stdout.startswith(
        "FAILED: on its training"
    )
    assert run("evaluate", "runs/gaze", "--shards", people).stdout.startswith("FAILED: on p00")
    scores = json.loads(run("evaluate", "runs/gaze", "--shards", people, "--json").stdout)
    assert scores["mean_error_deg"] > scores["constant_error_deg"]
    assert "no better than the mean baseline" in scores["failure"]
    assert "FAILED" in run("compare", "runs/gaze", "--out", "report").stdout.partition("\n")[0]
    for path in (tmp_path / scores["folder"] / "report.html", tmp_path / "report/report.html"):
        load_page(path)
        text = path.read_text(encoding="utf-8")
        assert text.index("FAILED") < text.index("Mean test error")
    for name in ("report.md", "tables.tex", "results.csv", "comparison.json"):
        assert "FAILED" in (tmp_path / "report" / name).read_text(encoding="utf-8")
