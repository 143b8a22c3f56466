"""Real processes on loopback. Forked ones start quickest, so most tests use those."""

import os
import socket
import subprocess
import sys
from pathlib import Path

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
