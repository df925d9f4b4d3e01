"""Whether this build of torch can use a GPU. `torch.cuda.device_count` also counts the others."""

import re
import warnings

import torch

_OLDER_BUILD = "Install torch's cu126 build (CUDA 12.6: see Get Started on PyTorch's site)"


def usable_gpu_count() -> int:
    """How many GPUs work, counted from the first as ranks take them. No GPU memory is used."""
    count = torch.cuda.device_count()
    return next((index for index in range(count) if gpu_problem(index)), count)


def gpu_problem(index: int) -> str | None:
    """Why the driver or the GPU's architecture does not suit this build, and what to install."""
    build = f"torch {torch.__version__}"
    try:
        with warnings.catch_warnings(action="ignore"):  # They say the same, less clearly.
            torch.cuda.is_available()  # Its one warning would otherwise come in mid-training.
            capability = torch.cuda.get_device_capability(index)
            name, architectures = torch.cuda.get_device_name(index), torch.cuda.get_arch_list()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return (
            f"{build} cannot start CUDA ({_one_line(error)}). "
            f"{_OLDER_BUILD} if the driver is older than 580, or update the driver."
        )
    # Such as sm_86 and compute_120. AMD's have other names, and are left to `kernel_problem`.
    matches = (re.match(r"(sm|compute)_(\d+)(\d)", text) for text in architectures)
    built = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    # A binary runs on later GPUs of its own generation, and PTX ("compute") on any later GPU.
    earlier = [(kind, version) for kind, version in built if version <= capability]
    if not built or any(k == "compute" or version[0] == capability[0] for k, version in earlier):
        return None
    remedy = "Install a build of torch for a later CUDA" if earlier else _OLDER_BUILD
    return f"{build} has no kernels for the {name} (sm_{capability[0]}{capability[1]}). {remedy}."


def kernel_problem(device: torch.device) -> str | None:
    """Why a GPU that suits this build still runs nothing: it may be broken, full or reserved."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return f"The GPU {device} fails ({_one_line(error)}). Check it with nvidia-smi."
    return None


def _one_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
