"""The ridge head, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.sisa import RidgeProbe
from tests.models import Rows, loader, trainer
from tests.processes.ranks import FORKED
from tests.sisa.fresh import ids_in, sharded

GONE = [3, 17, 40, 41]


class Values(Rows):
    def __getitem__(self, index):
        x, _, number = super().__getitem__(index)
        return x, torch.tensor([x[0] * x[1], number / 60, 1.0]), number


def probe(**options):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.5))
    return RidgeProbe(encoder, **{"outputs": 3, "ridge": 0.5} | options)


def summed(store="store", **options):
    return sharded(store=store, **{"shards": 7, "slices": 1} | options)


def assert_is_the_optimum(model, rows):
    x, y, _ = next(iter(DataLoader(rows, len(rows))))
    features = probe().encoder(x).double().numpy()
    reference = Ridge(alpha=0.5).fit(features, np.eye(3)[y] if y.ndim == 1 else y.double())
    np.testing.assert_allclose(model(x), reference.predict(features), atol=1e-5)


@pytest.mark.parametrize("rows", [Rows, Values])
def test_a_deletion_sums_one_shard_again_and_equals_a_fresh_fit(rows):
    model = probe()
    summed().fit(model, loader(rows(), drop_last=True, batch_size=4))
    assert_is_the_optimum(model, rows())
    [gone, *neighbours] = ids_in(Store("store"), 2)
    remaining = loader(rows(forbidden=[gone]), drop_last=True, batch_size=4)
    result = summed().unlearn(gone, model=probe(), train_dataloaders=remaining)
    assert (result.shards, result.samples_retrained) == ([2], len(neighbours))
    assert type(result.model) is RidgeProbe
    assert_is_the_optimum(result.model, rows(without=[gone]))
    summed("fresh").fit(fresh := probe(), loader(rows(without=[gone]), batch_size=4))
    assert weights_hash(load("store", probe())) == result.weights_after == weights_hash(fresh)


def test_appended_rows_are_summed_in_a_shard_of_their_own():
    def fit_twice(store, without=()):
        for rows in (range(50), range(60)):
            own = summed(store, shards=2, reuse="append")
            own.fit(model := probe(), loader(Rows(rows, without=without)))
        return own, model

    own, model = fit_twice("store")
    assert_is_the_optimum(model, Rows())
    result = own.unlearn([55])
    assert (result.shards, result.samples_retrained) == ([2], 9)
    assert result.weights_after == weights_hash(fit_twice("fresh", [55])[1])


def test_an_emptied_shard_two_processes_and_a_second_request():
    model, own = probe(), summed(flags=FORKED)
    own.fit(model, loader())
    emptied = ids_in(Store("store"), 4)
    own.unlearn(emptied)
    own.unlearn(GONE)
    summed("fresh").fit(fresh := probe(), loader(Rows(without=emptied + GONE)))
    assert weights_hash(model) == weights_hash(fresh)


def test_its_receipt_replays_and_a_head_that_was_not_solved_again_fails(monkeypatch):
    def replay(result):
        given = {"model": probe(), "train_dataloaders": loader()}
        return verify(result.receipt, trainer=summed(), **given)

    model, own = probe(), summed()
    own.fit(model, loader())
    honest = replay(own.unlearn(GONE))
    assert (honest.ok, honest.catch_probability) == (True, 1)
    old = {name: value.clone() for name, value in model.head.state_dict().items()}
    with monkeypatch.context() as patch:
        patch.setattr(RidgeProbe, "solve", lambda self, sums: self.head.load_state_dict(old))
        false = own.unlearn([5])
    check = replay(false)["replay"]
    assert (check.status, "sums do not solve" in check.detail) == ("failed", True)


def test_it_evaluates_and_serves_as_any_module():
    model, own = probe(), summed(flags={"max_epochs": 5})
    own.fit(model, loader(), loader(shuffle=False))
    x, y, _ = next(iter(DataLoader(Rows(), 60)))
    [scores] = own.test(probe(), loader(shuffle=False), verbose=False)
    assert scores["test_accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean())
    [reference] = retrain_references(own, GONE, count=1, model=model)
    assert_is_the_optimum(reference, Rows(without=GONE))
    assert_is_the_optimum(model, Rows())
    with pytest.raises(UnlearnError, match="solved in closed form"):
        own.unlearn(GONE, method="orthograd")


def test_without_shards_it_is_retrained_whole():
    model, own = probe(), trainer(LineageCallback("store"))
    own.fit(model, loader())
    assert_is_the_optimum(model, Rows())
    assert_is_the_optimum(own.unlearn(GONE).model, Rows(without=GONE))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: probe(ridge=0), "ridge=0 is not valid"),
        (lambda: probe()(torch.ones(2, 6)), "no head yet"),
        (lambda: summed(slices=2).fit(probe(), loader()), "cannot honour slices=2"),
        (lambda: summed().fit(probe(outputs=2), loader()), "class 2 does not fit outputs=2"),
        (lambda: summed().fit(probe(outputs=2), loader(Values())), "3 target values"),
        (
            lambda: summed(ids=None).fit(probe(), loader([(torch.ones(6) / 0, 1)] * 9)),
            "NaN or infinite",
        ),
    ],
)
def test_bad_input(act, message):
    with pytest.raises(UnlearnError, match=message):
        act()
