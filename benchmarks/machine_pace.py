"""Timing on a shared machine, whose speed can halve from one minute to the next.

While an action runs, a few training steps of a separate network interrupt it five times a second.
Dividing by how long they took makes a request and its baseline comparable, although they ran at
different moments.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import harmonic_mean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

_INTERVAL, _STEPS, _BATCH = 0.2, 4, 128


@dataclass
class Timing:
    """``seconds`` leaves out the interruptions, whose usual length is ``pace``."""

    seconds: float
    pace: float
    with_interruptions: float

    @property
    def work(self) -> float:
        return self.seconds / self.pace


class Stopwatch:
    """Its steps draw no random numbers and leave ``network`` as it is, so each costs the same."""

    def __init__(self, network: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        self._network, self._inputs, self._labels = network, inputs.clone(), labels.clone()
        self._optimizer = torch.optim.Adam(network.parameters(), lr=0.0)
        self._order = cycle(torch.randperm(len(labels)).tolist())
        self._pace()

    def time(self, action: Callable[..., Any], *arguments: Any, **options: Any) -> Timing:
        paces = [self._pace()]

        def interrupt(*_: object) -> None:
            paces.append(self._pace())
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL)

        signal.signal(signal.SIGALRM, interrupt)
        started = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL)
        try:
            action(*arguments, **options)
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        whole = time.perf_counter() - started
        return Timing(whole - sum(paces[1:]), harmonic_mean(paces), whole)

    def _pace(self) -> float:
        started = time.perf_counter()
        with torch.inference_mode(False), torch.enable_grad():
            for _ in range(_STEPS):
                rows = islice(self._order, _BATCH)
                x, y = default_collate([(self._inputs[row], self._labels[row]) for row in rows])
                self._optimizer.zero_grad()
                nn.functional.cross_entropy(self._network(x), y).backward()
                self._optimizer.step()
        return time.perf_counter() - started
