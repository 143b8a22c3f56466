"""What an approximate federated method is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar

from lightning_unlearn._arguments import whole_number
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.store import Guarantee


@dataclass
class FederatedMethod(ABC):
    """A change to the weights, and then ``rounds`` with the remaining clients."""

    name: ClassVar[str]
    guarantee: ClassVar[Guarantee] = "approximate"

    rounds: int

    def __post_init__(self) -> None:
        self.rounds = whole_number("rounds", self.rounds, least=0)

    @property
    def is_left_unrepaired(self) -> bool:
        """Whether the caller chose settings of their own with little or no repair."""
        defaults = {field.name: field.default for field in fields(self)}
        is_default = all(getattr(self, name) == value for name, value in defaults.items())
        return not is_default and self.rounds < max(getattr(type(self), "rounds", 0), 1)

    def check(self, departure: Departure) -> None:
        """Add to ``departure.findings``, before the request is recorded."""
        return

    def opening_rounds(self, departure: Departure) -> int:
        """How many rounds of all remaining clients the change takes, for a dry run."""
        return 1

    @abstractmethod
    def change(self, departure: Departure) -> None:
        """The method's own part, which replaces ``departure.state``."""

    def repair(self, departure: Departure) -> None:
        """Play one of the ``rounds``. By default it is FedAvg with the remaining clients."""
        departure.train()

    def run(self, departure: Departure) -> None:
        """Make the change, then repair the model."""
        self.change(departure)
        for _ in range(self.rounds):
            self.repair(departure)
