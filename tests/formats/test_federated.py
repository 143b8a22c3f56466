"""A federation's store of format 1, which every later version must be able to go on with."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import Store, UnlearnWarning, load, verify
from lightning_unlearn.federated import Federation
from lightning_unlearn.federated.rounds import Order
from tests.formats.first_project import Net, data

FIXTURE = Path(__file__).parent / "1/federated"


def federation(model):
    rows = data().dataset
    clients = {name: DataLoader(Subset(rows, range(n, 24, 3)), 4) for n, name in enumerate("abc")}
    options = {"participation": 0.5, "seed": 1, "trainer_options": {"accelerator": "cpu"}}
    return Federation(model, clients, "store", **options)


def make():
    """How the fixture was made."""
    torch.manual_seed(0)
    made = federation(Net())
    made.fit(2)
    made.unlearn("a")


def test_released_rounds_replay_and_go_on():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    made = federation(load("store", Net()))
    assert [each.clients for each in made.rounds()] == [["b", "c"], ["b"]]
    assert verify(Store("store").requests()[0].receipts[0], subjects=["a"]).ok
    torch.testing.assert_close(made.retrained().state_dict(), made.model.state_dict())
    with pytest.warns(UnlearnWarning, match="erased client out of the fit: 'a'"):
        assert [each.number for each in made.fit(1)] == [3]
    assert verify(made.unlearn("c").receipt, subjects=["c"]).ok
    assert [each.clients for each in made.rounds()] == [["b"], ["b"], []]


def test_a_recorded_round_gives_each_client_the_released_seed():
    assert Order(number=2, seed=1, epochs=1, participation=1).seed_of("b") == 258139755286640
