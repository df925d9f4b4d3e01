"""The processes of one job under torchrun. A lone process is a job of one, and never waits."""

import atexit
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from gazedata.common.errors import GazekitError
from gazedata.geometry import FloatArray

from .cuda import usable_gpu_count


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """This process's place on its machine, and so its GPU."""

    @property
    def is_main(self) -> bool:
        """The first rank alone writes files and prints."""
        return self.rank == 0

    def part(self, count: int) -> slice:
        """This rank's part of `count` items. Together the parts cover each item once."""
        return slice(
            count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size
        )

    def sum(self, values: ArrayLike) -> FloatArray:
        """Add up over all ranks. This runs on the host, so it does not wait for a GPU."""
        total = np.array(values, np.float64)
        if self.world_size > 1:
            dist.all_reduce(torch.from_numpy(total))
        return total

    def barrier(self) -> None:
        self.sum([0])

    def broadcast_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the first one's batch-norm statistics, which are the ones saved."""
        for buffer in module.buffers() if self.world_size > 1 else ():
            dist.broadcast(buffer, 0)

    @contextmanager
    def handle_dist_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or re.search("(?i)gloo|nccl", str(error))):
                raise
            raise GazekitError(
                f"Rank {self.rank} lost touch with another rank, which has failed, died or hung "
                f"({' '.join(str(error).split())}). Fix any error above, and run the same command "
                "again to resume."
            ) from error


ALONE = Ranks()


def join_ranks(patience: timedelta = timedelta(hours=1)) -> Ranks:
    """Meet the other ranks, if torchrun started any. `patience` bounds each wait for them."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        return ALONE
    if not dist.is_initialized():
        has_nccl = usable_gpu_count() > 0 and dist.is_nccl_available()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=patience)
        except (RuntimeError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise GazekitError(
                f"The ranks cannot meet: {reason}. Check torchrun's endpoint, and that "
                "GLOO_SOCKET_IFNAME names a network that all nodes share."
            ) from error
        if not has_nccl:  # An exit handler cannot know whether this rank has failed.
            atexit.register(leave_ranks)
        threading.Thread(target=_stop_with_launcher, args=[os.getppid()], daemon=True).start()
    return Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"]))


def is_first_on_node() -> bool:
    """That rank alone hashes local shards. If it finds one damaged, the whole job ends."""
    return int(os.environ.get("WORLD_SIZE", "1")) == 1 or os.environ.get("LOCAL_RANK", "0") == "0"


def leave_ranks() -> None:
    """Call this only after success: under NCCL it waits for peers that are in a collective."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _stop_with_launcher(launcher: int) -> None:
    """torchrun puts each rank in a session of its own, where it would outlive a killed launcher."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
