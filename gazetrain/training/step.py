"""One training step, as fast as the hardware allows, and all the state that steps change."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gazedata.progress import note

from ..data.reader import Batch
from ..hardware import Hardware
from ..models.base import Model
from ..runs.weights import Weights, below, under
from ..tasks import Task
from .recipes import Recipe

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
    """A model's loss as a module, which is what DistributedDataParallel wraps."""

    def __init__(self, model: Model, task: Task, loss_name: str, hardware: Hardware) -> None:
        super().__init__()
        self.model, self._task, self._loss_name, self._hardware = model, task, loss_name, hardware
        self._compiled: Callable[..., Tensor] = task.loss
        self._compiled_count = 0

    def forward(self, batch: Batch) -> Tensor:
        # An epoch's odd last batches are not worth compiling for.
        loss_of = self._compiled if len(batch.images) == self._compiled_count else self._task.loss
        with self._hardware.autocast():
            return loss_of(self.model, batch, self._loss_name)

    def compile_for(self, batch: Batch, cuda_graphs: bool) -> None:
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
        similar = batch._replace(images=batch.images ^ 1) if is_rounded else batch
        noise = torch.stack([self._trial(similar).distances(expected) for _ in range(NOISE_TRIALS)])
        limits = MAX_COMPILED_DIFFERENCE + 2 * noise.amax(0)
        try:
            mode = "reduce-overhead" if cuda_graphs else "default"
            self._compiled = torch.compile(self._task.loss, mode=mode, dynamic=False)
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

    def _trial(self, batch: Batch) -> StepResult:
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


class Learner:
    """A model with its optimizer and, if the recipe asks, the moving average of its weights."""

    def __init__(self, model: Model, task: Task, recipe: Recipe, hardware: Hardware) -> None:
        self.model, self._recipe, self._ranks = hardware.place(model), recipe, hardware.ranks
        self.objective = Objective(model, task, recipe.loss, hardware)
        self._loss_of: nn.Module = self.objective
        if self._ranks.size > 1:
            self._loss_of = nn.parallel.DistributedDataParallel(self.objective)
        groups = [{"params": params, "scale": scale} for params, scale in model.parameter_groups()]
        self._optimizer = torch.optim.AdamW(
            groups, recipe.lr, recipe.betas, weight_decay=recipe.weight_decay, fused=True
        )
        frozen = model.frozen_trunk
        self.reported = copy.deepcopy(model, {id(frozen): frozen}) if recipe.average else model
        """The model that is validated and, in the end, saved."""
        self._live, self._averaged = _changing(model), _changing(self.reported)

    def step(self, batch: Batch, global_count: int, step: int, steps: int) -> Tensor:
        """Learn from this rank's share of a batch, and return its share of the loss."""
        self._optimizer.zero_grad()
        loss = self._loss_of(batch) * (len(batch.images) / global_count)
        (loss * self._ranks.size).backward()  # The ranks' gradients are averaged, not added.
        for group in self._optimizer.param_groups:
            group["lr"] = group["scale"] * self._recipe.lr_at(step, steps)
        self._optimizer.step()
        if self._recipe.average:
            self._average(1 / max(min(step + 1, self._recipe.average * steps), 1))
        return loss.detach()

    def agree_on_statistics(self) -> None:
        """Give every rank the first one's batch-norm statistics, which are the ones saved."""
        for buffer in self.reported.buffers() if self._ranks.size > 1 else ():
            torch.distributed.broadcast(buffer, 0)

    def reported_weights(self) -> Weights:
        """A copy of the reported model's weights, less a frozen trunk."""
        return {k: tensor.detach().to("cpu", copy=True) for k, tensor in self._averaged.items()}

    def state(self) -> Weights:
        """All that a resumed run needs. A frozen trunk comes from where it came before."""
        state = under("model.", self._live)
        if self._recipe.average:
            state |= under("average.", self._averaged)
        for name, parameter in self.model.named_parameters():
            state |= under(f"adam.{name}.", self._optimizer.state.get(parameter, {}))
        return state

    @torch.no_grad()
    def load_state(self, state: Weights) -> None:
        self.model.load_state_dict(below("model.", state), strict=False)
        self.reported.load_state_dict(below("average.", state), strict=False)
        for name, parameter in self.model.named_parameters():
            if (step := state.get(f"adam.{name}.step")) is not None:
                adam = self._optimizer.state[parameter]
                adam["step"] = step.to(parameter.device, copy=True)
                for moment in ("exp_avg", "exp_avg_sq"):
                    # The fused kernel needs each moment in its parameter's own memory layout.
                    adam[moment] = torch.empty_like(parameter).copy_(state[f"adam.{name}.{moment}"])

    @torch.no_grad()
    def _average(self, weight: float) -> None:
        names = [name for name, tensor in self._live.items() if tensor.is_floating_point()]
        averaged, live = ([side[name] for name in names] for side in (self._averaged, self._live))
        torch._foreach_lerp_(averaged, live, weight)


def _changing(model: Model) -> Weights:
    """The model's own tensors, less those of a frozen trunk."""
    trunk = model.frozen_trunk
    frozen = set(map(id, trunk.state_dict(keep_vars=True).values())) if trunk else set()
    return {k: t for k, t in model.state_dict(keep_vars=True).items() if id(t) not in frozen}
