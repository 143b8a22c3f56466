"""``fit(ckpt_path=...)`` carries an interrupted fit on from its finished stages."""

from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_unlearn import UnlearnError, weights_hash
from tests.models import Net, Rows, loader, seeded
from tests.sisa.fresh import assert_replays, fresh_hash, sharded


class Stages(Callback):
    begun, fatal = 0, None

    def on_train_start(self, *_):
        Stages.begun += 1
        if Stages.begun == Stages.fatal:
            raise InterruptedError


def built(**options):
    return sharded(Stages(), ModelCheckpoint("saved"), OnExceptionCheckpoint("saved"), **options)


def interrupted():
    Stages.begun, Stages.fatal = 0, 4
    with pytest.raises(InterruptedError):
        (trainer := built()).fit(seeded(), loader(Rows(augment=True)))
    Stages.begun, Stages.fatal = 0, None
    return trainer


@pytest.mark.parametrize(
    ("name", "is_same_trainer"), [("shard-1/*", False), ("shard-0/*", True), ("on_exc*", False)]
)
def test_it_trains_what_is_left_from_the_recorded_start(name, is_same_trainer):
    old = interrupted()
    trainer, [path] = old if is_same_trainer else built(), Path("saved").glob(name)
    trainer.fit(model := Net(seed=7), loader(Rows(augment=True)), ckpt_path=path)
    assert (Stages.begun, weights_hash(model)) == (1, fresh_hash([]))
    if is_same_trainer:
        result = trainer.unlearn([5])
        assert result.weights_after == fresh_hash([5])
        assert_replays(result, loader(Rows(without=[5], augment=True)))


def test_a_checkpoint_from_another_plan_is_refused_before_training():
    interrupted()
    [path], data = Path("saved").glob("shard-1/*"), loader(Rows(augment=True))
    torch.save({"state_dict": Net(seed=3).state_dict()}, "foreign.ckpt")
    for options, given, cause in (
        ({"shards": 3}, path, "differs in .the sharding"),
        ({"flags": {"max_epochs": 5}}, path, "differs in .the Trainer's settings"),
        ({"store": "other"}, path, "has no fit in shards of 'model'"),
        ({}, "foreign.ckpt", "no fit in the store .* saved it"),
    ):
        with pytest.raises(UnlearnError, match=cause):
            sharded(Stages(), **options).fit(seeded(), data, ckpt_path=given)
    assert Stages.begun == 0
