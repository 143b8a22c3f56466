"""A queue that torchrun or Accelerate starts once for each rank.

The first rank decides what to serve, and the others make each call of a recipe together with it.
They meet in the launcher's own store, since only a recipe's Trainer can connect the processes.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed

# The first rank may wait for another run of the queue to end.
_PATIENCE = timedelta(days=20)
_TIME_TO_FAIL_TOO = timedelta(minutes=2)
_runs = count()


def launched_processes() -> int:
    return int(os.environ["WORLD_SIZE"]) if _is_launched() else 1


def is_follower() -> bool:
    return _is_launched() and int(os.environ["RANK"]) > 0


class SharedCalls:
    """The calls of one run of the queue. Each is named by plain values."""

    def __init__(self) -> None:
        self._numbers, self._store = count(), None
        if launched_processes() > 1:
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
            prefix = f"lightning_unlearn/{attempt}/{next(_runs)}"
            self._store = torch.distributed.PrefixStore(prefix, _launchers_store())

    @contextmanager
    def announced(self, **call: Any) -> Iterator[None]:
        """Around the first rank's own call."""
        number = self._send(call)
        try:
            yield
        except Exception:
            if self._store:
                self._store.set(f"{number}/failed", "")
            raise

    def end(self) -> None:
        self._send(None)

    def follow(self, make: Callable[..., Any]) -> None:
        """On the other ranks. An error that the first rank does not share ends the launch."""
        assert self._store is not None
        for number in self._numbers:
            self._store.wait([str(number)], _PATIENCE)
            if (call := json.loads(self._store.get(str(number)))) is None:
                return
            try:
                make(**call)
            except Exception as error:
                try:
                    self._store.wait([f"{number}/failed"], _TIME_TO_FAIL_TOO)
                except torch.distributed.DistStoreError:
                    raise error from None

    def _send(self, call: dict[str, Any] | None) -> int:
        number = next(self._numbers)
        if self._store:
            self._store.set(str(number), json.dumps(call))
        return number


def _is_launched() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_torchelastic_launched()


@cache
def _launchers_store() -> Any:
    return next(torch.distributed.rendezvous("env://"))[0]
