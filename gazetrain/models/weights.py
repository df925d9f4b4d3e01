"""Tensors in safetensors files that carry their own checksum. Nothing is ever pickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically

Weights = dict[str, Tensor]


def checksum(tensors: Mapping[str, Tensor], facts: str = "") -> str:
    """A hash of the names, types, shapes and values, whatever the device and memory layout."""
    sha256 = hashlib.sha256(facts.encode())
    for name, tensor in sorted(tensors.items()):
        sha256.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        sha256.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], facts: object = None) -> str:
    """Write the tensors with any JSON `facts`, and return the checksum."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(facts)
    total = checksum(plain, text)
    # One key, because safetensors writes several in a random order.
    write_atomically(path, safetensors.torch.save(plain, {"gazekit": f"{total} {text}"}))
    return total


def load_tensors(path: Path, remedy: str, expected: str | None = None) -> tuple[Weights, Any]:
    """The tensors and facts of a file that is whole, and has the `expected` checksum if given."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            total, _, text = (file.metadata() or {}).get("gazekit", "").partition(" ")
            # Copies, because Windows cannot replace or delete a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise GazekitError(f"{path} is missing or damaged: {error}. {remedy}") from None
    if checksum(tensors, text) != (expected or total):
        raise GazekitError(f"{path} is damaged: it does not match its checksum. {remedy}")
    return tensors, json.loads(text)


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    """The tensors whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): tensor for k, tensor in tensors.items() if k.startswith(prefix)}


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    return {prefix + name: tensor for name, tensor in tensors.items()}
