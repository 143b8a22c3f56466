"""How a Trainer chooses, saves and resumes checkpoints."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.patches import patched

T = TypeVar("T")


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def moment_of(checkpoint: Mapping[str, Any]) -> str:
    """Where a fit saved it: after a "batch", a "validation", an "epoch" or the whole "fit"."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = (loop[k]["current"] for k in ("epoch_progress", "epoch_loop.batch_progress"))
    if epochs["started"] == epochs["completed"]:
        return "fit"
    if epochs["processed"] > epochs["completed"]:
        return "epoch"
    return "batch" if batches["processed"] > batches["completed"] else "validation"


def fit_progress(trainer: Trainer) -> dict[str, Any]:
    return copy.deepcopy(trainer.fit_loop.state_dict())


def carry_progress_on(trainer: Trainer, progress: dict[str, Any]) -> None:
    """Leave it as a Trainer that has fitted before, which is not the same as one that resumes."""
    trainer.fit_loop.load_state_dict(copy.deepcopy(progress))
    trainer.fit_loop.restarting = False
    for loop in (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
    ):
        vars(loop).update(_loaded_from_state_dict=False, _resuming_from_checkpoint=False)


def choose_checkpoint_with(trainer: Trainer, choose: Callable[..., Any] | None) -> None:
    """``choose(stage, ckpt_path, **details)`` names what a run loads; None, as usual."""
    connector = vars(trainer._checkpoint_connector)
    connector.pop("_select_ckpt_path", None)
    if choose:
        connector["_select_ckpt_path"] = choose


def resume_from(trainer: Trainer, checkpoint: dict[str, Any] | None) -> None:
    """Resume the next fit from ``checkpoint``, and never from one that lies about."""
    path = None if checkpoint is None else "the store"
    choose_checkpoint_with(trainer, lambda *args, **kwargs: path)
    from_disk = trainer.strategy.load_checkpoint

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        # A finder of the learning rate loads a checkpoint of its own.
        return checkpoint if str(source) == path else from_disk(source, *args, **kwargs)

    vars(trainer.strategy)["load_checkpoint"] = load


def checkpoint_diverted(
    trainer: Trainer, take: Callable[[Any, dict[str, Any]], None]
) -> AbstractContextManager[None]:
    """``take(path, checkpoint)`` gets what a fit would resume from, and nothing is restored."""
    connector, strategy = trainer._checkpoint_connector, trainer.strategy

    def read(path: Any = None, **options: Any) -> None:
        connector._ckpt_path = None
        if path:
            take(path, type(strategy).load_checkpoint(strategy, path, **options))

    return patched(connector, resume_start=read)


def route_checkpoints(
    trainer: Trainer,
    save: Callable[..., None],
    load: Callable[..., dict[str, Any]],
    remove: Callable[[Any], None],
) -> None:
    """Replace the strategy's three methods. Those of its class still reach the disk."""
    vars(trainer.strategy).update(
        save_checkpoint=save, load_checkpoint=load, remove_checkpoint=remove
    )


def after_background_saves(plugin: Any, action: Callable[[], T]) -> Future[T | None] | None:
    """Queue ``action`` behind an ``AsyncCheckpointIO``'s writes, to run unless one has failed."""
    while isinstance(plugin, classes("plugins.io.wrapper._WrappingCheckpointIO")):
        state = vars(plugin)
        if executor := state.get("_executor"):
            queued: Future[T | None] = executor.submit(_unless_failed, state, action)
            return queued
        plugin = state["_checkpoint_io"]
    return None


def _unless_failed(state: dict[str, Any], action: Callable[[], T]) -> T | None:
    return None if state["_error"] else action()


def has_just_saved(callback: Any, role: str, step: int) -> bool:
    """Whether a ``ModelCheckpoint`` has written its "best" or its "last" file at this step."""
    if callback._last_global_step_saved != step:
        return False
    return role == "last" or bool(callback.current_score == callback.best_model_score)


def checkpoint_folder(trainer: Trainer, callback: Any, dirpath: str | None) -> str:
    """Where a ``ModelCheckpoint`` that was built with ``dirpath`` saves."""
    with patched(callback, dirpath=dirpath):
        return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def usual_checkpoint(trainer: Trainer, *args: Any, **details: Any) -> Any:
    """The path that Lightning itself would choose, for a ``choose`` to fall back on."""
    connector = trainer._checkpoint_connector
    return type(connector)._select_ckpt_path(connector, *args, **details)


def save_for_callback(trainer: Trainer, callback: Any, path: str) -> None:
    """As a ``ModelCheckpoint`` saves, which also tells the loggers that upload checkpoints."""
    callback._save_checkpoint(trainer, path)


def spares_old_files(callback: Any) -> bool:
    """Whether a ``ModelCheckpoint`` numbers a new file in place of writing over an old one."""
    return bool(callback._enable_version_counter)
