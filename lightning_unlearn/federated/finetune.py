"""The baseline that only goes on training."""

from dataclasses import dataclass

from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod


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

    def change(self, departure: Departure) -> None:
        """Play one round with all remaining clients."""
        departure.train(everyone=True)
