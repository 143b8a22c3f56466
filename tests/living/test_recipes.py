"""A recipe on a table that moves: its order, its split, and a chain of warm starts."""

import lightning as L
import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback, Recipe, Setup, Store, UnlearnError, weights_hash
from tests.living.parts import ALL, Net, X, table, trainer


def set_up(train, val, *callbacks, epochs=2):
    model, data = Net(), table(train)
    data.tensors[0].sub_(X[train].mean(0))
    val = DataLoader(table(val), 32) if val else None
    return Setup(trainer(*callbacks, max_epochs=epochs), model, DataLoader(data, 16, True), val)


def fitted(setup):
    setup.trainer.fit(**setup.arguments())
    return setup.model


def splitting(today):
    def recipe(run):
        L.seed_everything(0, verbose=False)
        ids = np.array(today)[run.keeps(today)]
        ids = ids[run.order(ids)]
        own = np.random.default_rng(0).permutation(len(ids))
        train = ids[run.trains(ids, own[:60])].tolist()
        val = ids[run.validates(ids, own[60:70])].tolist()
        sides.append((train, val))
        return set_up(train, val, LineageCallback(run.store, ids=train, val_ids=val))

    sides = recipe.sides = []
    return recipe


def test_the_recorded_order_and_split_survive_a_new_table():
    first = splitting(ALL[:80])
    Recipe(first, "store").fit()
    train, val = first.sides[-1]
    today = Recipe(splitting(ALL[::-1]), "store")
    result = today.unlearn([train[3]])
    assert result.weights_after == weights_hash(fitted(set_up(train[:3] + train[4:], val)))
    assert result.isolation == "checked"
    assert today.verify(result.receipt, require=["replay"]).ok


def test_a_proposed_split_must_fit_the_ids():
    def recipe(run):
        run.trains(ALL, [True, False])

    with pytest.raises(UnlearnError, match="do not fit the 96 ids"):
        Recipe(recipe, "store").fit()


WEEKS = [ALL[:32], ALL[32:64], ALL[64:]]


def weekly(run):
    L.seed_everything(0, verbose=False)
    week = WEEKS[run.segment]
    rows = np.array(week)[run.keeps(week)].tolist()
    return set_up(rows, [], LineageCallback(run.store, ids=rows), epochs=3 - run.segment)


def chain_without(*gone):
    weights = None
    for segment, week in enumerate(WEEKS):
        setup = set_up([row for row in week if row not in gone], [], epochs=3 - segment)
        if weights:
            setup.model.load_state_dict(weights)
        weights = fitted(setup).state_dict()
    return weights_hash(setup.model)


def test_a_chain_of_warm_starts_is_redone_from_the_first_segment_with_the_row():
    recipe = Recipe(weekly, "store")
    for _ in WEEKS:
        setup = recipe.fit(warm_start=True)
    assert weights_hash(setup.model) == chain_without()
    plan, result = recipe.unlearn([40], dry_run=True), recipe.unlearn([40])
    assert plan.samples_retrained == result.samples_retrained == 2 * 31 + 32
    assert (result.weights_after, result.isolation) == (chain_without(40), "checked")
    assert len(list(Store("store").path.glob("receipts/*"))) == 1
    assert recipe.verify(result.receipt, require=["replay"]).ok
    queued = Store("store").record([2, 70])
    assert recipe.unlearn(requests=[queued.id]).weights_after == chain_without(2, 40, 70)
    assert not Store("store").records.requests[queued.id].pending
