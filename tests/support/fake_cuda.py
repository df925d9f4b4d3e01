"""Training and evaluation steps on fake CUDA tensors, which have shapes and devices but no data.

An operation that mixes devices raises, and so does one that would make the host wait for the GPU.
"""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from gazetrain.batch import FIELDS, Faces, trial_arrays
from gazetrain.data.augment import augment, draw_changes
from gazetrain.distributed import ALONE
from gazetrain.hardware import Hardware
from gazetrain.models import MODELS
from gazetrain.models.head_pose import HeadPoseConfig
from gazetrain.models.tracing import tensors_in
from gazetrain.training.checkpoint import Learner
from gazetrain.training.objective import Objective
from gazetrain.training.trainer import micro_batches, train_step

CUDA = torch.device("cuda", 0)
SHAPES = {name: trial_arrays(1, 32, [name])[name].shape[1:] for name in FIELDS}
HEAD_OUTPUTS = {"rotation": "rotation6d", "hopenet": "hopenet"}


class HostSync(AssertionError):
    pass


class CopyableFakeMode(FakeTensorMode):
    def __deepcopy__(self, memo):
        return self  # Or the tensors of a copied module would belong to another mode.


class Watch(TorchDispatchMode):
    """Adds up the GPU's live storage, and refuses blocking copies to and from the host.

    The fake mode itself refuses `.item()`, and shapes that depend on data.
    """

    def __init__(self):
        super().__init__()
        self.is_strict, self.peak_bytes, self._bytes = False, 0, 0
        self._storages = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.is_strict and func in (
            torch.ops.aten._to_copy.default,
            torch.ops.aten.copy_.default,
        ):
            crosses = len({tensor.is_cuda for tensor in tensors_in([args, result])}) > 1
            if crosses and not (result.is_cuda and (kwargs or {}).get("non_blocking")):
                raise HostSync(func)
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if tensor.is_cuda and (reference := StorageWeakRef(storage)) not in self._storages:
                self._storages[reference] = storage.nbytes()
                self._bytes += storage.nbytes()
        if self._bytes > self.peak_bytes:
            self.peak_bytes = max(self.peak_bytes, self._live_bytes())
        return result

    def _live_bytes(self):
        self._storages = {ref: size for ref, size in self._storages.items() if not ref.expired()}
        self._bytes = sum(self._storages.values())
        return self._bytes

    def take_peak_bytes(self):
        peak_bytes, self.peak_bytes = self.peak_bytes, self._live_bytes()
        return peak_bytes


class Backward:
    """Stands in for autograd's engine, which asks the driver for streams. The nodes are torch's."""

    def __init__(self):
        self._unpacked = []
        self.hooks = saved_tensors_hooks(lambda tensor: [tensor.detach()], self._unpack)

    def _unpack(self, box):
        self._unpacked.append(box)
        return box[0]

    @torch.no_grad()
    def __call__(self, loss):
        gradients = {loss.grad_fn: {0: torch.ones_like(loss)}}
        while gradients:
            node = max(
                gradients, key=lambda node: node._sequence_nr()
            )  # The latest, as torch does.
            self._apply(node, gradients.pop(node), gradients)
            while self._unpacked:  # A node's saved tensors are freed once it has run.
                self._unpacked.pop().clear()

    def _apply(self, node, incoming, gradients):
        if hasattr(node, "variable"):
            leaf = node.variable
            leaf.grad = incoming[0] if leaf.grad is None else leaf.grad + incoming[0]
            return
        function = node if callable(node) else node.apply  # The latter for one written in Python.
        outgoing = function(*map(incoming.get, range(len(node._input_metadata))))
        outgoing = outgoing if isinstance(outgoing, tuple) else [outgoing]
        for (target, index), gradient in zip(node.next_functions, outgoing, strict=True):
            if target is not None and gradient is not None:
                wanted, sums = target._input_metadata[index], gradients.setdefault(target, {})
                gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
                sums[index] = sums[index] + gradient if index in sums else gradient


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """Without a GPU to ask, torch would choose the kernel that stores every attention map."""
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    query, key, value = (x.to(value.dtype) for x in (query, key, value))
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


@contextmanager
def fake_cuda():
    backward = Backward()
    with (
        warnings.catch_warnings(action="ignore"),  # Copying asks for a data pointer.
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.cuda.is_bf16_supported", lambda: True),
        # `Module.to` swaps fake parameters, which the fake mode's own weak references forbid.
        patch("torch.utils.swap_tensors", lambda old, new: None),
        patch("torch.Tensor.backward", lambda loss: backward(loss)),
        patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention),
        backward.hooks,
        CopyableFakeMode(),
        Watch() as watch,
    ):
        yield watch


def recipes(number):
    """Each model's name, with its config and its first (0) or last (-1) recipe."""
    gaze = {
        name: (config, list(config.recipes("mpiigaze").values())[number])
        for name, config in MODELS.items()
    }
    return gaze | {
        f"head pose, {name}": (HeadPoseConfig(output=HEAD_OUTPUTS[name]), recipe)
        for name, recipe in HeadPoseConfig().recipes("300w").items()
    }


def step_peaks_bytes(config, recipe, size_px, bfloat16=True, steps=2):
    """The peak memory of training, and then of validating, at the recipe's batch size.

    The optimizer's state exists from the second step on.
    """
    count = recipe.batch_size
    with fake_cuda() as watch:
        with CUDA:
            model = config.build(size_px)
            images = torch.empty(count, size_px, size_px, 3, dtype=torch.uint8)
            batch = Faces(images, **{k: torch.empty(count, *shape) for k, shape in SHAPES.items()})
        if model.frozen_trunk is not None and not recipe.augmentation.roll_deg:
            features = model.frozen_trunk(images[:1]).half().expand(count, 2, -1).clone()
            batch = batch.replace(trunk_features=features)
        hardware = Hardware(CUDA, bfloat16, ALONE)
        learner = Learner(hardware.place(model.train()), recipe)
        objective = Objective(model, recipe.loss, hardware)
        watch.is_strict = True
        for step in range(steps):
            draws = draw_changes(np.random.default_rng(step), count)
            changed = augment(batch, recipe.augmentation, draws)
            loss = train_step(learner, objective, changed, 1, recipe, step, range(100))
        # DistributedDataParallel fails on a parameter that gets no gradient.
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
        training_bytes = watch.take_peak_bytes()
        part = micro_batches(batch, recipe.accumulation_steps, 0)[0]
        with torch.no_grad():
            prediction = learner.ema_model.eval()(**vars(part.only(model.inputs)))
        assert (loss.device, prediction.device, prediction.dtype) == (CUDA, CUDA, torch.float32)
        return training_bytes, watch.take_peak_bytes()
