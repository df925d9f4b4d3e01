"""Batches in any order, straight from the shards: a shuffle needs no buffer."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gazedata.common.workers import map_ahead, thread_count
from gazedata.shards.index import Mask
from gazedata.shards.sample import Sample

from ..batch import MEASURED, Faces, read_fields, stored_fields
from .dataset import GazeDataset, Indices
from .shuffle import in_batches

if TYPE_CHECKING:
    from .feature_cache import FeatureCache

_Fetched = tuple[Indices, Sequence[Sample | None], np.ndarray | None]
"""A batch's indices, its samples if they have been read, and any cached features."""

# On a CPU, a batch whose maps stay in the cache is the fastest.
INFERENCE_BATCH_PIXELS = {"cpu": 8 * 224**2, "mps": 64 * 224**2, "cuda": 128 * 224**2}


class BatchLoader:
    """Decodes ahead in threads. As many samples as fit in `memory_bytes` are decoded only once."""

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
        self.dataset, self.device, self._fields = dataset, device, fields
        self._whole, self.features = whole, features
        self._memory_bytes = memory_bytes
        self._threads = threads or thread_count()
        self._max_scan_batch = max_scan_batch
        self._kept: Faces | None = None
        self._slots = np.full(len(dataset), -1)
        """Each sample's row in `_kept`."""
        self._kept_count = self._capacity = 0

    def prepare(self, indices: Indices) -> None:
        """Check these samples for the fields, and compute the features that the cache lacks."""
        self.dataset.require(self._fields, indices)
        if self.features and not self.dataset.is_remote:  # Or it computes them as shards arrive.
            self.features.prepare(indices)

    def preload(self, indices: Indices) -> None:
        """Decode now what fits in memory. A rank would take many epochs to come across it all."""
        for _ in self.scan(indices[self._slots[indices] < 0]):
            if self._kept_count == self._capacity:
                break

    def read(self, batches: Iterable[Indices]) -> Generator[Faces, None, None]:
        """The batches, in order and on the device."""
        batches = list(batches)
        masks = [self._slots[indices] < 0 for indices in batches]
        missing = [indices[mask] for indices, mask in zip(batches, masks, strict=True)]
        with ThreadPoolExecutor(self._threads) as pool, closing(self._fetch(missing)) as fetched:
            decoded = map_ahead(pool, self._decode, fetched, self._threads + 1)
            for indices, mask, new in zip(batches, masks, decoded, strict=True):
                yield self._assemble(indices, mask, new.map(self._send) if new else None)

    def scan(self, indices: Indices) -> Iterator[Faces]:
        """The samples in order, in batches of a size that suits inference on the device.

        With the training batch as `max_scan_batch`, validation needs less memory than training.
        """
        size = INFERENCE_BATCH_PIXELS[self.device.type] // self.dataset.framing.size_px**2
        return self.read(in_batches(indices, max(min(size, self._max_scan_batch or size), 1)))

    def _fetch(self, batches: list[Indices]) -> Generator[_Fetched, None, None]:
        """Remote samples are read here, in order, so that a shard can go after its last one."""
        is_remote = self.dataset.is_remote and bool(batches)
        order = np.concatenate(batches) if is_remote else np.zeros(0, np.int64)
        with closing(self.dataset.samples(order)) as samples:
            for indices in batches:
                features = self.features(indices) if self.features and len(indices) else None
                own = itertools.islice(samples, len(indices))
                yield indices, list(own) or [None] * len(indices), features

    def _decode(self, fetched: _Fetched) -> Faces | None:
        (indices, samples, features), dataset = fetched, self.dataset
        if not len(indices):
            return None
        example = dataset.measured_example if MEASURED in self._fields else dataset.example
        images, labels = zip(*map(example, indices.tolist(), samples), strict=True)
        arrays = read_fields(labels, self._fields, stored_fields() if self._whole else ())
        arrays |= self.dataset.identities(indices) if self._whole else {}
        arrays |= {} if features is None else {"trunk_features": features}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        batch = Faces(torch.from_numpy(np.stack(images)), **tensors)
        return batch.map(Tensor.pin_memory) if self.device.type == "cuda" else batch

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _assemble(self, indices: Indices, is_new: Mask, new: Faces | None) -> Faces:
        """From the samples that were just decoded, and those in memory."""
        if new:
            self._keep(indices[is_new], new)
            if is_new.all():
                return new
        assert self._kept is not None
        slots = self._send(torch.from_numpy(self._slots[indices].clip(min=0)))
        batch = self._kept.map(lambda store: store.index_select(0, slots))
        if new:
            rows = self._send(torch.from_numpy(np.flatnonzero(is_new)))
            for name, tensor in vars(batch).items():
                tensor.index_copy_(0, rows, getattr(new, name))
        return batch

    def _keep(self, indices: Indices, batch: Faces) -> None:
        if self._kept is None:
            sample_bytes = sum(tensor[0].nbytes for tensor in vars(batch).values())
            self._capacity = min(self._memory_bytes // sample_bytes, len(self.dataset))
            self._kept = batch.map(lambda t: t.new_empty(self._capacity, *t.shape[1:]))
        start = self._kept_count
        count = min(len(indices), self._capacity - start)
        for name, store in vars(self._kept).items() if count else ():
            store[start : start + count] = getattr(batch, name)[:count]
        self._slots[indices[:count]], self._kept_count = start + np.arange(count), start + count
