"""What a module really computes, seen by running it on trial faces."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only

from gazedata.common.serialization import digest

from .weights import checksum


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    result: Any


class Trace(TorchFunctionMode):
    """Records each call of a torch function. It keeps their tensors, so that ids stay unique."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):  # Mere metadata.
            self.calls.append(Call(func, (args, kwargs or {}), result))
        return result


@torch.no_grad()
def computation_digest(module: nn.Module, images: Tensor) -> str:
    """A hash of each operation that `module` applies to `images`, with its options and constants.

    Unlike a hash of the outputs, it does not depend on how a machine rounds.
    """
    with Trace() as trace:
        output = module(images)
    weights = module.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in weights.items()} | {id(images): "images"}
    numbers = itertools.count()

    def name_of(tensor: Tensor) -> str:
        return names.get(id(tensor)) or checksum({"constant": tensor})

    steps = []
    for function, arguments, result in trace.calls:
        function_name = resolve_name(function) or function.__name__
        steps.append(f"{function_name}{tree_map_only(Tensor, name_of, arguments)}")
        names |= {id(tensor): f"%{next(numbers)}" for tensor in tensors_in(result)}
    return digest([checksum(weights), steps, list(map(name_of, tensors_in(output)))])
