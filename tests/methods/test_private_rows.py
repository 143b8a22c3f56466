"""Embedding rows that only the erased samples use are reset, and stay so."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, load, weights_hash
from lightning_unlearn.methods import Context, NegGradPlus
from tests.methods.kinds import TRAINED, trained
from tests.models import trainer


@pytest.fixture
def kind():
    return trained("recommender")


def test_a_user_with_one_rating_is_reset_and_their_held_out_ratings_are_no_damage(kind):
    model = copy.deepcopy(kind.model)
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 1e-3)
    fitted = trainer(LineageCallback("store"), max_epochs=1)
    fitted.fit(model, DataLoader(TensorDataset(*kind.rows(29, TRAINED)), 100))
    users, items = (table.detach().clone() for table in model.parameters())
    held_out = [kind.rows(0, 29), kind.rows(TRAINED, TRAINED + 100)]
    result = fitted.unlearn([0], method="orthograd", val_dataloaders=held_out)
    assert (result.status, result.details["reset_rows"]) == ("done", {"net.users": 1})
    assert weights_hash(load("store", copy.deepcopy(kind.model))) == weights_hash(model)
    torch.testing.assert_close(model.net.users[0], users[1:].mean(0))
    assert torch.equal(model.net.users[1:], users[1:]) and torch.equal(
        model.net.items.weight, items
    )


def test_steps_do_not_write_the_samples_back_into_a_reset_row(kind):
    model = copy.deepcopy(kind.model)
    assert NegGradPlus(goal=None, max_steps=3).run(kind.context(model)).met
    assert torch.equal(model.net.users[0], kind.model.net.users[1:].mean(0))
    assert not torch.equal(model.net.items.weight, kind.model.net.items.weight)


def test_a_miss_puts_the_rows_back(kind):
    model = copy.deepcopy(kind.model)
    assert not NegGradPlus(goal=lambda *_: False, max_steps=1).run(kind.context(model)).met
    assert weights_hash(model) == weights_hash(kind.model)


def test_a_part_of_the_retained_data_does_not_condemn_the_items_that_it_lacks(kind):
    model = copy.deepcopy(kind.model)
    context = Context(model, [kind.rows(0, 30)], [kind.rows(30, 42)], [kind.rows(400, 600)])
    outcome = NegGradPlus().run(context)
    assert outcome.met and outcome.details["reset_rows"] == {"net.users": 1}
    assert "'net.items.weight'. Those were not reset" in outcome.notes[0]
