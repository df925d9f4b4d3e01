"""Real processes, joined by gloo over loopback."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import gazetrain
from gazetrain.models.weights import strip_prefix
from support.commands import finish, run, start, torchrun, wait_for
from support.rendered import TINY_FLAGS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and names Linux's lo")


def test_two_ranks_follow_one_process(people, head_run, tmp_path, monkeypatch):
    """Hopenet holds its batch statistics fixed. Batches of 7 split unevenly, and are augmented."""
    with monkeypatch.context() as patch:
        patch.setattr(
            "gazetrain.models.resnet.imagenet_weights",
            lambda name: strip_prefix("trunk.", head_run.weights()),
        )
        begun = gazetrain.pretrain_head(
            people, tmp_path / "begun", trunk="resnet18", recipe="hopenet", epochs=1
        )
    (tmp_path / "c.toml").write_text("precision = 'float32'")
    command = ["pretrain-head", "--shards", people, "--init", begun.folder, "--recipe", "hopenet"]
    command += ["--epochs", 3, "--batch-size", 7, "--config", tmp_path / "c.toml"]
    run(*command, "--out", tmp_path / "one", "--device", "cpu")
    assert torchrun(*command, "--out", tmp_path / "two").stdout.count("holds the weights") == 1

    one, two = (gazetrain.open_run(tmp_path / name).metrics() for name in ("one", "two"))
    assert one[-1].loss < 0.97 * one[0].loss
    for field in ("step", "loss", "validation_error_deg"):
        np.testing.assert_allclose(
            [vars(e)[field] for e in two], [vars(e)[field] for e in one], rtol=1e-3
        )


def test_two_ranks_score_an_odd_single_shard_as_one_does(people, strangers, tmp_path):
    run("train", "--shards", people, "--out", tmp_path, *TINY_FLAGS)
    command = ["evaluate", tmp_path, "--shards", strangers / "p01-000000.tar", "--json"]
    one, two = (json.loads(launch(*command).stdout) for launch in (run, torchrun))
    assert one["samples"] == two["samples"] == 5
    assert two["mean_error_deg"] == pytest.approx(one["mean_error_deg"], abs=1e-4)


def test_a_killed_rank_ends_the_job_which_resumes_at_another_size(people, head_run, tmp_path):
    command = ["train", "--shards", people, "--out", tmp_path / "run", *TINY_FLAGS, "--epochs", 8]
    command += ["--head", head_run.folder]
    cache = {"GAZEKIT_CACHE": str(tmp_path / "cache")}
    launcher = start(*command, "--devices", 2, env=os.environ | cache)
    wait_for(tmp_path / "run" / "checkpoint.safetensors", launcher)
    ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    errors = finish(launcher)[1]
    assert launcher.returncode == 1
    assert "Rank 1 died of SIGKILL" in errors
    assert "Traceback" not in errors
    assert "head features of 24 faces" in errors  # The first rank's half.
    assert len(list((tmp_path / "cache" / "head-features").iterdir())) == 4

    assert "Resuming at step" in run(*command).stderr
    assert [epoch.step for epoch in gazetrain.open_run(tmp_path / "run").metrics()] == list(
        range(5, 45, 5)
    )


def test_ranks_do_not_outlive_a_killed_launcher(people, tmp_path):
    launcher = start(
        "train",
        "--shards",
        people,
        "--out",
        tmp_path,
        *TINY_FLAGS,
        "--epochs",
        9999,
        "--devices",
        2,
    )
    wait_for(tmp_path / "metrics.jsonl", launcher)
    launcher.kill()
    assert "Stopped. Run the same command again" in finish(launcher)[1]


def test_crossval_gives_each_rank_whole_folds(people, tmp_path):
    command = ["crossval", "--shards", people, "--out", tmp_path, *TINY_FLAGS, "--folds", "0,1,2"]
    launcher = start(*command, "--devices", 2)
    output, errors = finish(launcher)
    assert launcher.returncode == 0, errors
    assert "Fold 2 of 2: p02" in errors
    assert output.count("36 samples of 3 subjects") == 1
