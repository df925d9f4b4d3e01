import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from gazetrain.batch import Faces
from gazetrain.models.head_pose import (
    HeadPoseConfig,
    from_hopenet_angles,
    geodesic_rad,
    six_to_rotation,
    to_hopenet_angles,
)
from gazetrain.models.layers import BinnedAngles


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def head_rotations(count, limit_deg=60):
    """Angles (3, count) as yaw, pitch and roll, and scipy's matrices for them."""
    limits = np.radians([99, limit_deg, limit_deg])
    yaw, pitch, roll = angles = np.random.default_rng(0).uniform(-limits, limits, (count, 3)).T
    rotation = Rotation.from_euler("XYZ", np.stack([-pitch, yaw, roll], axis=1))
    return torch.tensor(angles), torch.tensor(rotation.as_matrix())


def test_euler_angles_agree_with_scipy_past_the_profile():
    angles, rotations = head_rotations(200, limit_deg=89)
    assert angles[0].abs().max() > math.pi / 2
    assert_close(from_hopenet_angles(angles.T), rotations)
    assert_close(to_hopenet_angles(rotations).T, angles)


def test_six_numbers_give_back_the_rotation_whose_axes_they_span():
    _, rotations = head_rotations(20)
    x, y, _ = rotations.unbind(dim=-1)
    assert_close(six_to_rotation(torch.cat([3 * x, 0.5 * y + x], dim=1)), rotations)


def test_geodesic_agrees_with_scipy():
    a, b = Rotation.random(50, 1), Rotation.random(50, 2)
    actual = geodesic_rad(torch.tensor(a.as_matrix()), torch.tensor(b.as_matrix()))
    np.testing.assert_allclose(actual, (a.inv() * b).magnitude(), atol=1e-12)


@pytest.mark.parametrize(("diagonal", "angle"), [((1, 1, 1), 0.0), ((1, -1, -1), math.pi)])
def test_geodesic_has_a_finite_gradient_at_its_ends(diagonal, angle):
    rotation = torch.eye(3, requires_grad=True)
    distance = geodesic_rad(rotation, torch.tensor(diagonal).float().diag())
    distance.backward()
    assert distance.item() == pytest.approx(angle) and rotation.grad.isfinite().all()


@pytest.mark.parametrize(("label_deg", "index"), [(-0.1, 32), (4.0, 34), (-120.0, 0), (99.0, 65)])
def test_binned_angle_and_loss(label_deg, index):
    layer, features = BinnedAngles(4, angles=2, bins=66, bin_width_deg=3), torch.randn(1, 4)
    chances = layer.logits(features).view(2, 66).softmax(dim=1)
    degrees = 3 * chances @ torch.arange(66.0) - 99
    assert_close(layer(features)[0], degrees * math.pi / 180)
    expected = (-chances[:, index].log() + (degrees - label_deg) ** 2).sum()
    actual = layer.loss(features, torch.full((1, 2), math.radians(label_deg)))
    assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("output", "rate"), [("rotation6d", 3e-4), ("hopenet", 1e-4)])
def test_model_starts_near_frontal_and_learns(output, rate):
    model = HeadPoseConfig("resnet18", output).build(32)
    images = torch.randint(256, (4, 1, 1, 3), dtype=torch.uint8).expand(4, 32, 32, 3)
    truth = head_rotations(4)[1].float()
    with torch.autocast("cpu"):
        start = model(images)
    assert_close(start @ start.mT, torch.eye(3).expand(4, 3, 3))
    if output == "rotation6d":
        assert geodesic_rad(start, torch.eye(3)[None]).max() < 0.2
    groups = [{"params": group, "lr": rate * scale} for group, scale in model.parameter_groups()]
    optimizer = torch.optim.Adam(groups, fused=True)
    for _ in range(12):
        optimizer.zero_grad()
        model.own_loss(Faces(images, head_rotation=truth)).backward()
        optimizer.step()
    assert geodesic_rad(model(images), truth).mean() < geodesic_rad(start, truth).mean() / 2


def test_hopenet_has_its_published_size_and_recipe():
    with torch.device("meta"):
        model = HeadPoseConfig(output="hopenet").build(224).train()
    unused_layer, stem = 3 * 2051 + 3, 64 * 3 * 49 + 2 * 64
    assert sum(p.numel() for p in model.parameters()) == 23_919_890 - unused_layer
    sizes = [(sum(p.numel() for p in group), scale) for group, scale in model.parameter_groups()]
    assert sizes == [(23_508_032 - stem, 1), (3 * 66 * 2049, 5)]
    assert not any(layer.training for layer in model.trunk.modules())
