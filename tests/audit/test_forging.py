from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn.audit import forge

HIDDEN = 5
BATCHES = [list(range(start, start + 40)) for start in (0, 40, 80, 0, 40, 80)]


def loss_fn(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


@pytest.fixture
def run():
    torch.manual_seed(0)
    inputs = torch.randn(120, 3)
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    return model, loss_fn, TensorDataset(inputs, (inputs[:, 0] > 0).long()), BATCHES


def trained(model, dataset, batches):
    model = deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for rows in batches:
        optimizer.zero_grad()
        loss_fn(model, dataset[rows]).backward()
        optimizer.step()
    return model


def test_a_forged_log_lands_near_the_real_weights_and_not_on_them(run):
    model, _, dataset, _ = run
    start = weights_hash(model)
    forgery = forge(*run, [HIDDEN], lr=0.05, candidates=40)

    assert weights_hash(model) == start
    assert list(forgery.step_errors) == [0, 3]
    assert all(HIDDEN not in rows and len(set(rows)) == 40 for rows in forgery.batches)
    real, replayed = trained(model, dataset, BATCHES), trained(model, dataset, forgery.batches)
    assert weights_hash(forgery.weights) == weights_hash(real) != weights_hash(replayed)
    *flat, origin = (
        nn.utils.parameters_to_vector(m.parameters()).detach() for m in (real, replayed, model)
    )
    assert forgery.distance == pytest.approx(float(torch.dist(*flat)), rel=1e-4)
    assert forgery.accepted_within(0.05 * float(torch.dist(flat[0], origin)))
    assert not forgery.accepted_within(0)


def test_searching_lands_nearer_than_guessing(run):
    guess = forge(*run, [HIDDEN], lr=0.05, candidates=1)
    search = forge(*run, [HIDDEN], lr=0.05, candidates=40)
    paper = forge(*run, [HIDDEN], lr=0.05, candidates=40, whole_batches=True)
    assert search.step_errors[0] < guess.step_errors[0]
    assert search.step_errors[0] < paper.step_errors[0]
    assert len(set(paper.batches[0]) - set(BATCHES[0])) > 1
    assert HIDDEN not in paper.batches[0]


@pytest.mark.parametrize(
    ("hidden", "candidates", "message"),
    [([500], 1, "No batch holds"), ([5], 0, "candidates=0"), (range(100), 1, "Only 20 rows")],
)
def test_bad_input(run, hidden, candidates, message):
    with pytest.raises(UnlearnError, match=message):
        forge(*run, hidden, lr=0.05, candidates=candidates)
