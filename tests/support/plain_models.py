"""The three-branch model in plain PyTorch, written straight from its equations.

It shares no layer with gazetrain. It is the tests' oracle and the benchmarks' baseline, so it is
neither tuned nor slowed: NCHW, separate projections, autograd, and the trunk run at every step.
"""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from gazetrain.models.base import GazeEstimate, GazeModel
from gazetrain.models.mobile_former import LAYOUTS


def conv_bn(i, o, k=1, stride=1, groups=1):
    return nn.Sequential(
        nn.Conv2d(i, o, k, stride, k // 2, groups=groups, bias=False), nn.BatchNorm2d(o)
    )


def split_heads(t, heads):
    b, n, c = t.shape
    return t.reshape(b, n, heads, c // heads).transpose(1, 2)


def attend(q, k, v, heads):
    q, k, v = split_heads(q, heads), split_heads(k, heads), split_heads(v, heads)
    weights = torch.softmax(q @ k.transpose(2, 3) * q.shape[-1] ** -0.5, dim=-1)
    return (weights @ v).transpose(1, 2).flatten(2)


class PConv(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.p = c // 2
        self.conv = nn.Conv2d(self.p, self.p, 3, padding=1, bias=False)

    def forward(self, x):
        first, rest = torch.split(x, [self.p, x.shape[1] - self.p], dim=1)
        return torch.cat([self.conv(first), rest], dim=1)


class DynamicReLU(nn.Module):
    def __init__(self, c, d):
        super().__init__()
        self.c = c
        self.fc = nn.Sequential(nn.Linear(d, d // 4), nn.ReLU(), nn.Linear(d // 4, 2 * c))

    def forward(self, x, z0):
        u = F.hardsigmoid(self.fc(z0))[:, :, None, None]
        a1, a2 = 2 * u[:, : self.c], 2 * u[:, self.c :] - 1
        return torch.max(a1 * x, a2 * x)


class AFT(nn.Module):
    def __init__(self, m, d):
        super().__init__()
        self.pair_bias = nn.Parameter(torch.zeros(m, m))
        self.q, self.k, self.v, self.out = (nn.Linear(d, d) for _ in range(4))

    def forward(self, z):
        w, k = self.pair_bias.exp(), self.k(z).exp()
        return self.out(torch.sigmoid(self.q(z)) * (w @ (k * self.v(z))) / (w @ k))


class Attention(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.q, self.out = nn.Linear(d, d), nn.Linear(d, d)

    def forward(self, z):
        return self.out(attend(self.q(z), z, z, heads=4))


class MobileToFormer(nn.Module):
    def __init__(self, c, d):
        super().__init__()
        self.q, self.gate, self.out = nn.Linear(d, c), nn.Linear(d, c), nn.Linear(c, d)
        self.norm = nn.LayerNorm(d)

    def forward(self, x, z):
        pixels = x.flatten(2).transpose(1, 2)
        a = attend(self.q(z), pixels, pixels, heads=2)
        return self.norm(z + self.out(a * 2 * F.hardsigmoid(self.gate(z))))


class FormerToMobile(nn.Module):
    def __init__(self, c, d):
        super().__init__()
        self.k, self.v = nn.Linear(d, c), nn.Linear(d, c)

    def forward(self, x, z):
        a = attend(x.flatten(2).transpose(1, 2), self.k(z), self.v(z), heads=2)
        return x + a.transpose(1, 2).reshape(x.shape)


class Former(nn.Module):
    def __init__(self, m, d, aft):
        super().__init__()
        self.mix = AFT(m, d) if aft else Attention(d)
        self.norm1 = nn.LayerNorm(d)
        self.fc1, self.fc2 = nn.Linear(d, 2 * d), nn.Linear(2 * d, d)
        self.norm2 = nn.LayerNorm(d)

    def forward(self, z):
        z = self.norm1(z + self.mix(z))
        return self.norm2(z + self.fc2(F.gelu(self.fc1(z))))


def widening(i, h, stride, pconv):
    if pconv == "stride1" and stride == 1:
        return nn.Sequential(conv_bn(i, h), PConv(h), nn.BatchNorm2d(h))
    return conv_bn(i, h, 3, stride, groups=i)


class SameSize(nn.Module):
    def __init__(self, i, h, c, d, pconv):
        super().__init__()
        self.expand = conv_bn(i, h)
        if pconv == "none":
            self.spatial = conv_bn(h, h, 3, groups=h)
        else:
            self.spatial = nn.Sequential(PConv(h), nn.BatchNorm2d(h))
        self.project = conv_bn(h, c)
        self.act1, self.act2 = DynamicReLU(h, d), DynamicReLU(h, d)

    def forward(self, x, z0):
        y = self.project(self.act2(self.spatial(self.act1(self.expand(x), z0)), z0))
        return x + y if x.shape == y.shape else y


class Downsample(nn.Module):
    def __init__(self, i, h, c, d, pconv):
        super().__init__()
        self.spatial1, self.project1 = widening(i, h, 2, pconv), conv_bn(h, c)
        self.act1 = DynamicReLU(h, d)
        self.spatial2, self.project2 = widening(c, 4 * c, 1, pconv), conv_bn(4 * c, c)
        self.act2 = DynamicReLU(4 * c, d)

    def forward(self, x, z0):
        y = self.project1(self.act1(self.spatial1(x), z0))
        return y + self.project2(self.act2(self.spatial2(y), z0))


class Block(nn.Module):
    def __init__(self, i, e, c, stride, m, d, config):
        super().__init__()
        self.to_former = MobileToFormer(i, d)
        self.former = Former(m, d, config.aft)
        self.mobile = (SameSize if stride == 1 else Downsample)(i, e * i, c, d, config.pconv)
        self.to_mobile = FormerToMobile(c, d)

    def forward(self, x, z):
        z = self.former(self.to_former(x, z))
        return self.to_mobile(self.mobile(x, z[:, 0]), z), z


class Residual(nn.Module):
    def __init__(self, i, w, stride, bottleneck):
        super().__init__()
        self.outputs = o = 4 * w if bottleneck else w
        relu = nn.ReLU(inplace=True)
        if bottleneck:
            layers = conv_bn(i, w), relu, conv_bn(w, w, 3, stride), relu, conv_bn(w, o)
        else:
            layers = conv_bn(i, w, 3, stride), relu, conv_bn(w, w, 3)
        self.path = nn.Sequential(*layers)
        self.shortcut = nn.Identity() if stride == 1 and i == o else conv_bn(i, o, 1, stride)

    def forward(self, x):
        y = self.path(x)
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def resnet(name):
    """Standardized NCHW images in, pooled features out."""
    layers, i = [conv_bn(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((3, 4, 6, 3) if name == "resnet50" else (2, 2, 2, 2)):
        for n in range(depth):
            stride = 2 if stage > 0 and n == 0 else 1
            layers.append(Residual(i, 64 * 2**stage, stride, bottleneck=name == "resnet50"))
            i = layers[-1].outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class PlainThreeBranch(GazeModel):
    def __init__(self, config):
        super().__init__()
        self.config = config
        m, d, stem, ((e, i, stride), *blocks) = LAYOUTS[config.layout]
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]), persistent=False)
        self.tokens = nn.Parameter(torch.randn(m, d))
        self.stem = nn.Sequential(conv_bn(3, stem, 3, 2), nn.ReLU6())
        self.lite = nn.Sequential(
            widening(stem, e * stem, stride, config.pconv), nn.ReLU6(), conv_bn(e * stem, i)
        )
        self.blocks = nn.ModuleList()
        for e, c, stride in blocks:
            self.blocks.append(Block(i, e, c, stride, m, d, config))
            i = c
        self.to_former = MobileToFormer(i, d)
        self.tail = nn.Sequential(conv_bn(i, 6 * i), nn.ReLU6())
        if h := config.fuse_hidden:
            self.fuse = nn.Sequential(
                nn.Linear(6 * i + d, h), nn.BatchNorm1d(h), nn.Hardswish(), nn.Linear(h, 128)
            )
        else:
            self.fuse = nn.Linear(6 * i + d, 128)
        self.has_head = config.head_trunk != "none"
        if self.has_head:
            self.trunk = resnet(config.head_trunk).requires_grad_(config.finetune_head)
            self.head = nn.Conv2d(2048 if config.head_trunk == "resnet50" else 512, 64, 1)
        self.out = nn.Linear(192 if self.has_head else 128, 2)

    def train(self, mode=True):
        super().train(mode)
        if self.has_head and not self.config.finetune_head:
            self.trunk.eval()
        return self

    def estimate(self, faces):
        image = (faces.images.to(self.mean.dtype) / 255 - self.mean) / self.std
        image = image.permute(0, 3, 1, 2).contiguous()
        x = self.stem(image)
        y = self.lite(x)
        x = x + y if x.shape == y.shape else y
        z = self.tokens.expand(len(x), -1, -1)
        for block in self.blocks:
            x, z = block(x, z)
        z = self.to_former(x, z)
        f = self.tail(x).mean((2, 3))
        f = f * torch.sigmoid(f) if self.config.gates else F.hardswish(f)
        g = F.hardswish(self.fuse(torch.cat([f, z[:, 0]], dim=1)))
        if self.has_head:
            p = self.head(self.trunk(image)[:, :, None, None]).flatten(1)
            g = torch.cat([g, p * torch.sigmoid(p) if self.config.gates else p], dim=1)
        angles = self.out(g)
        return GazeEstimate(pitch_rad=angles[:, 1], yaw_rad=angles[:, 0])


def by_kind(named_tensors):
    """All the weights end to end, all the biases, and so on.

    Twins declare their layers in the same order, and a merged projection is its parts end to end,
    so twins agree on these vectors although their keys and shapes differ.
    """
    kinds = defaultdict(list)
    for name, tensor in named_tensors:
        kinds[name.rpartition(".")[2]].append(tensor.flatten())
    return {kind: torch.cat(tensors) for kind, tensors in kinds.items()}


def with_weights_of(source, plain):
    """`plain`, with the weights, precision, device and mode of its twin `source`."""
    plain.to(next(source.parameters()))
    remaining = by_kind(source.state_dict().items())
    for name, tensor in plain.state_dict().items():
        kind = name.rpartition(".")[2]
        tensor.copy_(remaining[kind][: tensor.numel()].view_as(tensor))
        remaining[kind] = remaining[kind][tensor.numel() :]
    assert not any(len(rest) for rest in remaining.values()), "The twins differ in size."
    return plain.to(memory_format=torch.contiguous_format).train(source.training)


def plain_twin(model):
    """The plain form of one of gazekit's three-branch models, with a copy of its weights."""
    return with_weights_of(model, PlainThreeBranch(model.config))
