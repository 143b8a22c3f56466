"""What a request would cost by retraining, in shards and on a probe. It needs no torch."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import numpy as np

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import union

__all__ = ["PlannedCost", "RequestPlan", "plan"]

SHARDS = (5, 10, 20, 50)
# Sharding costs accuracy and gives an ensemble, which a smaller gain does not make up for.
_WORTHWHILE = 2.0
# The probes that are priced: an encoder's width, a trained head's, a random layer's, and epochs.
_INPUTS, _HIDDEN, _RANDOM, _EPOCHS = 1024, 256, 2048, 10


@dataclass(frozen=True)
class PlannedCost:
    """What one way of training would make a request cost.

    Attributes:
        way: ``"retrain"``, ``"sisa"``, ``"trained probe"`` or ``"ridge probe"``.
        shards: How many shards it has, for SISA.
        visits: The expected sample visits through the whole model. A probe needs none.
        seconds: The expected time.
        speed_up: The time of retraining, divided by that.
    """

    way: Literal["retrain", "sisa", "trained probe", "ridge probe"]
    shards: int | None
    visits: int
    seconds: float
    speed_up: float

    @property
    def title(self) -> str:
        """The way in words, with its shards."""
        return f"SISA, {counted(self.shards, 'shard')}" if self.shards else self.way.capitalize()


@dataclass(frozen=True, repr=False)
class RequestPlan:
    """The costs of one request. Printing it gives a table and the advice.

    Attributes:
        model: The name of the recorded model.
        rows: How many rows it was trained on.
        ids: How many unrelated ids the request is expected to have.
        costs: One for each way, with retraining first.
        sharding_pays: Whether some number of shards is at least twice as fast as retraining.
        advice: That in words, with what the estimates rest on.
    """

    model: str
    rows: int
    ids: int
    costs: list[PlannedCost]
    sharding_pays: bool
    advice: list[str]

    def __repr__(self) -> str:
        lines = [
            f"Erasing {counted(self.ids, 'id')} from {self.model!r}, of {self.rows:,} rows",
            "",
        ]
        lines.append(f"{'Way':<20}{'Sample visits':>15}{'Seconds':>12}{'Speed-up':>12}")
        for cost in self.costs:
            figures = f"{cost.visits:>15,}{cost.seconds:>12,.2f}{cost.speed_up:>11,.1f}x"
            lines.append(f"{cost.title:<20}{figures}")
        return "\n".join([*lines, "", *self.advice])


def plan(
    store: str | os.PathLike[str] | Store,
    ids: int = 1,
    *,
    name: str = "model",
    shards: Sequence[int] = SHARDS,
    slices: int = 1,
    seconds: float | None = None,
) -> RequestPlan:
    """Estimate what a request would cost under each way of training. Nothing is changed.

    Args:
        store: The store, or its folder.
        ids: How many unrelated ids a request is expected to have. One subject's rows count as one,
            since they share a shard.
        name: The recorded model, whose fit gives the rows, the epochs and the time.
        shards: The numbers of shards to price.
        slices: The slices in each shard.
        seconds: How long a retraining takes. By default, as long as the recorded fit did.

    Returns:
        The costs, and whether sharding would pay.

    Raises:
        UnlearnError: If the model has no finished training, or a number is not valid.
    """
    opened = Store(store)
    model = opened.lineage.require(name)
    runs = opened.lineage.runs(model)
    rows = len(union(map(opened.lineage.used, runs)))
    if not (rows and model.weights):
        raise UnlearnError(
            f"The store has no finished training of {model.label!r} to plan from. Fit it with the "
            "callback first."
        )
    ids, slices = whole_number("ids", ids, 1, rows), whole_number("slices", slices, 1, 1000)
    sizes = sorted({whole_number("shards", size, 1) for size in np.ravel(shards).tolist()})
    whole = _fit_seconds(opened, model) if seconds is None else positive_number("seconds", seconds)
    visits = sum(run.samples_trained for run in runs)
    ways: list[tuple[Literal["retrain", "sisa"], int | None, float]] = [("retrain", None, 1.0)]
    ways += [("sisa", size, share_retrained(ids, size, slices)) for size in sizes]
    costs = [PlannedCost(w, n, round(visits * s), whole * s, 1 / s) for w, n, s in ways]
    rate = _operations_a_second()
    trained = 4 * rows * _EPOCHS * _INPUTS * _HIDDEN / rate
    # A subtraction and a factorisation, in float64 at half the rate.
    ridge = 2 * (ids * _RANDOM * (_RANDOM + 2 * _INPUTS) + _RANDOM**3 / 3) / rate
    costs.append(PlannedCost("trained probe", None, 0, trained, whole / trained))
    costs.append(PlannedCost("ridge probe", None, 0, ridge, whole / ridge))
    paying = [cost for cost in costs if cost.shards and cost.speed_up >= _WORTHWHILE]
    advice = [_verdict(ids, paying, sizes), *_GROUNDS]
    return RequestPlan(model.label, rows, ids, costs, bool(paying), advice)


def share_retrained(ids: int, shards: int, slices: int) -> float:
    """The expected share of a fit that SISA redoes, for ids that fall at random.

    Stage r trains on r slices, and is redone unless all of the ids miss those.
    """
    stages = np.arange(1, slices + 1)
    redone = 1 - (1 - stages / (shards * slices)) ** ids
    return float(np.average(redone, weights=stages))


_GROUNDS = (
    "A probe needs a pretrained encoder, and is less accurate where that does not suit the data.",
    f"The probes' times are the arithmetic alone, on this machine, for {_INPUTS:,} features: "
    f"{_EPOCHS} epochs of a head with {_HIDDEN} hidden units, or a random layer of {_RANDOM:,}. "
    "Expect up to three times as much.",
)


def _verdict(ids: int, paying: list[PlannedCost], sizes: list[int]) -> str:
    if paying:
        return (
            f"Sharding would pay from {paying[0].shards} shards up, where it is "
            f"{paying[0].speed_up:.1f}x faster. It lowers the accuracy, and gives an ensemble."
        )
    return (
        f"Sharding would not pay: with up to {counted(max(sizes, default=1), 'shard')}, a request "
        f"for {counted(ids, 'id')} retrains more than half of them. Retrain, or use a probe."
    )


def _fit_seconds(store: Store, model: Model) -> float:
    """Of the fit itself, since a request may have redone only a part."""
    while model.request and model.replaces:
        model = store.lineage.model(model.replaces)
    published = (e for e in store.journal.ledger.entries() if e.kind == "model.published")
    ended = next((entry.time for entry in published if entry.payload["model"] == model.id), None)
    if ended is None:
        raise UnlearnError(f"The first fit of {model.name!r} did not finish. Give seconds=.")
    return (datetime.fromisoformat(ended) - datetime.fromisoformat(model.began)).total_seconds()


def _operations_a_second() -> float:
    matrix, best = np.ones((512, 512), np.float32), float("inf")
    for _ in range(5):
        began = time.perf_counter()
        np.dot(matrix, matrix.T.copy())
        best = min(best, time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / best
