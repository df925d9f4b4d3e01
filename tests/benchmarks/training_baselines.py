"""Plain eager PyTorch and stock webdataset, as a competent researcher would write them."""

import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import webdataset
from PIL import Image
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))

from gazetrain.models import MODELS
from gazetrain.models.base import Faces
from support.plain_models import plain_twin, resnet

WARM_STEPS = 3


def scaled(images):
    return images.permute(0, 3, 1, 2).contiguous() / 255


class ThreeBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.twin = plain_twin(MODELS["three-branch"].build(224))

    def train(self, mode=True):
        self.twin.train(mode)
        return self

    def forward(self, images):
        return self.twin.estimate(Faces(images)).angles_rad


class HeadPose(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.out = resnet("resnet50"), nn.Linear(2048, 6)

    def forward(self, images):
        return self.out(self.trunk(scaled(images)))


class GazeTR(nn.Module):
    def __init__(self):
        super().__init__()
        narrow = [nn.Conv2d(512, 32, 1), nn.BatchNorm2d(32), nn.ReLU()]
        self.trunk = nn.Sequential(resnet("resnet18")[:-2], *narrow)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 8, 512, batch_first=True), 6
        )
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, 32)) for n in (1, 50))
        self.out = nn.Linear(32, 2)

    def forward(self, images):
        cells = self.trunk(scaled(images)).flatten(2).mT
        tokens = torch.cat([self.token.expand(len(images), -1, -1), cells], dim=1)
        return self.out(self.encoder(tokens + self.positions)[:, 0])


def faces_a_second(step, batch_size, device, seconds=6.0):
    """The steady rate on a batch already on the device: loading is free for the baseline."""
    images = torch.randint(256, (batch_size, 224, 224, 3), dtype=torch.uint8, device=device)
    for _ in range(WARM_STEPS):
        step(images)
    started_s, steps = time.perf_counter(), 0
    while steps < 3 or time.perf_counter() - started_s < seconds:
        step(images)
        steps += 1
    return steps * batch_size / (time.perf_counter() - started_s)


def training_rate(model, batch_size, device):
    model = model.to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def step(images):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            outputs = model(images)
        loss = F.l1_loss(outputs.float(), torch.zeros_like(outputs).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return faces_a_second(step, batch_size, device)


@torch.no_grad()
def inference_rate(model, batch_size, device):
    model = model.to(device).eval()
    return faces_a_second(lambda images: model(images).cpu(), batch_size, device)


def decode(sample):
    image = np.array(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))
    return image, np.array(json.loads(sample["json"])["gaze"], np.float32)


def stock_batches(shards, batch_size, workers):
    urls = sorted(map(str, shards.glob("*.tar")))
    stream = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).map(decode)
    return webdataset.WebLoader(stream.batched(batch_size), batch_size=None, num_workers=workers)
