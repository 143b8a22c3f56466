"""Advancing a step scheduler by a shard's progress, instead of by its steps.

A shard's number of steps depends on its later slices, which no earlier stage may know. The
fraction of its epochs does not.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any


def horizon_of(scheduler: Any) -> int | None:
    """The length that a scheduler was given for the whole of training, if it says."""
    return getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", None)


def pace(
    scheduler: Any,
    start: Fraction,
    progress: Callable[[], Fraction | None],
    horizon: Callable[[], int | None],
) -> None:
    """Make each ``step`` catch up with ``progress``. Without that or a horizon, step once."""
    base = type(scheduler)
    reached = start

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal reached
        now, length = progress(), horizon()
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
