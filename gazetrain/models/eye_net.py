"""eye-net: the builtin model in torch, where it can go on learning.

It averages two estimates whose errors differ. A small network reads the eyes' pixels, and has
learned from rendered faces alone. An eyeball model reads the iris and lid landmarks.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gazedata.camera import LEFT_EYE_MM
from gazedata.faces.builtin import BUILTIN, EYE_STATES, PATCH_PX, PATCH_WIDTH_MM, TERMS

from ..config import REAL_FACES, Recipe
from .base import Faces, GazeEstimate, GazeModel, Pretrained, check_size
from .eyes import EyeCropConfig, crop_eyes, mirror_right_eyes
from .layers import OutputLinear, conv_norm

WEIGHTS_FILE = Path(__file__).with_name("builtin.safetensors")

_LAYERS = ((32, 5, 2), (48, 3, 2), (48, 3, 1), (48, 3, 1), (96, 3, 2), (96, 3, 1), (128, 3, 2))
"""Channels, kernel and stride."""
_FEATURES, _MIN_CONTRAST = 128, 2.0
_ANGLE_UNIT_RAD, _USUAL_ERROR_RAD = 0.3, 0.08

# These constants were set on real people.
_NETWORK_PITCH_OFFSET_RAD = -0.13
_IRIS_RADII_MM, _EYEBALL_DEPTH_MM, _LID_GAIN_PER_MM = (7.2, 9.0), 6.5, 0.055
"""The radii are for x and y. They are below an eyeball's, as the landmarks understate a turn."""
_LEVEL_GAZE = (0.1, 0.585)
_EYEBALL_SHARES = (0.68, 0.45)
"""For pitch and yaw."""
_OWN_DOUBT, _PULL_DOUBTS, _SPLIT_DOUBT = 0.39, (0.05, 0.7), 0.06
"""The uncertainty's square sums those of the network's own estimate, of its distances from the
eyeball model, and of the distance between the two eyeballs, with these weights."""


@dataclass(frozen=True)
class EyeNetConfig(EyeCropConfig):
    @property
    def pretrained(self) -> Pretrained:
        def load(model: "EyeNet") -> None:
            model.network.load_state_dict(load_file(WEIGHTS_FILE))

        return Pretrained(BUILTIN, TERMS, load)

    def recipes(self, family: str) -> dict[str, Recipe]:
        schedule = Recipe(4, 16, 1e-4, loss="own", warmup=0.1, decay="cosine")
        return {"strong": replace(schedule, augmentation=replace(REAL_FACES, noise=0.02))}

    def build(self, size_px: int) -> "EyeNet":
        check_size(size_px)
        return EyeNet(self)


class NetworkOutput(NamedTuple):
    angles_rad: Tensor
    """(B, 2): pitch and yaw, from both eyes."""
    log_error_rad: Tensor
    """(B,): the logarithm of their median error."""
    each_eye_rad: Tensor
    state_logits: Tensor
    """(B, 2, 2) and (B, 2, 3), from each eye alone."""


class EyeNetwork(nn.Module):
    """Patches (2B, 3, H, W) from 0 to 255 in, face by face, with each second one mirrored."""

    mirror: Tensor

    def __init__(self) -> None:
        super().__init__()
        layers, inputs = [], 3
        for channels, kernel, stride in _LAYERS:
            layers += [*conv_norm(inputs, channels, kernel, stride), nn.ReLU(inplace=True)]
            inputs = channels
        inputs *= math.prod(math.ceil(side / 16) for side in PATCH_PX)
        layers += [nn.Flatten(), nn.Linear(inputs, _FEATURES, bias=False)]
        self.trunk = nn.Sequential(*layers, nn.BatchNorm1d(_FEATURES), nn.ReLU())
        self.fuse = nn.Sequential(nn.Linear(2 * _FEATURES, _FEATURES), nn.ReLU())
        self.both = OutputLinear(_FEATURES, 3)
        self.each = OutputLinear(_FEATURES, 2 + len(EYE_STATES))
        self.register_buffer("mirror", torch.tensor([[1.0, 1], [1, -1]]), persistent=False)

    def forward(self, patches: Tensor) -> NetworkOutput:
        x = patches - patches.mean((2, 3), keepdim=True)
        x = x / ((x * x).mean((1, 2, 3), keepdim=True).sqrt() + _MIN_CONTRAST)
        own = self.trunk(x.contiguous(memory_format=torch.channels_last)).unflatten(0, (-1, 2))
        other = torch.cat([own[:, 1:], own[:, :1]], dim=1)
        # Each eye in turn is the first, so a mirror image gets exactly the mirrored gaze.
        both, each = self.both(self.fuse(torch.cat([own, other], dim=2))), self.each(own)
        return NetworkOutput(
            (_ANGLE_UNIT_RAD * self.mirror * both[..., :2]).mean(1),
            both[..., 2].mean(1) + math.log(_USUAL_ERROR_RAD),
            _ANGLE_UNIT_RAD * self.mirror * each[..., :2],
            each[..., 2:],
        )


class Eyeball(nn.Module):
    """Each eye's pitch and yaw (B, 2, 2), from its `eye_landmarks`.

    The iris turns about a point behind the eye's corners, so its offset from them follows both the
    gaze and the head. The upper lid also follows the pitch.
    """

    mirror: Tensor

    def __init__(self) -> None:
        super().__init__()
        weight = torch.zeros(2, 4, 2)  # To x and y, from the iris, the two lids and the nose.
        weight[:, 0] = torch.eye(2) / torch.tensor(_IRIS_RADII_MM)
        weight[:, 3] = weight[:, 0] * _EYEBALL_DEPTH_MM
        weight[1, 1, 1] = _LID_GAIN_PER_MM
        self.weight = nn.Parameter(weight.flatten(1))
        self.bias = nn.Parameter(torch.tensor(_LEVEL_GAZE))
        self.register_buffer("mirror", torch.tensor([[1.0, 1], [-1, 1]]), persistent=False)

    def forward(self, landmarks: Tensor) -> Tensor:
        as_left_eye = (landmarks * self.mirror[:, None]).flatten(2)
        gaze_xy = ((as_left_eye[:, :, None] * self.weight).sum(3) + self.bias) * self.mirror
        return -torch.cat([gaze_xy[..., 1:], gaze_xy[..., :1]], dim=2).clamp(-0.9, 0.9).asin()


class EyeNet(GazeModel):
    inputs = ("eye_landmarks",)
    eye_centers: Tensor
    shares: Tensor
    pull_doubts: Tensor

    def __init__(self, config: EyeNetConfig) -> None:
        super().__init__()
        self.register_buffer("eye_centers", config.eye_centers, persistent=False)
        self.patch_width = PATCH_WIDTH_MM * (0.5 - config.eye_x) / -LEFT_EYE_MM[0]
        self.network, self.eyeball = EyeNetwork().eval(), Eyeball()
        self.network_offset_rad = nn.Parameter(torch.tensor([_NETWORK_PITCH_OFFSET_RAD, 0]))
        self.register_buffer("shares", torch.tensor(_EYEBALL_SHARES))
        self.register_buffer("pull_doubts", torch.tensor(_PULL_DOUBTS))
        self.network.each.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """The batch statistics stay those of the rendered faces, which vary far more."""
        super().train(mode)
        self.network.eval()
        return self

    def estimate(self, faces: Faces) -> GazeEstimate:
        angles_rad, uncertainty_deg, *_ = self.read(self._patches(faces), faces.eye_landmarks)
        return GazeEstimate(*angles_rad.unbind(dim=1), uncertainty_deg=uncertainty_deg)

    def own_loss(self, batch: Faces) -> Tensor:
        """Also for the network alone, or it would learn to offset these people's landmarks."""
        angles_rad, _, _, network_rad = self.read(self._patches(batch), batch.eye_landmarks)
        labels_rad = GazeEstimate.of(batch.gaze).angles_rad
        return (torch.stack([angles_rad, network_rad]) - labels_rad).abs().mean()

    def read(self, patches: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The `OUTPUTS` of `gazedata.faces.builtin`, whose file holds this method."""
        seen, eyeballs_rad = self.network(patches), self.eyeball(landmarks)
        network_rad, states = (
            seen.angles_rad + self.network_offset_rad,
            seen.state_logits.softmax(2),
        )
        # Landmarks count less for an eye that may not be open, and in a head that is turned away.
        nose = landmarks[:, :, 3]
        trust = states[..., :1].detach() * (1 - (nose * nose).sum(2, keepdim=True))
        pulls_rad = self.shares * trust * (eyeballs_rad - network_rad[:, None])
        pull_rad, split_rad = pulls_rad.mean(1), pulls_rad[:, 0] - pulls_rad[:, 1]
        doubts = self.pull_doubts * pull_rad * pull_rad + _SPLIT_DOUBT * split_rad * split_rad
        squares = _OWN_DOUBT * (2 * seen.log_error_rad).exp() + doubts.sum(1)
        return network_rad + pull_rad, math.degrees(1) * squares.sqrt(), states, network_rad

    def _patches(self, faces: Faces) -> Tensor:
        pixels = faces.images.permute(0, 3, 1, 2).to(self.eye_centers.dtype)
        centers_px = (self.eye_centers * pixels.shape[2] - 0.5).expand(pixels.shape[0], 2, 2)
        return mirror_right_eyes(crop_eyes(pixels, centers_px, PATCH_PX[::-1], self.patch_width))
