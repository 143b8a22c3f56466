"""For ridge regression, one Newton step is retraining."""

import lightning as L
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.utils.data import TensorDataset

from lightning_unlearn import weights_hash
from lightning_unlearn.methods import Context, InfluenceUpdate
from tests.methods.cases import rows
from tests.models import trainer

PENALTY = 0.3
CHANCE = torch.Generator().manual_seed(0)
X = torch.randn(130, 8, generator=CHANCE, dtype=torch.float64)
Y = X @ torch.arange(8.0).double() + 3 * torch.randn(130, generator=CHANCE).double()
DATA = TensorDataset(X, Y)


def optimum(start):
    """Of the mean squared error plus PENALTY times the squared weights, on rows from ``start``."""
    ridge = Ridge(alpha=PENALTY * (len(X) - start), fit_intercept=False)
    return torch.from_numpy(ridge.fit(X[start:].numpy(), Y[start:].numpy()).coef_)


class Regression(L.LightningModule):
    def __init__(self, weights, penalty=PENALTY):
        super().__init__()
        self.weights, self.penalty = torch.nn.Parameter(weights), penalty

    def forward(self, x):
        return x.to(self.weights) @ self.weights

    def training_step(self, batch):
        error = (self(batch[0]) - batch[1].to(self.weights)).square().mean()
        return error + self.penalty * self.weights.square().sum()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
@pytest.mark.parametrize("as_weight_decay", [False, True])
def test_it_lands_on_the_retrained_optimum(dtype, tolerance, as_weight_decay):
    model = Regression(optimum(0).to(dtype), 0 if as_weight_decay else PENALTY)
    method = InfluenceUpdate(weight_decay=2 * PENALTY * as_weight_decay)
    assert (optimum(0) - optimum(20)).abs().max() > 0.05
    for start, stop in ((0, 20), (20, 21)):
        data = {"forget": rows(range(start, stop), DATA), "retain": rows(range(stop, 130), DATA)}
        result = trainer().unlearn(method=method, model=model, **data)
        assert (result.status, result.guarantee) == ("done", "approximate")
        torch.testing.assert_close(model.weights.double(), optimum(stop), atol=tolerance, rtol=0)


def test_a_model_that_was_not_at_its_optimum_is_not_passed_off_as_retrained():
    model = Regression(optimum(0) + 1)
    before = weights_hash(model)
    outcome = InfluenceUpdate().run(Context(model, rows(range(20), DATA), DATA[20:]))
    assert not outcome.met and "did not end at the optimum" in outcome.notes[0]
    assert weights_hash(model) == before
