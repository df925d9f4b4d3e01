"""What a model costs: its parameters, and its multiply-adds (MACs) for one face."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..batch import trial_arrays
from .base import ModelConfig


@dataclass(frozen=True)
class Cost:
    """Multiply-adds are those of convolutions and matrix products.

    For a model with no head branch, the figures without its trunk equal the totals.
    """

    parameters: int
    multiply_adds: int
    parameters_without_head_trunk: int
    multiply_adds_without_head_trunk: int


def model_cost(config: ModelConfig, size_px: int = 224) -> Cost:
    """Count by shapes alone: no weights are made and nothing is computed."""
    with torch.device("meta"):
        model = config.build(size_px).eval()
    arrays = trial_arrays(1, size_px, model.inputs)
    inputs = {name: torch.from_numpy(array).to("meta") for name, array in arrays.items()}
    parameters, macs = _count(model, **inputs)
    in_head = _count(model.head_branch, images=inputs["images"]) if model.head_branch else (0, 0)
    return Cost(parameters, macs, parameters - in_head[0], macs - in_head[1])


def known_cost(config: ModelConfig | None, size_px: int) -> Cost | None:
    """None without a config, or for a user's model that needs real tensors to run."""
    with suppress(Exception):
        return model_cost(config, size_px) if config else None
    return None


def _count(module: nn.Module, **inputs: Tensor) -> tuple[int, int]:
    from torch.utils.flop_counter import FlopCounterMode  # Slow to import.

    with FlopCounterMode(display=False) as counter:
        module(**inputs)
    return sum(p.numel() for p in module.parameters()), counter.get_total_flops() // 2
