import errno
import json
import os
import pickle
import shutil
import signal

import pytest
import torch

import gazetrain
from campaigns.kill_training import campaign
from gazedata import GazekitError
from gazedata.common.files import lock_output_dir
from gazetrain.hardware import handle_out_of_memory
from gazetrain.training import trainer
from support.commands import run
from support.rendered import TINY, TINY_FLAGS


def at_step(monkeypatch, when, action):
    step = trainer.train_step

    def disturbed(learner, objective, batch, weight, recipe, number, steps):
        batch = action(batch) or batch if number == when else batch
        return step(learner, objective, batch, weight, recipe, number, steps)

    monkeypatch.setattr(trainer, "train_step", disturbed)


def raises(error):
    def action(*arguments):
        raise error

    return action


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "strong", "head": "head_run", "config": {"average": 0.5}},
        {"model": "gazetr-hybrid"},  # With dropout.
    ],
)
def test_ctrl_c_mid_epoch_saves_and_resumes_exactly(people, head_run, tmp_path, options, capsys):
    options = TINY | {key: head_run.folder if key == "head" else v for key, v in options.items()}
    whole = gazetrain.train(people, tmp_path / "whole", **options)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 6, lambda batch: signal.raise_signal(signal.SIGINT))
        gazetrain.train(people, tmp_path / "cut", **options)
    with pytest.raises(GazekitError, match="unfinished"):
        gazetrain.evaluate(tmp_path / "cut", people)
    with pytest.raises(GazekitError, match="seed was 0, and is now 1"):
        gazetrain.train(people, tmp_path / "cut", seed=1, **options)

    resumed = gazetrain.train(people, tmp_path / "cut", **options)
    assert "Resuming at step 7 of 10" in capsys.readouterr().err
    files = [(r.folder / "model.safetensors").read_bytes() for r in (whole, resumed)]
    assert files[0] == files[1]
    assert [e.loss for e in resumed.metrics()] == [e.loss for e in whole.metrics()]


def test_sigterm_twice_during_the_last_validation_loses_nothing(people, tmp_path, monkeypatch):
    validate = trainer.Trainer._score

    def disturbed(*arguments):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)  # As `timeout` does: to the process, then its group.
        return validate(*arguments)

    monkeypatch.setattr(trainer.Trainer, "_score", disturbed)
    earlier = signal.signal(signal.SIGTERM, raises(SystemExit()))
    try:
        with pytest.raises(SystemExit):
            gazetrain.train(people, tmp_path, **TINY | {"epochs": 1})
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert gazetrain.open_run(tmp_path).result.epoch == 1


def test_another_head_is_refused(people, head_run, tmp_path):
    gazetrain.train(people, tmp_path, **TINY | {"head": head_run, "epochs": 1})
    with pytest.raises(GazekitError, match="head was"):
        gazetrain.train(people, tmp_path, **TINY | {"epochs": 1})


def test_random_kills_lose_nothing(tmp_path):
    outcomes = campaign(tmp_path, trials=3, seed=0)
    assert outcomes["resumed from a checkpoint"] >= 1


def test_a_full_disk_keeps_the_last_checkpoint(strangers, tmp_path, monkeypatch):
    options = {"trunk": "resnet18", "init": "none", "epochs": 2, "batch_size": 4, "device": "cpu"}
    whole = gazetrain.pretrain_head(strangers, tmp_path / "whole", **options)
    full = raises(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with (
        monkeypatch.context() as patch,
        pytest.raises(GazekitError, match="Cannot write.*No space"),
    ):
        at_step(patch, 4, lambda batch: patch.setattr(os, "fsync", full))
        gazetrain.pretrain_head(strangers, tmp_path / "cut", **options)
    names = {path.name for path in (tmp_path / "cut").iterdir()} - {".lock", "tensorboard"}
    assert names == {"run.json", "metrics.jsonl", "checkpoint.safetensors"}
    assert gazetrain.pretrain_head(strangers, tmp_path / "cut", **options).result == whole.result


def test_a_non_finite_loss_stops_with_the_last_good_checkpoint(people, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    at_step(monkeypatch, 7, lambda batch: batch.replace(gaze=batch.gaze * torch.nan))
    with pytest.raises(GazekitError, match="non-finite loss. The last good checkpoint is kept"):
        gazetrain.train(people, tmp_path, config={"checkpoint_every_s": 0}, **TINY)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert saved["adam.out.bias.step"] == 7
    assert all(tensor.isfinite().all() for tensor in saved.values())


def test_out_of_memory_names_the_setting_which_can_then_be_changed(people, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GazekitError, match="--batch-size"):
        at_step(patch, 0, raises(torch.OutOfMemoryError()))
        gazetrain.train(people, tmp_path, **TINY)
    assert gazetrain.train(people, tmp_path, **TINY | {"batch_size": 6}).result.epoch >= 1


def test_other_devices_run_out_of_memory_in_words():
    with pytest.raises(GazekitError, match="Use less"), handle_out_of_memory("Use less."):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="shape"), handle_out_of_memory("Use less."):
        torch.empty(2).reshape(3)


def test_a_cache_that_cannot_be_made_names_its_setting(people, head_run, tmp_path, monkeypatch):
    monkeypatch.setenv("GAZEKIT_CACHE", str(people / "manifest.json"))
    with pytest.raises(GazekitError, match="GAZEKIT_CACHE"):
        gazetrain.train(people, tmp_path, **TINY | {"head": head_run})


def test_a_busy_or_foreign_folder_is_refused(people, tmp_path):
    with lock_output_dir(tmp_path), pytest.raises(GazekitError, match="Another gazekit command"):
        gazetrain.train(people, tmp_path, **TINY)
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(GazekitError, match="thesis.tex"):
        gazetrain.train(people, tmp_path, **TINY)


@pytest.mark.parametrize("harm", ["cut", "altered", "missing", "swapped"])
def test_a_bad_shard_stops_train_and_evaluate_with_its_name(people, head_run, tmp_path, harm):
    shards = shutil.copytree(people, tmp_path / "shards")
    path = shards / "p01-000000.tar"
    content = path.read_bytes()
    path.unlink()
    others = {
        "cut": content[:-2048],
        "altered": content[:900] + bytes([content[900] ^ 1]) + content[901:],
        "swapped": (shards / "p02-000000.tar").read_bytes(),
    }
    if harm in others:
        path.write_bytes(others[harm])
    for command in (
        ["train", "--out", tmp_path / "run", *TINY_FLAGS],
        ["evaluate", head_run.folder],
    ):
        assert path.name in run(*command, "--shards", shards, status=1).stderr


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("model.safetensors", "cut", "model.safetensors is missing or damaged"),
        ("model.safetensors", "flipped", "does not match its checksum"),
        ("model.safetensors", "pickle", "model.safetensors is missing or damaged"),
        ("run.json", "cut", "run.json is damaged"),
        ("run.json", "edited", "run.json is damaged"),
        ("run.json", "newer", "Upgrade gazekit"),
    ],
)
def test_a_damaged_or_hostile_run_gets_a_message(people, head_run, tmp_path, name, harm, message):
    path = shutil.copytree(head_run.folder, tmp_path / "run") / name
    content = path.read_bytes()
    harmed = {
        "cut": lambda: content[: len(content) // 2],
        "flipped": lambda: content[:-1] + bytes([content[-1] ^ 1]),
        "pickle": lambda: pickle.dumps(Trap(tmp_path / "sprung")),
        "edited": lambda: content.replace(b'"p00"', b'"p99"'),
        "newer": lambda: json.dumps(json.loads(content) | {"format_version": 99}).encode(),
    }
    path.write_bytes(harmed[harm]())
    assert message in run("evaluate", path.parent, "--shards", people, status=1).stderr
    assert not (tmp_path / "sprung").exists()


def test_a_damaged_or_foreign_checkpoint_is_named(people, head_run, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at_step(patch, 1, lambda batch: signal.raise_signal(signal.SIGINT))
        gazetrain.train(people, tmp_path, **TINY)
    for content in (b"", (head_run.folder / "model.safetensors").read_bytes()):
        (tmp_path / "checkpoint.safetensors").write_bytes(content)
        with pytest.raises(GazekitError, match="checkpoint.safetensors.*Delete it"):
            gazetrain.train(people, tmp_path, **TINY)
