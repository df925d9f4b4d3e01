"""Batches for a user's own training loop, streamed from local or remote shards by webdataset."""

import io
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import webdataset
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from webdataset.tariterators import group_by_keys, tar_file_expander

from gazedata.common.errors import UsageError
from gazedata.common.workers import map_ahead
from gazedata.shards.remote import shard_cache
from gazedata.shards.sample import Sample

from .dataset import GazeDataset, Indices, choose_samples
from .shuffle import in_batches

SHUFFLE_SAMPLES, MIXED_PIECES, MAX_DOWNLOADS = 8000, 16, 4


def stream(
    shards: str | Path,
    *,
    batch_size: int,
    split: str | None = None,
    subjects: str | Iterable[str] | None = None,
    exclude_subjects: str | Iterable[str] = (),
    workers: int = 0,
    seed: int = 0,
) -> "Stream":
    """A loader of shuffled batches from a shard folder or URL. Each pass over it is an epoch.

    Samples are chosen, and named in a batch, as in `open_dataset`. Under `torch.distributed`, the
    ranks together see each sample once, in equally many batches of `batch_size` each.
    """
    if batch_size < 1 or workers < 0 or seed < 0:
        raise UsageError("batch_size must be at least 1, and workers and seed at least 0.")
    dataset, indices = choose_samples(shards, split, subjects, exclude_subjects)
    ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return Stream(dataset, indices, batch_size, workers, seed, *ranks)


class Stream:
    def __init__(
        self,
        dataset: GazeDataset,
        indices: Indices,
        batch_size: int,
        workers: int,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        self.dataset, self._indices, self._seed, self._epoch = dataset, indices, seed, 0
        self._workers, self._rank = workers, rank
        totals = np.array([len(b) for b in in_batches(indices, batch_size * world_size)])
        if len(totals) > 1 and totals[-1] < world_size:  # No rank may be left without a batch.
            totals = np.append(totals[:-2], totals[-2:].sum())
        if totals.min() < world_size:
            raise UsageError(
                f"{totals.min()} samples are too few for a step of {world_size} ranks."
            )
        self._batch_sizes = np.diff(np.outer(range(world_size + 1), totals) // world_size, axis=0)
        """(ranks, steps)."""

    def __len__(self) -> int:
        return self._batch_sizes.shape[1]

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass, from 0. Only a resumed loop needs to call this."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        random, workers = np.random.default_rng([self._seed, self._epoch]), max(self._workers, 1)
        self._epoch += 1
        # A DataLoader takes its batches from the workers in turn.
        sizes = [own[worker::workers] for own in self._batch_sizes for worker in range(workers)]
        order = _mixed_order(self.dataset, self._indices, len(sizes), random)
        orders = np.split(order, np.cumsum([each.sum() for each in sizes]))
        shares = list(zip(orders, sizes, random.integers(2**62, size=len(sizes)), strict=False))
        epoch = _Epoch(self.dataset, shares[self._rank * workers :][:workers])
        pins = torch.cuda.is_available()
        return iter(DataLoader(epoch, None, num_workers=self._workers, pin_memory=pins))


def _mixed_order(
    dataset: GazeDataset, indices: Indices, readers: int, random: np.random.Generator
) -> Indices:
    """In pieces of shards, with each subject's pieces spread evenly from start to end."""
    pieces = _by_shard(dataset, indices)
    if readers > 1:  # Even a reader with few samples must get those of many people.
        longest = math.ceil(len(indices) / readers / MIXED_PIECES)
        pieces = [part for p in pieces for part in np.array_split(p, math.ceil(len(p) / longest))]
    pieces = [pieces[number] for number in random.permutation(len(pieces))]
    subjects = dataset.identities(np.array([piece[0] for piece in pieces]))["subject"].tolist()
    totals, seen = Counter(subjects), Counter[int]()
    places = []
    for subject in subjects:
        places.append((seen[subject] + random.random()) / totals[subject])
        seen[subject] += 1
    return np.concatenate([pieces[number] for number in np.argsort(places)])


def _by_shard(dataset: GazeDataset, indices: Indices) -> list[Indices]:
    """Cut wherever the order leaves a shard, or goes back in it."""
    is_cut = (np.diff(dataset.shard_of(indices)) != 0) | (np.diff(indices) < 0)
    return np.split(indices, np.flatnonzero(is_cut) + 1) if len(indices) else []


class _Epoch(IterableDataset):
    def __init__(self, dataset: GazeDataset, shares: list[tuple[Indices, Indices, int]]) -> None:
        """For each worker: its samples in reading order, its batch sizes, and its seed."""
        self._dataset, self._shares = dataset, shares

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        worker = get_worker_info()
        order, batch_sizes, seed = self._shares[worker.id if worker else 0]
        pipeline = webdataset.DataPipeline(
            lambda: self._samples(order),
            webdataset.shuffle(SHUFFLE_SAMPLES, initial=SHUFFLE_SAMPLES, seed=int(seed)),
            webdataset.map(self._decode),
        )
        samples = iter(pipeline)
        for size in batch_sizes:
            yield default_collate(list(itertools.islice(samples, size)))

    def _samples(self, order: Indices) -> Iterator[tuple[int, dict[str, Any]]]:
        """webdataset gets only checked bytes, so it opens no URL and decodes nothing itself."""
        (shards,), threads = self._dataset.datasets, MAX_DOWNLOADS
        if shards.is_remote:
            largest_bytes = max(shard.size_bytes for shard in shards.shards)
            threads = max(min(shard_cache().limit_bytes // largest_bytes, threads), 1)
        pieces = _by_shard(self._dataset, order)
        with ThreadPoolExecutor(threads) as pool:
            tars = map_ahead(pool, lambda p: shards.tar_bytes(p[0], p[-1]), pieces, threads)
            for piece, tar in zip(pieces, tars, strict=True):
                source = {"url": str(shards.folder), "stream": io.BytesIO(tar)}
                members = list(group_by_keys(tar_file_expander([source])))
                yield from ((index, members[index - piece[0]]) for index in piece.tolist())

    def _decode(self, numbered: tuple[int, dict[str, Any]]) -> dict[str, Any]:
        index, members = numbered
        sample = Sample.from_members(members["__key__"], members["jpg"], members["json"])
        return self._dataset.as_arrays(index, sample)
