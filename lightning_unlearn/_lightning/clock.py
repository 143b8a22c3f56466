"""Where a Trainer's time limit ended a fit, and ending another fit at the same place."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._runtime.patches import patched

CLOCK_STOP = "clock_stop"
"""The key of a recipe under which :func:`clock_stop` is recorded."""


def clock_stop(trainer: Trainer) -> dict[str, Any] | None:
    """After a fit that ran out of time: the limit, and how many batches or epochs it allowed."""
    for timer in _timers(trainer):
        if trainer.should_stop and timer.time_remaining() <= 0:
            limit = internals.time_limit(timer)
            return limit | {"count": _progress(trainer, limit["interval"])}
    return None


def timers_behind(trainer: Trainer, stop: Mapping[str, Any]) -> list[Any]:
    """The Trainer's timers that have the very limit which caused ``stop``."""
    return [t for t in _timers(trainer) if internals.time_limit(t).items() <= stop.items()]


@contextmanager
def stopping_at(trainer: Trainer, stop: Mapping[str, Any] | None) -> Iterator[None]:
    """Time runs out after as many batches or epochs as it did then, however long they take."""
    with ExitStack() as stack:
        for timer in timers_behind(trainer, stop) if stop else ():
            stack.enter_context(patched(timer, time_elapsed=partial(_elapsed, trainer, stop)))
        yield


def _elapsed(trainer: Trainer, stop: Any, stage: str = "train") -> float:
    share = _progress(trainer, stop["interval"]) / max(stop["count"], 1)
    return float(stop["seconds"] * share)


def _progress(trainer: Trainer, interval: str) -> int:
    count = internals.epochs_processed if interval == "epoch" else internals.batches_processed
    return count(trainer)


def _timers(trainer: Trainer) -> list[Any]:
    timers = (c for c in callbacks_of(trainer) if isinstance(c, classes("callbacks.Timer")))
    return [timer for timer in timers if internals.has_time_limit(timer)]
