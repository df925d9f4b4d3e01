"""The frozen head trunk's features, computed once and kept on the disk for every later run.

There is a file for each shard. Its name is a hash of the trunk's weights and operations, the
shard's bytes and the framing, so stale features cannot be found. It ends in its own checksum.
"""

import copy
import hashlib

import numpy as np
import torch
from torch import nn

from gazedata.common.errors import GazekitError
from gazedata.common.files import cache_folder, write_atomically
from gazedata.common.serialization import digest
from gazedata.progress import Meter, note, progress

from ..batch import trial_arrays
from ..hardware import Hardware
from ..models import folded
from ..models.tracing import computation_digest
from .dataset import GazeDataset, Indices
from .loader import BatchLoader

CHECKSUM_BYTES = hashlib.sha256().digest_size


class FeatureCache:
    """From indices to float16 (B, views, F): of each image, then of its mirror image."""

    def __init__(
        self, trunk: nn.Module, dataset: GazeDataset, hardware: Hardware, mirror: bool
    ) -> None:
        self._trunk, self._dataset, self._hardware = trunk, dataset, hardware
        self._views = 2 if mirror else 1
        shards = [shard for part in dataset.datasets for shard in part.shards]
        self._starts = np.cumsum([0, *(len(shard.rows) for shard in shards)])
        images = torch.from_numpy(trial_arrays(1, dataset.framing.size_px)["images"])
        computation = computation_digest(copy.deepcopy(trunk).cpu().eval(), images)
        common = (computation, dataset.framing, self._views, hardware.bfloat16)
        folder = cache_folder() / "head-features"
        self._paths = [
            folder / digest((common, part.manifest.settings.framing, shard.sha256))
            for part in dataset.datasets
            for shard in part.shards
        ]
        self._row_bytes: dict[int, int] = {}

    def prepare(self, indices: Indices) -> None:
        """Compute what the cache lacks for these samples."""
        needed = np.unique(self._shard_of(indices)).tolist()
        ranks = self._hardware.ranks
        self._fill(needed[ranks.rank :: ranks.world_size])
        ranks.barrier()
        # If each node has its own cache, its ranks fill the gaps from different places.
        first = len(needed) * ranks.rank // ranks.world_size
        self._fill(needed[first:] + needed[:first])

    def _fill(self, numbers: list[int]) -> None:
        missing = [n for n in numbers if n not in self._row_bytes and not self._adopt(n)]
        if not missing:
            return
        total = sum(len(self._indices(number)) for number in missing)
        note(f"Computing the head features of {total:,} faces, once, into {self._paths[0].parent}")
        try:
            self._paths[0].parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise GazekitError(
                f"Cannot make {error.filename}: {error.strerror}. Set GAZEKIT_CACHE to a folder "
                "that you can write to."
            ) from None
        trunk = self._hardware.place(folded(self._trunk, self._dataset.framing.size_px))
        with progress("Head features", total, "faces") as meter:
            for number in missing:
                if self._adopt(number):  # Another process has got there first.
                    meter.advance(len(self._indices(number)))
                    continue
                content = self._compute(trunk, self._indices(number), meter).tobytes()
                write_atomically(self._paths[number], content + hashlib.sha256(content).digest())
                self._adopt(number)

    def __call__(self, indices: Indices) -> np.ndarray:
        rows = []
        for index, number in zip(indices, self._shard_of(indices).tolist(), strict=True):
            with self._paths[number].open("rb", buffering=0) as file:
                file.seek((index - self._starts[number]) * self._row_bytes[number])
                rows.append(np.frombuffer(file.read(self._row_bytes[number]), np.float16))
        return np.stack(rows).reshape(len(indices), self._views, -1)

    def _shard_of(self, indices: Indices) -> Indices:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _indices(self, number: int) -> Indices:
        return np.arange(self._starts[number], self._starts[number + 1])

    def _adopt(self, number: int) -> bool:
        """Use a shard's file if it is there and whole."""
        path = self._paths[number]
        if not path.exists():
            return False
        content = path.read_bytes()
        if hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() != content[-CHECKSUM_BYTES:]:
            note(f"The cached features {path} are damaged, and will be computed again.")
            path.unlink(missing_ok=True)
            return False
        self._row_bytes[number] = (len(content) - CHECKSUM_BYTES) // len(self._indices(number))
        return True

    @torch.inference_mode()
    def _compute(self, trunk: nn.Module, indices: Indices, meter: Meter) -> np.ndarray:
        blocks = []
        for batch in BatchLoader(self._dataset, self._hardware.device).scan(indices):
            views = [batch.images, batch.images.flip(2)] if self._views == 2 else [batch.images]
            with self._hardware.autocast():
                features = [trunk(view) for view in views]
            blocks.append(torch.stack(features, dim=1).half())
            meter.advance(len(batch.images))
        result = torch.cat(blocks).cpu().numpy()
        if not np.isfinite(result).all():
            raise GazekitError("The head trunk gives non-finite features. Use another --head.")
        return result
