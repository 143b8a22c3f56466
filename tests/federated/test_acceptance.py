"""An approximate method that ruins the model, or leaves the client known, is rolled back."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from lightning_unlearn.federated import Federation, FedFineTune, FedMemPrune, NoT
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.recognition import recognitions, shortfall
from lightning_unlearn.methods._approximate.scorer import Scores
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
    assert done.status == "done" and any("Nothing shows that" in note for note in done.notes)
    assert done.metrics["after"][f"held_out_{metric}"] == pytest.approx(
        float(after.mean()), abs=1e-6
    )


def test_without_held_out_data_harm_from_a_shortened_repair_is_a_warning():
    federation, held_out = fitted("accuracy")
    shutil.copytree("store", "copy")
    with pytest.warns(UnlearnWarning, match=r"harmed: the retain accuracy went from"):
        assert federation.unlearn("a", NoT(rounds=0)).status == "done"
    other = Federation(Linear(), federation.clients, "copy")
    allowed = other.unlearn("a", NoT(rounds=0), held_out=held_out, max_utility_drop=None)
    assert allowed.status == "done" and allowed.metrics["after"]["held_out_accuracy"] < 0.2


@dataclass(kw_only=True)
class Scale(FederatedMethod):
    name = "scale"
    rounds: int = 0
    factor: float = -1

    def change(self, departure):
        departure.state = {name: self.factor * value for name, value in departure.state.items()}


@pytest.mark.parametrize("metric", TARGETS)
def test_ruin_at_a_methods_defaults_is_a_miss_even_without_held_out_data(metric):
    federation, _ = fitted(metric)
    before = weights_hash(federation.model)
    ruined = federation.unlearn("a", Scale())
    assert ruined.status == "target_missed" and f"retain {metric} went" in ruined.notes[-1]
    infinite = federation.unlearn("a", Scale(factor=torch.inf), max_utility_drop=None)
    assert infinite.status == "target_missed" and "no longer finite" in infinite.notes[-1]
    assert weights_hash(federation.model) == before


def test_data_that_cannot_be_scored_is_refused_before_the_request_is_recorded():
    federation, (x, y) = fitted("accuracy")
    before = folder_content(Path("store"))
    for options, message in (
        ({"held_out": (x[:, :3], y)}, "held_out= could not be scored"),
        ({"forget": (x, y)}, "Pass held_out= as well"),
        ({"held_out": []}, "yields no samples"),
        ({"max_utility_drop": -1}, "max_utility_drop"),
    ):
        with pytest.raises(UnlearnError, match=message):
            federation.unlearn("a", "finetune", **options)
    assert folder_content(Path("store")) == before


class Wide(Linear):
    def __init__(self, inputs, classes):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, classes))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def federation_of(module, parts, rounds):
    loaders = {name: DataLoader(TensorDataset(*rows), 100) for name, rows in parts.items()}
    options = {"local_epochs": 5, "trainer_options": {"accelerator": "cpu"}}
    federation = Federation(module, loaders, "store", **options)
    federation.fit(rounds)
    return federation


@dataclass(kw_only=True)
class NeverSaysTwo(FederatedMethod):
    name = "never_says_two"
    rounds: int = 0

    def change(self, departure):
        bias = departure.state["layer.2.bias"] - torch.tensor([0, 0, 100.0])
        departure.state = departure.state | {"layer.2.bias": bias}


@pytest.mark.parametrize(("owners", "status"), [("ab", "target_missed"), ("a", "done")])
def test_losing_a_rare_class_is_harm_unless_it_leaves_with_the_client(owners, status):
    y = torch.tensor([0, 1] * 12 + [2]).repeat(32)
    x = nn.functional.one_hot(y, 4) + 0.1 * X.repeat(2, 1)
    parts = {"a": (x[:100], y[:100]), "b": (x[100:200], y[100:200])}
    if "b" not in owners:
        parts["b"] = tuple(part[parts["b"][1] < 2] for part in parts["b"])
    federation = federation_of(Wide(4, 3), parts, rounds=15)
    assert (federation.model(x).argmax(1) == y).float().mean() > 0.99
    result = federation.unlearn("a", NeverSaysTwo(), held_out=(x[200:], y[200:]))
    assert result.status == status
    assert ("of class 2 went from 1 to 0" in result.notes[-1]) == (status == "target_missed")


def test_a_client_that_is_still_recognised_is_a_miss():
    chance = torch.Generator().manual_seed(0)
    x = torch.randn(800, 60, generator=chance)
    y = (x[:, 0] + torch.randn(800, generator=chance) > 0).long()
    parts = {"a": (x[:100], y[:100]), "b": (x[100:400], y[100:400])}
    federation = federation_of(Wide(60, 2), parts, rounds=10)
    before = weights_hash(federation.model)
    given = {"forget": parts["a"], "held_out": (x[400:], y[400:]), "max_utility_drop": None}

    missed = federation.unlearn("a", FedFineTune(rounds=0), **given)
    assert missed.status == "target_missed" and weights_hash(federation.model) == before
    assert "still recognises the rows" in missed.notes[-1]
    assert missed.metrics["attempted"]["accuracy_auc"] > 0.55

    done = federation.unlearn("a", FedMemPrune(ratio=0.99, rounds=3), **given)
    assert done.status == "done" and not any("Nothing shows" in note for note in done.notes)
    accuracy = (federation.model(x[:100]).argmax(1) == y[:100]).float().mean()
    assert done.metrics["after"]["forget_accuracy"] == pytest.approx(float(accuracy))
    assert done.metrics["before"]["forget_accuracy"] > accuracy + 0.1


def test_recognition_is_the_mann_whitney_test():
    chance = torch.Generator().manual_seed(0)
    own, others = (torch.randint(5, (size,), generator=chance).double() for size in (40, 90))
    found = recognitions(Scores(own - 1), Scores(others))["loss"]
    reference = stats.mannwhitneyu(others, own - 1, alternative="greater", use_continuity=False)
    assert found.auc == pytest.approx(reference.statistic / (40 * 90))
    assert stats.norm.sf((found.auc - 0.5) / found.error) == pytest.approx(reference.pvalue)


def test_unseen_rows_of_easy_classes_are_seldom_taken_for_known_ones():
    chance = torch.Generator().manual_seed(0)

    def unseen(shares):
        classes = torch.tensor(shares).multinomial(200, replacement=True, generator=chance)
        loss = classes + torch.randn(200, generator=chance).double()
        return Scores(loss, (loss < 1).double(), classes)

    draws = [recognitions(unseen([0.8, 0.2]), unseen([0.3, 0.7])) for _ in range(200)]
    assert sum(bool(shortfall(draw, draw)) for draw in draws) <= 16
