"""FedAU: unlearning with an auxiliary head (after Gu et al., arXiv 2405.15474)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.federated.client_task import ClientCopy, ClientTask
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.rounds import derived_seed
from lightning_unlearn.functional.gradients import evaluating

_BATCH, _MOMENTUM, _WEIGHT_DECAY = 128, 0.9, 5e-4


@dataclass(kw_only=True)
class FedAU(FederatedMethod):
    """Mixes the last linear layer with a copy that learnt wrong labels for the leaving client.

    In the paper that client trains the copy during the fit. Here it does so when it leaves, on the
    final features, so the fit needs no preparation. All other layers keep what they learnt.

    Attributes:
        rounds: Of fine-tuning with the remaining clients afterwards. The paper has none.
        alpha: The copy's share of the new layer. The paper's 0.9 ruins a model whose features
            were not trained along with the copy.
        lr: Of the copy's SGD, with momentum 0.9 and weight decay 5e-4.
        epochs: Passes over the client's features. Before every second one, the copy moves halfway
            back to the layer.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "fedau"

    rounds: int = 0
    alpha: float = 0.5
    lr: float = 0.01
    epochs: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = positive_number("alpha", self.alpha, most=1)
        self.lr = positive_number("lr", self.lr)
        self.epochs = whole_number("epochs", self.epochs, least=1)

    def check(self, departure: Departure) -> None:
        """Refuse unless the leaving clients are there, and the model ends in a linear layer."""
        departure.require("FedAU", self._task(0), departure.leaving)
        departure.findings.note(
            "The leaving clients' data was read once more, for the auxiliary head. The layers "
            "before the last keep what they learnt from it."
        )

    def opening_rounds(self, departure: Departure) -> int:
        """None: only the leaving clients work."""
        return 0

    def change(self, departure: Departure) -> None:
        """Have each leaving client train a copy of the last layer, and mix it in."""
        for name in departure.leaving:
            departure.ask(name, self._task(derived_seed(departure.seed("labels"), name)))

    def _task(self, seed: int) -> "WrongLabels":
        return WrongLabels(alpha=self.alpha, lr=self.lr, epochs=self.epochs, seed=seed)


@dataclass(frozen=True, kw_only=True)
class WrongLabels(ClientTask):
    """Teach a copy of the last layer one random wrong label for each row, and mix it in."""

    action = "unlearn_wrong_labels"

    alpha: float
    lr: float

    def run(self, client: ClientCopy) -> None:
        layer, features, labels = _last_layer(client, whole_pass=self.epochs > 0)
        classes = layer.out_features
        wrong = (labels + torch.randint(1, classes, labels.shape).to(labels)) % classes
        own = [weight.detach() for weight in layer.parameters()]
        copy = [weight.to(features, copy=True).requires_grad_() for weight in own]
        optimizer = torch.optim.SGD(copy, self.lr, _MOMENTUM, weight_decay=_WEIGHT_DECAY)
        for epoch in range(self.epochs):
            if epoch % 2 == 0:
                _mix(copy, own, 0.5)
            for rows in torch.randperm(len(labels)).split(_BATCH):
                optimizer.zero_grad()
                F.cross_entropy(F.linear(features[rows], *copy), wrong[rows]).backward()
                optimizer.step()
        _mix(own, copy, self.alpha)


@torch.no_grad()
def _mix(weights: list[Tensor], others: list[Tensor], share: float) -> None:
    for weight, other in zip(weights, others, strict=True):
        weight.lerp_(other.to(weight), share)


@torch.no_grad()
def _last_layer(client: ClientCopy, *, whole_pass: bool) -> tuple[nn.Linear, Tensor, Tensor]:
    """The linear layer that runs last, with its inputs and the labels of the client's rows."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    for part in client.module.modules():
        if isinstance(part, nn.Linear):
            part.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0])))
    features, labels = [], []
    with evaluating(client.module):
        for batch in client.batches():
            calls.clear()
            scores, own = client.classified(batch)
            if not calls or (len(calls[-1][1]), calls[-1][0].out_features) != scores.shape:
                raise UnlearnError("it needs a model whose scores come from a torch.nn.Linear")
            features.append(calls[-1][1].flatten(1).float())
            labels.append(own)
            if not whole_pass:
                break
    return calls[-1][0], torch.cat(features), torch.cat(labels)
