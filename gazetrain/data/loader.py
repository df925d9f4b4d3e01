"""Batches in any order, straight from the shards: a true global shuffle needs no buffer."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gazedata.common.workers import available_cores

from ..batch import MEASURED, Faces, read_fields, stored_fields
from .dataset import GazeDataset, Indices

if TYPE_CHECKING:
    from .feature_cache import FeatureCache

MAX_DEFAULT_THREADS = 8
# On a CPU, a batch whose maps stay in the cache is the fastest.
INFERENCE_BATCH_PIXELS = {"cpu": 8 * 224**2, "mps": 64 * 224**2, "cuda": 128 * 224**2}


def epoch_batches(indices: Indices, batch_size: int, seed: int, epoch: int) -> list[Indices]:
    """Every sample once, in an order that depends on the seed and the epoch alone."""
    batches = in_batches(np.random.default_rng([seed, epoch]).permutation(indices), batch_size)
    if len(batches) > 1 and len(batches[-1]) <= batch_size // 2:
        # A handful of samples would upset batch norm, so the last two batches are made even.
        tail = np.concatenate(batches[-2:])
        batches[-2:] = np.array_split(tail, 2 if len(tail) > 3 else 1)
    return batches


def in_batches(indices: Indices, batch_size: int) -> list[Indices]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


class BatchLoader:
    """Decodes ahead in threads. If all samples fit in `memory_bytes`, each is decoded only once."""

    def __init__(
        self,
        dataset: GazeDataset,
        device: torch.device,
        fields: Sequence[str] = (),
        *,
        whole: bool = False,
        features: "FeatureCache | None" = None,
        threads: int | None = None,
        memory_bytes: int = 0,
        max_scan_batch: int | None = None,
    ) -> None:
        """Every face must have the `fields`. A `whole` batch has all that a loss may read."""
        self._dataset, self.device, self._fields = dataset, device, fields
        self._whole, self._features = whole, features
        self._memory_bytes = memory_bytes
        self._threads = threads or min(available_cores(), MAX_DEFAULT_THREADS)
        self._max_scan_batch = max_scan_batch
        self._kept: Faces | None = None
        self._is_kept = np.zeros(len(dataset), bool)

    def prepare(self, indices: Indices) -> None:
        """Check these samples for the fields, and compute the features that the cache lacks."""
        self._dataset.require(self._fields, indices)
        if self._features:
            self._features.prepare(indices)

    def read(self, batches: Iterable[Indices]) -> Iterator[Faces]:
        """The batches, in order and on the device."""
        with ThreadPoolExecutor(self._threads) as pool:
            started = ((indices, self._start(pool, indices)) for indices in batches)
            ahead = deque(itertools.islice(started, self._threads + 1))
            while ahead:
                indices, decoding = ahead.popleft()
                ahead.extend(itertools.islice(started, 1))
                if decoding is None:
                    yield self._recall(indices)
                else:
                    yield self._keep(indices, decoding.result().map(self._send))

    def scan(self, indices: Indices) -> Iterator[Faces]:
        """The samples in order, in batches of a size that suits inference on the device.

        With the training batch as `max_scan_batch`, validation needs less memory than training.
        """
        size = INFERENCE_BATCH_PIXELS[self.device.type] // self._dataset.framing.size_px**2
        return self.read(in_batches(indices, max(min(size, self._max_scan_batch or size), 1)))

    def _start(self, pool: Executor, indices: Indices) -> Future[Faces] | None:
        """Begin to decode the samples, unless they are all kept."""
        return None if self._is_kept[indices].all() else pool.submit(self._decode, indices)

    def _decode(self, indices: Indices) -> Faces:
        dataset = self._dataset
        example = dataset.measured_example if MEASURED in self._fields else dataset.example
        images, labels = zip(*map(example, indices.tolist()), strict=True)
        arrays = read_fields(labels, self._fields, stored_fields() if self._whole else ())
        arrays |= self._dataset.identities(indices) if self._whole else {}
        arrays |= {"trunk_features": self._features(indices)} if self._features else {}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        batch = Faces(torch.from_numpy(np.stack(images)), **tensors)
        return batch.map(Tensor.pin_memory) if self.device.type == "cuda" else batch

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _keep(self, indices: Indices, batch: Faces) -> Faces:
        count = len(self._dataset)
        if self._kept is None:
            if count * sum(t[0].nbytes for t in vars(batch).values()) > self._memory_bytes:
                return batch
            self._kept = batch.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
        index = self._send(torch.from_numpy(indices))
        for name, store in vars(self._kept).items():
            store[index] = getattr(batch, name)
        self._is_kept[indices] = True
        return batch

    def _recall(self, indices: Indices) -> Faces:
        assert self._kept is not None
        index = self._send(torch.from_numpy(indices))
        return self._kept.map(lambda store: store.index_select(0, index))
