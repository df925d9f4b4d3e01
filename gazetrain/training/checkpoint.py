"""All that training changes, and saving it so that a run can resume exactly."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically
from gazedata.common.serialization import parse, to_json

from ..config import Recipe
from ..models.base import Model
from ..models.weights import Weights, add_prefix, load_tensors, save_tensors, strip_prefix
from ..runs.run import METRICS_NAME, Epoch

MAX_SAVING_FRACTION = 0.02


@dataclass
class TrainState:
    """How far a run has come."""

    step: int = 0
    epoch_loss_sum: float = 0.0
    epoch_s: float = 0.0
    history: list[Epoch] = field(default_factory=list)
    baseline_error_deg: float | None = None
    """Of the mean baseline, on the validation set."""
    first_epoch: int = 0
    """Where added epochs began. Patience starts afresh there."""
    window: int = 0
    """How many shards are shuffled together while remote ones stream. 0 is a global shuffle."""
    fits_cache: bool = True
    """Whether they stream only in the first epoch."""

    @property
    def best_epoch(self) -> Epoch:
        """On the validation set or, without one, the last."""
        return min(reversed(self.history), key=lambda epoch: epoch.validation_error_deg or 0)

    def is_finished(self, recipe: Recipe) -> bool:
        """After the last epoch, or after `patience` epochs without a better one."""
        epochs = len(self.history)
        waited = epochs and epochs - max(self.best_epoch.epoch, self.first_epoch)
        return 0 < recipe.patience <= waited or epochs >= recipe.epochs


class Learner:
    """A model with its optimizer, and the moving average (EMA) of its weights."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        groups = [{"params": params, "scale": scale} for params, scale in model.parameter_groups()]
        self.model, frozen = model, model.frozen_trunk
        common: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        self.optimizer = (
            torch.optim.AdamW(groups, betas=recipe.betas, fused=True, **common)
            if recipe.optimizer == "adamw"
            else torch.optim.SGD(groups, momentum=recipe.betas[0], **common)
        )
        self.ema_model = copy.deepcopy(model, {id(frozen): frozen}) if recipe.average else model
        """What is validated and, in the end, saved. Without averaging, it is the model itself."""
        self._weights, self.ema_weights = _changing(model), _changing(self.ema_model)

    @torch.no_grad()
    def update_ema(self, weight: float) -> None:
        names = [name for name, tensor in self._weights.items() if tensor.is_floating_point()]
        ema, latest = ([side[name] for name in names] for side in (self.ema_weights, self._weights))
        torch._foreach_lerp_(ema, latest, weight)

    def state_dict(self) -> Weights:
        """Without a frozen trunk, which a resumed run loads from where it came before."""
        state = add_prefix("model.", self._weights)
        if self.ema_model is not self.model:
            state |= add_prefix("average.", self.ema_weights)
        for name, parameter in self.model.named_parameters():
            state |= add_prefix(f"adam.{name}.", self.optimizer.state.get(parameter, {}))
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Weights) -> None:
        self.model.load_state_dict(strip_prefix("model.", state), strict=False)
        self.ema_model.load_state_dict(strip_prefix("average.", state), strict=False)
        for name, parameter in self.model.named_parameters():
            for key, saved in strip_prefix(f"adam.{name}.", state).items():
                # The fused kernel needs each moment in its parameter's own memory layout.
                like = saved.to(parameter.device) if key == "step" else parameter
                self.optimizer.state[parameter][key] = torch.empty_like(like).copy_(saved)


def _changing(model: Model) -> Weights:
    """The model's own tensors, less those of a frozen trunk."""
    trunk = model.frozen_trunk
    frozen = set(map(id, trunk.state_dict(keep_vars=True).values())) if trunk else set()
    return {k: t for k, t in model.state_dict(keep_vars=True).items() if id(t) not in frozen}


class Checkpointer:
    """Restores the learner and `state` from `path`, if it exists. Nothing non-finite is saved."""

    def __init__(self, path: Path, learner: Learner, writes: bool) -> None:
        self._path, self._learner, self._writes = path, learner, writes
        self.state, self.best_weights = TrainState(), Weights()
        if path.exists():
            remedy = "Delete it to train from the start."
            tensors, state = load_tensors(path, remedy)
            saved, ours = (strip_prefix("model.", each) for each in (tensors, learner.state_dict()))
            if saved.keys() != ours.keys():
                raise GazekitError(f"{path} is not a checkpoint of this model. {remedy}")
            learner.load_state_dict(tensors)
            self.state, self.best_weights = parse(TrainState, state), strip_prefix("best.", tensors)
        self._saved_s, self._saving_s = time.monotonic(), 0.0

    @property
    def unsaved_s(self) -> float:
        return time.monotonic() - self._saved_s

    def add_epoch(self, epoch: Epoch, is_last: bool) -> None:
        """Log it, keep its weights if it is the best, and save unless that would slow training."""
        state = self.state
        state.history.append(epoch)
        state.epoch_loss_sum = state.epoch_s = 0.0
        if epoch.validation_error_deg is not None and state.best_epoch is epoch:
            self._keep_best()
        if is_last:
            self._require_finite_weights()
        elif self._saving_s <= MAX_SAVING_FRACTION * self.unsaved_s:  # GPU epochs take seconds.
            self.save()
        if self._writes:
            lines = (f"{to_json(epoch)}\n" for epoch in state.history)
            write_atomically(self._path.with_name(METRICS_NAME), "".join(lines))

    def continue_from(self, history: list[Epoch]) -> None:
        """Go on from the end of a finished run, whose weights the learner holds."""
        self.state = TrainState(history[-1].step, history=history, first_epoch=len(history))
        if history[-1].validation_error_deg is not None:
            self._keep_best()

    def _keep_best(self) -> None:
        weights = self._learner.ema_weights.items()
        self.best_weights = {name: t.detach().to("cpu", copy=True) for name, t in weights}

    def save(self) -> None:
        started_s = time.monotonic()
        self._require_finite_weights()
        if self._writes:
            tensors = self._learner.state_dict() | add_prefix("best.", self.best_weights)
            save_tensors(self._path, tensors, asdict(self.state))
        self._saved_s = time.monotonic()
        self._saving_s = self._saved_s - started_s

    def require_finite(self, what: str, value: float) -> float:
        if not math.isfinite(value):
            kept = "The last good checkpoint is kept. " * self._path.exists()
            raise GazekitError(
                f"{self._path.parent} diverged by step {self.state.step:,}: non-finite {what}. "
                f"{kept}Train again with a lower --lr, into another folder."
            )
        return value

    def _require_finite_weights(self) -> None:
        tensors = self._learner.state_dict().values()
        sums = [tensor.detach().sum() for tensor in tensors if tensor.is_floating_point()]
        self.require_finite("weights", torch.stack(sums).sum().item())
