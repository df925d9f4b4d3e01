"""Work on several cores: in threads, or in processes that never outlive their parent."""

import functools
import importlib.metadata
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import contextmanager
from typing import TypeVar

import cv2
import numpy as np
import simplejpeg

from .errors import GazekitError, UsageError
from .signals import STOP_SIGNALS, deferred_interrupts

T = TypeVar("T")
Item = TypeVar("Item")

MAX_THREADS = 8
MAX_WINDOWS_WORKERS = 61  # ProcessPoolExecutor refuses more there.


def available_cores() -> int:
    """The cores that this process may use, which a scheduler may set below the machine's."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def per_thread(make: Callable[[], T]) -> Callable[[], T]:
    """Cache the result for each thread, as for a network, which threads cannot share."""
    local = threading.local()

    @functools.wraps(make)
    def get() -> T:
        if not hasattr(local, "value"):
            local.value = make()
        return local.value

    return get


def thread_count() -> int:
    return min(available_cores(), MAX_THREADS)


@contextmanager
def opencv_threads() -> Iterator[Executor]:
    """A thread for each core. OpenCV's own are off meanwhile: on small images they mostly spin."""
    before, pool = cv2.getNumThreads(), ThreadPoolExecutor(thread_count())
    cv2.setNumThreads(0)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(before)


def map_ahead(
    pool: Executor, function: Callable[[Item], T], items: Iterable[Item], depth: int
) -> Generator[T, None, None]:
    """Like `pool.map`, but only `depth` items ahead of the consumer, so memory stays bounded."""
    ahead: deque[Future[T]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > depth:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        for future in ahead:
            future.cancel()


def library_versions() -> dict[str, str]:
    """The versions of the libraries that determine a shard's bytes."""
    return {
        "gazekit": importlib.metadata.version("gazekit"),
        "numpy": np.__version__,
        "opencv": cv2.__version__,
        "simplejpeg": simplejpeg.__version__,
    }


@contextmanager
def worker_pool(workers: int | None, jobs: int) -> Iterator[Executor]:
    """Up to `workers` processes (None: one per core) for that many `jobs`."""
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be at least 1, not {workers}.")
    count = min(workers or available_cores(), jobs)
    if sys.platform == "win32":
        count = min(count, MAX_WINDOWS_WORKERS)
    pool: Executor
    if count <= 1:
        pool = ThreadPoolExecutor(1)
    else:
        # A fork starts at once and needs no __main__ guard in the caller's script.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        pool = ProcessPoolExecutor(count, context, initializer=_prepare_worker)
    try:
        with deferred_interrupts():
            pool.submit(int)  # This starts the workers. Half started, they cannot be shut down.
        yield pool
    except BrokenExecutor as error:
        raise GazekitError(
            "A worker process died, perhaps for lack of memory. Finished work is kept: "
            "run the command again, with fewer workers if this recurs."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    # Not 1: that joins OpenCV's threads, which a forked child does not have.
    cv2.setNumThreads(0)
    for number in STOP_SIGNALS:  # The parent decides what a terminal's signals do.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
