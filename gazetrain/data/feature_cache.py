"""The frozen head trunk's features, computed once and kept on the disk for every later run.

There is a file for each shard. Its name is a hash of the trunk's weights and operations, the
shard's bytes and the framing, so stale features cannot be found. It ends in its own checksum.
"""

import copy
import hashlib
import os
from collections.abc import Callable
from functools import cached_property
from typing import BinaryIO

import numpy as np
import torch
from torch import nn

from gazedata.common.cache import Hold, open_cache
from gazedata.common.errors import GazekitError
from gazedata.common.files import write_atomically
from gazedata.common.serialization import digest
from gazedata.progress import note, progress

from ..batch import trial_arrays
from ..hardware import Hardware
from ..models import folded
from ..models.tracing import computation_digest
from .dataset import GazeDataset, Indices
from .loader import BatchLoader

MAX_SAMPLE_BYTES = 2 * 2048 * 2
"""Two views of ResNet50's features."""
CHECKSUM_BYTES = hashlib.sha256().digest_size


class FeatureCache:
    """From indices to float16 (B, views, F): of each image, then of its mirror image."""

    def __init__(
        self, trunk: nn.Module, dataset: GazeDataset, hardware: Hardware, mirror: bool
    ) -> None:
        self._trunk, self._dataset, self._hardware = trunk, dataset, hardware
        self._views = 2 if mirror else 1
        self._starts = dataset.shard_starts
        images = torch.from_numpy(trial_arrays(1, dataset.framing.size_px)["images"])
        computation = computation_digest(copy.deepcopy(trunk).cpu().eval(), images)
        common = (computation, dataset.framing, self._views, hardware.bfloat16)
        self._cache = open_cache("head-features")
        self._paths = [
            self._cache.folder / digest((common, part.manifest.settings.framing, shard.sha256))
            for part in dataset.datasets
            for shard in part.shards
        ]
        self._row_bytes: dict[int, int] = {}
        self._holds: dict[int, Hold] = {}

    def prepare(self, indices: Indices) -> None:
        """Compute what the cache lacks for these samples, and keep it all from being evicted."""
        needed = np.unique(self._dataset.shard_of(indices)).tolist()
        self._holds |= {number: self._cache.hold(self._paths[number]) for number in needed}
        ranks = self._hardware.ranks
        self._fill(needed[ranks.rank :: ranks.world_size])
        ranks.barrier()
        # If each node has its own cache, its ranks fill the gaps from different places.
        first = len(needed) * ranks.rank // ranks.world_size
        self._fill(needed[first:] + needed[:first])
        vars(self).pop("_fast_trunk", None)

    def _fill(self, numbers: list[int]) -> None:
        missing = [n for n in numbers if n not in self._row_bytes and not self._adopt(n)]
        if not missing:
            return
        total = sum(len(self._indices(number)) for number in missing)
        note(f"Computing the head features of {total:,} faces, once, into {self._cache.folder}")
        with progress("Head features", total, "faces") as meter:
            for number in missing:
                if self._adopt(number):  # Another process has got there first.
                    meter.advance(len(self._indices(number)))
                else:
                    self._store(number, meter.advance)

    def __call__(self, indices: Indices) -> np.ndarray:
        numbers, rows = self._dataset.shard_of(indices), {}
        for number in np.unique(numbers).tolist():
            with self._open(number) as file:
                for index in indices[numbers == number].tolist():
                    file.seek((index - self._starts[number]) * self._row_bytes[number])
                    rows[index] = np.frombuffer(file.read(self._row_bytes[number]), np.float16)
        return np.stack([rows[i] for i in indices.tolist()]).reshape(len(indices), self._views, -1)

    def _open(self, number: int) -> BinaryIO:
        """A shard's file, which is computed if it is missing or has been evicted."""
        while True:
            if number not in self._row_bytes and not self._adopt(number):
                self._store(number, lambda count: None)
            try:
                if number not in self._holds:
                    os.utime(self._paths[number])  # The least recently used go first.
                return self._paths[number].open("rb", buffering=0)
            except FileNotFoundError:
                self._row_bytes.pop(number, None)

    def _store(self, number: int, advance: Callable[[int], None]) -> None:
        content = self._compute(self._indices(number), advance).tobytes()
        self._cache.make_room(self._cache.hold(self._paths[number], len(content)))
        write_atomically(self._paths[number], content + hashlib.sha256(content).digest())
        self._adopt(number)

    @cached_property
    def _fast_trunk(self) -> nn.Module:
        return self._hardware.place(folded(self._trunk, self._dataset.framing.size_px))

    def _indices(self, number: int) -> Indices:
        return np.arange(self._starts[number], self._starts[number + 1])

    def _adopt(self, number: int) -> bool:
        """Use a shard's file if it is there and whole."""
        path = self._paths[number]
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return False
        if hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() != content[-CHECKSUM_BYTES:]:
            note(f"The cached features {path} are damaged, and will be computed again.")
            path.unlink(missing_ok=True)
            return False
        self._row_bytes[number] = (len(content) - CHECKSUM_BYTES) // len(self._indices(number))
        return True

    def _compute(self, indices: Indices, advance: Callable[[int], None]) -> np.ndarray:
        trunk, blocks = self._fast_trunk, []
        for batch in BatchLoader(self._dataset, self._hardware.device).scan(indices):
            views = [batch.images, batch.images.flip(2)] if self._views == 2 else [batch.images]
            with torch.inference_mode(), self._hardware.autocast():
                features = [trunk(view) for view in views]
            blocks.append(torch.stack(features, dim=1).half())
            advance(len(batch.images))
        result = torch.cat(blocks).cpu().numpy()
        if not np.isfinite(result).all():
            raise GazekitError("The head trunk gives non-finite features. Use another --head.")
        return result
