"""Requests for few ids and for many, beside a plain retrain and one that is cut short."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from machine_pace import Stopwatch, Timing
from sharded_models import (
    ROWS,
    SLICES,
    Classifier,
    Row,
    accuracy,
    images,
    loader,
    megabytes,
    new_folder,
    one_id_a_slice,
    outputs,
    trainer,
)
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import SISACallback
from lightning_unlearn.planner import share_retrained

MOST_SHARDS = 20
"""Only this model gets requests for several ids, and requests from a new process."""
_SINGLE_IDS = 3000


def sharded(store: Path, shards: int, **flags: Any) -> Any:
    return trainer(SISACallback(store, shards=shards, slices=SLICES, aggregate="probs"), **flags)


@cache
def stopwatch(kind: type[Classifier]) -> Stopwatch:
    return Stopwatch(kind().layers, *images().tensors)


@dataclass
class Fitted:
    """A sharded fit, and by the number of ids what its requests have taken."""

    shards: int
    model: Classifier
    data: DataLoader[Any]
    store: Path = field(default_factory=new_folder)
    figures: dict[int, dict[str, list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )

    def __post_init__(self) -> None:
        self.trainer = sharded(self.store, self.shards)
        self._time = stopwatch(type(self.model)).time
        self._recorded_pace = self._time(self.trainer.fit, self.model, self.data).pace
        self._others = iter(np.random.default_rng(0).permutation(range(_SINGLE_IDS, ROWS)))

    def time_requests(self, ids: int, baseline: Timing) -> None:
        """One id costs what its slice does, so it is the mean of one request in each slice."""
        requests: Sequence[Any] = (
            one_id_a_slice(self.store, among=range(_SINGLE_IDS))
            if ids == 1
            else [[next(self._others) for _ in range(ids)]]
        )
        plans = [self.trainer.unlearn(request, dry_run=True) for request in requests]
        times = [self._time(self.trainer.unlearn, request) for request in requests]
        own = self.figures[ids]
        own["rounds"].append(baseline.work / mean(time.work for time in times))
        own["by the clock"].append(baseline.seconds / mean(time.seconds for time in times))
        for plan, time in zip(plans, times, strict=True):
            own["estimate / time"].append(share := plan.estimated_seconds / time.with_interruptions)
            own["the same at one pace"].append(share * time.pace / self._recorded_pace)
            if 2 * plan.samples_retrained > plan.samples_full:
                self._recorded_pace = time.pace


def first_request(kind: type[Classifier], dataset: type, store: Path, sample: str) -> float:
    own, model, data = sharded(store, MOST_SHARDS), kind(), loader(dataset(*images().tensors))
    return stopwatch(kind).time(own.unlearn, sample, model=model, train_dataloaders=data).work


def in_a_new_process(action: Callable[[], float]) -> float:
    # The server has imported this script and done nothing else; imports are not timed anywhere.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(action).result()


def cut_short(kind: type[Classifier], data: DataLoader[Any], target: float) -> tuple[float, int]:
    """The work and steps of the shortest plain fit that is as accurate, to within a fifth."""
    for steps in (round(100 * 2 ** (number / 4)) for number in count()):
        work = stopwatch(kind).time(trainer(max_steps=steps).fit, model := kind(), data).work
        if accuracy(outputs(model)) >= target or steps > ROWS:
            break
    return work, steps


def speed(
    kind: type[Classifier],
    rounds: int,
    sizes: Sequence[int],
    dataset: type = TensorDataset,
    shards: Sequence[int] = (5, MOST_SHARDS),
) -> Iterator[Row]:
    """Each round times one plain retrain, and then the requests."""
    data, remaining = (loader(dataset(*images()[first:])) for first in (0, 1))
    fits = [Fitted(number, kind(), data) for number in shards]
    scores = [accuracy(outputs(fit.model)) for fit in fits]
    baselines: list[Timing] = []
    for _ in range(rounds):
        baselines.append(stopwatch(kind).time(trainer().fit, single := kind(), remaining))
        for fit in fits:
            for ids in sizes if fit.shards == MOST_SHARDS else [1]:
                fit.time_requests(ids, baselines[-1])
    name, baseline = kind.__name__, median(time.work for time in baselines)
    times = {part: [getattr(time, part) for time in baselines] for part in ("seconds", "work")}
    yield Row(name, "one model", 1, accuracy(outputs(single)), times)
    for fit, score in zip(fits, scores, strict=True):
        short, steps = cut_short(kind, remaining, score)
        shared: dict[str, Any] = {"cut short": baseline / short, "its steps": steps}
        shared["MB"] = megabytes(fit.store)
        if fit.shards == MOST_SHARDS:
            request = partial(first_request, kind, dataset, fit.store)
            firsts = [in_a_new_process(partial(request, id)) for id in one_id_a_slice(fit.store)]
            shared["new process"] = baseline / mean(firsts)
        for ids, own in fit.figures.items():
            details = {"ids": ids, "limit": 1 / share_retrained(ids, fit.shards, SLICES), **own}
            setting = f"{fit.shards} shards, {SLICES} slices"
            yield Row(name, setting, median(own["rounds"]), score, details | shared)
