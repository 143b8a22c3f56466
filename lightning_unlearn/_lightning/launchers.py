"""Starting a Trainer's processes for a request, and hearing back from spawned ones."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.multiprocessing
from lightning.pytorch import Trainer

from lightning_unlearn._lightning.internals import connect_processes, spawns
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import scratch_folder, write_atomically

T = TypeVar("T")


def on_every_rank(trainer: Trainer, function: Callable[..., T], arguments: dict[str, Any]) -> T:
    """``function(trainer, **arguments)`` in each of the Trainer's processes, once connected."""
    launcher, call = trainer.strategy.launcher, partial(function, **arguments)
    if launcher is None:
        return _connected(trainer, call)
    if not spawns(trainer):
        value: T = launcher.launch(_connected, trainer, call)
        return value
    with scratch_folder() as folder:
        # Lightning's own queue would block for ever on a large answer.
        answer = folder / "answer"
        # Lightning searches the arguments for modules, to give each rank weights of its own, and
        # fails on a frozen dataclass. So it is shown the modules alone.
        modules = [value for value in arguments.values() if isinstance(value, torch.nn.Module)]
        try:
            launcher.launch(_spawned, trainer, call, answer, *modules)
        except torch.multiprocessing.ProcessRaisedException:
            # If the first rank gave up, the others fail only for the want of it.
            if not (
                answer.exists() and isinstance(pickle.loads(answer.read_bytes()), UnlearnError)
            ):
                raise
        outcome: T | UnlearnError = pickle.loads(answer.read_bytes())
    if isinstance(outcome, UnlearnError):
        raise outcome
    return outcome


def _connected(trainer: Trainer, call: Callable[[Trainer], T]) -> T:
    connect_processes(trainer)
    return call(trainer)


def _spawned(
    trainer: Trainer, call: Callable[[Trainer], Any], answer: Path, *modules: torch.nn.Module
) -> None:
    try:
        outcome = _connected(trainer, call)
    except UnlearnError as error:
        outcome = error
    if trainer.local_rank == 0:
        write_atomically(answer, pickle.dumps(outcome))
