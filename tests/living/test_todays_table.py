"""A request takes the data as it is now, and rebuilds the recorded run by id."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, random_split

from lightning_unlearn import (
    LineageCallback,
    Recipe,
    Setup,
    SISACallback,
    Store,
    UnlearnError,
    verify,
    weights_hash,
)
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.fresh import ids_in

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")
CALLBACKS = {
    "lineage": LineageCallback,
    "sisa": lambda store, **ids: SISACallback(store, shards=3, slices=2, **ids),
}
both = pytest.mark.parametrize("kind", CALLBACKS)


def tracked(kind, store="store", *callbacks, **ids):
    return trainer(CALLBACKS[kind](store, **ids or {"ids": "ids"}), *callbacks)


def fitted(kind, store, *data, **ids):
    model = seeded()
    tracked(kind, store, **ids).fit(model, *data)
    return weights_hash(model)


def request(kind, ids, train, val=None, **options):
    own = tracked(kind, "store", **options.pop("naming", {}))
    return own.unlearn(ids, model=seeded(), train_dataloaders=train, val_dataloaders=val, **options)


def shuffled(ids):
    return random.Random(0).sample([*ids], len(ids))


@both
def test_new_rows_are_ignored_and_the_order_is_restored(kind):
    fitted(kind, "store", loader(Rows(augment=True)))
    today = Rows(shuffled(range(75)), without=[7], augment=True)
    result = request(kind, [7], loader(today))
    assert result.weights_after == fitted(kind, "twin", loader(Rows(without=[7], augment=True)))
    assert result.isolation == "checked" and "15 rows that the recorded fit" in str(result)
    assert {e.verdict for e in Store("store").trace(range(60, 75))} <= {"clean", "unknown"}
    replay = {"model": seeded(), "train_dataloaders": loader(today), "require": ["replay"]}
    assert verify(result, trainer=tracked(kind), **replay).ok


@both
def test_rows_that_vanished_are_left_out_and_counted(kind):
    fitted(kind, "store", loader())
    gone = ids_in(Store("store"), 1 if kind == "sisa" else None)[:4]
    erased = next(i for i in ids_in(Store("store"), 0 if kind == "sisa" else None) if i not in gone)
    result = request(kind, [erased], loader(Rows(without=[erased, *gone])))
    assert result.weights_after == fitted(kind, "twin", loader(Rows(without=[erased, *gone])))
    assert result.details["rows_vanished"] == 4 and "4 rows of the recorded fit" in str(result)
    assert result.shards == ([0, 1] if kind == "sisa" else [])
    assert {e.verdict for e in Store("store").trace(gone)} == {"clean"}


@both
def test_half_a_table_is_refused_unless_the_user_allows_it(kind):
    before = fitted(kind, "store", loader())
    with pytest.raises(UnlearnError, match=r"20 of the 59 rows .* are missing .* over 10%"):
        request(kind, [7], loader(Rows(range(40))))
    assert (Store("store").models()[0].weights, Store("store").requests()) == (before, [])
    with pytest.raises(UnlearnError, match="max_missing=2 is not valid"):
        request(kind, [7], loader(Rows(range(40))), max_missing=2)
    result = request(kind, [7], loader(Rows(range(40))), max_missing=0.5)
    assert result.weights_after == fitted(kind, "twin", loader(Rows(range(40), without=[7])))


def split(rows):
    parts = random_split(rows, [len(rows) - 20, 10, 10], torch.Generator().manual_seed(0))
    return loader(parts[0]), loader(parts[1], shuffle=False)


@both
def test_a_seeded_split_that_moved_is_kept_as_recorded(kind):
    train, val = split(Rows())
    fitted(kind, "store", train, val)
    erased = train.dataset.indices[0]
    result = request(kind, [erased], *split(Rows(range(66), without=[erased])))
    recorded = loader(Subset(Rows(), train.dataset.indices[1:])), val
    assert result.weights_after == fitted(kind, "twin", *recorded)
    assert "The recorded split is used" in str(result)
    assert {e.verdict for e in Store("store").trace(val.dataset.indices)} == {"validated"}


@both
def test_rows_change_sides_between_two_datasets(kind):
    def sides(train, val):
        data = loader(Rows(train)), loader(Rows(val), shuffle=False)
        return data, {"ids": [*train], "val_ids": [*val]}

    data, naming = sides(range(45), range(45, 60))
    fitted(kind, "store", *data, **naming)
    data, naming = sides([*range(10, 60)], [*range(1, 10)])
    result = request(kind, [0], *data, naming=naming)
    data, naming = sides(range(1, 45), range(45, 60))
    assert result.weights_after == fitted(kind, "twin", *data, **naming)


def test_a_sampler_over_chosen_rows_gets_the_recorded_ones():
    def chosen(rows, ids):
        return loader(rows, sampler=SubsetRandomSampler([rows.ids.index(i) for i in ids]))

    fitted("lineage", "store", chosen(Rows(), range(40)))
    result = request("lineage", [0], chosen(Rows(shuffled(range(1, 70))), range(1, 50)))
    assert result.weights_after == fitted("lineage", "twin", chosen(Rows(), range(1, 40)))


def test_a_custom_sampler_cannot_be_given_other_rows():
    class Backwards:
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return self.rows

        def __iter__(self):
            return reversed(range(self.rows))

    fitted("lineage", "store", loader(sampler=Backwards(60)))
    with pytest.raises(UnlearnError, match="sampler is a custom one"):
        request("lineage", [0], loader(Rows(range(1, 70)), sampler=Backwards(69)))


class Corrected(Rows):
    corrected = (20, 21)

    def __getitem__(self, index):
        x, y, number = super().__getitem__(index)
        return x + (number in self.corrected), y, number


@both
def test_changed_rows_are_told_also_where_isolation_is_assumed(kind):
    fitted(kind, "store", loader())
    result = request(kind, [7], loader(Corrected()))
    assert result.isolation == "assumed" and "content of 2 kept rows has changed" in str(result)
    assert result.weights_after == fitted(kind, "twin", loader(Corrected(without=[7])))
    everything = Corrected()
    everything.corrected = range(60)
    with pytest.raises(UnlearnError, match="differ from the recorded ones"):
        request(kind, [8], loader(everything))


def columns(ids):
    rows = Rows(ids)
    return torch.utils.data.default_collate([rows[place] for place in range(len(rows))])


@both
def test_a_recipe_gets_the_recorded_order_and_split(kind):
    table = [*range(60)]

    def recipe(run):
        L.seed_everything(0, verbose=False)
        ids = np.array(table)[run.keeps(table)]
        ids = ids[run.order(ids)]
        trains = run.trains(ids, np.arange(len(ids)) % 4 > 0)
        x, y, numbers = columns(ids.tolist())
        rows = TensorDataset(x - x[trains].mean(0), y, numbers)
        train, val = (Subset(rows, np.flatnonzero(side)) for side in (trains, ~trains))
        own = tracked(kind, run.store, ids=ids)
        return Setup(own, Net(), loader(train), DataLoader(val, 8))

    Recipe(recipe, "store").fit()
    table[:] = shuffled([i for i in range(80) if i != 30])
    result = Recipe(recipe, "store").unlearn([7])

    ids = [i for i in range(60) if i not in (7, 30)]
    x, y, numbers = columns(ids)
    trains = numbers % 4 > 0
    rows = TensorDataset(x - x[trains].mean(0), y, numbers)
    train, val = (Subset(rows, np.flatnonzero(side)) for side in (trains, ~trains))
    twin = fitted(kind, "twin", loader(train), DataLoader(val, 8), ids=ids)
    assert (result.weights_after, result.isolation) == (twin, "checked")
    assert result.details["rows_vanished"] == 1
