"""Requests for few ids and for many, beside a plain retrain and one that is cut short."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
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
    timed,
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


@dataclass
class Fitted:
    """A sharded fit, and by the number of ids what its requests have taken."""

    shards: int
    model: Classifier
    data: DataLoader[Any]
    store: Path = field(default_factory=new_folder)
    speed_ups: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    estimates: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.trainer = sharded(self.store, self.shards)
        self.trainer.fit(self.model, self.data)
        self._others = iter(np.random.default_rng(0).permutation(range(_SINGLE_IDS, ROWS)))

    def time_requests(self, ids: int, baseline: float) -> None:
        """One id costs what its slice does, so it is the mean of one request in each slice."""
        requests: Sequence[Any] = (
            one_id_a_slice(self.store, among=range(_SINGLE_IDS))
            if ids == 1
            else [[next(self._others) for _ in range(ids)]]
        )
        plans = [self.trainer.unlearn(request, dry_run=True) for request in requests]
        seconds = [timed(self.trainer.unlearn, request)[0] for request in requests]
        self.speed_ups[ids].append(baseline / mean(seconds))
        pairs = zip(plans, seconds, strict=True)
        self.estimates[ids] += [plan.estimated_seconds / real for plan, real in pairs]


def first_request(kind: type[Classifier], dataset: type, store: Path, sample: str) -> float:
    own, model, data = sharded(store, MOST_SHARDS), kind(), loader(dataset(*images().tensors))
    return timed(own.unlearn, sample, model=model, train_dataloaders=data)[0]


def in_a_new_process(action: Callable[[], float]) -> float:
    # The server has imported this script and done nothing else; imports are not timed anywhere.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(action).result()


def cut_short(kind: type[Classifier], data: DataLoader[Any], target: float) -> tuple[float, int]:
    """The seconds and steps of the shortest plain fit that is as accurate, to within a fifth."""
    for steps in (round(100 * 2 ** (number / 4)) for number in count()):
        seconds, _ = timed(trainer(max_steps=steps).fit, model := kind(), data)
        if accuracy(outputs(model)) >= target or steps > ROWS:
            break
    return seconds, steps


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
    baselines: list[float] = []
    for _ in range(rounds):
        baselines.append(timed(trainer().fit, single := kind(), remaining)[0])
        for fit in fits:
            for ids in sizes if fit.shards == MOST_SHARDS else [1]:
                fit.time_requests(ids, baselines[-1])
    name, baseline = kind.__name__, median(baselines)
    yield Row(name, "one model", 1, accuracy(outputs(single)), {"seconds": baselines})
    for fit, score in zip(fits, scores, strict=True):
        short, steps = cut_short(kind, remaining, score)
        shared: dict[str, Any] = {"cut short": baseline / short, "its steps": steps}
        shared["MB"] = megabytes(fit.store)
        if fit.shards == MOST_SHARDS:
            request = partial(first_request, kind, dataset, fit.store)
            firsts = [in_a_new_process(partial(request, id)) for id in one_id_a_slice(fit.store)]
            shared["new process"] = baseline / mean(firsts)
        for ids, speed_ups in fit.speed_ups.items():
            details = {
                "ids": ids,
                "rounds": speed_ups,
                "limit": 1 / share_retrained(ids, fit.shards, SLICES),
                "estimate / time": fit.estimates[ids],
            }
            setting = f"{fit.shards} shards, {SLICES} slices"
            yield Row(name, setting, median(speed_ups), score, details | shared)
