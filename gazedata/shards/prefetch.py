"""Downloading remote shards ahead of their use."""

import threading
from collections import Counter, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ..common.cache import ENLARGE, Hold
from ..common.errors import GazekitError
from ..progress import progress
from .manifest import Shard
from .remote import RemoteFolder, ShardFolder, megabytes, shard_cache

PARALLEL_DOWNLOADS = 8
PREFETCH_FRACTION = 0.75
"""Of the cache. The rest keeps the shards that a slower rank may still be reading."""

PlacedShard = tuple[ShardFolder, Shard]


def prefetch(shards: Sequence[PlacedShard], order: Sequence[int]) -> Generator[None, None, None]:
    """Yield for each number in `order`, once that one of `shards` can be read.

    A shard stays in the cache until its last use, and later ones download as far as they fit.
    """
    uses = Counter(order)
    waiting = deque(number for number in uses if isinstance(shards[number][0], RemoteFolder))
    room_bytes = PREFETCH_FRACTION * shard_cache().limit_bytes if waiting else 0
    downloads: dict[int, tuple[Future[None], Hold]] = {}
    pool, stopped = ThreadPoolExecutor(PARALLEL_DOWNLOADS), threading.Event()
    try:
        for number in order:
            while waiting and (
                waiting[0] == number or shards[waiting[0]][1].size_bytes <= room_bytes
            ):
                folder, shard = shards[started := waiting.popleft()]
                assert isinstance(folder, RemoteFolder)
                room_bytes -= shard.size_bytes
                downloads[started] = pool.submit(folder.fetch, shard, stopped), folder.hold(shard)
            if number in downloads:
                downloads[number][0].result()
            yield
            uses[number] -= 1
            if not uses[number] and number in downloads:
                room_bytes += downloads.pop(number)[1].size_bytes
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def remote_bytes(shards: Sequence[PlacedShard]) -> int:
    return sum(shard.size_bytes for folder, shard in shards if isinstance(folder, RemoteFolder))


def require_room(shards: Sequence[PlacedShard], remedy: str = "") -> None:
    """Refuse remote shards that do not all fit in the cache at once."""
    if (size_bytes := remote_bytes(shards)) and size_bytes > shard_cache().limit_bytes:
        raise GazekitError(
            f"These shards take {megabytes(size_bytes)}, and the cache {shard_cache().folder} is "
            f"limited to {megabytes(shard_cache().limit_bytes)}. {ENLARGE} {remedy}".rstrip()
        )


def fetch_all(shards: Sequence[PlacedShard]) -> None:
    require_room(shards)
    holds = [folder.hold(shard) for folder, shard in shards if isinstance(folder, RemoteFolder)]
    with progress("Fetching", len(shards), "shards") as meter:
        for _ in prefetch(shards, range(len(shards))):
            meter.advance(1)
    holds.clear()
