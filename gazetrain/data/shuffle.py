"""The order of an epoch. It depends on the seed, the epoch and the window alone."""

import math

import numpy as np

from gazedata.shards.prefetch import remote_bytes
from gazedata.shards.remote import shard_cache

from .dataset import GazeDataset, Indices

MAX_WINDOW_SHARDS = 64


def epoch_batches(indices: Indices, batch_size: int, seed: int, epoch: int) -> list[Indices]:
    """Every sample once, shuffled globally."""
    return training_batches(np.random.default_rng([seed, epoch]).permutation(indices), batch_size)


def training_batches(order: Indices, batch_size: int) -> list[Indices]:
    batches = in_batches(order, batch_size)
    if len(batches) > 1 and len(batches[-1]) <= batch_size // 2:
        # A handful of samples would upset batch norm, so the last two batches are made even.
        tail = np.concatenate(batches[-2:])
        batches[-2:] = np.array_split(tail, 2 if len(tail) > 3 else 1)
    return batches


def in_batches(indices: Indices, batch_size: int) -> list[Indices]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def windowed_order(
    dataset: GazeDataset, indices: Indices, window: int, random: np.random.Generator
) -> Indices:
    """Every sample once, with `window` shards in use at a time, of many different subjects.

    The shards are sorted by subject and cut into that many lanes, which advance side by side.
    """
    _, firsts, shard_of, counts = np.unique(dataset.shard_of(indices), True, True, True)
    subjects = dataset.identities(indices[firsts])["subject"]
    order = np.lexsort([random.random(len(firsts)), random.random(subjects.max() + 1)[subjects]])
    ends, lengths = np.empty((2, len(firsts)))
    for lane in np.array_split(order, min(window, len(order))):
        lengths[lane] = counts[lane] / counts[lane].sum()
        ends[lane] = lengths[lane].cumsum()
    return indices[np.argsort(ends[shard_of] - lengths[shard_of] * random.random(len(indices)))]


def choose_window(dataset: GazeDataset, indices: Indices, feature_bytes: int) -> tuple[int, bool]:
    """The window for these samples (0 if they are local), and whether they all fit in the cache.

    It takes at most half of the cache, and half of the shards, so that training starts early.
    Cached features of `feature_bytes` a sample have a cache of the same size.
    """
    shards = dataset.shards_containing(indices)
    if not remote_bytes(shards):
        return 0, True
    sizes = [max(shard.size_bytes, feature_bytes * shard.samples) for _, shard in shards]
    limit_bytes = shard_cache().limit_bytes
    window = min(limit_bytes // 2 // max(sizes), math.ceil(len(shards) / 2), MAX_WINDOW_SHARDS)
    return max(window, 1), sum(sizes) <= limit_bytes
