"""Samplers and streams with an order of their own are served, and their receipts replay."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from lightning_unlearn import LineageCallback, verify, weights_hash
from tests.living.parts import ALL, Net, X, Y, table, trainer, without

LENGTHS = torch.arange(len(ALL)) * 37 % 45
LEFT = without(7)
TRUSTED = "order of the batches"


class Buckets:
    def __init__(self, rows):
        self.lengths = LENGTHS[rows]

    def __len__(self):
        return -(-len(self.lengths) // 16)

    def __iter__(self):
        batches = (self.lengths + torch.rand(len(self.lengths))).argsort().split(16)
        return (batches[place].tolist() for place in torch.randperm(len(batches)))


class Permuted:
    def __init__(self, rows):
        self.count = len(rows)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


class InOrder(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((X[row], Y[row], row) for row in self.rows)


class Buffered(InOrder):
    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) == 20:
                yield buffer.pop(torch.randint(20, ()).item())
        yield from buffer


LOADERS = {
    "buckets": lambda rows: DataLoader(table(rows), batch_sampler=Buckets(rows)),
    "sampler": lambda rows: DataLoader(table(rows), 16, sampler=Permuted(rows)),
    "stream": lambda rows: DataLoader(Buffered(rows), 16),
}


def tracked(kind, rows):
    return trainer(LineageCallback("store", ids=2 if kind == "stream" else rows))


def replay(result, kind, data):
    given = {"trainer": tracked(kind, LEFT), "model": Net(), "train_dataloaders": data}
    return verify(result, **given, require=["replay"])


def fresh(data):
    model = Net()
    trainer().fit(model, data)
    return weights_hash(model)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_request_with_the_fitted_loader_replays_on_data_without_the_row(kind):
    own = tracked(kind, ALL)
    own.fit(Net(), LOADERS[kind](ALL))
    with pytest.warns() if kind != "stream" else torch.enable_grad():
        result = own.unlearn([7])
    audit = replay(result, kind, LOADERS[kind](LEFT))
    assert audit.ok, audit
    assert any(TRUSTED in note for note in audit.notes)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_built_without_the_row_gives_the_twin_and_needs_no_trust(kind):
    tracked(kind, ALL).fit(Net(), LOADERS[kind](ALL))
    result = tracked(kind, LEFT).unlearn([7], model=Net(), train_dataloaders=LOADERS[kind](LEFT))
    assert result.weights_after == fresh(LOADERS[kind](LEFT))
    audit = replay(result, kind, LOADERS[kind](LEFT))
    assert audit.ok, audit
    assert not any(TRUSTED in note for note in audit.notes)


def test_following_the_record_does_not_pass_other_rows():
    class Altered(Buffered):
        def __iter__(self):
            return ((x + (row == 9), y, row) for x, y, row in super().__iter__())

    own = tracked("stream", ALL)
    own.fit(Net(), LOADERS["stream"](ALL))
    assert not replay(own.unlearn([7]), "stream", DataLoader(Altered(LEFT), 16)).ok


def test_a_stream_that_draws_nothing_gives_the_twin_with_the_fitted_loader():
    own = tracked("stream", ALL)
    own.fit(Net(), DataLoader(InOrder(ALL), 16))
    assert own.unlearn([7]).weights_after == fresh(DataLoader(InOrder(LEFT), 16))


def test_a_weighted_sampler_is_named_unless_it_was_built_again():
    def balanced(rows):
        sampler = WeightedRandomSampler(1 / Y[rows].bincount()[Y[rows]], len(rows))
        return DataLoader(table(rows), 16, sampler=sampler)

    own = tracked("weighted", ALL)
    own.fit(Net(), balanced(ALL))
    plan = own.unlearn([7], dry_run=True)
    assert plan.isolation == "assumed"
    assert any("weighted sampler" in note for note in plan.notes)
    result = tracked("weighted", LEFT).unlearn([7], model=Net(), train_dataloaders=balanced(LEFT))
    assert (result.weights_after, result.isolation) == (fresh(balanced(LEFT)), "checked")


@pytest.mark.parametrize("shuffle", [False, True])
def test_litdata(monkeypatch, shuffle):
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    litdata = pytest.importorskip("litdata")
    # Without the row, an epoch is one batch shorter.
    rows = ALL[:81]

    def stream(folder, rows):
        cache = litdata.streaming.Cache(folder, chunk_size=20)
        for place, row in enumerate(rows):
            cache[place] = (X[row], int(Y[row]), row)
        cache.done()
        cache.merge()
        data = litdata.StreamingDataset(folder, shuffle=shuffle)
        return litdata.StreamingDataLoader(data, batch_size=16)

    own = tracked("stream", rows)
    own.fit(Net(), stream("all", rows))
    result = own.unlearn([7])
    left = [row for row in rows if row != 7]
    assert shuffle or result.weights_after == fresh(stream("twin", left))
    assert (audit := replay(result, "stream", stream("left", left))).ok, audit


def test_a_stream_without_its_erased_rows_can_go_to_a_spawned_worker():
    own, seen = tracked("stream", ALL), []

    class Pickling(DataLoader):
        def __iter__(self):
            seen.append([row for *_, row in pickle.loads(pickle.dumps(self.dataset))])
            return super().__iter__()

    own.fit(Net(), Pickling(InOrder(ALL), 16))
    own.unlearn([7])
    assert seen[-1] == LEFT
