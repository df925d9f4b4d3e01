"""Running the `gazekit` command."""

import os
import signal
import socket
import subprocess
import sys
import time

from click.testing import CliRunner

from gazekit_cli.main import gazekit

PATIENCE_S = 120

# A shell starts a background job with SIGINT ignored, and nohup with SIGHUP. Children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)


def run(*arguments, status=0):
    """In this process. Any exception that would reach a user as a traceback fails the test."""
    result = CliRunner().invoke(gazekit, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start(*arguments, **options):
    """In a process group of its own."""
    command = [sys.executable, "-m", "gazekit_cli", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, process_group=0, **pipes | options)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, "-m", "gazekit_cli", *map(str, arguments), "--device=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def wait_for(goal, process):
    """Until a path exists, or a function returns something true."""
    is_reached = goal if callable(goal) else goal.exists
    deadline_s = time.monotonic() + PATIENCE_S
    while not is_reached():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline_s, f"{goal} never came"
        time.sleep(0.005)


def finish(process):
    """Its output and its errors. A hang or an orphan holds the pipes open, and so times out."""
    try:
        return process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
