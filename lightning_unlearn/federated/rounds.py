"""One round of FedAvg, wherever its clients are."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Protocol

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.federated.client_task import ClientTask
from lightning_unlearn.federated.weighted_mean import WRONG_SHAPES, Average, Dropout, checked

Purpose = Literal["fit", "request"]
_SEED_BITS = 48
_HEAVIEST = 2**53


def derived_seed(*parts: int | str) -> int:
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[: _SEED_BITS // 8])


@dataclass(frozen=True)
class Round:
    """Who took part in a round.

    Attributes:
        number: From 1. An approximate request's rounds do not count towards later ones.
        clients: Those whose updates were averaged.
        left_out: Chosen clients that were not, each with the cause: ``"dropped out"``,
            ``"wrong shapes"`` or ``"not finite"``.
        purpose: ``"fit"``, or ``"request"`` for a round of an approximate method.
    """

    number: int
    clients: list[str]
    left_out: dict[str, str]
    purpose: Purpose = "fit"


@dataclass(frozen=True)
class Order:
    """All that the server decides about a round. No client's part depends on another client."""

    number: int
    seed: int
    epochs: int
    participation: float
    config: Mapping[str, Any] = field(default_factory=dict)

    def chooses(self, name: str) -> bool:
        lot = derived_seed("choice", self.seed, self.number, name)
        return lot < self.participation * 2**_SEED_BITS

    def seed_of(self, name: str) -> int:
        return derived_seed("training", self.seed, self.number, name)


@dataclass(frozen=True)
class Update:
    state: State
    rows: float
    metrics: Mapping[str, float] = field(default_factory=dict)


class Clients(Protocol):
    """How the server reaches its clients."""

    def present(self, enough: Callable[[list[str]], bool] | None = None) -> list[str]:
        """Those in reach. Where clients can still connect, it waits a while for ``enough``."""

    def rows(self, name: str) -> int | None:
        """Its number of rows, if that is known without training."""

    def setup(self, name: str) -> dict[str, Any]:
        """Its settings that shape the bits, as far as the server can see them."""

    def train(
        self, order: Order, names: list[str], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        """An answer for each name, in that order."""

    def can_perform(self, name: str, task: ClientTask) -> bool: ...

    def perform(
        self, tasks: Mapping[str, ClientTask], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        """An answer for each name, in that order. The tasks are of one kind."""


@dataclass(frozen=True)
class RoundOutcome:
    order: Order
    state: State
    rows: dict[str, float]
    left_out: dict[str, str]
    purpose: Purpose
    updates: dict[str, Update] = field(default_factory=dict)
    """Only on demand, since they take a model's memory each."""

    @property
    def round(self) -> Round:
        return Round(self.order.number, list(self.rows), dict(self.left_out), self.purpose)

    @property
    def visits(self) -> int:
        return round(sum(self.rows.values()) * self.order.epochs)


class Rounds:
    """Plays rounds, and stops when no client works any more."""

    def __init__(self, clients: Clients, purpose: Purpose = "fit") -> None:
        self._clients, self._purpose = clients, purpose
        self._failing: set[str] = set()

    def play(
        self,
        order: Order,
        chosen: Collection[str],
        state: State,
        everyone: Collection[str],
        task: ClientTask | None = None,
        *,
        keep_updates: bool = False,
    ) -> RoundOutcome:
        """With a ``task``, the clients do that in place of their usual training."""
        average, rows, dropouts, updates = Average(state), {}, {}, {}
        # Sums of floats depend on their order.
        names = sorted(chosen)
        if task is None:
            answers = self._clients.train(order, names, state)
        else:
            tasks = {name: replace(task, seed=order.seed_of(name)) for name in names}
            answers = self._clients.perform(tasks, state)
        for name, answer in answers:
            try:
                update = accepted(answer, state)
            except Dropout as dropout:
                dropouts[name] = dropout
            else:
                average.add(update.state, update.rows)
                # A task counts its rows once for every epoch.
                rows[name] = update.rows / task.epochs if task else update.rows
                if keep_updates:
                    updates[name] = update
        self._failing = (self._failing - rows.keys()) | dropouts.keys()
        if dropouts and not rows and self._failing.issuperset(everyone):
            name, last = dropouts.popitem()
            raise UnlearnError(
                f"No client gave a usable update in round {order.number}, so that round is not "
                f"recorded. Client {name!r}: {last.cause} ({last}). Mend that, then repeat the "
                "call."
            ) from last.__cause__
        for name, failure in dropouts.items():
            warn(f"Round {order.number} leaves out client {name!r}: {failure.cause} ({failure}).")
        left_out = {name: failure.cause for name, failure in dropouts.items()}
        return RoundOutcome(order, average.result(), rows, left_out, self._purpose, updates)


def accepted(answer: Update | Dropout, state: State) -> Update:
    if isinstance(answer, Dropout):
        raise answer
    if not (isinstance(answer.rows, Real) and 0 < answer.rows < _HEAVIEST):
        raise Dropout(f"it reports {answer.rows!r} rows", WRONG_SHAPES)
    return Update(checked(answer.state, state), answer.rows)
