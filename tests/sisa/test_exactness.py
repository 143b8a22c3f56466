"""After any requests, the weights are those of a first fit that never had the rows."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import (
    EarlyStopping,
    StochasticWeightAveraging,
)
from torch.utils.data import DataLoader, Subset

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, load, weights_hash
from tests.models import Net, Rows, Steps, averaging, loader, seeded
from tests.sisa.fresh import fresh_hash, ids_in, sharded

FIRST, SECOND = [3, 17, 40, 41], [0, 8, 9, 33, 59]
LATER_PROCESS = f"""
from tests.models import Net, Rows, loader
from tests.sisa.fresh import sharded

for ids, deleted in (({FIRST}, []), ({SECOND}, {FIRST + SECOND})):
    rows = Rows(without=deleted, forbidden=ids, augment=True)
    trainer = sharded(slices=3, flags={{"max_epochs": 4}})
    trainer.unlearn(ids, model=Net(seed=5), train_dataloaders=loader(rows, num_workers=1))
"""


def test_two_requests_in_a_new_process():
    options = {"slices": 3, "flags": {"max_epochs": 4}}
    model = seeded()
    sharded(**options).fit(model, loader(Rows(augment=True), num_workers=2))
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", LATER_PROCESS], check=True, env=os.environ | root)
    after = weights_hash(load("store", Net()))
    assert weights_hash(model) != after == fresh_hash(FIRST + SECOND, **options)
    assert [request.status for request in Store("store").requests()] == ["done", "done"]


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shards=st.integers(1, 4),
    slices=st.integers(1, 3),
    extra_epochs=st.integers(0, 2),
    seed=st.integers(0, 99),
    drop_last=st.booleans(),
    requests=st.lists(st.sets(st.integers(0, 59), min_size=1, max_size=9), min_size=1, max_size=3),
)
def test_any_sequence_of_requests(shards, slices, extra_epochs, seed, drop_last, requests):
    flags = {"max_epochs": slices + extra_epochs}
    options = {"shards": shards, "slices": slices, "seed": seed, "flags": flags}
    store, data = tempfile.mkdtemp(dir="."), loader(Rows(augment=True), drop_last=drop_last)
    model, trainer = seeded(), sharded(store=store, **options)
    trainer.fit(model, data)
    for ids in requests:
        touched = {e.shard for e in Store(store).trace(ids) if e.verdict == "trained"}
        data.dataset.forbidden |= ids
        assert trainer.unlearn(ids).shards == sorted(touched)
    remaining = loader(Rows(without=data.dataset.forbidden, augment=True), drop_last=drop_last)
    assert weights_hash(model) == fresh_hash(None, data=[remaining], **options)


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class Old(Steps, pl.LightningModule):
    pass


SET_UPS = {
    "averaging": (Net, lambda: [averaging(0.8)], {"gradient_clip_val": 0.1}),
    "swa": (
        lambda: Net(schedule=False),
        lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=2)],
        {},
    ),
    "bf16": (Net, list, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
    "plateau": (Plateau, lambda: [EarlyStopping("val_loss", 9, patience=1)], {"max_epochs": 6}),
    "pytorch_lightning": (Old, list, {"package": pl, "precision": "64-true"}),
}


@pytest.mark.parametrize("case", SET_UPS)
def test_the_trainers_settings_and_callbacks_are_kept(case):
    make, callbacks, flags = SET_UPS[case]
    options = {"flags": {"max_epochs": 3} | flags, "val_ids": "ids"}
    val = DataLoader(Rows(range(100, 110)), 5)
    model, trainer = seeded(make), sharded(*callbacks(), **options)
    trainer.fit(model, loader(), val)
    gone = ids_in(Store("store"), 0, 1)[:3] + ids_in(Store("store"), 1, 0)[:1]
    data = [loader(Rows(without=gone)), val]
    after = trainer.unlearn(gone).weights_after
    assert after == fresh_hash(None, *callbacks(), make=make, data=data, **options)
    bare = {"flags": {"max_epochs": 3, "package": flags["package"]}} if make is Old else {}
    assert after != fresh_hash(None, make=make, data=data, **{"flags": {"max_epochs": 3}} | bare)


def test_subjects_share_a_place_and_a_shared_row_goes_with_either():
    def owners(rows):
        return [["p0", "p1"] if number == 59 else f"p{number // 6}" for number in rows.ids]

    trainer = sharded(shards=3, subjects=owners)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    exposures = Store("store").trace(subjects=[f"p{number}" for number in range(2, 9)])
    assert [exposure.samples for exposure in exposures] == [6] * 7
    result = trainer.unlearn(subjects="p1")
    assert result.weights_after == fresh_hash([*range(6, 12), 59], shards=3, subjects=owners)


def test_likely_deletions_sit_in_the_last_slice_and_cost_one_stage():
    def risk(rows):
        return [0.95 if number < 10 else number % 2 * 0.4 for number in rows.ids]

    options = {"shards": 1, "slices": 3, "erasure_risk": risk, "flags": {"max_epochs": 6}}
    trainer = sharded(**options)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    assert ids_in(Store("store"), slice=2) == list(range(10))
    result = trainer.unlearn([2, 3])
    assert result.samples_retrained < 0.4 * result.samples_full
    assert result.weights_after == fresh_hash([2, 3], **options)


def test_emptying_a_slice_then_a_shard_but_not_everything():
    trainer = sharded(shards=3)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    first_slice, shard = ids_in(Store("store"), 1, 0), ids_in(Store("store"), 1)
    assert trainer.unlearn(first_slice).weights_after == fresh_hash(first_slice, shards=3)
    result = trainer.unlearn(shard)
    assert (result.model.shards, result.samples_retrained) == ([0, 2], 0)
    assert result.weights_after == fresh_hash(shard, shards=3)
    with pytest.raises(UnlearnError, match="nothing to train on"):
        trainer.unlearn(range(60))
    assert len(Store("store").requests()) == 2


def test_untouched_members_keep_their_bits_and_retrain_gives_the_same():
    trainer = sharded(shards=3)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    before = [weights_hash(member) for member in load("store", Net()).members]
    [one, *_], [other, *_] = ids_in(Store("store"), 1), ids_in(Store("store"), 2)
    after = [weights_hash(member) for member in trainer.unlearn(one).model.members]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
    result = trainer.unlearn(other, method="retrain")
    assert (result.shards, result.weights_after) == ([0, 1, 2], fresh_hash([one, other], shards=3))


def test_a_damaged_checkpoint_falls_back_to_an_earlier_stage():
    options = {"shards": 1, "slices": 3, "flags": {"max_epochs": 3}}
    trainer = sharded(**options)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    store = Store("store")
    _, second, _ = store.lineage.runs(store.lineage.require("model"))
    store.journal.objects.path(second.checkpoint).write_bytes(b"half a file")
    gone = ids_in(store, slice=2)[:2]
    with pytest.warns(UnlearnWarning, match="slice 1 is damaged"):
        result = trainer.unlearn(gone)
    assert result.weights_after == fresh_hash(gone, **options)


def test_shards_that_start_from_a_sharded_base_follow_it():
    def both(store, rows):
        base, tuned = (
            sharded(store=store, name=n, shards=s) for n, s in (("base", 1), ("model", 2))
        )
        base.fit(seeded(), loader(Subset(rows, [i for i, n in enumerate(rows.ids) if n % 3 == 0])))
        model = Net()
        model.load_state_dict(load(store, Net(), "base").members[0].state_dict())
        tuned.fit(model, loader(rows))
        return base, tuned, model

    base, tuned, model = both("store", Rows())
    assert len(tuned.unlearn([4]).shards) == 1
    with pytest.raises(UnlearnError, match="Unlearn that parent first"):
        tuned.unlearn([6])
    assert base.unlearn([6]).outstanding == ["model"]
    assert tuned.unlearn([6]).shards == [0, 1]
    assert weights_hash(model) == weights_hash(both("fresh", Rows(without=[4, 6]))[2])


def test_a_member_that_was_edited_in_memory_is_read_again():
    model, trainer = seeded(), sharded(shards=3)
    trainer.fit(model, loader(Rows(augment=True)))
    with torch.no_grad():
        model.shard_ensemble.members[2].net[0].weight.add_(1)
    gone = ids_in(Store("store"), 0)[:1]
    assert trainer.unlearn(gone).weights_after == weights_hash(model) == fresh_hash(gone, shards=3)
