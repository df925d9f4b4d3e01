"""Checkpoints built from the authors' key names, against their equations written out here."""

import functools
import math
import os

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from gazedata.common.errors import GazekitError, UsageError
from gazetrain.models import MODELS
from gazetrain.models.base import Faces
from gazetrain.models.foreign import read_checkpoint
from support import plain_models as plain


def layer(name, *shape, bias=True):
    weight = {f"{name}.weight": torch.randn(shape) / math.prod(shape[1:]) ** 0.5}
    return weight | ({f"{name}.bias": torch.randn(shape[0]) / 10} if bias else {})


def norm(name, width, statistics=True):
    values = {"weight": torch.rand(width) + 0.5, "bias": torch.randn(width) / 10}
    if statistics:
        values |= {
            "running_mean": torch.randn(width) / 10,
            "running_var": torch.rand(width) + 0.5,
            "num_batches_tracked": torch.tensor(7),
        }
    return {f"{name}.{key}": value for key, value in values.items()}


@functools.cache
def trunk(name):
    """Weights under torchvision's names, and the plain network that holds them."""
    torch.manual_seed(0)
    weights, inputs = layer("conv1", 64, 3, 7, 7, bias=False) | norm("bn1", 64), 64
    for stage, depth in enumerate((3, 4, 6, 3) if name == "resnet50" else (2, 2, 2, 2)):
        w = 64 * 2**stage
        convs = [(w, 1), (w, 3), (4 * w, 1)] if name == "resnet50" else [(w, 3), (w, 3)]
        for index in range(depth):
            block, entering = f"layer{stage + 1}.{index}", inputs
            for n, (width, k) in enumerate(convs, start=1):
                weights |= layer(f"{block}.conv{n}", width, inputs, k, k, bias=False)
                weights |= norm(f"{block}.bn{n}", width)
                inputs = width
            if entering != inputs:
                weights |= layer(f"{block}.downsample.0", inputs, entering, 1, 1, bias=False)
                weights |= norm(f"{block}.downsample.1", inputs)
    network = plain.resnet(name).eval().requires_grad_(False)
    network.load_state_dict(dict(zip(network.state_dict(), weights.values(), strict=True)))
    return weights, network


def binned_weights(name, layers, bins):
    weights, features = dict(trunk(name)[0]), 2048 if name == "resnet50" else 512
    torch.manual_seed(1)
    for each in layers:
        weights |= layer(each, bins, features)
    return weights | layer("fc_finetune", 3, features + 3)


def l2cs_weights(bins=90, name="resnet18"):
    return binned_weights(name, ["fc_yaw_gaze", "fc_pitch_gaze"], bins)


def linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def expected_bin(weights, name, features):
    chances = linear(weights, name, features).softmax(dim=1)
    return chances @ torch.arange(chances.shape[1]).float()


def standardized(images):
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)


@pytest.fixture
def images():
    torch.manual_seed(2)
    return (torch.rand(1, 224, 224, 3) * torch.tensor([255, 160, 60])).byte()


@pytest.fixture
def path(tmp_path):
    file = tmp_path / "checkpoint.pkl"
    yield file
    file.unlink(missing_ok=True)  # up to 100 MB, and pytest keeps its folders


def imported(kind, path):
    checkpoint = read_checkpoint(kind, path)
    assert kind == "hopenet" or type(checkpoint.config) is type(MODELS[checkpoint.model_name])
    model = checkpoint.config.build(checkpoint.framing.size_px)
    model.load_state_dict(checkpoint.weights)
    return model.eval().requires_grad_(False)


def test_hopenet_in_the_old_format_without_batch_counters(path, images):
    names = ["fc_yaw", "fc_pitch", "fc_roll"]
    weights = {k: v for k, v in binned_weights("resnet50", names, 66).items() if v.ndim}
    assert len(weights) == 273
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    features = trunk("resnet50")[1](standardized(images))
    yaw, pitch, roll = (3 * expected_bin(weights, name, features).item() - 99 for name in names)
    expected = Rotation.from_euler("XYZ", [-pitch, yaw, roll], degrees=True).as_matrix()
    actual = imported("hopenet", path)(images)[0]
    assert_close(actual, torch.tensor(expected).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "prefix", "bins", "width_deg", "start_deg"),
    [("resnet50", "", 90, 4, -180), ("resnet18", "module.", 28, 3, -42)],
)
def test_l2cs(path, images, name, prefix, bins, width_deg, start_deg):
    weights = l2cs_weights(bins, name)
    torch.save({prefix + key: value for key, value in weights.items()}, path)
    features = trunk(name)[1](F.interpolate(standardized(images), 448, mode="bilinear"))
    expected = [
        (width_deg * expected_bin(weights, each, features) + start_deg).deg2rad()
        for each in ("fc_pitch_gaze", "fc_yaw_gaze")
    ]
    assert_close(
        list(imported("l2cs", path).estimate(Faces(images)).angles_rad.T),
        expected,
        rtol=0,
        atol=1e-4,
    )


def gazetr_weights():
    weights = {f"base_model.{key}": value for key, value in trunk("resnet18")[0].items()}
    torch.manual_seed(1)
    weights |= layer("base_model.conv.0", 32, 512, 1, 1) | norm("base_model.conv.1", 32)
    for name in (f"encoder.layers.{index}" for index in range(6)):
        weights[f"{name}.self_attn.in_proj_weight"] = torch.randn(96, 32) / 6
        weights[f"{name}.self_attn.in_proj_bias"] = torch.randn(96) / 10
        weights |= layer(f"{name}.self_attn.out_proj", 32, 32)
        weights |= layer(f"{name}.linear1", 512, 32) | layer(f"{name}.linear2", 32, 512)
        weights |= norm(f"{name}.norm1", 32, False) | norm(f"{name}.norm2", 32, False)
    weights |= {"cls_token": torch.randn(1, 1, 32), "pos_embedding.weight": torch.randn(50, 32)}
    return weights | norm("encoder.norm", 32, False) | layer("feed", 2, 32)


def gazetr_yaw_and_pitch(w, images):
    def layer_norm(name, t):
        return F.layer_norm(t, [32], w[f"{name}.weight"], w[f"{name}.bias"])

    x = trunk("resnet18")[1][:-2](images.flip(3).permute(0, 3, 1, 2) / 255)
    x = F.conv2d(x, w["base_model.conv.0.weight"], w["base_model.conv.0.bias"])
    parts = ("running_mean", "running_var", "weight", "bias")
    x = F.batch_norm(x, *(w[f"base_model.conv.1.{part}"] for part in parts)).relu()
    t, p = torch.cat([w["cls_token"], x.flatten(2).mT], dim=1), w["pos_embedding.weight"]
    for name in (f"encoder.layers.{index}" for index in range(6)):
        projections = (w[f"{name}.self_attn.in_proj_{part}"].chunk(3) for part in parts[2:])
        mixed = plain.attend(*map(F.linear, (t + p, t + p, t), *projections), heads=8)
        t = layer_norm(f"{name}.norm1", t + linear(w, f"{name}.self_attn.out_proj", mixed))
        hidden = linear(w, f"{name}.linear1", t).relu()
        t = layer_norm(f"{name}.norm2", t + linear(w, f"{name}.linear2", hidden))
    return linear(w, "feed", layer_norm("encoder.norm", t)[:, 0]).unbind(dim=1)


def test_gazetr(path, images):
    weights = gazetr_weights()
    assert len(weights) == 205
    torch.save(weights, path)
    actual = imported("gazetr", path).estimate(Faces(images))
    assert_close((actual.yaw_rad, actual.pitch_rad), gazetr_yaw_and_pitch(weights, images))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.bn1.bias": None}, r"lacks layer2\.0\.bn1\.bias"),
        ({"layer1.2.conv1.weight": torch.ones(1)}, r"also has layer1\.2\.conv1\.weight"),
        ({"fc_pitch_gaze.bias": torch.ones(28)}, r"shape \(28,\), not \(90,\)"),
        ({"fc_yaw_gaze.bias": torch.ones(45)}, "45 bins"),
        ({"bn1.bias": torch.full((64,), math.nan)}, "not finite"),
        ({"epoch": 3}, "not a bare state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(path, changes, message):
    torch.save({k: v for k, v in (l2cs_weights() | changes).items() if v is not None}, path)
    with pytest.raises(GazekitError, match=f"checkpoint.pkl.*{message}"):
        read_checkpoint("l2cs", path)


def test_wrong_kind_names_the_right_one(path):
    torch.save(layer("feed", 2, 32), path)
    with pytest.raises(GazekitError, match="Import it as gazetr"):
        read_checkpoint("hopenet", path)
    with pytest.raises(UsageError, match="Did you mean 'hopenet'"):
        read_checkpoint("hopnet", path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_cut_file(path, zipped, share):
    torch.save(layer("feed", 64, 64), path, _use_new_zipfile_serialization=zipped)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(GazekitError, match="download it again"):
        read_checkpoint("gazetr", path)


def test_missing_file_and_web_page(path):
    with pytest.raises(GazekitError, match="not a file"):
        read_checkpoint("gazetr", path)
    path.write_text("<!DOCTYPE html><title>Quota exceeded</title>")
    with pytest.raises(GazekitError, match="web page"):
        read_checkpoint("gazetr", path)


def test_code_in_a_pickle_is_not_run(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"feed.bias": MakesFolder()}, path)
    with pytest.raises(GazekitError, match="could run any code"):
        read_checkpoint("gazetr", path)
    assert not (tmp_path / "ran").exists()
