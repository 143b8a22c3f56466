"""Flower's SuperExec for each address given, with apps forked from a process that has torch."""

import gc
import os
import sys
from importlib import import_module
from multiprocessing import get_context
from types import SimpleNamespace

from flwr.supercore.superexec.executor import subprocess_executor
from flwr.supercore.superexec.run_superexec import run_superexec
from flwr.superlink.cli import flwr_serverapp
from flwr.supernode.cli import flwr_clientapp

COMMANDS = {"flwr-serverapp": flwr_serverapp, "flwr-clientapp": flwr_clientapp}
Process = get_context("fork").Process


def run(arguments):
    sys.argv = arguments
    COMMANDS[arguments[0]]()


def launch(arguments, **_):
    Process(target=run, args=[arguments]).start()


if __name__ == "__main__":
    for module in ("lightning_unlearn.integrations.flower", "sklearn.datasets", "torch._dynamo"):
        import_module(module)
    gc.freeze()
    subprocess_executor.subprocess = SimpleNamespace(Popen=launch, DEVNULL=None)
    for address in sys.argv[1:]:
        options = {"parent_pid": os.getpid(), "runtime_dependency_install": False}
        Process(target=run_superexec, args=[address, True], kwargs=options).start()
