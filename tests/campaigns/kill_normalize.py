"""Stop `gazekit normalize` at random moments, and check what it leaves and how it resumes (Linux).

python tests/campaigns/kill_normalize.py [--trials 100] [--seed 0]
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gazedata import normalize_dataset
from gazedata.synthetic import synthesize

PATIENCE_S = 60


def kill_a_worker(pid):
    for worker in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[:1]:
        os.kill(int(worker), signal.SIGKILL)


BLOWS = {
    "SIGKILL to the parent": lambda pid: os.kill(pid, signal.SIGKILL),
    "SIGKILL to all": lambda pid: os.killpg(pid, signal.SIGKILL),
    "SIGKILL to a worker": kill_a_worker,
    "SIGTERM to the parent": lambda pid: os.kill(pid, signal.SIGTERM),
    "SIGTERM to all": lambda pid: os.killpg(pid, signal.SIGTERM),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def start(raw, out, **options):
    """The running command, from the moment when it first touches the disk."""
    command = ["-m", "gazekit_cli", "normalize", "mpiifacegaze", raw, out, "--workers", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, *command], process_group=0, **pipes, **options)
    while not out.exists() and process.poll() is None:
        time.sleep(0.002)
    return process


def finish(process):
    """Its standard error. A hang or an orphan holds that pipe open, and so times out."""
    try:
        return process.communicate(timeout=PATIENCE_S)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise


def check_and_resume(raw, out, errors, expected):
    assert "Traceback" not in errors, errors
    left = contents(out)
    assert left.items() <= expected.items(), f"a wrong file among {sorted(left)}"
    assert "manifest.json" not in left or left == expected, "a manifest without its shards"
    normalize_dataset("mpiifacegaze", raw, out, workers=1)
    assert contents(out) == expected, "other bytes after resuming"
    assert not list(out.glob(".*partial")), "a partial file after resuming"


def campaign(folder, trials, seed):
    """Counts of each kind of kill, by whether it left the folder unfinished. Any failure raises."""
    raw = synthesize("mpiifacegaze", folder / "raw", subjects=6, frames=20, seed=seed)
    process = start(raw, folder / "undisturbed")
    started_s = time.monotonic()
    while not (folder / "undisturbed/manifest.json").exists() and process.poll() is None:
        time.sleep(0.002)
    span_s = time.monotonic() - started_s
    assert finish(process) == ""
    expected, rng, counts = contents(folder / "undisturbed"), random.Random(seed), Counter()

    for trial in range(trials):
        blow = list(BLOWS)[trial % len(BLOWS)]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            process = start(raw, out := Path(scratch, "out"))
            time.sleep(rng.uniform(0, span_s))
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                BLOWS[blow](process.pid)
            errors = finish(process)
            counts[blow, "finished" if (out / "manifest.json").exists() else "unfinished"] += 1
            check_and_resume(raw, out, errors, expected)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        counts = campaign(Path(folder), **vars(parser.parse_args()))
    for (blow, state), count in sorted(counts.items()):
        print(f"{count:5} {blow}, left {state}")
    print(f"All {counts.total()} resumed to the same bytes, with no hang, orphan or traceback.")
