"""What an approximate method works with."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.client_task import ClientTask
from lightning_unlearn.federated.residuals import Residuals
from lightning_unlearn.federated.rounds import (
    Clients,
    Order,
    RoundOutcome,
    Rounds,
    Update,
    accepted,
    derived_seed,
)
from lightning_unlearn.federated.weighted_mean import Dropout
from lightning_unlearn.requests.findings import Findings

Combine = Callable[[State, Mapping[str, Update]], State]
"""From the weights before a round and the clients' updates to the weights after it."""

_OTHER_METHODS = "Use 'retrain', 'fedmemprune' or 'not', which ask clients only to train as usual."


@dataclass
class Departure:
    """``state`` is the model, and ``record`` is told of each round.

    ``order`` is that of the last round, and ``leaving`` gives each such client's recorded rows.
    ``new_module`` is None on a server without the module.

    After an interruption a method runs again from its beginning, and the rounds that were stored
    are skipped. So what follows a round may depend only on ``state``, ``original``, ``start`` and
    ``details``.
    """

    state: State
    start: State
    order: Order
    clients: Clients
    leaving: dict[str, float]
    remaining: list[str]
    new_module: Callable[[], nn.Module] | None
    findings: Findings
    details: dict[str, Any]
    record: Callable[[RoundOutcome], None]
    residuals: Residuals
    numbers: dict[str, int]
    """The leaving clients' numbers in the store."""
    original: State = field(init=False)

    def __post_init__(self) -> None:
        self._rounds, self.original = Rounds(self.clients, "request"), self.state
        self.fitted_rounds = self.order.number
        self._rounds_to_skip, self._stored = 0, self.state

    def resume(self, rounds: int, state: State) -> None:
        """That many rounds are stored already, and the last ended with ``state``."""
        self._rounds_to_skip, self._stored = rounds, state

    def seed(self, purpose: str) -> int:
        return derived_seed(purpose, self.order.seed)

    def require(self, method: str, task: ClientTask, names: Collection[str]) -> None:
        """Refuse unless these clients can do the task. The first of them tries it on one batch."""
        if absent := [name for name in names if not self.clients.can_perform(name, task)]:
            self.findings.refuse(
                f"{method} runs on the clients, and {some(absent)} cannot do it: it is gone, or "
                f"its app is not one from this version's client_app(). {_OTHER_METHODS}"
            )
        elif names:
            trial = {min(names): replace(task, epochs=0)}
            [(name, answer)] = self.clients.perform(trial, self.state)
            if isinstance(answer, Dropout):
                self.findings.refuse(
                    f"{method} does not work on client {name!r} ({answer}). {_OTHER_METHODS}"
                )

    def train(
        self,
        *,
        everyone: bool = False,
        task: ClientTask | None = None,
        combine: Combine | None = None,
    ) -> None:
        """One round with the remaining clients: by default their usual training, averaged."""
        if order := self._next_order():
            chosen = [name for name in self.remaining if everyone or order.chooses(name)]
            outcome = self._rounds.play(
                order, chosen, self.state, self.remaining, task, keep_updates=bool(combine)
            )
            if combine and outcome.updates:
                outcome = replace(outcome, state=combine(self.state, outcome.updates))
            self._advance(outcome)

    def ask(self, name: str, task: ClientTask, combine: Combine | None = None) -> None:
        """One round in which a leaving client does a task, and the model becomes its result.

        With ``combine``, the remaining clients train too, and it is given all the updates.
        """
        if not (order := self._next_order()):
            return
        [(_, answer)] = self.clients.perform({name: task}, self.state)
        try:
            update = accepted(answer, self.state)
        except Dropout as dropout:
            raise UnlearnError(
                f"The part of the leaving client {name!r} failed: {dropout.cause} ({dropout}). The "
                "request is pending: repeat it, with another method if need be."
            ) from dropout.__cause__
        visits = self.details.get(f"{task.counted_as}_visits", 0) + update.rows
        # More rows than were recorded would be new samples, which the request does not cover.
        rows = {name: min(update.rows, self.leaving[name])}
        if combine:
            others = self._rounds.play(
                order, self.remaining, self.state, self.remaining, keep_updates=True
            )
            state = combine(self.state, others.updates | {name: update})
            outcome = replace(others, state=state, rows=others.rows | rows)
        else:
            outcome = RoundOutcome(replace(order, epochs=1), update.state, rows, {}, "request")
        self.details[f"{task.counted_as}_visits"] = visits
        self._advance(outcome)

    def _next_order(self) -> Order | None:
        """None for a round that is stored already."""
        self.order = replace(self.order, number=self.order.number + 1)
        if not self._rounds_to_skip:
            return self.order
        self._rounds_to_skip -= 1
        self.state = self._stored
        return None

    def _advance(self, outcome: RoundOutcome) -> None:
        self.state = outcome.state
        self.record(outcome)
