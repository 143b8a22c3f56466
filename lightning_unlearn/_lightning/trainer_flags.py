"""The arguments that build a Trainer equal to the user's, as it was before any fit."""

import copy
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._lightning.pre_fit_state import callback_snapshot, users_callbacks
from lightning_unlearn._lightning.strategy_state import copy_of_state
from lightning_unlearn._runtime.per_object import Remembered

SHAPING_FLAGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "overfit_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "reload_dataloaders_every_n_epochs",
)
VALIDATION_FLAGS = ("limit_val_batches", "val_check_interval", "check_val_every_n_epoch")
_OTHER_FLAGS = ("num_sanity_val_steps", "log_every_n_steps", "default_root_dir")


@dataclass
class _Flags:
    before: dict[str, Any]
    after: dict[str, Any] | None
    """None while the fit runs."""
    precision_plugin: Any
    strategy_state: dict[str, Any]


_flags: Remembered[_Flags] = Remembered()


def flags_of(trainer: Trainer) -> dict[str, Any]:
    """Arguments for an equal Trainer, without the changes that callbacks made during a fit."""
    current, known = _current_flags(trainer), _flags.get(trainer)
    if known is None:
        return current
    if known.after is None:
        return known.before
    return {
        k: known.before[k] if value == known.after[k] else value for k, value in current.items()
    }


def fresh_precision_plugin(trainer: Trainer) -> Any:
    """A copy from before any fit, since a gradient scaler learns from the batches."""
    known = _flags.get(trainer)
    return copy.deepcopy(known.precision_plugin if known else trainer.precision_plugin)


def fresh_strategy_state(trainer: Trainer) -> dict[str, Any]:
    """A copy from before any fit, since a hook such as PowerSGD keeps parts of the gradients."""
    known = _flags.get(trainer)
    state = known.strategy_state if known else internals.strategy_state(trainer.strategy)
    return copy_of_state(trainer, state)


def note_fit_start(trainer: Trainer) -> None:
    before, plugin = flags_of(trainer), fresh_precision_plugin(trainer)
    _flags.set(trainer, _Flags(before, None, plugin, fresh_strategy_state(trainer)))
    for callback in users_callbacks(trainer):
        callback_snapshot(trainer, callback)


def note_fit_end(trainer: Trainer) -> None:
    if (known := _flags.get(trainer)) and known.after is None:
        known.after = _current_flags(trainer)


def _current_flags(trainer: Trainer) -> dict[str, Any]:
    names = (*SHAPING_FLAGS, *VALIDATION_FLAGS, *_OTHER_FLAGS)
    flags = {name: getattr(trainer, name, None) for name in names}
    # A Trainer settles these defaults only when it starts to fit.
    timed = any(
        isinstance(callback, classes("callbacks.Timer")) for callback in callbacks_of(trainer)
    )
    if flags["max_epochs"] is None:
        flags["max_epochs"] = -1 if timed or flags["max_steps"] != -1 else 1000
    if flags["min_epochs"] is None:
        flags["min_epochs"] = int(flags["min_steps"] is not None)
    if flags["num_sanity_val_steps"] == float("inf"):
        flags["num_sanity_val_steps"] = -1
    return flags | internals.hidden_flags(trainer)
