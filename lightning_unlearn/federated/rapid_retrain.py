"""Rapid retraining (Liu et al., arXiv 2203.07320)."""

from dataclasses import dataclass

import torch

from lightning_unlearn._arguments import positive_number, real_number
from lightning_unlearn.federated.client_task import ClientCopy, ClientTask
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.functional.gradients import evaluating, gradient
from lightning_unlearn.functional.per_sample import PerSampleGradients


@dataclass(kw_only=True)
class RapidRetrain(FederatedMethod):
    """Trains again from the starting weights, for few rounds, with an optimiser of its own.

    Each step is divided by the diagonal of the empirical Fisher matrix. The leaving client plays
    no part. The result is still called approximate, since it is not what your own training would
    have given without that client.

    Attributes:
        rounds: Of the remaining clients.
        lr: The length of a step, before the division.
        damping: Is added to the diagonal, so that no learning rate exceeds ``lr / damping``.
        betas: How slowly the running means of the gradient and of the squared diagonal change.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "rapid_retrain"

    rounds: int = 10
    lr: float = 0.01
    damping: float = 0.03
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rounds = int(positive_number("rounds", self.rounds))
        self.lr = positive_number("lr", self.lr)
        self.damping = positive_number("damping", self.damping)
        first, second = (real_number("betas", beta, 0, 0.999999) for beta in self.betas)
        self.betas = first, second

    def check(self, departure: Departure) -> None:
        """Refuse unless every remaining client can take such steps."""
        departure.require("RapidRetrain", self._task(departure), departure.remaining)

    def opening_rounds(self, departure: Departure) -> int:
        """None: the server goes back to the start by itself."""
        return 0

    def change(self, departure: Departure) -> None:
        """Go back to the starting weights."""
        departure.state = departure.start

    def repair(self, departure: Departure) -> None:
        """Play one round with the Fisher steps."""
        departure.train(task=self._task(departure))

    def _task(self, departure: Departure) -> "FisherDescent":
        return FisherDescent(
            epochs=departure.order.epochs,
            lr=self.lr,
            damping=self.damping,
            beta1=self.betas[0],
            beta2=self.betas[1],
        )


@dataclass(frozen=True, kw_only=True)
class FisherDescent(ClientTask):
    """Adam's rule, with the mean squared gradient of single samples in place of the gradient."""

    action = "unlearn_fisher"
    learns_statistics = True

    lr: float
    damping: float
    beta1: float
    beta2: float

    def run(self, client: ClientCopy) -> None:
        weights = client.weights
        by_sample = PerSampleGradients(client.module, lambda _, batch: client.loss(batch))
        means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        squares = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for step, batch in enumerate(client.batches(max(self.epochs, 1)), 1):
            with evaluating(client.module):
                # Each row is a sample's share of the mean gradient.
                shares = by_sample(batch)[0].squares()
            if not self.epochs:
                return
            for name, part in gradient(client.loss(batch), weights).items():
                fisher = shares[name] * count_rows(batch)
                mean = means[name].lerp_(part.to(means[name]), 1 - self.beta1)
                square = squares[name].lerp_(fisher.square().to(mean), 1 - self.beta2)
                divisor = (square / (1 - self.beta2**step)).sqrt_().add_(self.damping)
                size = self.lr / (1 - self.beta1**step)
                weights[name].detach().addcdiv_(mean, divisor, value=-size)
