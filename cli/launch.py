"""`--devices N`: the same command again in N processes, through torchrun's own launcher."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import click

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def spread(devices: int | None) -> None:
    """Go on in this process if it is the only one or already a rank. Otherwise, never return."""
    if devices and devices > 1 and "LOCAL_RANK" not in os.environ:
        _launch(devices)


def _launch(devices: int) -> NoReturn:
    import torch
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    from gazedata.common.signals import STOP_SIGNALS

    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // devices, 1)))
    if interface := LOOPBACK_INTERFACES.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # The launcher's own TCP stores need libuv, which torch for Windows lacks. The ranks' does not.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable(logging.ERROR)  # The launcher logs tracebacks; the ranks say what is wrong.
    # It would also take over a signal that is ignored, as SIGHUP is under nohup.
    handled = [number.name for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=devices,
                run_id="gazekit",
                rdzv_backend="c10d",
                rdzv_endpoint=str(Path(folder) / "rendezvous"),
                rdzv_configs={"store_type": "file"},
                local_addr=LOOPBACK,
                max_restarts=0,
                signals_to_handle=",".join([*handled, "SIGQUIT"]),
            )
            elastic_launch(config, sys.executable)("-m", "gazekit_cli", *sys.argv[1:])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        killed = {r: f.exitcode for r, f in error.failures.items() if f.exitcode < 0}
        rank, failure = error.get_first_failure()
        rank = next((r for r, code in killed.items() if code != -signal.SIGTERM), rank)
        if rank not in killed:
            sys.exit(failure.exitcode)
        raise click.ClickException(
            f"Rank {rank} died of {signal.Signals(-killed[rank]).name}. "
            "Run the same command again: training resumes from its last checkpoint."
        ) from None
    sys.exit(0)
