"""What an approximate federated method is, and the two baselines."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.rounds import (
    Ascent,
    Clients,
    Order,
    RoundOutcome,
    Rounds,
    accepted,
    derived_seed,
)
from lightning_unlearn.federated.weighted_mean import Dropout
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Guarantee


@dataclass
class Departure:
    """What a method works with. ``state`` is the model, and ``record`` is told of each round.

    ``order`` is that of the last round, and ``leaving`` gives each such client's recorded rows.
    ``new_module`` is None on a server without the module.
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

    def __post_init__(self) -> None:
        self._rounds = Rounds(self.clients, "request")

    def seed(self, purpose: str) -> int:
        return derived_seed(purpose, self.order.seed)

    def train(self, *, everyone: bool = False) -> None:
        """One round of FedAvg with the remaining clients."""
        order = self._next_order()
        chosen = [name for name in self.remaining if everyone or order.chooses(name)]
        self._advance(self._rounds.play(order, chosen, self.state, self.remaining))

    def ascend(self, name: str, ascent: Ascent) -> None:
        try:
            update = accepted(self.clients.ascend(name, self.state, ascent), self.state)
        except Dropout as dropout:
            raise UnlearnError(
                f"The gradient ascent of client {name!r} failed: {dropout.cause} ({dropout}). The "
                "request is pending: repeat it, with another method if need be."
            ) from dropout.__cause__
        # More rows than were recorded would be new samples, which the request does not cover.
        rows = min(update.rows, self.leaving[name])
        order = replace(self._next_order(), epochs=1)
        self.details["ascent_visits"] = self.details.get("ascent_visits", 0) + update.rows
        self._advance(RoundOutcome(order, update.state, {name: rows}, {}, "request"))

    def _next_order(self) -> Order:
        self.order = replace(self.order, number=self.order.number + 1)
        return self.order

    def _advance(self, outcome: RoundOutcome) -> None:
        self.state = outcome.state
        self.record(outcome)


@dataclass
class FederatedMethod(ABC):
    """A change that opens with one round of all remaining clients, then ``rounds`` more."""

    name: ClassVar[str]
    guarantee: ClassVar[Guarantee] = "approximate"

    rounds: int

    def check(self, departure: Departure) -> None:
        """Add to ``departure.findings``, before the request is recorded."""
        return

    @abstractmethod
    def change(self, departure: Departure) -> None:
        """The method's own part, which replaces ``departure.state``."""

    def run(self, departure: Departure) -> None:
        """Make the change, then fine-tune with the remaining clients."""
        self.change(departure)
        for _ in range(self.rounds):
            departure.train()


@dataclass(kw_only=True)
class FedFineTune(FederatedMethod):
    """FedAvg with the remaining clients, and nothing else. What was memorised mostly stays.

    Attributes:
        rounds: Of fine-tuning, after one round of all remaining clients.

    Raises:
        UnlearnError: If ``rounds`` is no whole number from 0 up.
    """

    name = "finetune"

    rounds: int = 10

    def __post_init__(self) -> None:
        self.rounds = whole_number("rounds", self.rounds, least=0)

    def change(self, departure: Departure) -> None:
        """Play one round with all remaining clients."""
        departure.train(everyone=True)


@dataclass(kw_only=True)
class ProjectedAscent(FederatedMethod):
    """The leaving client climbs its own loss, near the others' model (after arXiv 2207.05521).

    It needs that client and its data one last time.

    Attributes:
        rounds: Of fine-tuning with the remaining clients, after the ascent.
        lr: Of the ascent, which is SGD with momentum 0.9 and gradients clipped to norm 5.
        epochs: The most passes over the client's data.
        radius: How far the weights may move, as a share of their distance from the start.
        max_loss: The ascent ends at the first batch with this loss.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "projected_ascent"

    rounds: int = 10
    lr: float = 0.01
    epochs: int = 5
    radius: float = 1 / 3
    max_loss: float = 5.0

    def __post_init__(self) -> None:
        self.rounds = whole_number("rounds", self.rounds, least=0)
        self.epochs = whole_number("epochs", self.epochs, least=1)
        for name in ("lr", "radius", "max_loss"):
            setattr(self, name, positive_number(name, getattr(self, name)))

    def check(self, departure: Departure) -> None:
        """Refuse if a leaving client is not there to do the ascent."""
        if absent := [n for n in departure.leaving if not departure.clients.can_ascend(n)]:
            departure.findings.refuse(
                f"Gradient ascent runs on the leaving client, and {some(absent)} cannot do it: it "
                "is gone, or its app is not one from client_app(). Use another method."
            )
        departure.findings.note("The leaving clients' data was read once more, for the ascent.")

    def change(self, departure: Departure) -> None:
        """Play one round without the leaving clients, then have each of them climb."""
        departure.train(everyone=True)
        moves = [
            (value - departure.start[name]).nan_to_num(0.0).float()
            for name, value in departure.state.items()
            if isinstance(value, Tensor) and value.is_floating_point() and "running_" not in name
        ]
        radius = self.radius * float(nn.utils.get_total_norm(moves))
        for name in departure.leaving:
            seed = derived_seed(departure.seed("ascent"), name)
            departure.ascend(name, Ascent(radius, self.lr, self.epochs, self.max_loss, seed))
