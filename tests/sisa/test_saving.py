"""Checkpoints and state dicts of a sharded model hold the ensemble, and load as it."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from tests.models import Net, Rows, averaging, loader, seeded, trainer
from tests.sisa.by_hand import Calls, X, close, fitted
from tests.sisa.fresh import ids_in, sharded
from tests.sisa.test_fit import Locked


def held_out():
    return loader(Rows(range(100, 120)), shuffle=False)


def test_the_best_checkpoint_is_the_ensemble_after_a_fit_and_after_a_request():
    saver = ModelCheckpoint("saved", "{val_loss:.2f}", monitor="val_loss", save_last=True)
    model, own = seeded(), sharded(saver, aggregate="probs", val_ids="ids")
    own.fit(model, loader(), held_out())
    first = saver.best_model_path
    assert model.validated_on == []
    [metrics] = own.validate(dataloaders=held_out(), ckpt_path="best", verbose=False)
    assert saver.best_model_score.item() == pytest.approx(metrics["val_loss"])
    assert Path(first).name == f"val_loss={metrics['val_loss']:.2f}.ckpt"
    for path in (first, saver.last_model_path):
        loaded = Net.load_from_checkpoint(path)
        assert type(loaded) is Net and torch.equal(loaded(X), model(X))
    assert trainer().validate(Net(), held_out(), ckpt_path=first, verbose=False) == [metrics]

    [clean] = Path("saved/shard-0").glob("val*")
    result = own.unlearn(ids_in(Store("store"), 1)[0])
    assert Path(first) in result.leftovers and Path(saver.best_model_path) not in result.leftovers
    assert weights_hash(Net.load_from_checkpoint(saver.best_model_path)) == result.weights_after
    assert own.validate(dataloaders=held_out(), ckpt_path="best", verbose=False) != [metrics]
    with pytest.raises(UnlearnError, match="exposed to 1 erased sample"):
        own.validate(dataloaders=held_out(), ckpt_path=first)
    with pytest.raises(UnlearnError, match=r"ckpt_path|erased sample"):
        own.validate(dataloaders=held_out(), ckpt_path=clean)
    assert (second := Path(saver.best_model_path)) == result.best_checkpoint
    assert second in own.unlearn(ids_in(Store("store"), 0)[0], purge=True).purged


class Doubling(L.LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return held_out()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (1 if self.trainer.training else 2), *batch[1:]


def test_the_score_is_taken_through_a_datamodules_hooks():
    own, data = sharded(saver := ModelCheckpoint(".", monitor="val_loss"), slices=1), Doubling()
    own.fit(model := seeded(), data)
    [metrics] = own.validate(model, data, verbose=False)
    assert saver.best_model_score.item() == pytest.approx(metrics["val_loss"])


def test_a_second_fit_spares_the_first_ones_file_and_says_where_it_starts():
    sharded(ModelCheckpoint("."), slices=1).fit(seeded(), loader())
    loaded, saver = Net.load_from_checkpoint("ensemble.ckpt"), ModelCheckpoint(".")
    with pytest.warns(UnlearnWarning, match="start from the weights that it was built with"):
        sharded(saver, slices=1).fit(loaded, loader())
    assert Path(saver.best_model_path).name == "ensemble-v1.ckpt"


def test_a_checkpoint_of_another_plan_or_of_one_shard_is_refused():
    other = sharded(ModelCheckpoint("other"), store="elsewhere", shards=3, slices=1)
    other.fit(seeded(), loader())
    model, own = seeded(), sharded(ModelCheckpoint("own"), slices=1)
    own.fit(model, loader())
    [shard] = Path("own/shard-0").iterdir()
    for path, holds in (("other/ensemble.ckpt", "3 members of another fit"), (shard, "one shard")):
        with pytest.raises(UnlearnError, match=holds):
            own.test(model, held_out(), ckpt_path=path)
    with pytest.raises(UnlearnError, match="weights of a single model"):
        model.load_state_dict(torch.load(shard)["state_dict"])
    with pytest.raises(UnlearnError, match="cannot be resumed"):
        sharded(slices=1).fit(seeded(), loader(), ckpt_path="other/ensemble.ckpt")


def test_averaging_and_background_writes_leave_the_ensemble_in_the_checkpoint():
    flags = {"plugins": [AsyncCheckpointIO()]}
    model, own = (
        seeded(),
        sharded(averaging(0.5), ModelCheckpoint("."), aggregate="vote", flags=flags),
    )
    own.fit(model, loader())
    own.save_checkpoint("after.ckpt")
    for path in ("ensemble.ckpt", "after.ckpt"):
        assert torch.equal(Net.load_from_checkpoint(path)(X), model(X))


def test_a_module_that_only_a_factory_builds_is_tested_from_its_checkpoint():
    own = sharded(
        ModelCheckpoint("."), model_factory=Locked, slices=1, aggregate=torch.Tensor.detach
    )
    own.fit(model := seeded(Locked), loader())
    with pytest.raises(UnlearnError, match=r"use load\(store, model, model_factory=\)"):
        Locked.load_from_checkpoint("ensemble.ckpt")
    nine = loader(Rows(range(9)), batch_size=9, shuffle=False)
    [outputs] = own.predict(Locked(), nine, ckpt_path="best")
    assert close(outputs, model(next(iter(nine))[0]))


def with_frozen():
    layers = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3))
    return Calls(net=layers)


def test_a_state_dict_loads_into_a_new_module_and_into_a_fitted_one():
    model = fitted(with_frozen(), "probs")
    torch.save(model.state_dict(), "weights.pt")
    for module in (with_frozen(), fitted(with_frozen(), count=2)):
        module.load_state_dict(torch.load("weights.pt", weights_only=True))
        assert torch.equal(module(X), model(X))
        assert module.members[0].net[0].weight is module.members[2].net[0].weight
    (module := with_frozen()).load_state_dict(model.shard_ensemble.state_dict())
    assert module.shard_ensemble.aggregate == "probs"
    with pytest.warns(UnlearnWarning, match="do not say how their members are combined"):
        with_frozen().load_state_dict(dict(model.state_dict()))
    with pytest.raises(RuntimeError, match="size mismatch"):
        Net().load_state_dict(model.state_dict())


def test_a_function_that_aggregates_is_asked_for_again():
    model, new = fitted(Calls(), lambda stacked: stacked.amax(0)), Calls()
    new.load_state_dict(model.state_dict())
    with pytest.raises(UnlearnError, match="aggregated by a function"):
        new(X)
    new.shard_ensemble.aggregate = model.shard_ensemble.aggregate
    assert torch.equal(new(X), model(X))


def test_a_child_that_is_named_members_is_no_ensemble():
    def build():
        own = nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 3)])
        return Calls(lambda module, x: module.members[1](x), members=own)

    plain, new = build(), build()
    new.load_state_dict(plain.state_dict())
    assert torch.equal(new(X), plain(X))
    new.load_state_dict(fitted(plain).state_dict())
    assert torch.equal(new(X), plain(X))
