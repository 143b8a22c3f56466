"""Starting a Trainer's processes for a request, and hearing back from spawned ones."""

import pickle
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import torch.multiprocessing

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.training.packages import classes

T = TypeVar("T")

_SPAWNERS = classes("strategies.launchers.multiprocessing._MultiProcessingLauncher")


def spawns(trainer: Any) -> bool:
    """Whether the calling process only starts the ranks, and is none of them."""
    return isinstance(trainer.strategy.launcher, _SPAWNERS)


def on_every_rank(trainer: Any, function: Callable[..., T], arguments: dict[str, Any]) -> T:
    """``function(trainer, **arguments)`` in each of the Trainer's processes, once connected."""
    launcher = trainer.strategy.launcher
    if launcher is None:
        return _connected(trainer, function, arguments)
    if not spawns(trainer):
        value: T = launcher.launch(_connected, trainer, function, arguments)
        return value
    with tempfile.TemporaryDirectory() as folder:
        # Lightning's own queue would block for ever on a large answer.
        answer = Path(folder, "answer")
        try:
            launcher.launch(_spawned, trainer, function, arguments, answer)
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


def after_spawned_fits(listener: Callable[..., None]) -> None:
    """Call ``listener(trainer, model, train, val, datamodule)`` in the process that spawned a fit.

    No hook runs there, and Lightning would leave a sharded module untrained without a word.
    """

    def listened_to(launch: Any) -> Any:
        @wraps(launch)
        def launch_and_tell(self: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            results = launch(self, function, *args, **kwargs)
            if getattr(function, "__name__", None) == "_fit_impl":
                listener(kwargs["trainer"], *args[:4])
            return results

        vars(launch_and_tell)["listener"] = listener
        return launch_and_tell

    for spawner in _SPAWNERS:
        launch = vars(spawner)["launch"]
        if getattr(launch, "listener", None) is not listener:
            spawner.launch = listened_to(launch)  # type: ignore[attr-defined]


def _connected(trainer: Any, function: Callable[..., T], arguments: dict[str, Any]) -> T:
    trainer.strategy.setup_environment()
    return function(trainer, **arguments)


def _spawned(
    trainer: Any, function: Callable[..., Any], arguments: dict[str, Any], answer: Path
) -> None:
    try:
        outcome = _connected(trainer, function, arguments)
    except UnlearnError as error:
        outcome = error
    if trainer.local_rank == 0:
        answer.write_bytes(pickle.dumps(outcome))
