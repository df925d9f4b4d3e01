"""`normalize --scheduler` on a real Dask scheduler and real workers, over loopback."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import pytest

import gazedata.build.cluster
from gazedata import GazekitError, normalize_dataset
from support.commands import PATIENCE_S, run, wait_for
from support.loopback import confined, unused_port

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.escapes, self.workers = folder, folder / "escapes", {}
        port = unused_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("dask_scheduler", "--port", port)
        self._processes = [self.scheduler]
        self.client = distributed.Client(self.address, timeout=PATIENCE_S, set_as_default=False)

    def _start(self, program, *arguments):
        command = confined(self.escapes, f"distributed.cli.{program}", *arguments, *ON_LOOPBACK)
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        return subprocess.Popen(command, cwd=self.folder, env=environment)

    def scale(self, count):
        """Have at least this many workers. `workers` then holds their processes by address."""
        options = [self.address, "--no-nanny", "--nthreads", 1]
        alive = sum(process.poll() is None for process in self._processes[1:])
        self._processes += [self._start("dask_worker", *options) for _ in range(count - alive)]
        self.client.wait_for_workers(count, timeout=PATIENCE_S)
        by_id = {process.pid: process for process in self._processes}
        self.workers = {name: by_id[pid] for name, pid in self.client.run(os.getpid).items()}
        return list(self.workers)

    def kill(self, worker):
        self.workers[worker].kill()
        self.workers[worker].wait()
        while worker in self.client.nthreads():
            time.sleep(0.01)

    def stall(self, worker, sign):
        """Have a worker stop for good in the middle of its next shard, and create `sign`."""

        def patch():
            from gazedata.shards.sample import Sample

            Sample.to_tar = lambda sample: (sign.touch(), time.sleep(PATIENCE_S))

        self.client.run(patch, workers=[worker])

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()
        assert not self.escapes.exists(), self.escapes.read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("dask"))
    yield started
    started.close()


@pytest.fixture
def raw(people):
    return people.parent / "raw"


def contents(folder):
    """Hidden files too, so that a leftover partial file shows."""
    files = (path for path in folder.iterdir() if path.name not in (".lock", ".journal.jsonl"))
    return {path.name: path.read_bytes() for path in files}


def normalize(raw, out, cluster):
    return normalize_dataset("mpiifacegaze", raw, out, size_px=32, scheduler=cluster.address)


def test_a_cluster_without_workers_gets_one_message(cluster, raw, tmp_path, monkeypatch):
    monkeypatch.setattr(gazedata.build.cluster, "WORKER_WAIT_S", 0.2)
    for worker in list(cluster.client.nthreads()):
        cluster.kill(worker)
    with pytest.raises(GazekitError, match=f"No worker has joined.*dask worker {cluster.address}"):
        normalize(raw, tmp_path, cluster)


def test_two_workers_write_the_bytes_of_a_local_run(cluster, people, raw, tmp_path):
    """With relative paths, which mean something else to the workers."""
    cluster.scale(2)
    arguments = ["normalize", "mpiifacegaze", os.path.relpath(raw, tmp_path), "out", "--size", 32]
    command = confined(cluster.escapes, "gazekit_cli", *arguments, "--scheduler", cluster.address)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.stderr == f"Using 2 workers of {cluster.address}\n"
    assert "Wrote 4 of 4 shards" in done.stdout
    assert contents(tmp_path / "out") == contents(people)
    assert not cluster.escapes.exists()
    assert normalize(raw, tmp_path / "out", cluster).shards_written == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_workers_that_cannot_see_the_paths_are_named(cluster, raw, tmp_path, monkeypatch):
    """/proc/self/cwd is another folder in each process, as a local disk is on each machine."""
    workers, here = cluster.scale(2), Path("/proc/self/cwd")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").symlink_to(raw)
    (cluster.folder / "out").mkdir()  # A folder of the same name is not enough.
    for given, out, unseen in ((here / "raw", tmp_path / "out", "raw"), (raw, here / "out", "out")):
        with pytest.raises(GazekitError) as caught:
            normalize(given, out, cluster)
        for worker in workers:
            assert f"Worker {worker} cannot see {here / unseen}" in str(caught.value)
    assert not [*tmp_path.glob("out/*.tar"), *(cluster.folder / "out").iterdir()]


def test_a_worker_with_another_version_is_named(cluster, raw, tmp_path, monkeypatch):
    def claim(version):
        import simplejpeg

        earlier, simplejpeg.__version__ = simplejpeg.__version__, version
        return earlier

    odd, sound = cluster.scale(2)
    true = cluster.client.run(claim, "0.1", workers=[odd])[odd]
    message = f"Worker {odd} has simplejpeg 0.1 and not {true}"
    try:
        with pytest.raises(GazekitError, match=message) as caught:
            normalize(raw, tmp_path, cluster)
        assert sound not in str(caught.value)
        assert not list(tmp_path.glob("*.tar"))

        monkeypatch.setattr(
            gazedata.build.cluster, "_check_cluster", lambda *_: None
        )  # It joined late.
        with pytest.raises(GazekitError, match=message):
            normalize(raw, tmp_path, cluster)
    finally:
        cluster.client.run(claim, true, workers=[odd])


def test_a_worker_killed_midway_changes_no_byte(cluster, people, raw, tmp_path):
    victim, out = cluster.scale(2)[0], tmp_path / "out"
    cluster.stall(victim, tmp_path / "stalled")
    with ThreadPoolExecutor(1) as background:
        result = background.submit(normalize, raw, out, cluster)
        wait_for(tmp_path / "stalled", cluster.workers[victim])
        assert list(out.glob(".*.tar.*partial"))
        cluster.kill(victim)
        assert result.result(PATIENCE_S).shards_written == 4
    assert contents(out) == contents(people)


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_losing_the_cluster_ends_the_command(cluster, people, raw, tmp_path, monkeypatch, lost):
    """The last test of `cluster`, since it ends without a scheduler."""
    workers, out = cluster.scale(1), tmp_path / "out"
    monkeypatch.setattr(gazedata.build.cluster, "WORKER_WAIT_S", 0.2)
    monkeypatch.setattr(gazedata.build.cluster, "SCHEDULER_WAIT_S", 2)
    for worker in workers:
        cluster.stall(worker, tmp_path / "stalled")
    with ThreadPoolExecutor(1) as background:
        result = background.submit(normalize, raw, out, cluster)
        wait_for(tmp_path / "stalled", cluster.scheduler)
        if lost == "scheduler":
            cluster.client.close()
            cluster.scheduler.kill()
        else:
            list(map(cluster.kill, workers))
        with pytest.raises(GazekitError, match="lost its scheduler or all its workers"):
            result.result(PATIENCE_S)
    normalize_dataset("mpiifacegaze", raw, out, size_px=32, workers=1)
    assert contents(out) == contents(people)


def test_wrong_calls_get_one_message(raw, tmp_path, monkeypatch):
    monkeypatch.setattr(gazedata.build.cluster, "SCHEDULER_WAIT_S", 0.2)
    command = ["normalize", "mpiifacegaze", raw, tmp_path, "--scheduler"]
    nobody = f"127.0.0.1:{unused_port()}"
    assert f"No Dask scheduler responds at {nobody}" in run(*command, nobody, status=1).stderr
    assert "Write tcp://HOST:PORT" in run(*command, "127.0.0.1", status=2).stderr
    assert "either --workers or" in run(*command, nobody, "--workers", 2, status=2).stderr
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "gazedata.build.cluster")
    assert 'pip install ".[cluster]"' in run(*command, nobody, status=1).stderr
