"""What a user has added to a strategy: a subclass's attributes, or a communication hook's state."""

import copy
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import callbacks_of

SPLIT = "split"


def copy_of_state(trainer: Trainer, state: dict[str, Any]) -> dict[str, Any]:
    """A deep copy of such attributes, which still refers to the Trainer and what it runs."""
    shared = [trainer, trainer.strategy, trainer.lightning_module, *callbacks_of(trainer)]
    return {name: _copy(value, shared) for name, value in state.items()}


def _copy(value: Any, shared: list[object]) -> Any:
    slots = getattr(type(value), "__slots__", ())
    if "process_group" in slots:
        # A deep copy of PowerSGD's state would move it to the default group of processes.
        twin = object.__new__(type(value))
        for slot in slots:
            setattr(twin, slot, _copy(getattr(value, slot), shared))
        return twin
    # Process groups, locks and open files cannot be copied, and hold no gradients.
    with suppress(Exception):
        return copy.deepcopy(value, {id(item): item for item in shared})
    return value


def describe_strategy(trainer: Trainer, state: dict[str, Any]) -> dict[str, Any]:
    """Nothing for Lightning's DDP, so that one process can serve what several have fitted."""
    described: dict[str, Any] = {}
    if splitting := internals.describe_splitting(trainer):
        described[SPLIT] = splitting
    if internals.has_own_strategy(trainer):
        public = {name: value for name, value in state.items() if not name.startswith("_")}
        described[type(trainer.strategy).__name__] = {
            name: value for name, value in public.items() if isinstance(value, int | float)
        }
    if hook := internals.communication_hook(trainer):
        described["ddp_comm_hook"] = hook
    return described
