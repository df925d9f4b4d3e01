"""Batches in any order, straight from the shards: a true global shuffle needs no buffer."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gazedata.common.workers import available_cores

from ..models.base import Faces
from .corpus import Corpus, Positions

MAX_DEFAULT_THREADS = 8
# On a CPU, a batch whose maps stay in the cache is the fastest.
INFERENCE_BATCH_PIXELS = {"cpu": 8 * 224**2, "mps": 64 * 224**2, "cuda": 128 * 224**2}


class Batch(NamedTuple):
    images: Tensor
    """(B, size, size, 3) uint8 RGB."""
    eye_centers_px: Tensor
    labels: Tensor
    """Gaze vectors (B, 3), or head rotations (B, 3, 3)."""
    head_features: Tensor | None = None
    """(B, views, F): of each image and then, if it may be mirrored, of its mirror image."""

    @property
    def faces(self) -> Faces:
        features = None if self.head_features is None else self.head_features[:, 0]
        return Faces(self.images, self.eye_centers_px, features)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        features = None if self.head_features is None else change(self.head_features)
        return Batch(
            change(self.images), change(self.eye_centers_px), change(self.labels), features
        )


def epoch_batches(positions: Positions, batch_size: int, seed: int, epoch: int) -> list[Positions]:
    """Every sample once, in an order that depends on the seed and the epoch alone."""
    batches = in_batches(np.random.default_rng([seed, epoch]).permutation(positions), batch_size)
    if len(batches) > 1 and len(batches[-1]) <= batch_size // 2:
        # A handful of samples would upset batch norm, so the last two batches share evenly.
        tail = np.concatenate(batches[-2:])
        batches[-2:] = np.array_split(tail, 2 if len(tail) > 3 else 1)
    return batches


def in_batches(positions: Positions, batch_size: int) -> list[Positions]:
    return [positions[start : start + batch_size] for start in range(0, len(positions), batch_size)]


class Reader:
    """Decodes ahead in threads. If all samples fit in `memory_bytes`, each is decoded only once."""

    def __init__(
        self,
        corpus: Corpus,
        label: str | None,
        device: torch.device,
        *,
        head_features: Callable[[Positions], np.ndarray] | None = None,
        threads: int | None = None,
        memory_bytes: int = 0,
        max_scan_batch: int | None = None,
    ) -> None:
        self._corpus, self._label, self.device = corpus, label, device
        self._head_features, self._memory_bytes = head_features, memory_bytes
        self._threads = threads or min(available_cores(), MAX_DEFAULT_THREADS)
        self._max_scan_batch = max_scan_batch
        self._kept: Batch | None = None
        self._is_kept = np.zeros(len(corpus), bool)

    def read(self, batches: Iterable[Positions]) -> Iterator[Batch]:
        """The batches, in order and on the device."""
        with ThreadPoolExecutor(self._threads) as pool:
            started = ((positions, self._start(pool, positions)) for positions in batches)
            ahead = deque(itertools.islice(started, self._threads + 1))
            while ahead:
                positions, decoding = ahead.popleft()
                ahead.extend(itertools.islice(started, 1))
                if decoding is None:
                    yield self._recall(positions)
                else:
                    yield self._keep(positions, decoding.result().map(self._send))

    def scan(self, positions: Positions) -> Iterator[Batch]:
        """The samples in order, in batches of a size that suits inference on the device.

        With the training batch as `max_scan_batch`, validation needs less memory than training.
        """
        size = INFERENCE_BATCH_PIXELS[self.device.type] // self._corpus.framing.size_px**2
        return self.read(in_batches(positions, max(min(size, self._max_scan_batch or size), 1)))

    def _start(self, pool: Executor, positions: Positions) -> Future[Batch] | None:
        """Begin to decode the samples, unless they are all kept."""
        return None if self._is_kept[positions].all() else pool.submit(self._decode, positions)

    def _decode(self, positions: Positions) -> Batch:
        examples = [self._corpus.example(position) for position in positions.tolist()]
        labels = [getattr(example, self._label) if self._label else 0 for example in examples]
        eyes_px = [example.eye_centers_px for example in examples]
        batch = Batch(
            torch.from_numpy(np.stack([example.image for example in examples])),
            torch.from_numpy(np.array(eyes_px, np.float32)),
            torch.from_numpy(np.array(labels, np.float32)),
            torch.from_numpy(self._head_features(positions)) if self._head_features else None,
        )
        return batch.map(Tensor.pin_memory) if self.device.type == "cuda" else batch

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _keep(self, positions: Positions, batch: Batch) -> Batch:
        count = len(self._corpus)
        if self._kept is None:
            if count * sum(t[0].nbytes for t in batch if t is not None) > self._memory_bytes:
                return batch
            self._kept = batch.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
        index = self._send(torch.from_numpy(positions))
        for store, tensor in zip(self._kept, batch, strict=True):
            if store is not None and tensor is not None:
                store[index] = tensor
        self._is_kept[positions] = True
        return batch

    def _recall(self, positions: Positions) -> Batch:
        assert self._kept is not None
        index = self._send(torch.from_numpy(positions))
        return self._kept.map(lambda store: store.index_select(0, index))
