"""Every speed-up gives what the plain way gives."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gazetrain
from gazetrain.batch import Faces, trial_arrays
from gazetrain.config import Recipe
from gazetrain.data.feature_cache import FeatureCache
from gazetrain.data.loader import BatchLoader
from gazetrain.data.shuffle import epoch_batches
from gazetrain.distributed import ALONE
from gazetrain.hardware import choose_hardware
from gazetrain.models import MODELS
from gazetrain.models.losses import compute_loss
from gazetrain.models.resnet import Trunk
from gazetrain.models.three_branch import ThreeBranchConfig
from gazetrain.training.checkpoint import Learner
from gazetrain.training.objective import Objective
from gazetrain.training.trainer import train_step
from support.plain_models import plain_twin
from support.rendered import TINY, corpus_of

CPU = choose_hardware("cpu", "float32", ALONE)
SMALLEST = {"model": "gazetr-conv", "epochs": 2, "batch_size": 12, "test_subject": "p00"}


def losses(run):
    return [epoch.loss for epoch in run.metrics()]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tuned_step_follows_the_plain_one(people, head_run, device, precision, tolerance):
    torch.manual_seed(0)
    model = ThreeBranchConfig(layout="52M", head_trunk="resnet18").build(32)
    model.trunk.load_state_dict(head_run.load_model().trunk.state_dict())
    plain, recipe = plain_twin(model).train(), Recipe(1, 24, lr=1e-4, weight_decay=0.01)
    learning = [parameter for parameter in plain.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learning, recipe.lr, recipe.betas, weight_decay=0.01)
    hardware, corpus = choose_hardware(device, precision, ALONE), corpus_of(people)
    features = FeatureCache(model.trunk, corpus, hardware, mirror=False)
    features.prepare(np.arange(48))
    learner = Learner(hardware.place(model.train()), recipe)
    objective = Objective(model, "l1", hardware)

    order = [batch for epoch in range(10) for batch in epoch_batches(np.arange(48), 24, 0, epoch)]
    tuned, expected = [], []
    for batch in BatchLoader(corpus, hardware.device, ["gaze"], features=features).read(order):
        tuned.append(train_step(learner, objective, batch, 1, recipe, len(tuned), range(20)).item())
        batch = batch.map(torch.Tensor.cpu)
        x, y, z = batch.gaze.T
        estimate = plain.estimate(Faces(batch.images))
        loss = (
            F.l1_loss(estimate.pitch_rad, (-y).asin()) + F.l1_loss(estimate.yaw_rad, (-x).atan2(-z))
        ) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert len(tuned) == 20
    assert np.mean(expected[-2:]) < 0.9 * np.mean(expected[:2])
    np.testing.assert_allclose(tuned, expected, rtol=tolerance)


def test_cached_features_are_never_stale(people, strangers, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GAZEKIT_CACHE", str(tmp_path))
    torch.manual_seed(0)
    trunk = Trunk("resnet18").freeze()
    changed = copy.deepcopy(trunk)
    changed.bn1.running_mean += 1

    def computes(trunk, folder, mirror=True, **framing):
        corpus, positions = corpus_of(folder, **framing), np.arange(12)[::-1].copy()
        features = FeatureCache(trunk, corpus, CPU, mirror)
        features.prepare(positions)
        images = torch.tensor(np.stack([corpus.example(at)[0] for at in positions]))
        expected = torch.stack([trunk(images), trunk(images.flip(2))][: 1 + mirror], dim=1)
        np.testing.assert_allclose(features(positions), expected, rtol=2e-3, atol=1e-3)
        return "Computing" in capsys.readouterr().err

    assert computes(trunk, people)
    assert not computes(trunk, people)
    (cached,) = (tmp_path / "head-features").iterdir()
    cached.write_bytes(b"\1" + cached.read_bytes()[1:-1])
    assert computes(trunk, people)
    assert computes(changed, people)
    resizing, rescaling, pooling = (copy.deepcopy(trunk) for _ in range(3))
    resizing.input_px = 64
    rescaling.pixels.std *= 2  # Not in the state dict.
    pooling.maxpool = torch.nn.AvgPool2d(3, stride=2, padding=1)
    assert all(computes(other, people) for other in (resizing, rescaling, pooling))
    assert not computes(copy.deepcopy(trunk).to(memory_format=torch.channels_last), people)
    assert computes(trunk, strangers)
    assert computes(trunk, people, width_mm=100.0)
    assert computes(trunk, people, mirror=False)


def test_the_memory_budget_and_threads_do_not_change_the_weights(people, tmp_path):
    runs = [
        gazetrain.train(people, tmp_path / name, config=config, **TINY)
        for name, config in {"a": {}, "b": {"memory_gib": 0, "threads": 3}}.items()
    ]
    assert runs[0].result == runs[1].result


def test_the_moving_average_is_the_reported_model():
    torch.manual_seed(0)
    model = ThreeBranchConfig(layout="52M", head_trunk="none").build(32)
    recipe, history = Recipe(1, 4, 1e-2, average=0.5), []
    learner = Learner(model, recipe)

    batch = Faces(torch.randint(255, (4, 32, 32, 3), dtype=torch.uint8), gaze=torch.eye(3)[[0] * 4])
    for step in range(4):
        train_step(learner, Objective(model, "l1", CPU), batch, 1, recipe, step, range(4))
        history.append(model.out.bias.detach().clone())
    a, b, c, d = history
    torch.testing.assert_close(learner.ema_model.out.bias, (a + b) / 8 + c / 4 + d / 2)


@pytest.mark.parametrize(
    ("device", "cuda_graphs"),
    [("cpu", False), *(pytest.param("cuda", on, marks=pytest.mark.gpu) for on in (False, True))],
)
def test_compiled_training_follows_eager(people, tmp_path, capsys, device, cuda_graphs):
    def train(name, **config):
        config |= {"precision": "float32", "cuda_graphs": cuda_graphs}
        return gazetrain.train(
            people, tmp_path / name, config=config, device=device, lr=1e-5, **SMALLEST
        )

    compiled = train("compiled", compile=True)
    notes = capsys.readouterr().err
    assert "Compiling the model" in notes
    assert "failed" not in notes
    with torch.compiler.set_stance("fail_on_recompile"):
        train("next fold", compile=True, seed=1)
    assert "failed" not in capsys.readouterr().err
    np.testing.assert_allclose(losses(compiled), losses(train("eager")), rtol=0.02)


def test_a_failing_compiler_cannot_end_a_run(people, tmp_path, monkeypatch, capsys):
    def fail_halfway(function, **options):
        def compiled(*arguments):
            function(*arguments)
            raise RuntimeError("no compiler")

        return compiled

    monkeypatch.setattr(torch, "compile", fail_halfway)
    survivor = gazetrain.train(people, tmp_path / "a", config={"compile": True}, **TINY)
    assert "Compiling failed" in capsys.readouterr().err
    assert survivor.result == gazetrain.train(people, tmp_path / "b", **TINY).result


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_wrong_compiler_is_caught_once_for_all_folds(monkeypatch, capsys, precision):
    def triple_gradients(function, **options):
        def compiled(*arguments):
            loss = function(*arguments)
            return 3 * loss - 2 * loss.detach()

        return compiled

    monkeypatch.setattr(torch, "compile", triple_gradients)
    torch.manual_seed(0)
    hardware = choose_hardware("cpu", precision, ALONE)
    images = torch.from_numpy(trial_arrays(12, 64)["images"])
    batch = Faces(images, gaze=torch.tensor([0.6, 0, -0.8]).repeat(12, 1))
    for _ in range(2):
        model = hardware.place(MODELS["gazetr-conv"].build(64))
        objective = Objective(model, "l1", hardware)
        objective.compile_for(batch, cuda_graphs=False)
        actual, expected = (
            torch.autograd.grad(loss, list(model.parameters())[-1])
            for loss in (objective(batch), compute_loss(model, batch, "l1"))
        )
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0)
    notes = capsys.readouterr().err
    assert notes.count("Compiling the model") == notes.count("are 200% from the plain") == 1


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for Inductor, and counts the graphs and their calls."""
    counts, real = Counter(), torch.compile

    def backend(graph, inputs):
        counts["graphs"] += 1
        return lambda *arguments: counts.update(["calls"]) or graph(*arguments)

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    return counts


def test_every_step_runs_the_code_of_the_trial(people, tmp_path, compiler):
    run = gazetrain.train(people, tmp_path, recipe="strong", config={"compile": True}, **SMALLEST)
    assert compiler == {"graphs": 1, "calls": 1 + run.metrics()[-1].step}


def test_nothing_is_compiled_after_the_trial(compiler):
    objective = Objective(MODELS["gazetr-conv"].build(32), "l1", CPU)
    batch = Faces(torch.zeros(3, 32, 32, 3).byte(), gaze=torch.eye(3))
    objective.compile_for(batch, cuda_graphs=False)
    assert objective(batch.replace(gaze=batch.gaze.T)).isfinite()  # Other strides.
    assert compiler == {"graphs": 1, "calls": 1}


@pytest.mark.gpu
def test_both_stages_train_on_a_gpu_and_score_as_on_the_cpu(people, strangers, tmp_path):
    head = gazetrain.pretrain_head(
        strangers, tmp_path / "head", init="none", epochs=2, device="cuda"
    )
    options = {"head": head.folder, "recipe": "strong", "batch_size": 8, "device": "cuda"}
    trained = gazetrain.train(people, tmp_path / "gaze", test_subject="p00", **options)
    assert losses(trained)[-1] < losses(trained)[0]
    on_gpu, on_cpu = (gazetrain.evaluate(trained, people, device=d).scores for d in ("cuda", "cpu"))
    assert on_gpu.mean_error_deg == pytest.approx(on_cpu.mean_error_deg, abs=0.05)
