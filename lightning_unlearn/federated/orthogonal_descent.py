"""FedOSD: orthogonal steepest descent (Pan et al., arXiv 2412.20200)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._weights.hashes import State
from lightning_unlearn.federated.client_task import GRADIENT_CLIP, ClientCopy, ClientTask
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.rounds import Update, derived_seed
from lightning_unlearn.federated.state_vectors import change, moved
from lightning_unlearn.functional.gradients import Vector, blend, inner, length

# A remainder this much shorter than its vector is rounding, and has no direction.
_NEGLIGIBLE = 1e-4


@dataclass(kw_only=True)
class FedOSD(FederatedMethod):
    """The leaving client unlearns in a direction that the other clients' updates do not share.

    The rounds that follow never move the weights back towards those from before the request.

    Attributes:
        rounds: Of recovery with the remaining clients.
        unlearning_rounds: Before those, for each leaving client. All remaining clients take part.
        lr: Of the leaving client's SGD on ``-log(1 - p / 2)``, where ``p`` is the probability of
            the true class. The others train as usual.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "fedosd"

    rounds: int = 3
    unlearning_rounds: int = 3
    lr: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unlearning_rounds = whole_number("unlearning_rounds", self.unlearning_rounds, least=1)
        self.lr = positive_number("lr", self.lr)

    def check(self, departure: Departure) -> None:
        """Refuse unless the leaving clients are there, and the model is a classifier."""
        departure.require("FedOSD", BoundedDescent(lr=self.lr, epochs=1), departure.leaving)
        departure.findings.note("The leaving clients' data was read again, to unlearn it.")

    def opening_rounds(self, departure: Departure) -> int:
        """The unlearning rounds of all leaving clients."""
        return self.unlearning_rounds * len(departure.leaving)

    def change(self, departure: Departure) -> None:
        """Play the unlearning rounds."""
        for number in range(self.unlearning_rounds):
            for name in departure.leaving:
                seed = derived_seed(departure.seed("unlearning"), name, number)
                task = BoundedDescent(lr=self.lr, epochs=1, seed=seed)
                departure.ask(name, task, partial(_unlearning_step, name))

    def repair(self, departure: Departure) -> None:
        """Play one round of recovery."""
        departure.train(combine=partial(_recovery_step, departure.original))


@dataclass(frozen=True, kw_only=True)
class BoundedDescent(ClientTask):
    """SGD on a loss that falls as the true class becomes unlikely, and cannot explode."""

    action = "unlearn_bounded_descent"

    lr: float

    def run(self, client: ClientCopy) -> None:
        weights = list(client.weights.values())
        optimizer = torch.optim.SGD(weights, self.lr)
        for batch in client.batches(max(self.epochs, 1)):
            loss = unlearning_loss(*client.classified(batch))
            if not self.epochs:
                return
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, GRADIENT_CLIP)
            optimizer.step()


def unlearning_loss(scores: Tensor, labels: Tensor) -> Tensor:
    return -torch.log1p(-scores.softmax(1).gather(1, labels[:, None]) / 2).mean()


def orthogonal_to(vector: Vector, others: Sequence[Vector]) -> Vector:
    """What is left of ``vector`` outside the span of ``others``, at its former length."""
    gram = torch.tensor([[inner(a, b) for b in others] for a in others], dtype=torch.float64)
    products = torch.tensor([inner(other, vector) for other in others], dtype=torch.float64)
    shares = torch.linalg.pinv(gram, rtol=1e-7, hermitian=True) @ products if others else []
    left = vector
    for share, other in zip(shares, others, strict=True):
        left = blend(1, left, -float(share), other)
    before, after = length(vector), length(left)
    scale = before / after if after > _NEGLIGIBLE * before else 0.0
    return {name: part * scale for name, part in left.items()}


def _unlearning_step(leaving: str, state: State, updates: Mapping[str, Update]) -> State:
    moves = {name: change(state, update.state) for name, update in updates.items()}
    own = moves.pop(leaving)
    return moved(state, orthogonal_to(own, list(moves.values())))


def _recovery_step(original: State, state: State, updates: Mapping[str, Update]) -> State:
    away, rows = change(original, state), sum(update.rows for update in updates.values())
    mean = {name: torch.zeros_like(part) for name, part in away.items()}
    for update in updates.values():
        move = change(state, update.state)
        move = orthogonal_to(move, [away]) if inner(move, away) < 0 else move
        mean = blend(1, mean, update.rows / rows, move)
    return moved(state, mean)
