"""An approximate method that ruins the model is told, and with held-out data is rolled back."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from lightning_unlearn.federated import Federation, FedFineTune, NoT
from tests.models import folder_content

X = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
TARGETS = {"accuracy": (X[:, 0] > 0).long(), "loss": X[:, :2] * 3}


class Linear(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        is_regression = batch[1].is_floating_point()
        loss = nn.functional.mse_loss if is_regression else nn.functional.cross_entropy
        return loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def fitted(metric):
    data = {
        name: DataLoader(TensorDataset(X[rows], TARGETS[metric][rows]), 25)
        for name, rows in {"a": slice(100), "b": slice(100, 200)}.items()
    }
    federation = Federation(Linear(), data, "store", trainer_options={"accelerator": "cpu"})
    federation.fit(3)
    return federation, (X[200:], TARGETS[metric][200:])


@pytest.mark.parametrize("metric", TARGETS)
def test_harm_on_held_out_data_is_a_miss_that_leaves_the_old_weights(metric):
    federation, (x, y) = fitted(metric)
    before, objects = weights_hash(federation.model), set(Path("store/objects").iterdir())
    missed = federation.unlearn("a", NoT(rounds=0), held_out=(x, y))
    assert missed.status == "target_missed" and weights_hash(federation.model) == before
    assert f"Rolled back: the held-out {metric} went from" in missed.notes[-1]
    assert Store("store").requests()[0].status == "open"
    assert set(Path("store/objects").iterdir()) == objects

    done = federation.unlearn("a", FedFineTune(rounds=1), held_out=(x, y))
    outputs = federation.model(x).detach()
    after = (outputs.argmax(1) == y).float() if metric == "accuracy" else (outputs - y).square()
    assert done.status == "done" and done.details["utility"]["metric"] == metric
    assert done.details["utility"]["after"] == pytest.approx(float(after.mean()), abs=1e-6)


def test_without_held_out_data_harm_is_a_warning():
    federation, held_out = fitted("accuracy")
    shutil.copytree("store", "copy")
    with pytest.warns(UnlearnWarning, match=r"harmed: the remaining clients' accuracy went from"):
        assert federation.unlearn("a", NoT(rounds=0)).status == "done"
    other = Federation(Linear(), federation.clients, "copy")
    allowed = other.unlearn("a", NoT(rounds=0), held_out=held_out, max_utility_drop=None)
    assert allowed.status == "done" and allowed.details["utility"]["after"] < 0.2


def test_data_that_cannot_be_scored_is_refused_before_the_request_is_recorded():
    federation, (x, y) = fitted("accuracy")
    before = folder_content(Path("store"))
    for options, message in (
        ({"held_out": (x[:, :3], y)}, "held_out= could not be scored"),
        ({"held_out": []}, "yields no samples"),
        ({"max_utility_drop": -1}, "max_utility_drop"),
    ):
        with pytest.raises(UnlearnError, match=message):
            federation.unlearn("a", "finetune", **options)
    assert folder_content(Path("store")) == before
