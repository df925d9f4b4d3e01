import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch.testing import assert_close

from gazedata.common.errors import GazekitError, UsageError
from gazetrain.models import folded
from gazetrain.models.resnet import Trunk, imagenet_weights


@pytest.fixture
def cached_file(tmp_path, monkeypatch):
    """Where ResNet18's weights would be, in an empty cache with no network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--timm--resnet18.a1_in1k"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    return repository / "snapshots" / "abc" / "model.safetensors"


def test_cached_weights_need_no_network(cached_file):
    save_file({"conv1.weight": torch.ones(1), "fc.bias": torch.ones(1)}, cached_file)
    assert list(imagenet_weights("resnet18")) == ["conv1.weight"]


def test_no_network_gives_the_remedy_and_no_log(cached_file, capfd, caplog):
    with pytest.raises(GazekitError, match=r"hf download timm/resnet18\.a1_in1k"):
        imagenet_weights("resnet18")
    assert not caplog.records and capfd.readouterr() == ("", "")


def test_damaged_weights_give_the_remedy(cached_file):
    cached_file.write_bytes(b"cut")
    with pytest.raises(GazekitError, match="--force-download"):
        imagenet_weights("resnet18")


@pytest.mark.parametrize("function", [Trunk, imagenet_weights])
def test_unknown_trunk(function):
    with pytest.raises(UsageError, match="resnet50"):
        function("resnet51")


@pytest.mark.parametrize(("name", "features"), [("resnet18", 512), ("resnet50", 2048)])
def test_real_imagenet_weights_load_and_fold(name, features):
    try:
        weights = imagenet_weights(name)
    except GazekitError:
        pytest.skip("The ImageNet weights are neither cached nor reachable.")
    torch.manual_seed(0)
    trunk, images = Trunk(name).eval(), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    trunk.load_state_dict(weights)
    assert trunk(images).shape == (2, features)
    assert_close(folded(trunk)(images), trunk(images), rtol=1e-3, atol=1e-4)
