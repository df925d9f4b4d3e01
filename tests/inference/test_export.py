"""ONNX files against torch."""

import json
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import gazetrain
from gazedata import Framing, GazekitError
from gazedata.shards.manifest import Dataset
from gazetrain.inference.backends import OnnxBackend
from gazetrain.inference.predictor import load_backend
from gazetrain.models import MODELS
from gazetrain.models.mobile_former import LAYOUTS
from gazetrain.runs.lineage import Exposure, Lineage
from gazetrain.tasks import TASKS
from support.commands import run
from support.predictors import camera_fields, untrained_run

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

# three-branch-small is three-branch with the small layout, which is what is exported here.
SMALLER = {
    "three-branch": {"layout": "52M", "head_trunk": "resnet18"},
    "mobile-former": {"layout": "52M"},
    "gazetr-hybrid": {"layers": 1},
    "gazetr-pure": {"layers": 1, "heads": 4, "width": 32, "mlp_width": 64},
    "l2cs": {"trunk": "resnet18", "input_px": 32},
}
SMALL = [
    *((name, SMALLER.get(name, {})) for name in MODELS if name != "three-branch-small"),
    ("head-pose", {"trunk": "resnet18"}),
    ("head-pose", {"trunk": "resnet18", "output": "hopenet"}),
]


def test_every_model_is_tried():
    assert MODELS["three-branch-small"] == replace(MODELS["three-branch"], layout="52M")
    assert {name for name, _ in SMALL} == {*MODELS, "head-pose"} - {"three-branch-small"}


@pytest.mark.parametrize(("model", "options"), SMALL, ids=[name for name, _ in SMALL])
def test_onnx_agrees_with_torch_on_faces(model, options, astronaut, tmp_path, monkeypatch):
    # Exporting takes a second a block. These are one of each kind: first, striding and plain.
    few = LAYOUTS["52M"]._replace(blocks=((3, 12, 2), (6, 24, 2), (3, 24, 1)))
    monkeypatch.setitem(LAYOUTS, "52M", few)
    trained = untrained_run(tmp_path / "run", model, **options)
    gazetrain.export(trained, tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "run"]
    images = np.stack([astronaut[60 + n :: 2, 150 + 2 * n :: 2][:64, :64] for n in range(0, 25, 5)])
    eyes_px = np.float32([[[18 + n, 22], [46, 22 + n]] for n in range(5)])
    network, task = trained.load_model(), TASKS[trained.settings.task]
    fields = camera_fields(network, 5) | {"eye_centers_px": torch.from_numpy(eyes_px)}
    with torch.no_grad():
        expected = network(torch.from_numpy(images), **fields).double().numpy()
    actual = load_backend(tmp_path / "model.onnx")(images, **fields)[task.label]
    assert task.error_deg(actual, expected).max() < 0.01
    assert task.error_deg(expected[0], expected[1:]).max() > 0.1


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    lineage = Lineage()
    for seed in (None, 3):
        lineage += Lineage.of(Exposure(Dataset("d", "D", "d", "no trade", seed), "trained", ("a",)))
    untrained_run(folder / "run", "l2cs", 32, lineage, trunk="resnet18", input_px=32)
    assert "D: no trade" in run("export", folder / "run", folder / "model.onnx").stdout
    return folder


def test_the_file_describes_itself_and_names_no_path(exported):
    model = onnx.load(exported / "model.onnx")
    metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}["gazekit"])
    assert metadata["framing"] == vars(Framing(32))
    assert (metadata["task"], metadata["preset"]) == ("gaze", "normalized")
    assert (metadata["licences"], metadata["rendered"]) == (["D: no trade"], True)
    (images,) = (node.type.tensor_type for node in model.graph.input)
    assert images.elem_type == onnx.TensorProto.UINT8
    assert [d.dim_param or d.dim_value for d in images.shape.dim] == ["batch", 32, 32, 3]
    assert b'.py", line' not in (exported / "model.onnx").read_bytes()


def test_predict_runs_the_file_without_torch(exported, finder, astronaut, tmp_path):
    cv2.imwrite(str(photo := tmp_path / "a.png"), astronaut[..., ::-1])
    script = "import sys; sys.modules['torch'] = None; from gazekit_cli.main import main; main()"
    command = [sys.executable, "-c", script, "predict", exported / "model.onnx", photo]
    done = subprocess.run([*command, "--draw", tmp_path / "b.png"], capture_output=True, text=True)
    assert done.returncode == 0 and "rendered" in done.stderr, done.stderr
    (expected,) = gazetrain.load_predictor(exported / "run")(photo)
    assert json.loads(done.stdout)["faces"][0]["gaze"] == pytest.approx(expected.gaze, abs=1e-4)


def test_the_file_is_checked_against_the_unfolded_model(gaze_run, tmp_path, monkeypatch):
    def wrongly_folded(model, size_px):
        outputs = model.outputs
        model.outputs = lambda faces: {"gaze": -outputs(faces)["gaze"]}
        return model

    monkeypatch.setattr("gazetrain.inference.torch_backend.folded", wrongly_folded)
    assert "180.0" in run("export", gaze_run.folder, tmp_path / "a.onnx", status=1).stderr


def test_a_file_that_disagrees_is_not_written(gaze_run, exported, tmp_path, monkeypatch):
    honest, offset = OnnxBackend._run, np.array([1e-3, 0, 0])
    monkeypatch.setattr(OnnxBackend, "_run", lambda *args: {"gaze": honest(*args)["gaze"] + offset})
    earlier = (exported / "model.onnx").read_bytes()  # An export, which a better one may replace.
    (path := tmp_path / "model.onnx").write_bytes(earlier)
    assert "was not written" in run("export", gaze_run.folder, path, status=1).stderr
    assert path.read_bytes() == earlier


def test_other_files_are_refused(exported, tmp_path):
    foreign = onnx.load(exported / "model.onnx")
    del foreign.metadata_props[:]
    whole = (exported / "model.onnx").read_bytes()
    for content in (b"", whole[: len(whole) // 2], foreign.SerializeToString()):
        (tmp_path / "other.onnx").write_bytes(content)
        with pytest.raises(GazekitError, match="not a whole ONNX file from `gazekit export`"):
            load_backend(tmp_path / "other.onnx")
    run("export", exported / "run", exported / "run" / "model.safetensors", status=2)


def test_a_missing_extra_gives_its_command(exported, tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxscript"):
        monkeypatch.setitem(sys.modules, name, None)
    for command in (("export", exported / "run"), ("predict", exported / "model.onnx")):
        assert 'pip install ".[onnx]"' in run(*command, tmp_path / "a.onnx", status=1).stderr
