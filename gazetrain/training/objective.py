"""A model's loss as a module, compiled if that is shown to give the same results."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gazedata.progress import note

from ..batch import Faces
from ..hardware import Hardware
from ..models.base import Model
from ..models.losses import compute_loss

TRIAL_STEPS = 3
"""A CUDA graph is recorded on its second call and replayed on its third."""
MAX_COMPILED_DIFFERENCE, NOISE_TRIALS = 0.02, 3


class StepResult(NamedTuple):
    gradients: Tensor
    gradient_norms: Tensor
    loss: Tensor
    buffer_changes: Tensor

    def distances(self, expected: "StepResult") -> Tensor:
        """Relative ones: of the gradients, and the largest of the rest, which are less noisy."""
        pairs = zip(self, expected, strict=True)
        first, *rest = ((a - e).norm() / (e.norm() + 1e-12) for a, e in pairs)
        return torch.stack([first, torch.stack(rest).max()])


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu() if tensors else torch.zeros(0)


class Objective(nn.Module):
    """This is what DistributedDataParallel wraps."""

    def __init__(self, model: Model, loss_name: str, hardware: Hardware) -> None:
        super().__init__()
        self.model, self._loss_name, self._hardware = model, loss_name, hardware
        self._compiled: Callable[..., Tensor] = compute_loss
        self._compiled_count = 0

    def forward(self, batch: Faces) -> Tensor:
        # An epoch's odd last batches are not worth compiling for.
        loss_of = self._compiled if len(batch.images) == self._compiled_count else compute_loss
        with self._hardware.autocast():
            return loss_of(self.model, batch, self._loss_name)

    def compile_for(self, batch: Faces, cuda_graphs: bool) -> None:
        """Compile for batches like this one, if that gives the plain step's results.

        Later models reuse the code.
        """
        if type(self.model) in self._hardware.uncompilable:
            return
        note("Compiling the model, which can take minutes. compile = false in --config skips it.")
        self._compiled_count = 0
        expected = self._trial(batch)
        # Dropout, and rounding below float32, move the plain step's own results by this much.
        is_rounded = self._hardware.bfloat16 or self._hardware.device.type == "cuda"
        similar = batch.replace(images=batch.images ^ 1) if is_rounded else batch
        noise = torch.stack([self._trial(similar).distances(expected) for _ in range(NOISE_TRIALS)])
        limits = MAX_COMPILED_DIFFERENCE + 2 * noise.amax(0)
        try:
            mode = "reduce-overhead" if cuda_graphs else "default"
            self._compiled = torch.compile(compute_loss, mode=mode, dynamic=False)
            self._compiled_count = len(batch.images)
            for _ in range(TRIAL_STEPS if cuda_graphs else 1):
                distances = self._trial(batch).distances(expected)
                if not (distances <= limits).all():
                    raise ValueError(f"its results are {distances.max():.0%} from the plain step's")
            # Compiling again in mid-run could fail where nothing catches it.
            self._compiled = torch.compiler.set_stance("eager_on_recompile")(self._compiled)
        except Exception as error:  # No compiler's failure is worth a user's run.
            reason = str(error).strip().partition("\n")[0]
            note(f"Compiling failed, so training goes on without it ({reason}).")
            self._compiled_count = 0
            self._hardware.uncompilable.add(type(self.model))

    def _trial(self, batch: Faces) -> StepResult:
        """A step that changes nothing."""
        earlier = [buffer.clone() for buffer in self.buffers()]
        try:
            loss = self(batch)
            loss.backward()
            gradients = [p.grad for p in self.parameters() if p.grad is not None]
            pairs = zip(self.buffers(), earlier, strict=True)
            changes = [now - before for now, before in pairs if now.is_floating_point()]
            norms = [gradient.norm() for gradient in gradients]
            return StepResult(*map(_joined, (gradients, norms, [loss.detach()], changes)))
        finally:
            self.zero_grad()
            for buffer, before in zip(self.buffers(), earlier, strict=True):
                buffer.copy_(before)
