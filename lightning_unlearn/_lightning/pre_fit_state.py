"""A Trainer's callbacks and a module as they were before a fit, kept for training again."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._lightning.snapshot import Snapshot
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn._weights.split.modules import own_tensors

_DISPLAYS = classes("callbacks.ProgressBar", "callbacks.ModelSummary")
_PARENT_ONLY = classes("callbacks.OnExceptionCheckpoint", "cli.SaveConfigCallback")
_CHECKPOINTS = classes("callbacks.Checkpoint")

_callbacks: Remembered[Snapshot] = Remembered()
_modules: Remembered[dict[str, Snapshot]] = Remembered()


class OwnCallback:
    """Marks this library's callbacks, which child Trainers do not inherit."""


def users_callbacks(trainer: Trainer) -> list[Any]:
    """Those that take part in training, as against showing it or configuring it."""
    left_out = (OwnCallback, *_DISPLAYS, *_PARENT_ONLY)
    return [callback for callback in callbacks_of(trainer) if not isinstance(callback, left_out)]


def callback_snapshot(trainer: Trainer, callback: Any) -> Snapshot:
    """Taken the first time that we meet the callback."""
    known = _callbacks.get(callback)
    return known or _callbacks.set(callback, Snapshot(callback, _shared(trainer)))


def reset_callback(trainer: Trainer, callback: Any) -> None:
    callback_snapshot(trainer, callback).restore(callback, _shared(trainer))


def drop_trained_state(trainer: Trainer) -> None:
    """Rid the Trainer of averaged weights and optimiser moments, which a checkpoint would save."""
    for optimizer in trainer.optimizers:
        optimizer.state.clear()
    for callback in users_callbacks(trainer):
        if (snapshot := _callbacks.get(callback)) and not isinstance(callback, _CHECKPOINTS):
            snapshot.restore(callback, _shared(trainer), weights_only=True)


def snapshot_module(trainer: Trainer, module: nn.Module) -> dict[str, Snapshot]:
    shared = _shared(trainer, module)
    return {name: Snapshot(part, shared) for name, part in module.named_modules()}


def remember_module(module: nn.Module, before: dict[str, Snapshot], *, resumed: bool) -> None:
    """After a fit, keep the earlier values of the attributes that it changed."""
    if resumed and _modules.get(module):
        return
    for name, part in module.named_modules():
        if name in before:
            before[name].settle(part)
    _modules.set(module, before)


def was_trained_here(module: nn.Module) -> bool:
    return _modules.get(module) is not None


def restore_module(
    trainer: Trainer, module: nn.Module, snapshots: dict[str, Snapshot] | None = None
) -> None:
    snapshots, shared = snapshots or _modules.get(module) or {}, _shared(trainer, module)
    for name, part in module.named_modules():
        if name in snapshots:
            snapshots[name].restore(part, shared)
    for name, layer in lazy_layers(module, snapshots).items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, copy.deepcopy(layer))


def lazy_layers(
    module: nn.Module, snapshots: dict[str, Snapshot] | None = None
) -> dict[str, nn.Module]:
    """By name, those that had no weights before the module's fit."""
    snapshots = snapshots or _modules.get(module) or {}
    return {name: part.lazy for name, part in snapshots.items() if name and part.lazy is not None}


def _shared(trainer: Trainer, module: nn.Module | None = None) -> list[object]:
    module = module or trainer.lightning_module
    parts = [] if module is None else [*module.modules(), *own_tensors(module)]
    return [trainer, *callbacks_of(trainer), *trainer.loggers, *parts]
