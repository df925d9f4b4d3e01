"""Signals, a full disk and mutated files: a short, seeded part of the campaigns."""

import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from campaigns import kill_normalize, mutate_data, rerun_normalize
from gazedata import GazekitError, normalize_dataset
from gazedata.common import workers
from gazedata.synthetic import synthesize


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_normalize_survives_every_kind_of_kill(tmp_path):
    counts = kill_normalize.campaign(tmp_path, trials=len(kill_normalize.BLOWS), seed=0)
    assert any(state == "unfinished" for _, state in counts)


def test_no_sequence_of_changes_and_kills_loses_a_sample(tmp_path):
    counts = rerun_normalize.campaign(tmp_path, sequences=4, seed=0)
    assert counts.keys() >= {"succeeded", "refused", "killed"}


def test_windows_gets_no_more_workers_than_it_allows(monkeypatch):
    counts = []

    def pool(count, *_, **__):
        counts.append(count)
        return ThreadPoolExecutor(1)

    monkeypatch.setattr(workers, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(workers.sys, "platform", "win32")
    with workers.worker_pool(128, 1000):
        assert counts == [61]


def test_a_dying_worker_gets_a_message():
    with (
        pytest.raises(GazekitError, match="worker process died"),
        workers.worker_pool(2, 2) as pool,
    ):
        pool.submit(os._exit, 1).result()


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_ctrl_c_does_not_break_a_worker_that_is_just_starting(monkeypatch):
    monkeypatch.setattr(workers.cv2, "setNumThreads", lambda _: signal.raise_signal(signal.SIGINT))
    with workers.worker_pool(2, 2) as pool:
        assert pool.submit(abs, -3).result() == 3


def test_a_full_disk_gets_one_message_and_loses_nothing(tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    raw, out = synthesize("mpiifacegaze", tmp_path / "raw", subjects=2, frames=4), tmp_path / "out"
    process = kill_normalize.start(raw, out, preexec_fn=fill_disk)
    errors = kill_normalize.finish(process)
    assert (process.returncode, errors.count("\n")) == (1, 1)
    assert f"Cannot write {out}/p0" in errors
    normalize_dataset("mpiifacegaze", raw, tmp_path / "clean", workers=1)
    kill_normalize.check_and_resume(raw, out, errors, kill_normalize.contents(tmp_path / "clean"))


def test_mutated_files_are_read_rightly_or_refused(tmp_path):
    counts = mutate_data.campaign(tmp_path, trials=250, seed=0)
    assert len({outcome for target, outcome in counts if target == "row"}) == 3
