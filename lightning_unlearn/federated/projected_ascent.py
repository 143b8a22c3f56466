"""Projected gradient ascent (after Halimi et al., arXiv 2207.05521)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn.federated.client_task import GRADIENT_CLIP, ClientCopy, ClientTask
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.rounds import derived_seed
from lightning_unlearn.federated.state_vectors import change

_MOMENTUM = 0.9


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
        super().__post_init__()
        self.epochs = whole_number("epochs", self.epochs, least=1)
        for name in ("lr", "radius", "max_loss"):
            setattr(self, name, positive_number(name, getattr(self, name)))

    def check(self, departure: Departure) -> None:
        """Refuse if a leaving client is not there to do the ascent."""
        departure.require("Gradient ascent", self._ascent(0.0, 0), departure.leaving)
        departure.findings.note("The leaving clients' data was read once more, for the ascent.")

    def change(self, departure: Departure) -> None:
        """Play one round without the leaving clients, then have each of them climb."""
        departure.train(everyone=True)
        moves = [part.float() for part in change(departure.start, departure.state).values()]
        distance = float(nn.utils.get_total_norm(moves))
        radius = departure.details.setdefault("radius", self.radius * distance)
        for name in departure.leaving:
            departure.ask(name, self._ascent(radius, derived_seed(departure.seed("ascent"), name)))

    def _ascent(self, radius: float, seed: int) -> "Ascent":
        limits = {"radius": radius, "lr": self.lr, "max_loss": self.max_loss}
        return Ascent(**limits, epochs=self.epochs, seed=seed)


@dataclass(frozen=True, kw_only=True)
class Ascent(ClientTask):
    """Climb the loss within ``radius`` of the weights, until a batch reaches ``max_loss``."""

    action = "unlearn_ascend"
    counted_as = "ascent"

    radius: float
    lr: float
    max_loss: float

    def run(self, client: ClientCopy) -> None:
        weights = list(client.weights.values())
        centre = [weight.detach().clone() for weight in weights]
        optimizer = torch.optim.SGD(weights, self.lr, _MOMENTUM, maximize=True)
        for batch in client.batches(self.epochs):
            if not (loss := client.loss(batch)) < self.max_loss:
                break
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, GRADIENT_CLIP)
            optimizer.step()
            _project(weights, centre, self.radius)


@torch.no_grad()
def _project(weights: Sequence[Tensor], centre: list[Tensor], radius: float) -> None:
    pairs = list(zip(weights, centre, strict=True))
    distance = float(nn.utils.get_total_norm([weight - middle for weight, middle in pairs]))
    for weight, middle in pairs if distance > radius else ():
        weight.lerp_(middle, 1 - radius / distance)
