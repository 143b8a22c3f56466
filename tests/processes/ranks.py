"""Real processes on loopback. Forked ones start quickest, so most tests use those."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch.multiprocessing

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

FORKED = {"strategy": "ddp_fork", "devices": 2}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def python(*arguments):
    root = {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONWARNINGS": "ignore"}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | root)


def all_succeed(*processes):
    try:
        return [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def on_ranks(count, script, *arguments, start_method="fork"):
    """Run ``script`` in that many processes, as a launcher such as ``torchrun`` would."""
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    torch.multiprocessing.start_processes(
        _as_rank, (where, script, arguments), count, start_method=start_method
    )


def _as_rank(rank, where, script, arguments):
    os.environ.update(where, LOCAL_RANK=str(rank))
    script(*arguments)
