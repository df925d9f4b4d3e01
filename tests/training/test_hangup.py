"""A closed terminal stops training as SIGTERM does, unless nohup says otherwise."""

import os
import signal
import sys

import pytest

from gazetrain.models.weights import load_tensors
from support.commands import finish, start, wait_for
from support.rendered import TINY_FLAGS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGHUP and a terminal")


def train(people, folder, *words, **options):
    command = ["train", "--shards", people, "--out", folder, *TINY_FLAGS, "--epochs", 9999]
    return start(*command, *words, **options)


def epochs(folder):
    path = folder / "metrics.jsonl"
    return len(path.read_text().splitlines()) if path.exists() else 0


@pytest.mark.parametrize("connect", ["openpty", "pipe"])
def test_sighup_saves_although_nothing_can_be_printed(people, tmp_path, connect):
    ours, theirs = getattr(os, connect)()
    process = train(people, tmp_path, stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_for(lambda: epochs(tmp_path), process)
    os.close(ours)
    seen = epochs(tmp_path)
    wait_for(lambda: epochs(tmp_path) > seen + 1, process)
    process.send_signal(signal.SIGHUP)
    finish(process)
    assert process.returncode == 128 + signal.SIGHUP
    position = load_tensors(tmp_path / "checkpoint.safetensors", "")[1]
    assert position["step"] > position["history"][-1]["step"]  # Only a stop saves in mid-epoch.
    assert len(position["history"]) == epochs(tmp_path)


def test_under_nohup_the_launcher_and_its_ranks_go_on(people, tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        process = train(people, tmp_path, "--devices", 2)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    wait_for(lambda: epochs(tmp_path), process)
    seen = epochs(tmp_path)
    process.send_signal(signal.SIGHUP)
    wait_for(lambda: epochs(tmp_path) > seen + 2, process)
    process.terminate()
    finish(process)
    assert process.returncode == 128 + signal.SIGTERM
