"""Training from a server through a small cache, and `stream` for a user's own loop."""

import itertools
import os
import shutil
import signal
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import gazetrain
from gazedata import GazekitError, normalize_dataset, open_shards
from gazedata.shards import local, remote
from gazedata.shards.remote import RemoteFolder
from gazetrain.data.dataset import choose_samples
from gazetrain.data.shuffle import windowed_order
from gazetrain.data.stream import Stream
from gazetrain.training import trainer
from support.commands import PATIENCE_S, finish, start, wait_for
from support.rendered import TINY, TINY_FLAGS
from support.shard_server import fetched, serving_shards

EVERYONE = {"all_subjects": True, **TINY, "batch_size": 4}


@pytest.fixture(scope="module")
def many(people, tmp_path_factory):
    """24 shards of two samples each."""
    folder = tmp_path_factory.mktemp("many")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gazedata.build.plan.SHARD_ENTRIES", 2)
        normalize_dataset("mpiifacegaze", people.parent / "raw", folder, size_px=32, workers=1)
    return folder


@pytest.fixture
def server(many, tmp_path, monkeypatch):
    """The cache holds a fifth of its shards."""
    monkeypatch.setenv("GAZEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GAZEKIT_CACHE_GB", str(size_bytes(many) / 5e9))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving_shards(many) as http:
        yield http


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.tar"))


def labels(batches):
    return [tuple(gaze) for batch in batches for gaze in np.float32(batch["gaze"]).tolist()]


def all_labels(folder, *but):
    samples = (sample for sample in open_shards(folder) if sample.subject not in but)
    return sorted(labels([{"gaze": [sample.labels.gaze for sample in samples]}]))


@pytest.fixture
def steps(monkeypatch):
    """Each batch that is trained on, as a dictionary."""
    batches, step = [], trainer.train_step
    monkeypatch.setattr(trainer, "train_step", lambda *a: batches.append(vars(a[2])) or step(*a))
    return batches


@pytest.mark.parametrize("has_head", [False, True])
def test_each_epoch_sees_each_sample_once_within_the_cache(
    has_head, server, many, head_run, steps, tmp_path, monkeypatch
):
    sizes, mark = [], remote._mark
    monkeypatch.setattr(
        remote,
        "_mark",
        lambda path: sizes.append(len(list(path.parent.glob("*.tar")))) or mark(path),
    )
    options = {"head": head_run if has_head else "none", "set": {"memory_gib": 0}}
    gazetrain.train(server.url, tmp_path / "run", **EVERYONE | options)
    first, second = labels(steps[:12]), labels(steps[12:])
    assert sorted(first) == sorted(second) == all_labels(many) and first != second
    assert max(sizes) <= 24 / 5
    if not has_head:  # Once for each epoch, and once for the score at the end.
        assert max(Counter(fetched(server)).values()) <= 3


def test_training_starts_before_the_download_ends(server, tmp_path, monkeypatch):
    monkeypatch.delenv("GAZEKIT_CACHE_GB")
    has_begun, step, fetch, waits = threading.Event(), trainer.train_step, RemoteFolder.fetch, []

    def held_back(folder, shard, stopped=None):
        waits.append(len(waits) < 23 or has_begun.wait(PATIENCE_S))
        fetch(folder, shard, stopped)

    monkeypatch.setattr("gazedata.shards.prefetch.PARALLEL_DOWNLOADS", 1)
    monkeypatch.setattr(RemoteFolder, "fetch", held_back)
    monkeypatch.setattr(trainer, "train_step", lambda *a: has_begun.set() or step(*a))
    gazetrain.train(server.url, tmp_path / "run", **EVERYONE | {"set": {"threads": 1}})
    assert all(waits) and len(fetched(server)) == 24


def test_a_killed_run_resumes_to_the_same_weights_with_any_cache(server, tmp_path, monkeypatch):
    flags = [*TINY_FLAGS, "--all-subjects", "--set=checkpoint_every_s=0", "--set=memory_gib=0"]
    train = ["train", "--shards", server.url, *flags, "--out"]
    whole, process = start(*train, tmp_path / "whole"), start(*train, tmp_path / "killed")
    wait_for(tmp_path / "killed/checkpoint.safetensors", process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process), finish(whole)
    monkeypatch.delenv("GAZEKIT_CACHE_GB")
    assert "Resuming" in finish(start(*train, tmp_path / "killed"))[1]
    first, second = (gazetrain.open_run(tmp_path / name).result for name in ("whole", "killed"))
    assert first.weights_checksum == second.weights_checksum


def test_eviction_leaves_the_users_own_files(server, many, tmp_path):
    own = shutil.copytree(many, tmp_path / "cache/shards/mine")
    assert len(list(open_shards(server.url))) == len(open_shards(own)) == 48


def test_a_failing_server_costs_no_step(server, steps, tmp_path, monkeypatch):
    def fail_soon(progress):
        server.folder = tmp_path

    options = EVERYONE | {"set": {"threads": 1}, "epochs": 1}
    with monkeypatch.context() as patch, pytest.raises(GazekitError, match="does not exist"):
        patch.setattr(server, "folder", server.folder)
        gazetrain.train(server.url, tmp_path / "run", callbacks=[fail_soon], **options)
    assert 0 < len(steps) < 12
    assert gazetrain.train(server.url, tmp_path / "run", **options).record.shuffle_window == 2
    assert len(steps) == 12


def test_a_cached_shard_is_hashed_once(server, monkeypatch):
    monkeypatch.delenv("GAZEKIT_CACHE_GB")
    hashed, sha256_of = [], local.sha256_of
    monkeypatch.setattr(local, "sha256_of", lambda path: hashed.append(path) or sha256_of(path))
    for _ in range(2):
        assert len(list(open_shards(server.url))) == 48
    assert len(hashed) == 24


def test_a_window_holds_so_many_shards_of_different_people(many):
    dataset, indices = choose_samples(many, None, None, ())
    order = windowed_order(dataset, indices, 4, np.random.default_rng(0))
    assert sorted(order) == list(range(48))
    shards = dataset.shard_of(order).tolist()
    for at in range(48):
        assert len(set(shards[:at]) & set(shards[at:])) <= 4
    assert all(len(set(part // 12)) == 4 for part in np.split(order, 6))


@pytest.mark.parametrize("workers", [0, 2])
def test_stream_gives_the_chosen_samples_once_an_epoch(workers, server, many):
    loader = gazetrain.stream(server.url, batch_size=8, exclude_subjects="p00", workers=workers)
    first, second = list(loader), list(loader)
    assert [len(batch["images"]) for batch in first] == [8, 8, 8, 8, 4] and len(loader) == 5
    assert sorted(labels(first)) == sorted(labels(second)) == all_labels(many, "p00")
    assert not [name for name in fetched(server) if name.startswith("p00")]
    loader.set_epoch(0)
    assert labels(loader) == labels(first) != labels(second)
    plain = {labels([{"gaze": [s["gaze"]]}])[0]: s for s in gazetrain.open_dataset(many)}
    for name, values in first[0].items():
        assert torch.equal(values[0], torch.tensor(plain[labels(first)[0]][name]))


@pytest.mark.parametrize("world_size", [3, 5, 9])
def test_ranks_get_equally_many_batches_of_mixed_people(world_size, people):
    chosen = choose_samples(people, None, None, ())
    ranks = [list(Stream(*chosen, 5, 0, 0, rank, world_size)) for rank in range(world_size)]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(labels(itertools.chain(*ranks))) == all_labels(people)
    assert all(len({int(s) for b in batches for s in b["subject"]}) >= 3 for batches in ranks)


def test_stream_leaves_out_the_test_split_and_refuses_a_damaged_shard(server, recordings, tmp_path):
    batches = gazetrain.stream(recordings, batch_size=8)
    assert sorted(labels(batches)) == all_labels(recordings, "rec_002")
    server.folder = shutil.copytree(server.folder, tmp_path / "upload")
    victim = min(server.folder.glob("*.tar"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"x")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(GazekitError, match="its hash"):
        patch.setattr(remote, "FIRST_PAUSE_S", 0)
        list(gazetrain.stream(server.url, batch_size=8))
