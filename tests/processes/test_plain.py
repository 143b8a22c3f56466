"""Lineage, retraining and approximate methods under DDP."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, Sampler, SubsetRandomSampler

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, weights_hash
from lightning_unlearn.methods import GradientAscent
from tests.models import Net, Rows, loader, recorded_batches, seeded, trainer
from tests.processes.ranks import FORKED

GONE = [3, 17, 40, 41, 50]


class Witness(Net):
    """Tells, by itself, what each rank's steps were given."""

    def on_train_start(self):
        torch.manual_seed(torch.initial_seed() + self.global_rank)

    def on_train_end(self):
        Path(f"seen-{self.global_rank}.json").write_text(json.dumps(self.trained_on))


def witnessed():
    files = [Path(f"seen-{rank}.json") for rank in range(2)]
    first, second = (json.loads(file.read_text()) for file in files)
    # A request would leave a file that exists as it is.
    for file in files:
        file.unlink()
    return [one + other for one, other in zip(first, second, strict=True)]


def tracked(*callbacks, ids="ids", **flags):
    return trainer(LineageCallback("store", ids=ids), *callbacks, **FORKED | flags)


def untracked_hash(data):
    model = seeded(Witness)
    trainer(**FORKED).fit(model, data)
    witnessed()
    return weights_hash(model)


@pytest.mark.parametrize(
    "sampled", [lambda rows: {}, lambda rows: {"sampler": SubsetRandomSampler(range(len(rows)))}]
)
def test_lineage_is_complete_and_retraining_equals_an_untracked_fit(sampled):
    whole, remaining = Rows(augment=True), Rows(without=GONE, augment=True)
    model, own = seeded(Witness), tracked(ModelCheckpoint("saved", save_top_k=-1))
    own.fit(model, loader(whole, **sampled(whole)))
    assert recorded_batches(Store("store")) == witnessed()
    assert weights_hash(model) == untracked_hash(loader(whole, **sampled(whole)))

    whole.forbidden = set(GONE)
    result = own.unlearn(GONE, model=Witness())
    assert recorded_batches(Store("store")) == witnessed()
    assert sorted(result.leftovers) == sorted(Path("saved").resolve().glob("*.ckpt")) != []
    assert weights_hash(result.model) == untracked_hash(loader(remaining, **sampled(remaining)))
    with pytest.raises(UnlearnError, match="processes is 1 but was 2"):
        tracked(strategy="auto", devices=1).unlearn([7], model=Net(), train_dataloaders=loader())


class Halves(IterableDataset):
    def __iter__(self):
        rows = Rows(range(torch.distributed.get_rank(), 48, 2))
        return (rows[index] for index in range(len(rows)))


def test_each_ranks_stream_is_recorded():
    tracked(ids=2).fit(Witness(schedule=False), DataLoader(Halves(), 8))
    assert recorded_batches(Store("store")) == witnessed()
    assert {exposure.verdict for exposure in Store("store").trace(range(48))} == {"trained"}


class OwnRows(Net):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def train_dataloader(self):
        return loader(
            Rows(range(self.shift * self.global_rank, 60 + self.shift * self.global_rank))
        )


@pytest.mark.parametrize("ids", ["ids", None])
def test_ranks_with_different_rows_are_refused(ids):
    with pytest.raises(Exception, match="ranks were given different rows"):
        tracked(ids=ids, use_distributed_sampler=False).fit(OwnRows(60))
    assert Store("store").models() == []


class Alternate(Sampler):
    def __len__(self):
        return 30

    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 60, 2))


def test_a_sampler_that_would_leave_the_ranks_uneven_is_refused():
    own = tracked(use_distributed_sampler=False)
    own.fit(seeded(), loader(sampler=Alternate(), batch_size=10))
    with pytest.raises(UnlearnError, match=r"ranks have \[2, 3\] batches"):
        own.unlearn(range(0, 20, 2))


class Crashing(Net):
    def on_train_epoch_end(self):
        raise RuntimeError("out of memory")


def test_after_a_crash_no_row_of_either_rank_is_called_clean():
    with pytest.raises(Exception, match="out of memory"):
        tracked(limit_train_batches=1).fit(Crashing(), loader())
    assert {exposure.verdict for exposure in Store("store").trace(range(60))} == {"unknown"}


def test_an_approximate_method_gives_what_one_process_gives():
    method = GradientAscent(goal="suppress")
    own = tracked(max_epochs=8)
    own.fit(seeded(), loader())
    shutil.copytree("store", "copy")
    result = own.unlearn([0, 3, 6], method=method)
    single = trainer(LineageCallback("copy", ids="ids"), max_epochs=8)
    alone = single.unlearn([0, 3, 6], method=method, model=Net(), train_dataloaders=loader())
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert result.weights_before != result.weights_after == alone.weights_after
    assert weights_hash(result.model) == weights_hash(load("store", Net())) == result.weights_after
