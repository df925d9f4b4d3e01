"""What every gaze model must do."""

from dataclasses import asdict, replace

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close

from gazedata.common.errors import UsageError
from gazetrain.batch import trial_arrays
from gazetrain.models import MODELS, folded
from gazetrain.models.base import Faces, GazeEstimate

SIDE_PX = 64
INPUTS = ("eye_landmarks", "face_center_mm", "camera_to_normalized", "head_rotation")
SMALLER = {
    "three-branch": {"head_trunk": "resnet18"},
    "three-branch-small": {"head_trunk": "none", "fuse_hidden": 64},
    "mobile-former": {"layout": "52M"},
    "gazetr-hybrid": {"layers": 2},
    "gazetr-screen": {"layers": 2},
    "gazetr-pure": {"layers": 2, "heads": 4, "width": 32, "mlp_width": 64},
    "l2cs": {"trunk": "resnet18", "bins": 28, "bin_width_deg": 3.0, "input_px": 32},
}
RATES = {"l2cs": 1e-4, "gazetr-pure": 1e-3}
PITCH_RAD, YAW_RAD = torch.tensor([[0.3, -0.3, 0.2], [-0.4, 0.1, 0.4]])

every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def faces():
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 2, 2, 3), dtype=torch.uint8)
    images = blocks.repeat_interleave(SIDE_PX // 2, 1).repeat_interleave(SIDE_PX // 2, 2)
    for number, image in enumerate(images):  # An iris in another place on each face.
        image[19:24, 11 + 4 * number : 16 + 4 * number] = 0
        image[19:24, 41 + 4 * number : 46 + 4 * number] = 0
    eyes_px = SIDE_PX * torch.tensor([[0.3, 0.4], [0.7, 0.4]]).repeat(3, 1, 1)
    fields = trial_arrays(1, SIDE_PX, INPUTS)  # The same for all, so only the pixels tell.
    return Faces(images, eyes_px, **{k: torch.tensor(fields[k].repeat(3, 0)) for k in INPUTS})


def build(name, side_px=SIDE_PX):
    model = replace(MODELS[name], **SMALLER.get(name, {})).build(side_px)
    return model.to(memory_format=torch.channels_last)


def error_rad(model, faces):
    estimate = model.estimate(faces)
    return ((estimate.pitch_rad - PITCH_RAD).abs() + (estimate.yaw_rad - YAW_RAD).abs()).mean() / 2


@every_model
def test_learns_saves_loads_and_folds(name, faces):
    model = build(name)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.eval()  # its noise would need many more steps
    [(parameters, _)] = model.parameter_groups()
    optimizer = torch.optim.Adam(parameters, RATES.get(name, 3e-4), fused=True)
    labelled = faces.replace(gaze=GazeEstimate(PITCH_RAD, YAW_RAD).gaze)
    for _ in range(150):
        optimizer.zero_grad()
        error = error_rad(model, faces)
        (model.own_loss(labelled) if name == "l2cs" else error).backward()
        optimizer.step()
        if error < 0.1:  # the best constant answer has 0.23
            break
    assert error < 0.1
    assert all(parameter.grad is not None for parameter in parameters)

    expected = model.eval()(**vars(faces))
    assert_close(expected.norm(dim=1), torch.ones(3))
    loaded = build(name).eval()
    loaded.load_state_dict(load(save({k: v.contiguous() for k, v in model.state_dict().items()})))
    assert torch.equal(loaded(**vars(faces)), expected)
    fast = folded(model, SIDE_PX)
    assert_close(fast(**vars(faces)), expected, rtol=0, atol=1e-4)
    assert name == "gazetr-pure" or len(fast.state_dict()) < len(model.state_dict())


@every_model
def test_autocast_gives_float32_angles_close_to_the_exact_ones(name, faces):
    model = build(name).eval()
    with torch.inference_mode():
        expected = model.estimate(faces).angles_rad
        with torch.autocast("cpu"):
            assert_close(model.estimate(faces).angles_rad, expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("name", ["three-branch-small", "gazetr-hybrid", "dilated-net", "l2cs"])
def test_exports_as_one_graph_for_any_batch_size(name, faces):
    model, inputs = folded(build(name), SIDE_PX), (faces.images, faces.eye_centers_px)
    batch = {0: torch.export.Dim.AUTO}
    exported = torch.export.export(model, inputs, dynamic_shapes=(batch, (batch,))).module()
    assert_close(exported(*(x[:2] for x in inputs)), model(*inputs)[:2])


@every_model
def test_takes_any_side_divisible_by_32(name, faces):
    with torch.device("meta"):
        images = torch.empty(3, 96, 96, 3, dtype=torch.uint8)
        batch = faces.map(lambda tensor: tensor.to("meta")).replace(images=images)
        assert build(name, 96)(**vars(batch)).shape == (3, 3)
    with pytest.raises(UsageError, match="multiple of 32"):
        build(name, 112)


@every_model
def test_options_are_plain_values(name):
    assert all(type(value) in (str, int, float, bool) for value in asdict(MODELS[name]).values())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gazetr-hybrid", {"heads": 5}, "multiple of its 5 heads"),
        ("gazetr-hybrid", {"heads": 0}, "heads is 0"),
        ("gazetr-pure", {"dropout": 1.0}, "dropout"),
        ("gazetr-conv", {"layers": 0}, "layers is 0"),
        ("l2cs", {"bins": 100}, "at most 360"),
        ("l2cs", {"trunk": "resnet34"}, "resnet18"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UsageError, match=message):
        replace(MODELS[name], **options)
