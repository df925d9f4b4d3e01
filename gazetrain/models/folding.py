"""Batch norm folded into the layer before it, for inference."""

import copy
from collections import Counter
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..batch import Faces, trial_arrays
from .base import Model
from .tracing import Trace, tensors_in

AnyModule = TypeVar("AnyModule", bound=nn.Module)

MAX_RELATIVE_DIFFERENCE = 1e-4
"""For a unit vector, 0.006 degrees."""
# The exact class of a layer and of its batch norm, and the dimensions of what passes between them.
_FOLDABLE = {(nn.Conv2d, nn.BatchNorm2d, 4), (nn.Linear, nn.BatchNorm1d, 2)}


def folded(module: AnyModule, size_px: int = 224) -> AnyModule:
    """A copy of a model or trunk for inference only, with the outputs of `module.eval()`.

    It is run on a trial face of that size. A batch norm is folded only if it is seen to be the
    sole user of a layer's output, and the copy stays plain unless folding kept its outputs.
    """
    has_norms = any(isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d) for part in module.modules())
    if has_norms and getattr(module, "foldable", True):
        with suppress(Exception):  # A user's model may refuse the trial in any way.
            device = tensors_in(module.state_dict())[0].device
            candidate = _inference_copy(module).cpu()  # A GPU may round by more than the limit.
            _fold_and_check(candidate, size_px)
            return candidate.to(device)
    return _inference_copy(module)


def _inference_copy(module: AnyModule) -> AnyModule:
    result = copy.deepcopy(module)
    result.eval().requires_grad_(False)
    return result


@torch.no_grad()
def _fold_and_check(module: nn.Module, size_px: int) -> None:
    arrays = trial_arrays(1, size_px, getattr(module, "inputs", ()))
    faces = Faces(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    def run() -> object:
        return module.outputs(faces) if isinstance(module, Model) else module(faces.images)

    with Trace() as trace:
        expected = run()
    pairs = _foldable_pairs(module, trace, tensors_in(expected))
    for norm, layer in pairs.items():
        weight, bias = layer.weight, layer.bias
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        layer.weight, layer.bias = fuse_conv_bn_weights(weight, bias, *statistics)
    for name, part in list(module.named_modules(remove_duplicate=False)):
        if part in pairs:
            module.set_submodule(name, nn.Identity().eval())
    for actual, plain in zip(tensors_in(run()), tensors_in(expected), strict=True):
        limit = MAX_RELATIVE_DIFFERENCE * float(plain.abs().max())
        if not (actual.shape == plain.shape and (actual - plain).abs().max() <= limit):
            raise ValueError("folding changed the outputs")


def _foldable_pairs(module: nn.Module, trace: Trace, outputs: list[Tensor]) -> dict[Any, Any]:
    """Each batch norm with its layer, where nothing else uses their tensors or comes between."""
    used = [*outputs, *(tensor for call in trace.calls for tensor in tensors_in(call.arguments))]
    uses = Counter(map(id, used))
    owners = {id(t): part for part in module.modules() if _is_stock(part) for t in _tensors(part)}
    layers, pairs = {}, {}
    for function, (arguments, options), result in trace.calls:
        if function in (F.conv2d, F.linear) and len(arguments) > 1:
            layers[id(result)] = owners.get(id(arguments[1]))
        elif function is F.batch_norm and not options["training"]:
            between, norm = arguments[0], owners.get(id(arguments[1]))
            layer = layers.get(id(between))
            if layer and norm and (type(layer), type(norm), between.ndim) in _FOLDABLE:
                tensors = [between, *_tensors(layer), *_tensors(norm)]
                if all(uses[id(tensor)] <= 1 for tensor in tensors):
                    pairs[norm] = layer
    return pairs


def _tensors(part: nn.Module) -> list[Tensor]:
    return [*part.parameters(recurse=False), *part.buffers(recurse=False)]


def _is_stock(part: nn.Module) -> bool:
    """Whether it does just what its class does."""
    return not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
