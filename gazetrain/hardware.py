"""The device that a model runs on, and the precision that pays there."""

import ctypes
import functools
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import nn

from gazedata.common.errors import GazekitError, UsageError
from gazedata.progress import note

from .config import Precision
from .cuda import gpu_problem, kernel_problem, usable_gpu_count
from .distributed import ALONE, Ranks

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
HOST_MEMORY_GIB, GPU_MEMORY_FRACTION = 2.0, 0.4
"""The default budget for decoded images."""
MIN_TORCH_FOR_MPS_TRAINING = "2.14"
"""Earlier ones mishandle channels-last maps (pytorch/pytorch#175189)."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool
    ranks: Ranks
    uncompilable: set[type] = field(default_factory=set, compare=False)
    """The models that have failed to compile here, which later folds need not try again."""

    def __str__(self) -> str:
        devices = (
            f"{self.ranks.world_size} x {self.device.type}"
            if self.ranks.world_size > 1
            else self.device
        )
        return f"{devices} in {'bfloat16' if self.bfloat16 else 'float32'}"

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def image_memory_bytes(self, gib: float | None) -> int:
        if gib is None and self.device.type == "cuda":
            return int(GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0])
        return int((HOST_MEMORY_GIB if gib is None else gib) * 2**30)

    def place(self, module: AnyModule) -> AnyModule:
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def choose_hardware(
    device: str, precision: Precision, ranks: Ranks, training: bool = True
) -> Hardware:
    """Of the devices that work, CUDA, then MPS, then the CPU; bfloat16 where that is native."""
    if device.lower() == "auto":
        chosen = _fastest_device(ranks, training)
    else:
        chosen = _named_device(device, ranks)
        if problem := _problem(chosen, training):
            raise GazekitError(f"{problem} Or use --device cpu.")
    if chosen.type == "mps" and ranks.world_size > 1:
        raise UsageError("Several ranks cannot share MPS. Use one, or --device cpu.")
    if chosen.type == "cuda":
        if chosen.index is not None:
            torch.cuda.set_device(chosen)
        torch.backends.cudnn.benchmark = True
        # By default, "float32" convolutions keep only 10 bits of each input.
        torch.backends.cudnn.allow_tf32 = precision != "float32"
    if chosen.type == "cpu" and training:
        _reuse_freed_memory()
    native = precision == "auto" and _has_native_bfloat16(chosen)
    return Hardware(chosen, native or precision == "bfloat16", ranks)


@contextmanager
def handle_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Other backends than CUDA's allocator raise a plain RuntimeError, so match its message.
        says_so = re.search("out of memory|can't allocate memory", str(error))
        if not (says_so or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise GazekitError(f"The device ran out of memory. {remedy}") from error


def _reuse_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults take a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _device_counts() -> dict[str, int]:
    """Of each type, the fastest first. Some may not work."""
    mps = int(torch.backends.mps.is_available())
    return {"cuda": torch.cuda.device_count(), "mps": mps, "cpu": 1}


def _fastest_device(ranks: Ranks, training: bool) -> torch.device:
    kind = next(kind for kind, count in _device_counts().items() if count)
    device = _named_device(kind, ranks if usable_gpu_count() else ALONE)
    problem = _problem(device, training)
    if problem is None:
        return device
    if ranks.local_rank is not None and usable_gpu_count():  # Its peers will be on their GPUs.
        raise GazekitError(f"{problem} Or leave that GPU out of CUDA_VISIBLE_DEVICES.")
    _warn_once(f"WARNING: running on the CPU, which is far slower. {problem}")
    return torch.device("cpu")


_warn_once = functools.cache(note)


def _named_device(name: str, ranks: Ranks) -> torch.device:
    counts = _device_counts()
    kind, _, index = name.lower().partition(":")
    if kind not in counts or (index and not index.isdecimal()):
        raise UsageError(f"Unknown device {name!r}. Choose auto, cpu, mps, cuda or cuda:N.")
    if kind == "cuda" and ranks.local_rank is not None:
        if index:
            raise UsageError("Each rank takes its own GPU. Pick them with CUDA_VISIBLE_DEVICES.")
        name, index = f"cuda:{ranks.local_rank}", str(ranks.local_rank)
    if int(index or 0) >= counts[kind]:
        raise GazekitError(f"PyTorch finds no device {name} here. Change --device or --devices.")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def _problem(device: torch.device, training: bool) -> str | None:
    """Why the device must not be used, and what to install."""
    if device.type == "cuda":
        return gpu_problem(device.index or 0) or kernel_problem(device)
    if device.type == "mps" and training and torch.__version__ < MIN_TORCH_FOR_MPS_TRAINING:
        return (
            f"On MPS, torch {torch.__version__} computes wrong gradients for batch norm. "
            f"Install torch {MIN_TORCH_FOR_MPS_TRAINING} or later."
        )
    return None


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
