"""Approximate methods whose gradients the ranks of a DDP Trainer divide."""

import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, weights_hash
from lightning_unlearn.methods import NegGradPlus, ShrinkRepair
from tests.models import Net, Rows, loader, seeded, trainer
from tests.processes.ranks import on_ranks
from tests.processes.split_checks import of_all_ranks

GONE = [0, 3, 6, 9]
STEPS = NegGradPlus(goal=None, max_steps=3, step_size=0.05, optimizer="sgd", max_utility_drop=None)


class Counting(Net):
    """Notes the rows that it takes gradients on, and fails on one rank if it is told to."""

    def __init__(self, fails_on=None):
        super().__init__()
        self.fails_on = fails_on

    def loss(self, batch):
        if torch.is_grad_enabled():
            Counting.rows.append(batch[2].tolist())
            assert self.fails_on != self.global_rank or len(Counting.rows) < 3, "out of memory"
        return super().loss(batch)


def request(store, ids=GONE, method=STEPS, model=None, **options):
    Counting.rows = []
    own = trainer(LineageCallback(store, ids="ids"), strategy="ddp", devices=2)
    given = {"model": model or Counting(), "train_dataloaders": loader()} | options
    return own.unlearn(ids, method=method, **given)


def on_both_ranks():
    alone = request("alone")
    whole = of_all_ranks(Counting.rows)
    shared = request("shared", all_ranks=True)
    first, second = (rows[-6:] for rows in of_all_ranks(Counting.rows))
    assert whole[1] == [] and not set(first[0]) & set(second[0])
    joined = [sorted(one + other) for one, other in zip(first, second, strict=True)]
    assert joined == [sorted(rows) for rows in whole[0][-6:]]
    assert (shared.status, shared.details["ranks"]) == ("done", 2)
    assert shared.samples_retrained == alone.samples_retrained
    torch.testing.assert_close(shared.model.state_dict(), alone.model.state_dict())
    assert weights_hash(shared.model) == shared.weights_after != shared.weights_before

    with pytest.raises(UnlearnError, match="'orthograd' cannot divide"):
        request("failing", method="orthograd", all_ranks=True, val_dataloaders=held_out())
    with pytest.raises((UnlearnError, AssertionError), match="out of memory"):
        request("failing", model=Counting(fails_on=1), all_ranks=True)
    own_rows = Rows(range(200 + 20 * torch.distributed.get_rank(), 240))
    with pytest.raises(UnlearnError, match="ranks have parted"):
        request("failing", retain=DataLoader(own_rows, 8), all_ranks=True)
    assert weights_hash(load("failing", Net())) == shared.weights_before
    assert [waiting.status for waiting in Store("failing").requests()] == ["pending"]

    # With dropout and running statistics.
    repair = ShrinkRepair(goal=None, epochs=0, min_steps=10, max_utility_drop=None)
    result = request("failing", method=repair, all_ranks=True)
    assert (result.status, weights_hash(result.model)) == ("done", result.weights_after)

    untracked = {"forget": DataLoader(Rows(GONE), 4), "retain": loader(Rows(without=GONE))}
    for all_ranks in (False, True):
        result = request(f"untracked-{all_ranks}", (), all_ranks=all_ranks, **untracked)
        assert weights_hash(result.model) == result.weights_after != result.weights_before


def held_out():
    return DataLoader(Rows(range(100, 120)), 10)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*still holds")
def test_the_ranks_divide_each_step_and_end_where_one_rank_does():
    trainer(LineageCallback("alone", ids="ids")).fit(seeded(), loader())
    for copy in ("shared", "failing"):
        shutil.copytree("alone", copy)
    on_ranks(2, on_both_ranks)
