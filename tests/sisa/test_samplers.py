"""Samplers and streams keep their meaning in shards, and a request still gives the twin."""

import random
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    get_worker_info,
)

from lightning_unlearn import Store, UnlearnError, weights_hash
from tests.models import Rows, loader, recorded_batches, seeded
from tests.sisa.fresh import assert_replays, fresh_hash, ids_in, sharded


class Buckets(Sampler):
    """Works its buckets out once, and keeps its arguments."""

    def __init__(self, lengths, batch_size):
        self.lengths, self.batch_size = lengths, batch_size
        self.buckets = [
            [i for i, n in enumerate(lengths) if n == own] for own in sorted({*lengths})
        ]

    def __iter__(self):
        size, shuffled = self.batch_size, (random.sample(b, len(b)) for b in self.buckets)
        return (rows[i : i + size] for rows in shuffled for i in range(0, len(rows), size))

    def __len__(self):
        return sum(1 for _ in self)


class Parts(IterableDataset):
    """Shuffles, and divides its rows among the workers."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        own = range(len(self.rows))[
            slice(worker.id, None, worker.num_workers) if worker else slice(None)
        ]
        return (self.rows[index] for index in random.sample(own, len(own)))


def weighted(rows, weight=lambda number: 1 + 5 * (number % 3 == 0), **options):
    options = {"num_samples": len(rows)} | options
    return loader(rows, sampler=WeightedRandomSampler([*map(weight, rows.ids)], **options))


def bucketed(rows):
    return DataLoader(rows, batch_sampler=Buckets([number % 4 for number in rows.ids], 5))


LOADERS = {
    "weighted": weighted,
    "without replacement": lambda rows: weighted(rows, num_samples=30, replacement=False),
    "a fixed number of draws": lambda rows: loader(rows, sampler=RandomSampler(rows, True, 100)),
    "bucketed": bucketed,
    "a stream": lambda rows: DataLoader(Parts(rows), 8),
}


@pytest.mark.parametrize("case", LOADERS)
def test_requests_equal_the_twin_and_replay(case):
    build, options = LOADERS[case], {"ids": 2}
    trainer = sharded(**options)
    trainer.fit(seeded(), build(Rows()))
    gone = ids_in(Store("store"), 0, 1)[:1] + ids_in(Store("store"), 1, 1)[:1]
    assert trainer.unlearn(gone[0]).shards == [0]
    remaining = build(Rows(without=gone))
    result = sharded(**options).unlearn(gone[1], model=seeded(), train_dataloaders=remaining)
    assert (result.shards, result.isolation) == ([1], "checked")
    assert result.weights_after == fresh_hash(None, data=[remaining], **options)
    assert_replays(result, remaining, **options)


def test_weights_decide_the_visits_and_a_row_that_was_never_drawn_still_counts():
    def weight(number):
        return 0 if number < 6 else 1 + 5 * (number % 3 == 0)

    trainer = sharded()
    trainer.fit(seeded(), weighted(Rows(), weight))
    visits = Counter(number for batch in recorded_batches(Store("store")) for number in batch)
    heavy = sum(count for number, count in visits.items() if number % 3 == 0)
    assert heavy / visits.total() == pytest.approx(0.75, abs=0.07)
    assert min(visits) >= 6
    result = trainer.unlearn([2])
    assert result.weights_after != result.weights_before
    assert result.weights_after == fresh_hash(None, data=[weighted(Rows(without=[2]), weight)])


def test_weights_from_the_class_sizes_retrain_the_other_shards_too():
    def balanced(rows):
        sizes = Counter(number % 10 == 0 for number in rows.ids)
        return weighted(rows, lambda number: 1 / sizes[number % 10 == 0])

    sharded().fit(seeded(), balanced(Rows()))
    gone = [number for number in ids_in(Store("store"), 0) if number % 10 == 0][:1]
    remaining = balanced(Rows(without=gone))
    result = sharded().unlearn(gone, model=seeded(), train_dataloaders=remaining)
    assert result.shards == [0, 1]
    assert result.compared["differences"] == ["what the sampler WeightedRandomSampler draws"]
    assert result.weights_after == fresh_hash(None, data=[remaining])
    with pytest.raises(UnlearnError, match="is a shuffle but was WeightedRandomSampler"):
        sharded().unlearn([1], model=seeded(), train_dataloaders=loader(Rows(without=gone)))


def test_a_batch_stays_within_its_bucket():
    sharded().fit(seeded(), bucketed(Rows()))
    batches = recorded_batches(Store("store"))
    assert all(len({number % 4 for number in batch}) == 1 for batch in batches)
    assert {number for batch in batches for number in batch} == set(range(60))


def test_a_streams_workers_do_not_matter():
    sharded(ids=2).fit(model := seeded(), DataLoader(Parts(Rows()), 8, num_workers=2))
    assert weights_hash(model) == fresh_hash(None, data=[loader()])


class Listed(Sampler):
    def __init__(self, rows):
        self.chosen = list(rows)

    def __iter__(self):
        return iter(self.chosen)

    def __len__(self):
        return len(self.chosen)


class Unseeded(Sampler):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(len(self.data)), len(self.data)))


class Endless(Parts):
    def __iter__(self):
        while True:
            yield from super().__iter__()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: loader(sampler=Listed(reversed(range(60)))), "cannot divide the sampler Listed"),
        (lambda: loader(sampler=Listed(range(20))), "Listed.*picks rows by their places"),
        (lambda: loader(sampler=Unseeded(Rows())), "Unseeded: under one seed"),
        (lambda: DataLoader(Rows(), batch_sampler=[[0, 1], [2, 3]]), "its batches are fixed"),
        (lambda: weighted(Rows(), lambda number: torch.nan), "has the weight nan"),
        (lambda: DataLoader(Endless(Rows()), 8), "Endless yields the id .* twice"),
        (lambda: DataLoader(Parts(Rows(augment=True)), 8), "reads otherwise the second time"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_anything_is_recorded(build, cause):
    with pytest.raises(UnlearnError, match=cause):
        sharded(ids=2).fit(seeded(schedule=False), build())
    assert Store("store").records.sequence == 1


def test_a_stream_cannot_fill_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(UnlearnError, match="Parts has filled half of the free space"):
        sharded(ids=2).fit(seeded(schedule=False), DataLoader(Parts(Rows(range(10_000))), 8))
