"""A Dask cluster as an executor, once its workers are known to write what this process would."""

import functools
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cv2

from ..common.errors import GazekitError, UsageError, counted, missing_extra
from ..common.files import partial_path, remove_partial_files
from ..common.workers import library_versions
from ..progress import note
from ..sources.download import RawStore

try:
    import distributed
    from distributed.client import ClosedClientError
    from distributed.versions import VersionMismatchWarning
except ImportError as error:
    raise missing_extra("cluster", "--scheduler", error) from None

Result = TypeVar("Result")

SCHEDULER_WAIT_S, WORKER_WAIT_S, POLL_S = 10.0, 60.0, 0.2
MAX_NAMED = 4
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")
_RESUME = "Finished work is kept: run the command again."
_SAME_SETUP = "Start Dask in the same environment as this command, with the same paths mounted."


@dataclass(frozen=True)
class Needs:
    """What a worker must have. Its methods run there."""

    versions: dict[str, str]
    download: RawStore
    marker: Path
    """A new file in the output folder: a folder of the same name on another disk lacks it."""

    def version_faults(self) -> list[str]:
        return [
            f"has {name} {version} and not {self.versions.get(name)}"
            for name, version in _environment().items()
            if version != self.versions.get(name)
        ]

    def faults(self) -> list[str]:
        faults = self.version_faults()
        if not (os.access(self.download.path, os.R_OK) and self.download.names()):
            faults.append(f"cannot see {self.download}")
        if not self.marker.exists():
            faults.append(f"cannot see {self.marker.parent}")
        elif not os.access(self.marker.parent, os.W_OK):
            faults.append(f"cannot write to {self.marker.parent}")
        return faults

    def run(self, job: Callable[[], Result]) -> Result:
        """Each job checks again, because workers may join at any time."""
        _refuse({f"Worker {distributed.get_worker().address}": self.faults()})
        cv2.setNumThreads(0)  # Dask gives a job one core.
        return job()


class _CheckingExecutor(Executor):
    def __init__(self, executor: Executor, needs: Needs) -> None:
        self._executor, self._needs = executor, needs

    def submit(self, job: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        return self._executor.submit(self._needs.run, functools.partial(job, *args, **kwargs))


@contextmanager
def cluster_pool(address: str, download: RawStore, out: Path) -> Iterator[Executor]:
    """The workers of the scheduler at `address`, for jobs that read `download` and write to `out`.

    Dask runs a dead worker's jobs again elsewhere. The caller must hold the folder `out`.
    """
    needs = Needs(_environment(), download, partial_path(out.absolute() / "marker"))
    with _connect(address) as client:
        executor = client.get_executor(pure=False)
        try:
            needs.marker.touch()
            _check_cluster(client, address, needs)
            with _watching(client, give_up=lambda: executor.shutdown(wait=False)):
                yield _CheckingExecutor(executor, needs)
        except (CancelledError, distributed.comm.CommClosedError, ClosedClientError):
            raise GazekitError(
                f"Dask at {address} has lost its scheduler or all its workers. {_RESUME}"
            ) from None
        except distributed.KilledWorker as error:
            raise GazekitError(
                f"Several workers died on one shard, last {error.last_worker.address}, perhaps for "
                f"lack of memory. Look at its log. {_RESUME}"
            ) from None
        except ImportError as error:
            raise GazekitError(f"A new worker lacks a library ({error}). {_SAME_SETUP}") from None
        finally:
            remove_partial_files(out)  # The marker, and what killed workers left.


@contextmanager
def _connect(address: str) -> Iterator[distributed.Client]:
    # Given no host, or inproc://, Dask would look for its own address by aiming at a public one.
    if not _ADDRESS.fullmatch(address):
        raise UsageError(f"{address!r} is not a scheduler's address. Write tcp://HOST:PORT.")
    log = logging.getLogger("distributed.client")  # It logs tracebacks of what is explained here.
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
            client = distributed.Client(address, timeout=SCHEDULER_WAIT_S, set_as_default=False)
    except (OSError, ImportError, RuntimeError, TypeError, OverflowError) as error:
        raise GazekitError(
            f"No Dask scheduler answers at {address} ({str(error) or 'timed out'}). "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from None
    else:
        try:
            yield client
        finally:
            client.close()
    finally:
        log.disabled = was_disabled


def _check_cluster(client: distributed.Client, address: str, needs: Needs) -> None:
    if not client.nthreads():
        note(f"Waiting for a worker to join {address}")
    try:
        client.wait_for_workers(1, timeout=WORKER_WAIT_S)
    except TimeoutError:
        raise GazekitError(
            f"No worker has joined {address} in {WORKER_WAIT_S:g} s. "
            f"Start some with `dask worker {address}`."
        ) from None
    answers = client.run(needs.faults, on_error="return")
    found = {f"Worker {worker}": answers[worker] for worker in sorted(answers)}
    try:  # The scheduler unpacks each job, and so needs gazekit too.
        found["The scheduler"] = client.run_on_scheduler(needs.version_faults)
    except (ImportError, AttributeError) as error:
        found["The scheduler"] = error
    _refuse(found)
    note(f"Using {counted(len(answers), 'worker')} of {address}")


def _refuse(found: dict[str, list[str] | Exception]) -> None:
    """Name each process that has faults, or that could not even look for them."""
    sentences = [
        f"{who} {', and '.join(faults)}"
        if isinstance(faults, list)
        else f"{who} cannot run gazekit ({faults})"
        for who, faults in found.items()
        if faults
    ]
    if sentences:
        if (unnamed := len(sentences) - MAX_NAMED) > 0:
            sentences[MAX_NAMED:] = [f"Faults were found in {unnamed:,} more"]
        raise GazekitError(". ".join([*sentences, _SAME_SETUP]))


@contextmanager
def _watching(client: distributed.Client, give_up: Callable[[], None]) -> Iterator[None]:
    """Dask itself would wait for ever once its last worker is gone."""
    finished = threading.Event()

    def watch() -> None:
        seen_s = time.monotonic()
        while not finished.wait(POLL_S):
            with suppress(Exception):  # Dask cancels the jobs itself if the scheduler is lost.
                if client.nthreads():
                    seen_s = time.monotonic()
                elif time.monotonic() - seen_s > WORKER_WAIT_S:
                    give_up()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _environment() -> dict[str, str]:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return library_versions() | {"Python": python, "distributed": distributed.__version__}
