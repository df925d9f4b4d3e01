"""Folding never changes what a model computes, however the model is written."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gazetrain.models import folded, folding
from gazetrain.models.layers import Pixels


class Net(nn.Module):
    """Registers `conv`, `norm` and `other` in that order, and applies them as `body` says."""

    def __init__(self, body, norm=nn.BatchNorm2d):
        super().__init__()
        self.pixels, self.body = Pixels(), body
        self.conv, self.norm, self.other = nn.Conv2d(3, 3, 1), norm(3), nn.Conv2d(3, 3, 1)

    def forward(self, images):
        return self.body(self, self.pixels(images))


class NormThenReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def stacked(net, x):
    return net.norm(net.conv(x))


def hooked():
    net = Net(stacked)
    net.norm.register_forward_hook(lambda module, inputs, output: output.clamp(max=50))
    return net


def norms(model):
    return sum(isinstance(part, nn.BatchNorm2d) for part in model.modules())


def checked_fold(model):
    torch.manual_seed(0)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d) and part.track_running_stats:
            part.running_mean.normal_(std=0.3)
            part.running_var.uniform_(0.5, 2)
    images = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    fast = folded(model, 32)
    assert model.training
    assert_close(fast(images), model.eval()(images), rtol=1e-4, atol=1e-4)
    return fast


UNSAFE = {
    "a subclass": lambda: Net(stacked, NormThenReLU),
    "batch statistics": lambda: Net(
        stacked, lambda n: nn.BatchNorm2d(n, track_running_stats=False)
    ),
    "the norm first": lambda: Net(lambda net, x: net.conv(net.norm(x))),
    "a ReLU between": lambda: Net(lambda net, x: net.norm(net.conv(x).relu_())),
    "a clamp that the trial never reaches": lambda: Net(
        lambda net, x: net.norm(net.conv(x).clamp_(max=50))
    ),
    "a skip between": lambda: Net(lambda net, x: net.norm(y := net.conv(x)) + y),
    "a second output": lambda: Net(lambda net, x: (net.norm(y := net.conv(x)), y)),
    "a layer used twice": lambda: Net(lambda net, x: net.conv(stacked(net, x))),
    "a norm used twice": lambda: Net(lambda net, x: net.norm(stacked(net, x))),
    "an attribute read": lambda: Net(lambda net, x: stacked(net, x) * net.norm.num_features),
    "a hook": hooked,
}


@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_pair_is_left_alone(case):
    assert norms(checked_fold(UNSAFE[case]())) == 1


def test_pairs_follow_the_data_and_not_the_order_of_registration():
    assert norms(checked_fold(Net(lambda net, x: net.norm(net.other(net.conv(x)))))) == 0


def test_a_fold_that_changes_the_outputs_is_dropped(monkeypatch):
    monkeypatch.setattr(folding, "fuse_conv_bn_weights", lambda weight, bias, *_: (weight, bias))
    assert norms(checked_fold(Net(stacked))) == 1


def test_a_timm_backbone_keeps_its_activations():
    timm = pytest.importorskip("timm")
    backbone = timm.create_model("mobilenetv4_conv_small_050", num_classes=3)
    checked_fold(nn.Sequential(Pixels(), backbone))
