"""A method in one file, outside the package: it is only its loss."""

from dataclasses import dataclass

from lightning_unlearn import LineageCallback, Store, verify, weights_hash
from lightning_unlearn.methods import LossMethod
from lightning_unlearn.requests.receipts import read_receipt
from tests.models import loader, seeded, trainer


@dataclass
class SquaredAscent(LossMethod):
    name = "squared_ascent"

    weight: float = 1.0

    def loss(self, context, forget, retain):
        return context.loss(retain) - self.weight * context.loss(forget) ** 2


def test_the_library_runs_publishes_and_receipts_it():
    own = trainer(LineageCallback("store", ids="ids"))
    own.fit(seeded(), loader())
    method = SquaredAscent(2.0, goal=None, max_steps=5, max_utility_drop=None)
    result = own.unlearn([4, 9], method=method)
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert result.metrics["after"]["forget_loss"] > result.metrics["before"]["forget_loss"]
    assert weights_hash(result.model) == result.weights_after != result.weights_before
    assert all(exposure.forgotten for exposure in Store("store").trace([4, 9]))
    [service] = read_receipt(result.receipt)["models"]
    assert (service["method"], service["settings"]["weight"]) == ("squared_ascent", 2.0)
    assert verify(result.receipt).ok
