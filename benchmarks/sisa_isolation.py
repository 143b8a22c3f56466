"""What it costs to check isolation: a checked request, an assumed one and one read of the rows."""

import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
from numpy.typing import NDArray
from sharded_models import (
    ROWS,
    SLICES,
    Classifier,
    Row,
    accuracy,
    images,
    loader,
    new_folder,
    one_id_a_slice,
    outputs,
    trainer,
)
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_unlearn import SISACallback, Store, UnlearnResult
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.isolation.rows import reader_of

SHARDS = 20
Seconds = NDArray[np.float64]
"""By the clock, and of this process's CPU."""


class OwnDataset(TensorDataset):
    """Like any dataset of a user's own, it has its rows read one by one for their digests."""


def timed_twice(action: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Seconds, Any]:
    started = time.perf_counter(), time.process_time()
    value = action(*arguments, **options)
    return np.array([time.perf_counter(), time.process_time()]) - started, value


def sharded(store: Path, ids: NDArray[np.int64]) -> Any:
    return trainer(SISACallback(store, shards=SHARDS, slices=SLICES, aggregate="probs", ids=ids))


def request(
    kind: type[Classifier], store: Path, sample: str, ids: Any, data: Dataset[Any], *, check: bool
) -> tuple[Seconds, UnlearnResult]:
    """With objects that are built anew, under the seed, from the rows that remain."""
    L.seed_everything(0, verbose=False)
    own, given = sharded(store, ids), {"model": kind(), "train_dataloaders": loader(data)}
    seconds, result = timed_twice(own.unlearn, sample, check=check, **given)
    if (result.isolation == "checked") != check or len(result.shards) != 1:
        raise SystemExit(f"This is not the request that was to be timed:\n{result}")
    return seconds, result


def read_once(rows: DataLoader[Any]) -> None:
    for _ in rows:
        pass


def digests(store: Path, data: Dataset[Any]) -> Seconds:
    """What a fit spends on the digests of its rows."""
    fit_data = FitData(Store(store), IdColumns(ids=np.arange(ROWS)), loader(data))
    return timed_twice(reader_of(fit_data, own_seeds=True).read, None)[0]


def checking(kind: type[Classifier], rounds: int) -> Iterator[Row]:
    """Each request is served in three copies of one store, and must give one set of weights."""
    ids, model = np.arange(ROWS), kind()
    ways = {
        "assumed": (TensorDataset, False),
        "checked": (TensorDataset, True),
        "checked, own dataset": (OwnDataset, True),
    }
    stores = {way: new_folder() for way in ways}
    fit, _ = timed_twice(sharded(stores["assumed"], ids).fit, model, loader())
    for way in [*ways][1:]:
        shutil.copytree(stores["assumed"], stores[way], dirs_exist_ok=True)
    shares = {
        f"digests of {name}, % of the fit": 100 * digests(stores["assumed"], data) / fit
        for name, data in (("tensors", images()), ("an own dataset", OwnDataset(*images().tensors)))
    }
    times: dict[str, list[Seconds]] = {name: [] for name in ("retrain", "read", *ways)}
    for _ in range(rounds):
        remaining = loader(TensorDataset(*images()[ids]))
        times["retrain"].append(timed_twice(trainer().fit, kind(), remaining)[0])
        for sample in one_id_a_slice(stores["assumed"]):
            ids = ids[ids != int(sample)]
            columns, weights = images()[ids], set()
            times["read"].append(timed_twice(read_once, loader(TensorDataset(*columns)))[0])
            for way, (dataset, check) in ways.items():
                data = dataset(*columns)
                seconds, result = request(kind, stores[way], sample, ids, data, check=check)
                times[way].append(seconds)
                weights.add(result.weights_after)
            if len(weights) > 1:
                raise SystemExit("A checked request and an assumed one gave different weights.")
    mean = {name: np.mean(seconds, 0) for name, seconds in times.items()}
    score = accuracy(outputs(model))
    baselines = {"retrain": mean["retrain"], "one read": mean["read"], "fit": fit}
    yield Row(kind.__name__, "seconds as [clock, CPU]", 1, score, baselines | shares)
    for way in ways:
        speed_up = mean["retrain"] / mean[way]
        details = {"seconds": mean[way], "speed-up": speed_up}
        details["checking, in reads"] = (mean[way] - mean["assumed"]) / mean["read"]
        yield Row(kind.__name__, f"{SHARDS} shards, {way}", speed_up[0], score, details)
