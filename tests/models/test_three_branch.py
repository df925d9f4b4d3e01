from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gazedata.common.errors import UsageError
from gazetrain.models import MODELS
from gazetrain.models.three_branch import ThreeBranchConfig
from support.plain_models import by_kind, plain_twin

SMALL = ThreeBranchConfig(layout="52M", head_trunk="resnet18")
HEADLESS = replace(SMALL, head_trunk="none")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(side_px=64, count=3):
    return torch.randint(256, (count, side_px, side_px, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("options", "without_trunk", "trunk"),
    [
        ({}, 18_427_774, 23_508_032),
        ({"head_trunk": "none"}, 18_296_510, 0),
        ({"head_trunk": "resnet18"}, 18_427_774 - 1536 * 64, 11_176_512),
        ({"pconv": "none"}, 8_034_718, 23_508_032),
        ({"pconv": "blocks"}, 16_476_862, 23_508_032),
        ({"layout": "214M"}, 14_369_926, 23_508_032),
        ({"layout": "151M"}, 10_778_434, 23_508_032),
        ({"layout": "96M"}, 5_342_822, 23_508_032),
        ({"layout": "52M"}, 3_705_454, 23_508_032),
    ],
)
def test_parameter_counts(options, without_trunk, trunk):
    with torch.device("meta"):
        model = replace(MODELS["three-branch"], **options).build(224)
    [(learning, _)] = model.parameter_groups()
    assert sum(p.numel() for p in learning) == without_trunk
    assert sum(p.numel() for p in model.parameters()) == without_trunk + trunk


@pytest.mark.parametrize(
    ("layout", "hidden", "published"),
    [("508M", 1920, 13_976_976), ("294M", 1920, 11_422_648), ("52M", 1024, 3_469_092)],
)
def test_unmodified_backbone_has_the_size_of_the_imagenet_model(layout, hidden, published):
    with torch.device("meta"):
        model = replace(MODELS["mobile-former"], layout=layout, fuse_hidden=hidden).build(224)
    shared = nn.ModuleList([model.backbone, model.fuse[:2]])
    assert sum(p.numel() for p in shared.parameters()) + (hidden + 1) * 1000 == published


@pytest.mark.parametrize(
    ("config", "side_px"),
    [
        (ThreeBranchConfig(), 64),
        (replace(SMALL, gates=False, finetune_head=True), 64),
        (replace(HEADLESS, pconv="none", aft=False), 96),
        (replace(HEADLESS, pconv="blocks", fuse_hidden=40, layout="96M"), 32),
    ],
)
def test_model_and_its_gradients_match_the_plain_twin(config, side_px):
    model = config.build(side_px).double().to(memory_format=torch.channels_last)
    with torch.no_grad():  # the initial weights are so small that they would hide the tokens
        for parameter in model.parameters():
            if parameter.ndim < 4:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    batch, results = images(side_px), []
    for network in (model, plain_twin(model)):
        gaze = network(batch)
        gaze.sum().backward()
        learning = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
        results.append((gaze, by_kind((name, p.grad) for name, p in learning)))
    assert_close(*results, rtol=1e-7, atol=1e-8)


def test_frozen_trunk_keeps_its_statistics_and_is_skipped_when_features_are_given():
    model, batch = SMALL.build(64).train(), images()
    assert model.frozen_trunk is model.trunk and not model.trunk.training
    expected = model(batch)
    features = model.frozen_trunk(batch)
    model.trunk.register_forward_pre_hook(lambda *_: pytest.fail("The trunk ran."))
    assert_close(model(batch, trunk_features=features[:, None]), expected)


def test_fine_tuned_trunk_is_not_offered_for_caching():
    model = replace(SMALL, finetune_head=True).build(64).train()
    assert model.frozen_trunk is None and model.trunk.training


@pytest.mark.parametrize("autocast", [False, True])
def test_maps_stay_channels_last(autocast):
    model = HEADLESS.build(64).to(memory_format=torch.channels_last)
    maps = []
    for layer in model.modules():
        layer.register_forward_hook(lambda _, __, output: maps.append(output))
    with torch.autocast("cpu", enabled=autocast):
        model(images())
    maps = [x for x in maps if isinstance(x, torch.Tensor) and x.ndim == 4]
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in maps)
    assert {x.dtype for x in maps[1:]} == {torch.bfloat16 if autocast else torch.float32}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"pconv": "block"}, "Did you mean 'blocks'"), ({"fuse_hidden": -1}, "at least 0")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ThreeBranchConfig(**options)
