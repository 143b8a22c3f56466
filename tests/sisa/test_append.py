"""``reuse="append"``: a request equals the same sequence of fits without the rows."""

import pytest
from lightning import Callback

from lightning_unlearn import Recipe, Setup, Store, UnlearnError, UnlearnWarning, weights_hash
from tests.models import Net, Rows, loader, recorded_batches, seeded
from tests.sisa.fresh import assert_replays, sharded

SIZES = (40, 50, 60)


def fit_each(store, without=(), sizes=SIZES, make=Net):
    for size in sizes:
        trainer = sharded(store=store, reuse="append")
        trainer.fit(model := seeded(make), loader(Rows(range(size), without=without, augment=True)))
    return trainer, model


def test_only_new_last_slices_are_trained():
    fit_each("store", sizes=SIZES[:1])
    before = recorded_batches(store := Store("store"))
    kept = store.lineage.require("model").runs
    fit_each("store", sizes=SIZES[1:2])
    store = Store("store")
    runs = store.lineage.runs(store.lineage.require("model"))
    assert [run.id for run in runs[:4]] == kept
    assert [(run.shard, run.slice) for run in runs[4:]] == [(0, 2), (1, 2)]
    visited = {number for batch in recorded_batches(store)[len(before) :] for number in batch}
    assert visited > set(range(40, 50))


def test_requests_for_new_rows_a_whole_appended_fit_and_old_rows():
    trainer, _ = fit_each("store")
    gone = []
    for ids in ([55], range(40, 50), [7]):
        result = trainer.unlearn(ids)
        gone += ids
        assert result.weights_after == weights_hash(fit_each(f"fresh-{len(gone)}", gone)[1])
        assert ids != [55] or result.samples_retrained < 0.2 * result.samples_full
    assert_replays(result, loader(Rows(without=gone, augment=True)), reuse="append")


def test_a_request_between_two_fits():
    fit_each("store", sizes=SIZES[:1])[0].unlearn([7])
    twin = fit_each("fresh", [7], SIZES[:2])[1]
    assert weights_hash(fit_each("store", [7], SIZES[1:2])[1]) == weights_hash(twin)


class Fails(Callback):
    armed = False

    def on_train_start(self, trainer, module):
        Fails.armed, was_armed = Fails.armed and Fails.armed - 1, Fails.armed
        if was_armed == 1:
            raise InterruptedError


def test_an_interrupted_append_carries_on():
    def fit(size):
        data = loader(Rows(range(size), augment=True))
        sharded(Fails(), reuse="append").fit(model := seeded(), data)
        return model

    fit(40)
    Fails.armed = 2
    with pytest.raises(InterruptedError):
        fit(50)
    assert weights_hash(fit(50)) == weights_hash(fit_each("fresh", sizes=SIZES[:2])[1])


def test_a_recipe_is_checked():
    def grown(run):
        ids = [number for number, kept in enumerate(run.keeps(range(size))) if kept]
        model, own = seeded(), sharded(store=run.store, reuse="append")
        return Setup(own, model, loader(Rows(ids, augment=True)))

    recipe = Recipe(grown, store="store")
    for size in SIZES[:2]:  # noqa: B007
        recipe.fit()
    result = recipe.unlearn([45])
    assert (result.isolation, len(result.shards)) == ("checked", 1)
    assert result.weights_after == weights_hash(fit_each("fresh", [45], SIZES[:2])[1])


def test_the_old_rows_must_still_be_there():
    fit_each("store", sizes=SIZES[:1])
    with pytest.raises(UnlearnError, match="lacks 40 of its 40 rows"):
        fit_each("store", range(40), SIZES[1:2])
    with pytest.warns(UnlearnWarning, match="Appending also trains . stages? of 'model' again"):
        fit_each("store", [3], SIZES[1:2])
