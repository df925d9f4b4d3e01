"""Shards from a real HTTP server and a real S3 server, both started here on loopback."""

import base64
import json
import os
import shutil
import sys
import threading
from collections import Counter
from pathlib import Path

import fsspec
import pytest

import gazetrain
from gazedata import GazekitError, UsageError, fetch_shards, open_shards
from gazedata.common.files import partial_path
from gazedata.shards.remote import ATTEMPTS
from support.commands import finish, run, start
from support.loopback import unused_port
from support.rendered import TINY, TINY_FLAGS
from support.shard_server import fetched, serving_shards

P00, P01, P02, P03 = TARS = [f"p0{number}-000000.tar" for number in range(4)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GAZEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gazedata.shards.remote.FIRST_PAUSE_S", 0)
    return tmp_path / "cache"


@pytest.fixture
def server(people):
    with serving_shards(people) as http:
        yield http


@pytest.fixture
def bucket(people, tmp_path, monkeypatch):
    """A client of moto's server, which holds the shards at s3://faces/set."""
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": tmp_path / "none",
        "SHARED_CREDENTIALS_FILE": tmp_path / "none",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "none"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="faces")
    for name in [*TARS, "manifest.json"]:
        client.put_object(Bucket="faces", Key=f"set/{name}", Body=(people / name).read_bytes())
    yield client
    moto.stop()


@pytest.fixture(scope="module")
def local_run(people, tmp_path_factory):
    return gazetrain.train(people, tmp_path_factory.mktemp("local"), test_subject="p00", **TINY)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def cached(cache):
    """The content of every file, hidden ones too."""
    files = cache.glob("shards/*/*")
    return sorted(p.read_bytes() for p in files if p.name not in (".lock", "manifest.json"))


def originals(people, *names):
    return sorted((people / name).read_bytes() for name in names)


def test_training_fetches_only_what_is_needed_and_only_once(server, people, local_run, tmp_path):
    train = ["train", "--shards", server.url, "--test-subject", "p00", *TINY_FLAGS, "--out"]
    run(*train, tmp_path / "first")
    assert fetched(server) == [P01, P02, P03]
    run(*train, tmp_path / "second")
    assert fetched(server) == []
    assert weights(tmp_path / "first") == weights(tmp_path / "second")

    shutil.rmtree(tmp_path / "cache")
    remote, local = (gazetrain.evaluate(local_run, place).scores for place in (server.url, people))
    assert fetched(server) == [P00]
    assert (remote.shards, remote.mean_error_deg) == (server.url, local.mean_error_deg)


def test_s3_gives_the_same_weights_as_http(bucket, server, people, cache, tmp_path, monkeypatch):
    def train(out):
        run("train", "--shards", "s3://faces/set/", "--test-subject=p00", *TINY_FLAGS, "--out", out)
        return weights(out)

    by_http = gazetrain.train(server.url, tmp_path / "http", test_subject="p00", **TINY)
    shutil.rmtree(cache / "shards")
    assert train(tmp_path / "first") == weights(by_http.folder)
    assert cached(cache) == originals(people, P01, P02, P03)
    for name in (P01, P02, P03):
        bucket.delete_object(Bucket="faces", Key=f"set/{name}")
    assert train(tmp_path / "second") == weights(by_http.folder)

    bucket.put_object(Bucket="faces", Key=f"set/{P00}", Body=(people / P00).read_bytes()[:-512])
    assert f"s3://faces/set/{P00} has" in run("inspect", "s3://faces/set/p00-*", status=1).stderr
    assert cached(cache) == originals(people, P01, P02, P03)
    assert "manifest.json does not exist" in run("inspect", "s3://other/set", status=1).stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "Check the URL and the credentials" in run("inspect", "s3://faces/set", status=1).stderr
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert 'pip install ".[s3]"' in run("inspect", "s3://faces/set", status=1).stderr


def test_a_pattern_is_inspected_as_local_files_are_and_fetched_in_parallel(server, people):
    server.meeting, server.failures = threading.Barrier(2), {P01: ["meet"], P02: ["meet"]}
    remote, local = (
        json.loads(run("inspect", f"{place}/p{{01..02}}-*.tar", "--json").stdout)
        for place in (server.url, people)
    )
    assert remote == local | {"folder": server.url}
    assert fetched(server) == [P01, P02]
    assert not server.meeting.broken


def test_a_shard_is_fetched_when_it_is_first_read(server, people):
    shards = open_shards(server.url)
    assert fetched(server) == []
    assert shards[-1].to_tar() == open_shards(people)[-1].to_tar()
    assert fetched(server) == [P03]


@pytest.mark.parametrize("failure", ["dropped", "busy", "silent", "altered"])
def test_a_temporary_failure_is_retried(server, people, cache, failure, monkeypatch):
    if failure == "silent":
        monkeypatch.setattr("gazedata.shards.remote.TIMEOUT_S", 1)
    server.failures = {P01: [failure], "manifest.json": ["dropped"]}
    run("inspect", f"{server.url}/{P01}")
    assert Counter(server.requests) == {P01: 2, "manifest.json": 2}
    assert cached(cache) == originals(people, P01)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("short", "bytes where the manifest says"),
        ("altered", "does not match its hash"),
        ("long", "has more than"),
        ("dropped", "cannot be fetched"),
    ],
)
def test_a_bad_shard_is_an_error_and_never_stays(server, cache, failure, message):
    server.failures = {P01: [failure] * 99}
    error = run("inspect", f"{server.url}/{P01}", status=1).stderr.splitlines()[-1]
    assert error.startswith(f"Error: {server.url}/{P01} ")
    assert message in error
    assert fetched(server) == [P01] * ATTEMPTS
    assert cached(cache) == []


def test_a_shard_that_rots_in_the_cache_is_fetched_again(server, people, cache):
    run("inspect", server.url)
    victim = next(cache.glob("shards/*/*.tar"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"x")
    partial_path(victim).write_bytes(b"half")
    fetched(server)
    run("inspect", server.url)
    assert len(fetched(server)) == 1
    assert cached(cache) == originals(people, *TARS)


def test_shards_that_must_all_fit_and_do_not_are_refused_first(server, people, monkeypatch):
    parts = [open_shards(f"{server.url}/{name}") for name in (P00, P01)]
    size_bytes = sum(map(len, originals(people, P00, P01)))
    monkeypatch.setenv("GAZEKIT_CACHE_GB", str((size_bytes - 1) / 1e9))
    with pytest.raises(GazekitError, match="Raise GAZEKIT_CACHE_GB, or set GAZEKIT_CACHE"):
        fetch_shards(parts)
    with pytest.raises(GazekitError, match="gazetrain.stream"):
        gazetrain.open_dataset(server.url)
    assert fetched(server) == []
    monkeypatch.setenv("GAZEKIT_CACHE_GB", str((size_bytes + 1) / 1e9))
    fetch_shards(parts)
    assert fetched(server) == [P00, P01]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's lo")
def test_the_ranks_of_a_node_fetch_each_shard_once(server, tmp_path):
    command = ["train", "--shards", server.url, "--out", tmp_path / "run", *TINY_FLAGS]
    launcher = start(*command, "--epochs", 1, "--devices", 2)
    errors = finish(launcher)[1]
    assert launcher.returncode == 0, errors
    assert server.requests.count("manifest.json") == 2
    assert fetched(server) == TARS


def test_secrets_are_sent_and_never_shown_or_kept(server, cache, tmp_path):
    query = "sig=hush%2Fhush%3D"
    server.secrets = f"Basic {base64.b64encode(b'me:hush@hush').decode()}", query
    url = f"{server.url.replace('//', '//me:hush%40hush@')}?{query}"
    options = ["--shards", url, *TINY_FLAGS, "--epochs", 1]
    results = [
        run("train", *options, "--out", tmp_path / "run"),
        run("evaluate", tmp_path / "run", "--shards", url),
        run("crossval", *options, "--folds", "p01", "--out", tmp_path / "folds"),
        run("inspect", url, "--report", tmp_path / "shards.html"),
        run("inspect", f"{url}-wrong", status=1),
        run("inspect", url.replace("my set", "other"), status=1),
        run("inspect", url.replace(str(server.server_port), str(unused_port())), status=1),
        run("inspect", url.replace("%40", "/"), status=2),
    ]
    assert "is refused: HTTP status 403" in results[4].stderr
    assert not any("hush" in result.output for result in results)
    written = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert not [path for path, content in written.items() if b"hush" in content]
    assert server.url.encode() in written[tmp_path / "run" / "run.json"]
    assert b"The worst of" in written[tmp_path / "folds" / "report.html"]

    fetched(server)
    for path in cache.glob("shards/*/*.tar"):
        path.unlink()
    run("compare", tmp_path / "folds", "--out", tmp_path / "compared")
    assert "No faces for" in (tmp_path / "compared" / "report.html").read_text(encoding="utf-8")
    assert server.requests == []


def test_a_damaged_manifest_is_named_by_its_url(server, people, cache, tmp_path):
    server.folder = shutil.copytree(people, tmp_path / "upload")
    (server.folder / "manifest.json").write_text("<html>Please sign in</html>")
    assert f"{server.url}/manifest.json is damaged" in run("inspect", server.url, status=1).stderr
    assert not list(cache.rglob("*manifest*"))


def test_other_protocols_are_refused(server, people):
    for location in (
        f"file://{people}",
        f"simplecache::{server.url}",
        f"{server.url}::{server.url}",
        Path(server.url),
    ):
        with pytest.raises(UsageError, match="https://"):
            open_shards(location)
    assert server.requests == []
