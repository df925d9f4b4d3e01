"""Fetching the face finder's files in an environment without pip."""

import os
import subprocess
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gazedata import GazekitError
from gazedata.faces import weights


@pytest.fixture
def files(finder, tmp_path, monkeypatch):
    """The genuine files. From then on there is no cache, no pip module, and no program."""
    genuine = weights.finder_files()
    monkeypatch.setattr(weights, "PathFinder", SimpleNamespace(find_spec=lambda name: None))
    monkeypatch.setenv("GAZEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in (weights.FOLDER_VARIABLE, "UV"):
        monkeypatch.delenv(name, raising=False)
    return genuine


def test_uv_fetches_them_with_its_own_settings(files, monkeypatch):
    def uv(command, cwd, **options):
        assert command[:3] == ["my-uv", "pip", "install"] and cwd is None
        for name, content in files.items():
            (Path(command[command.index("--target") + 1]) / name).write_bytes(content)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("UV", "my-uv")
    monkeypatch.setattr(subprocess, "run", uv)
    assert weights.finder_files() == files


def test_an_error_leaves_out_the_indexs_address(files, monkeypatch):
    said = b"error: Failed to fetch: https://me:token@index.invalid/simple/\n  Caused by: 401\n"
    monkeypatch.setenv("UV", "my-uv")
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 2, b"", said)
    )
    with pytest.raises(GazekitError, match="Failed to fetch: <index> Caused by: 401"):
        weights.finder_files()


def test_pythons_bundled_pip_fetches_them_from_the_users_source(files, tmp_path, monkeypatch):
    if not list(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl")):
        pytest.skip("this Python bundles no pip")
    with zipfile.ZipFile(tmp_path / "mediapipe-0.10.21-py3-none-any.whl", "w") as wheel:
        info = "mediapipe-0.10.21.dist-info"
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.21"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0")
        for name, content in files.items():
            wheel.writestr(f"mediapipe/modules/{name}", content)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert weights.finder_files() == files
