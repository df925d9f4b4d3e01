"""Shards and runs of format version 1 must open in every later release.

The files in `format_v1/` came from rendered faces. Never write them again: if a test here fails,
so would users' folders. A later version gets its own files beside them.
"""

import base64
import hashlib
import io
import json
import shutil
import struct
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gazetrain
from gazedata import Framing, open_shards
from gazetrain.models.weights import load_tensors
from gazetrain.runs.folds import open_crossval
from gazetrain.runs.scores import saved_evaluations

PINNED = Path(__file__).with_name("format_v1")
MODELS = list(map(json.loads, (PINNED / "models.jsonl").read_text().splitlines()))
FOLD = "seed-0/p00"


def copy_pinned(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(PINNED / name, folder)


@pytest.fixture
def study(tmp_path):
    """A cross-validation with one scored fold, less its weights."""
    folder = tmp_path / "study"
    copy_pinned(folder, "crossval.json")
    copy_pinned(folder / FOLD, "run.json", "metrics.jsonl")
    copy_pinned(folder / FOLD / "evaluations/any", "scores.json", "predictions.csv")
    return folder


def test_shards(tmp_path):
    copy_pinned(tmp_path, "manifest.json")
    jpeg = base64.b64decode((PINNED / "sample.jpg.base64").read_text())
    fields = (PINNED / "sample.json").read_bytes()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for suffix, content in (("jpg", jpeg), ("json", fields)):
            member = tarfile.TarInfo(f"p00_day01_0001.{suffix}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    (tmp_path / "p00-000000.tar").write_bytes(buffer.getvalue()[:4608])  # Less tarfile's padding.

    shards = open_shards(tmp_path)
    (sample,) = shards
    assert (sample.key, sample.image.shape) == ("p00_day01_0001", (32, 32, 3))
    found = vars(sample) | vars(sample.labels)
    for name, value in json.loads(fields).items():
        assert (found[name].tolist() if isinstance(value, list) else found[name]) == value
    assert shards.subjects(shards.with_label("gaze") & shards.of_split(None)) == ["p00"]
    assert shards.manifest.settings.framing == Framing(32, 140, 0, True, True, "2018")
    assert shards.manifest.screens["p00"].width_px == 1920


def test_a_run_and_its_scores(study, people):
    run = gazetrain.open_run(study / FOLD)
    assert (run.settings.config.layout, run.settings.recipe.lr) == ("52M", 2e-4)
    assert run.record.lineage.seen(open_shards(people)) == {"p01"}
    assert [epoch.step for epoch in run.metrics()] == [1]
    (evaluation,) = saved_evaluations(run)
    assert evaluation.scores.screen.mean_error_mm == pytest.approx(168.874, abs=1e-3)
    assert evaluation.predictions()["error_deg"].tolist() == [11.5038, 18.9637]


def test_a_cross_validation(study, tmp_path):
    assert open_crossval(study).plan.subjects == ("p00", "p01")
    (benchmark,) = gazetrain.compare(study, tmp_path / "report").benchmarks
    assert benchmark.results[0].mean_error_deg == pytest.approx(15.2338, abs=1e-4)


def test_a_weights_file(tmp_path):
    checksum = "7712ae178206c0d23c76076edc76305956a71d43818ed1222bc442440a9e74c6"
    tensor = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"__metadata__": {"gazekit": f"{checksum} null"}, "out.bias": tensor})
    padded = header.encode().ljust(256)
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(padded)) + padded + struct.pack("<2f", 0.5, -2))
    assert load_tensors(path, "", checksum)[0]["out.bias"].tolist() == [0.5, -2]


@pytest.mark.parametrize("saved", MODELS, ids=[saved["model"] for saved in MODELS])
def test_saved_options_build_a_model_that_the_saved_weights_fit(study, saved):
    settings = gazetrain.open_run(study / FOLD).settings
    config = replace(settings, model=saved["model"], model_options=saved["options"]).config
    assert saved["options"].items() <= vars(config).items()
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in config.build(224).state_dict().items()}
    layout = json.dumps(shapes, sort_keys=True).encode()
    assert hashlib.sha256(layout).hexdigest()[:16] == saved["layout_sha256"]
