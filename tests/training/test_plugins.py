"""Users' own code, from files outside the checkout. Each command starts with none of it loaded."""

import csv
import json
import sys

import numpy as np
import pytest
import torch

import gazetrain
from gazedata import UsageError, open_shards
from support import commands
from support.plugins import example, isolated, write_my_lab
from support.predictors import moving_face, write_video
from support.rendered import TINY_FLAGS

QUICK = ("--epochs", 1, "--batch-size", 8, "--device", "cpu")
LINEAR = """
from dataclasses import dataclass

import torch

from gazetrain.models import MODELS
from gazetrain.models.base import GazeEstimate, GazeModel, ModelConfig, Pretrained


class Linear(GazeModel):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(3, 2)

    def estimate(self, faces):
        return GazeEstimate(*self.out(faces.images.float().mean((1, 2)) / 255).float().unbind(1))


@dataclass(frozen=True)
class LinearConfig(ModelConfig):
    @property
    def pretrained(self):
        return Pretrained("ones-v1", "Ones: free", lambda model: model.out.weight.data.fill_(1))

    def build(self, size_px):
        return Linear()


MODELS["linear"] = SPEC = LinearConfig()
"""


def run(*arguments, status=0):
    with isolated():
        return commands.run(*arguments, status=status)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def linear(tmp_path):
    (tmp_path / "linear_model.py").write_text(LINEAR)
    return tmp_path / "linear_model.py"


def test_the_manuals_model_goes_through_every_command(people, finder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plugin, options = ("--plugin", example("my_model.py", tmp_path)), ("--init", "none", *QUICK)
    options += ("--shards", people, "--model", "resnet")
    run(*plugin, "train", *options, "--test-subject", "p00", "--out", "run")
    scores = json.loads(run(*plugin, "evaluate", "run", "--shards", people, "--json").stdout)
    run(*plugin, "crossval", *options, "--k", 2, "--out", "folds")
    run(*plugin, "export", "run", "model.onnx")
    write_video(tmp_path / "clip.mp4", moving_face(1))
    (by_run,) = json.loads(run(*plugin, "predict", "run", "clip.mp4").stdout)["faces"]

    (by_onnx,) = json.loads(run("predict", "model.onnx", "clip.mp4").stdout)["faces"]
    assert by_onnx["yaw_deg"] == pytest.approx(by_run["yaw_deg"], abs=0.02)
    table = run("compare", "run", "folds", "--out", "results").stdout
    assert "resnet" in table and f"{scores['mean_error_deg']:.2f}" in table
    for command in (("evaluate", "run", "--shards", people), ("predict", "run", "clip.mp4")):
        assert f"--plugin {plugin[1]}" in run(*command, status=1).stderr
    assert "--plugin" in run("train", *options, "--out", "other", status=2).stderr


def test_one_more_input_and_one_more_output_take_one_file(people, finder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plugin = "--plugin", example("uncertain.py", tmp_path)
    train = "train", "--shards", people, "--model", "uncertain", "--test-subject", "p00"
    assert "Recipe laplace" in run(*plugin, *train, *QUICK, "--out", "run").stderr
    run(*plugin, "evaluate", "run", "--shards", people)
    run(*plugin, "export", "run", "model.onnx")

    rows = rows_of(next(tmp_path.glob("run/evaluations/*/predictions.csv")))
    samples = [open_shards(people)[int(row["position"])] for row in rows]
    images = np.stack([sample.image for sample in samples])
    heads = np.stack([sample.labels.head_rotation for sample in samples])
    backend = gazetrain.load_backend("model.onnx")
    scales_rad = backend(images, head_rotation=heads)["scale_rad"]
    np.testing.assert_allclose([float(r["output_scale_rad"]) for r in rows], scales_rad, atol=1e-3)
    assert not np.allclose(backend(images, head_rotation=-heads)["scale_rad"], scales_rad)
    with pytest.raises(UsageError, match="also reads head_rotation"):
        backend(images)

    write_video(tmp_path / "clip.mp4", moving_face(1))
    run(*plugin, "predict", "run", "clip.mp4", "--out", "live.csv")
    (face,) = json.loads(run("predict", "model.onnx", "clip.mp4").stdout)["faces"]
    (row,) = rows_of(tmp_path / "live.csv")
    assert float(row["output_scale_rad"]) == pytest.approx(face["output_scale_rad"], abs=1e-3)


def test_a_dataset_plugin(people, linear, finder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, raw = example("my_lab.py", tmp_path), write_my_lab(people, tmp_path / "raw")
    normalize = "--plugin", source, "normalize", "my-lab", raw, "lab", "--size", 32
    run(*normalize, "--workers", 2)
    gazes = [np.array([sample.labels.gaze for sample in open_shards(s)]) for s in (people, "lab")]
    np.testing.assert_allclose(*(gaze[gaze[:, 0].argsort()] for gaze in gazes), atol=1e-5)

    plugin, options = ("--plugin", linear), ("--shards", "lab", "--model", "linear", *QUICK)
    run(*plugin, "crossval", *options, "--out", "folds")
    assert "My lab's faces" in run("compare", "folds", "--out", "results").stdout
    run(*plugin, "train", *options, "--out", "run")
    run(*plugin, "export", "run", "model.onnx")
    assert "Internal use only" in str(gazetrain.load_backend("model.onnx").metadata.licences)
    write_video(tmp_path / "clip.mp4", moving_face(1))
    assert json.loads(run("predict", "model.onnx", "clip.mp4").stdout)["faces"]

    source.write_text(source.read_text().replace("yaw_rad=yaw_rad", "yaw_rad=-yaw_rad"))
    run(*normalize, "--workers", 1)
    assert open_shards("lab")[0].labels.gaze[0] == pytest.approx(-gazes[1][0, 0], abs=1e-5)


def test_a_loss_sees_the_whole_batch(people, strangers, tmp_path):
    batches = []

    def loss(estimate, batch):
        batches.append(batch)
        return estimate.angles_rad.abs().mean()

    command = "train", "--shards", people, "--shards", strangers, "--all-subjects", *TINY_FLAGS
    with isolated():
        gazetrain.models.LOSSES["watched"] = loss
        commands.run(*command, "--set", "loss=watched", "--out", tmp_path)

    assert [int(batch.step) for batch in batches] == list(range(len(batches)))
    truth = {
        sample.image.tobytes(): (number, sample)
        for number, folder in enumerate([people, strangers])
        for sample in open_shards(folder)
    }
    persons = set()
    for batch in batches:
        for row, image in enumerate(batch.images.numpy()):
            dataset, sample = truth[image.tobytes()]
            assert batch.dataset[row] == dataset
            np.testing.assert_allclose(
                batch.head_rotation[row], sample.labels.head_rotation, atol=1e-6
            )
            persons.add((dataset, sample.subject, int(batch.subject[row])))
    assert sorted(number for *_, number in persons) == list(range(4 + 3))


def test_changed_code_is_a_changed_setting(people, linear, tmp_path):
    loss = example("huber.py", tmp_path)
    command = "--plugin", linear, "--plugin", loss, "train", "--shards", people, *QUICK
    command = "--plugin", example("tracker.py", tmp_path), *command
    command += "--model", "linear", "--set", "loss=huber", "--out", tmp_path / "run"
    assert run(*command).stdout.startswith("1 ")  # The plugin's callback has printed the epoch.
    record = gazetrain.open_run(tmp_path / "run").record
    assert record.settings.init == "ones-v1" and "Ones: free" in record.lineage.licences

    loss.write_text(f"# A comment.\n{loss.read_text()}")
    assert "already finished" in run(*command).stderr
    loss.write_text(loss.read_text().replace("0.05", "0.5"))
    assert "huber" in run(*command, status=1).stderr
    linear.write_text(LINEAR.replace("/ 255", "/ 256"))
    evaluate = "--plugin", linear, "evaluate", tmp_path / "run", "--shards", people
    assert "linear_model" in run(*evaluate).stderr


SCALED = """
import functools

from constants import SCALE
from gazetrain.models import LOSSES


def scaled(estimate, batch, power):
    return SCALE * (estimate.gaze - batch.gaze).abs().pow(power).mean()


LOSSES["scaled"] = functools.partial(scaled, power=2)
"""


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("constants", "3", "40"), ("scaled", "=2", "=3"), ("scaled", "mean", "sum")],
)
def test_an_imported_constant_and_a_partial_count_as_code(name, old, new, people, linear, tmp_path):
    (tmp_path / "constants.py").write_text("SCALE = 3\n")
    (tmp_path / "scaled.py").write_text(SCALED)
    command = "train", "--shards", people, *QUICK, "--model", "linear", "--out", tmp_path / "run"
    command = (
        "--plugin",
        linear,
        "--plugin",
        tmp_path / "scaled.py",
        *command,
        "--set",
        "loss=scaled",
    )
    run(*command)
    assert "scaled.py" in run(*command[:2], *command[4:], status=1).stderr
    edited = tmp_path / f"{name}.py"
    edited.write_text(edited.read_text().replace(old, new))
    assert "has changed" in run(*command, status=1).stderr


def test_a_wrong_output_shows_before_the_first_step(people, linear, tmp_path):
    linear.write_text(LINEAR.replace("unbind(1))", "unbind(1), extra=faces.images)"))
    command = "--plugin", linear, "train", "--shards", people, *QUICK, "--model", "linear"
    result = run(*command, "--all-subjects", "--out", tmp_path / "run", status=2)
    assert "one number for each face" in result.stderr and "Epoch" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's lo")
def test_two_ranks_load_the_plugin(people, linear, tmp_path):
    command = "--plugin", linear, "train", "--shards", people, "--model", "linear"
    command += "--epochs", 2, "--set", "precision=float32", "--set", "accumulation_steps=2"
    run(*command, "--out", tmp_path / "one", "--device", "cpu")
    commands.torchrun(*command, "--out", tmp_path / "two")
    one, two = (gazetrain.open_run(tmp_path / name).weights() for name in ("one", "two"))
    assert (one["out.weight"] != 1).all()
    torch.testing.assert_close(one, two)


def test_an_installed_package_needs_no_option(linear, tmp_path, monkeypatch):
    (metadata := tmp_path / "lab-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[gazekit.models]\ninstalled = linear_model:SPEC\n")
    with isolated():
        sys.path.append(str(tmp_path))
        assert type(gazetrain.models.find_model("installed")).__name__ == "LinearConfig"
    monkeypatch.setenv("GAZEKIT_PLUGINS", str(linear))
    with isolated():
        assert "linear" in gazetrain.models.all_models()


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("broken.py", "x = 1\n1 / 0", "broken.py, line 2: division by zero"),
        ("json.py", "", "another module's name"),
        ("absent.py", None, "does not exist"),
    ],
)
def test_a_plugin_that_cannot_load_is_explained(name, code, message, tmp_path):
    if code is not None:
        (tmp_path / name).write_text(code)
    status = 1 if name == "broken.py" else 2
    assert message in run("--plugin", tmp_path / name, "models", status=status).stderr
