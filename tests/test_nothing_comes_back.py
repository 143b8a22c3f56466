"""Each way in which erased data could return after a request."""

import shutil
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import (
    LineageCallback,
    SISACallback,
    Store,
    UnlearnError,
    UnlearnWarning,
    load,
    weights_hash,
)
from tests.models import Net, Rows, averaging, loader, recorded_batches, seeded, trainer
from tests.sisa.fresh import fresh_hash, sharded

GONE = [3, 17, 40, 41, 42]


def fitted(*callbacks, val=None, **options):
    model, tracked = (
        seeded(schedule=False),
        trainer(LineageCallback("store", **options), *callbacks),
    )
    tracked.fit(model, loader(), val)
    return model, tracked


def test_a_later_fit_under_any_name_leaves_the_rows_out_and_says_so():
    fitted(ids="ids")[1].unlearn(GONE)
    model, rows = seeded(), Rows(forbidden=GONE, augment=True)
    with pytest.warns(UnlearnWarning, match="Leaving 5 erased rows out"):
        trainer(LineageCallback("store", name="b", ids="ids")).fit(
            model, loader(rows), DataLoader(Subset(rows, range(20)), 7)
        )
    assert not set(GONE) & {i for batch in model.trained_on + model.validated_on for i in batch}
    with pytest.warns(UnlearnWarning, match="Leaving 5 erased rows out"):
        sharded(name="c").fit(model := seeded(), loader(rows))
    assert weights_hash(model) == fresh_hash(GONE)


def test_unknown_ids_and_a_subjects_new_rows_are_barred_until_readmitted():
    def fit(rows):
        owners = [f"p{number % 20}" for number in rows.ids]
        tracked = trainer(LineageCallback("store", ids="ids", subjects=owners), max_epochs=1)
        tracked.fit(seeded(schedule=False), loader(rows, batch_size=10))
        return tracked, {i for batch in recorded_batches(Store("store")) for i in batch}

    tracked, _ = fit(Rows(range(40)))
    with pytest.raises(UnlearnError, match="Unknown ids '55'"):
        tracked.unlearn([55], subjects="p3")
    assert Store("store").requests() == []
    assert tracked.unlearn([55], subjects="p3", unknown="record").unknown == ["55"]
    with pytest.warns(UnlearnWarning, match="Leaving 4 erased rows out"):
        assert set(range(60)) - fit(Rows())[1] == {3, 23, 43, 55}
    Store("store").readmit(55, reason="renewed consent")
    with pytest.warns(UnlearnWarning, match="Leaving 3 erased rows out"):
        assert 55 in fit(Rows())[1]


def test_old_checkpoints_are_refused_listed_and_purged_only_on_request(tmp_path):
    saver = ModelCheckpoint("saved", monitor="val_loss", save_last=True)
    model, tracked = fitted(saver, val=DataLoader(Rows(range(70, 80)), 5), val_ids="ids")
    old = sorted((tmp_path / "saved").iterdir())
    best, copy = saver.best_model_path, shutil.copy(saver.best_model_path, "saved/copy.bin")
    (tmp_path / "saved/notes.txt").write_text("mine")
    result = tracked.unlearn(GONE)
    assert result.leftovers == sorted([*old, tmp_path / copy])
    for path in (best, copy):
        with pytest.raises(UnlearnError, match="exposed to 5 erased samples"):
            tracked.test(model, loader(shuffle=False), ckpt_path=path)
        with pytest.raises(UnlearnError, match="exposed to 5 erased samples"):
            trainer(LineageCallback("store", name="b")).fit(Net(), loader(), ckpt_path=path)
    assert weights_hash(model) == result.weights_after
    tracked.test(model, loader(shuffle=False), ckpt_path="best", verbose=False)
    assert "request-1" in tracked.ckpt_path
    assert tracked.unlearn(GONE, purge=True).purged == result.leftovers
    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == [
        "notes.txt",
        "request-1",
    ]


@pytest.mark.parametrize("callback", [LineageCallback, partial(SISACallback, shards=2)])
def test_tainted_starting_weights_are_refused_whole_or_in_part(callback):
    model, tracked = fitted(ids="ids")
    old = {name: value.clone() for name, value in model.net[0].state_dict().items()}
    tracked.unlearn(GONE)
    other = Net(seed=3)
    other.net[0].load_state_dict(old)
    with pytest.raises(UnlearnError, match="The starting weights came from the model 'model'"):
        trainer(callback("store", ids="ids")).fit(other, loader(Rows(without=GONE)))


def test_the_unlearned_weights_can_be_trained_on():
    fitted(ids="ids")[1].unlearn(GONE)
    tuned = trainer(LineageCallback("store", name="tuned", ids="ids"))
    tuned.fit(load("store", Net()).train(), loader(Rows(range(100, 120))))
    assert {e.id: e.verdict for e in Store("store").trace([3, 4]) if e.model == "tuned"} == {
        "3": "clean",
        "4": "inherited",
    }


def tensors_in(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return {found for part in parts for found in tensors_in(part)}
    is_weight = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim
    return {value.numpy().tobytes()} if is_weight else set()


def test_averaged_weights_and_optimiser_moments_do_not_survive():
    model, tracked = fitted(averaging(0.9))
    tracked.save_checkpoint("before.ckpt")
    result = tracked.unlearn(GONE)
    tracked.validate(model, loader(shuffle=False), verbose=False)
    tracked.save_checkpoint("after.ckpt")
    before, after = (torch.load(f"{name}.ckpt") for name in ("before", "after"))
    assert before["optimizer_states"][0]["state"]
    assert not tensors_in(before) & tensors_in(after)
    assert weights_hash(after["state_dict"]) == weights_hash(model) == result.weights_after


def test_a_trainer_left_behind_by_another_process_s_request_cannot_carry_on():
    model, stale = fitted()
    trainer(LineageCallback("store")).unlearn(
        GONE, model=Net(schedule=False), train_dataloaders=loader()
    )
    with pytest.warns(UnlearnWarning, match="These weights came from"):
        stale.validate(model, loader(shuffle=False), verbose=False)
    stale.fit_loop.max_epochs = 3
    with pytest.raises(UnlearnError, match="exposed to 5 erased samples"):
        stale.fit(model, loader())


@pytest.mark.parametrize("make", [lambda: trainer(LineageCallback("store")), sharded])
def test_the_store_keeps_no_tainted_file(tmp_path, make):
    tracked = make()
    tracked.fit(seeded(), loader())
    store = Store("store")
    kept = {
        digest for role, digest in store.models()[0].files.items() if role in ("start", "random")
    }
    before = {path.stem for path in tmp_path.glob("store/objects/*")}
    tracked.unlearn(range(0, 60, 2))
    assert before & {path.stem for path in tmp_path.glob("store/objects/*")} == kept
