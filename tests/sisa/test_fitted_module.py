"""After a fit in shards, the module's own code runs on the members."""

import copy
import pickle
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_unlearn import LineageCallback, SISACallback, Store, UnlearnError, load, weights_hash
from lightning_unlearn._learners.bound_module import unbind
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.by_hand import Calls, X, close, fitted, mean_of
from tests.sisa.fresh import fresh_hash, sharded

NO_SINGLE = "has no single set of weights"


class TwoParts(L.LightningModule):
    """It has no forward, and its steps work between the layers and read a parameter."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(8, 3)
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("scale", torch.tensor(2.0))
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def logits(self, x):
        features = F.relu(self.encoder(x * self.scale) + self.shift, inplace=True)
        return self.head(self.drop(features.flatten(1)))

    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch[0]), batch[1])

    def test_step(self, batch, index):
        logits = self.logits(batch[0])
        self.accuracy(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "loss": F.cross_entropy(logits, batch[1])})

    def predict_step(self, batch, index, dataloader_idx=0):
        return {"class": self.logits(batch[0]).argmax(1), "id": batch[2]}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_steps_and_methods_give_each_member_its_own_features():
    model, trainer = seeded(TwoParts), sharded(shards=3)
    trainer.fit(model, loader(Rows(augment=True)))
    rows = loader(batch_size=60, shuffle=False)
    x, y, _ = next(iter(rows))
    results = [load("store", TwoParts())]
    for _ in range(2):
        logits = mean_of(results[-1], lambda member: member.logits(x))
        assert close(model.logits(x), logits)
        assert close(results[-1].logits(x), logits)
        expected = {"accuracy": (logits.argmax(1) == y).float().mean().item()}
        expected["loss"] = F.cross_entropy(logits, y).item()
        assert trainer.test(model, rows, verbose=False)[0] == pytest.approx(expected)
        assert sharded().test(TwoParts(), rows, verbose=False)[0] == pytest.approx(expected)
        [predicted] = trainer.predict(model, rows)
        assert type(predicted["class"]) is torch.Tensor
        assert torch.equal(predicted["class"], logits.argmax(1))
        results.append(trainer.unlearn([5]).model)
    assert weights_hash(model) == fresh_hash([5], make=TwoParts, shards=3)
    # An earlier result goes on answering with its own members.
    assert close(results[1].logits(x), mean_of(results[1], lambda member: member.logits(x)))


class Methods(TwoParts):
    def by_weights(self, x):
        return torch.tanh(x @ self.encoder[0].weight.T) @ self.head.weight.T + self.head.bias

    def by_layers(self, x):
        for layer in self.encoder:
            x = layer(x)
        return self.head(x) if isinstance(self.encoder, nn.Sequential) else None

    def by_filling(self, x):
        features = x.new_zeros(len(x), 8)
        features[:, :4] = self.encoder(x)[:, 4:]
        features += self.encoder(x).square()
        return self.head(features.to(next(self.head.parameters()).device))

    def by_splitting(self, x):
        one, other = self.encoder(x).chunk(2, 1)
        return self.head(torch.cat([other.relu(), one], dim=1))

    def fed_back(self, x):
        choice = self.logits(x).argmax(1)
        return self.logits(F.one_hot(choice, 6).float())


@pytest.mark.parametrize("name", ["by_weights", "by_layers", "by_filling", "by_splitting"])
@pytest.mark.parametrize("aggregate", ["mean", "probs", "vote"])
def test_the_members_are_combined_after_their_last_layer(name, aggregate):
    model = fitted(Methods(), aggregate)
    outputs = [getattr(member, name)(X) for member in model.members]
    assert close(getattr(model, name)(X), model.shard_ensemble.combine(outputs))


def test_all_members_go_on_with_the_ensembles_decision():
    model = fitted(Methods())
    choice = F.one_hot(model.logits(X).argmax(1), 6).float()
    assert close(model.fed_back(X), mean_of(model, lambda member: member.logits(choice)))


class Notes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.temperature, self.penalty = nn.Linear(6, 3), 1.0, 0
        self.save_hyperparameters({"offset": 0})

    def forward(self, x):
        self.penalty = self.net(x).square().mean()
        return self.net(x) / self.temperature + self.hparams.offset

    def generate(self, rows):
        return self(X[:rows])


def test_attributes_pass_between_the_module_and_the_members():
    model = fitted(Notes())
    before = model(X)
    assert close(model.penalty, mean_of(model, lambda member: member.net(X).square().mean()))
    model.temperature = 2.0
    assert close(model(X), before / 2)
    model.hparams.offset = 1
    assert close(model.shard_ensemble.generate(9), before / 2 + 1)
    unbind(model)
    assert (model.penalty, model.temperature) == (0, 2.0)


def test_the_untrained_weights_cannot_be_read_by_any_route():
    net = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3))
    first, before = net[0], weights_hash(net)
    model = fitted(Calls(net=net, frozen=nn.Linear(1, 1).requires_grad_(False)))
    for read in (
        model.net.state_dict,
        net.state_dict,
        first.state_dict,
        lambda: net[2].weight.detach(),
        lambda: next(net.parameters()).sum(),
        lambda: nn.Sequential(net).state_dict(),
        lambda: model.shard_ensemble.net.state_dict(),
    ):
        with pytest.raises(UnlearnError, match=NO_SINGLE):
            read()
    assert (first.weight.shape, first.in_features, len(net)) == ((4, 6), 6, 3)
    assert {*model.parameters()} == {*model.members.parameters()}
    assert model.frozen.weight is model.members[2].frozen.weight
    assert close(net(X), mean_of(model))
    with pytest.raises(UnlearnError, match=r"'net\.0' is only a part of each member"):
        first(X)
    unbind(model)
    assert (model.net, type(net), weights_hash(net)) == (net, nn.Sequential, before)


def test_one_member_lends_its_weights():
    net = nn.Linear(6, 3)
    model = fitted(Calls(net=net), count=1)
    assert weights_hash(model.net) == weights_hash(net) == weights_hash(model.members[0].net)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_members_of_its_own(duplicate):
    template = Methods()
    before, model = weights_hash(template), fitted(template)
    expected, twin = model.by_weights(X), duplicate(model).double()
    assert close(twin.logits(X.double()).float(), model.logits(X))
    assert close(twin.by_weights(X.double()).float(), expected)
    unbind(twin)
    assert weights_hash(twin) == before


class Student(Net):
    def __init__(self, teacher):
        super().__init__(schedule=False)
        self.teacher = teacher.requires_grad_(False)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), self.teacher.logits(batch[0]))


@pytest.mark.parametrize("callback", [LineageCallback, partial(SISACallback, shards=2)])
def test_a_fitted_module_can_teach_in_another_fit(callback):
    student = seeded(Student, teacher=(teacher := fitted(TwoParts())))
    expected, own = teacher.logits(X), trainer(callback("store"), max_epochs=1)
    own.fit(student, loader())
    own.unlearn([5])
    assert close(student.teacher.logits(X), expected)


@dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    more: dict


Pair = namedtuple("Pair", "classes names")


def structured(module, x):
    logits = module.net(x)
    classes = logits.argmax(1)
    pair = Pair(classes, ["abc"[n] for n in classes])
    more = {"pair": pair, "array": logits.detach().numpy(), "loss": logits.sum(), "none": None}
    return Record(logits, UserDict(more, number=logits.sum().item(), top=logits.max(1)))


def test_outputs_keep_their_type_and_structure():
    model = fitted(Calls(structured), "probs")
    each, output = [member(X) for member in model.members], model(X)
    logits = torch.stack([own.logits for own in each])
    assert (type(output), type(output.more), type(output.more["pair"])) == (Record, UserDict, Pair)
    assert close(output.logits, logits.softmax(2).mean(0).log())
    assert np.allclose(output.more["array"], output.logits.detach())
    assert output.more["number"] == pytest.approx(output.more["loss"].item(), abs=1e-4)
    assert output.more["loss"].item() == pytest.approx(logits.sum().item() / 3, abs=1e-4)
    classes, names = output.more["pair"]
    assert torch.equal(classes, logits.argmax(2).mode(0).values)
    agreed = (logits.argmax(2) == classes).sum(0) > 1
    assert [names[n] for n in agreed.nonzero()] == ["abc"[n] for n in classes[agreed]]
    assert output.more["none"] is None and output.more["top"].indices.shape == (9,)


class Returns(Net):
    def __init__(self, convert):
        super().__init__()
        self.convert = convert

    def forward(self, x):
        return self.convert(self.net(x))

    def training_step(self, batch, index):
        raise AssertionError("it trained")


@pytest.mark.parametrize(
    ("convert", "aggregate", "cause"),
    [
        (lambda y: torch.distributions.Categorical(logits=y), "mean", "hold a Categorical"),
        (lambda y: y.new_ones(int(y.abs().sum() * 100)), "mean", "have the shapes"),
        (lambda y: [y] * int(y.abs().sum() * 10), "mean", "differ in their lengths"),
        (lambda y: y[:, :1], "vote", "no class dimension"),
        (lambda y: y[:, 0], "probs", "no class dimension"),
    ],
)
def test_outputs_that_cannot_be_combined_are_refused_before_training(convert, aggregate, cause):
    with pytest.raises(UnlearnError, match=f"cannot be combined: .*{cause}"):
        sharded(aggregate=aggregate).fit(Returns(convert), loader())
    assert Store("store").models() == []
