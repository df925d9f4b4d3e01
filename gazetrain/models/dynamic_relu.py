"""Mobile-Former's dynamic ReLU: max(a1 x, a2 x), with slopes for each image and channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class DynamicReLU(nn.Module):
    """An activation whose two slopes come from a token. It starts out close to ReLU."""

    def __init__(self, channels: int, token_width: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(token_width, token_width // 4)
        self.excite = nn.Linear(token_width // 4, 2 * channels)

    def forward(self, x: Tensor, token: Tensor) -> Tensor:
        """A map (B, C, H, W) and a token (B, D) in, a map out."""
        slopes = 2 * F.hardsigmoid(self.excite(F.relu(self.squeeze(token))))
        a1, a2 = slopes.to(x.dtype).chunk(2, dim=1)
        return larger_multiple(x, a1, a2 - 1)


def larger_multiple(x: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
    """max(a1 x, a2 x) for a map (B, C, H, W) and slopes (B, C)."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        # A compiler fuses this form best, and an exporter needs it.
        return torch.maximum(a1[..., None, None] * x, a2[..., None, None] * x)
    return _TwoSlopes.apply(x, torch.maximum(a1, a2), torch.minimum(a1, a2))


class _TwoSlopes(torch.autograd.Function):
    """`above` x where x > 0 and `below` x elsewhere, as below x + (above - below) relu(x).

    Autograd would keep three maps and allocate a dozen. This keeps one and allocates one each way.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, above: Tensor, below: Tensor) -> Tensor:
        bend, below = (above - below)[..., None, None], below[..., None, None]
        ctx.save_for_backward(x, bend, below)
        return x.relu().mul_(bend).addcmul_(x, below)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, bend, below = ctx.saved_tensors
        scratch = x * grad
        d_both = scratch.sum((2, 3))
        d_above = _where_positive(x, scratch, out=scratch).sum((2, 3))
        d_x = _where_positive(x, grad, out=scratch).mul_(bend).addcmul_(grad, below)
        return d_x, d_above, d_both - d_above


def _where_positive(x: Tensor, values: Tensor, out: Tensor) -> Tensor:
    """`values` where x > 0, else 0: ReLU's own backward does that in one pass, with no mask."""
    return torch.ops.aten.threshold_backward.grad_input(values, x, 0, grad_input=out)
