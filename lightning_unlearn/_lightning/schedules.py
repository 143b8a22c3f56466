"""Advancing a step scheduler by a shard's progress, instead of by its steps.

A shard's number of steps depends on its later slices, which no earlier stage may know. The
fraction of its epochs does not.
"""

import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_unlearn._lightning.internals import TRAINER_ATTRIBUTE, optimizers_and_schedulers
from lightning_unlearn._lightning.stand_ins import TrainerStandIn
from lightning_unlearn._runtime.patches import patched

_SHORT = 250
_TOLERANCE = 0.05
"""Of the peak rate. Two lengths of one shape differ by less."""


def horizon_of(scheduler: Any) -> int | None:
    """The length that a scheduler was given for the whole of training, if it says."""
    return getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", None)


def pace(
    scheduler: Any,
    start: Fraction,
    progress: Callable[[], Fraction | None],
    horizon: Callable[[int], int | None],
) -> None:
    """Make each ``step`` catch up with ``progress``. Without that or a horizon, step once.

    ``horizon`` is told how often ``step`` has been called.
    """
    base = type(scheduler)
    reached, calls = start, 0

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal reached, calls
        calls += 1
        now, length = progress(), horizon(calls)
        if now is None or length is None or args or kwargs:
            base.step(self, *args, **kwargs)
            return
        steps, reached = int(now * length) - int(reached * length), now
        if limit := getattr(self, "total_steps", None):
            steps = min(steps, limit - self.last_epoch)
        for _ in range(steps):
            base.step(self)

    # An attribute on the instance would end up in its state_dict.
    scheduler.__class__ = type(base.__name__, (base,), {"step": step})


def counts_steps(module: Any, trainer: Trainer, steps: int) -> bool | None:
    """Whether a schedule has another shape at another length, as a warm-up of 500 steps has.

    ``module`` is a spare copy. None if it builds no optimisers outside a fit.
    """
    steps = max(steps, 2 * _SHORT)
    with warnings.catch_warnings():
        # No optimiser steps here, of which schedulers warn.
        warnings.simplefilter("ignore")
        try:
            long = _paced_schedulers(module, trainer, steps)
        except Exception:
            return None
        try:
            short = _paced_schedulers(module, trainer, _SHORT) if long else []
            return any(_differ(*pair, steps) for pair in zip(short, long, strict=True))
        except Exception:
            # Such as a warm-up that is longer than the whole schedule.
            return True


def _paced_schedulers(module: Any, trainer: Trainer, steps: int) -> list[Any]:
    stand_in = TrainerStandIn(module, trainer)
    stand_in.estimated_stepping_batches = steps
    with patched(module, **{TRAINER_ATTRIBUTE: stand_in}):
        given = optimizers_and_schedulers(module)[1]
    configs = (config if isinstance(config, dict) else {"scheduler": config} for config in given)
    return [
        config["scheduler"]
        for config in configs
        if (config.get("interval") == "step" or not module.automatic_optimization)
        and not isinstance(config["scheduler"], ReduceLROnPlateau)
    ]


def _differ(short: Any, long: Any, steps: int) -> bool:
    if horizon_of(short) and horizon_of(short) == horizon_of(long):
        # It was told a length of its own, over which it is paced.
        return False
    coarse = _rates(short, _SHORT)
    fine = _rates(long, steps)[np.arange(_SHORT) * steps // _SHORT]
    return bool((abs(coarse - fine) > _TOLERANCE * np.maximum(coarse, fine).max(0)).any())


def _rates(scheduler: Any, steps: int) -> Any:
    rates = []
    for step in range(steps):
        if step:
            scheduler.step()
        rates.append([float(group["lr"]) for group in scheduler.optimizer.param_groups])
    return np.array(rates)
