"""Running jobs on a Dask cluster, after checking that its workers will write the same bytes."""

import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2

from ..common.errors import GazekitError, UsageError, counted, missing_extra, shortlist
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

SCHEDULER_WAIT_S, WORKER_WAIT_S, POLL_S = 10.0, 60.0, 0.2
MAX_NAMED = 4
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")
_RESUME = "Finished work is kept: run the command again."
_SAME_SETUP = "Start Dask in the same environment as this command, with the same paths mounted."


@dataclass(frozen=True)
class _Requirements:
    """What a worker must have. Its methods run on the worker."""

    versions: dict[str, str]
    download: RawStore
    marker: Path
    """A new file in the output folder: a folder of the same name on another disk lacks it."""

    def version_problems(self) -> list[str]:
        return [
            f"has {name} {version} and not {self.versions.get(name)}"
            for name, version in _environment().items()
            if version != self.versions.get(name)
        ]

    def problems(self) -> list[str]:
        problems = self.version_problems()
        if not (os.access(self.download.path, os.R_OK) and self.download.names()):
            problems.append(f"cannot see {self.download}")
        if not self.marker.exists():
            problems.append(f"cannot see {self.marker.parent}")
        elif not os.access(self.marker.parent, os.W_OK):
            problems.append(f"cannot write to {self.marker.parent}")
        return problems

    def run(self, job: Callable[[], Any]) -> Any:
        """Each job checks again, because workers may join at any time."""
        _raise_problems({f"Worker {distributed.get_worker().address}": self.problems()})
        cv2.setNumThreads(0)  # Dask gives a job one core.
        return job()


@contextmanager
def cluster_pool(address: str, download: RawStore, out: Path) -> Iterator[Callable[..., Future]]:
    """Yield a function that submits a job, which reads `download` and writes to `out`.

    Dask runs a dead worker's jobs again elsewhere. The caller must hold the lock of `out`.
    """
    required = _Requirements(_environment(), download, partial_path(out.absolute() / "marker"))
    with _connect(address) as client:
        executor = client.get_executor(pure=False)
        try:
            required.marker.touch()
            _check_cluster(client, address, required)
            with _watch_workers(client, give_up=lambda: executor.shutdown(wait=False)):
                yield lambda job: executor.submit(required.run, job)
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
    # Given no host, or inproc://, Dask finds its own address by opening a socket to a public one.
    if not _ADDRESS.fullmatch(address):
        raise UsageError(f"{address!r} is not a scheduler's address. Write tcp://HOST:PORT.")
    log = logging.getLogger("distributed.client")  # It logs tracebacks of errors handled here.
    with ExitStack() as stack:
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        try:
            with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
                client = distributed.Client(address, timeout=SCHEDULER_WAIT_S, set_as_default=False)
        except (OSError, ImportError, RuntimeError, TypeError, OverflowError) as error:
            raise GazekitError(
                f"No Dask scheduler responds at {address} ({str(error) or 'timed out'}). "
                "Start one with `dask scheduler`, and give the address that it prints."
            ) from None
        yield stack.enter_context(closing(client))


def _check_cluster(client: distributed.Client, address: str, required: _Requirements) -> None:
    if not client.nthreads():
        note(f"Waiting for a worker to join {address}")
    try:
        client.wait_for_workers(1, timeout=WORKER_WAIT_S)
    except TimeoutError:
        raise GazekitError(
            f"No worker has joined {address} in {WORKER_WAIT_S:g} s. "
            f"Start some with `dask worker {address}`."
        ) from None
    replies = client.run(required.problems, on_error="return")
    found = {f"Worker {worker}": replies[worker] for worker in sorted(replies)}
    try:  # The scheduler deserializes each job, so it must have gazekit too.
        found["Scheduler"] = client.run_on_scheduler(required.version_problems)
    except (ImportError, AttributeError) as error:
        found["Scheduler"] = error
    _raise_problems(found)
    note(f"Using {counted(len(replies), 'worker')} of {address}")


def _raise_problems(found: dict[str, list[str] | Exception]) -> None:
    """Name each process that has problems, or that failed to run the check."""
    clauses = [
        f"{who} {' and '.join(problems)}"
        if isinstance(problems, list)
        else f"{who} cannot run gazekit ({problems})"
        for who, problems in found.items()
        if problems
    ]
    if clauses:
        raise GazekitError(f"{shortlist(clauses, MAX_NAMED)}. {_SAME_SETUP}")


@contextmanager
def _watch_workers(client: distributed.Client, give_up: Callable[[], None]) -> Iterator[None]:
    """Call `give_up` once no worker has been there for a while. Dask would wait for ever."""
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
