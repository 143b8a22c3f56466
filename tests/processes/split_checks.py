"""What every rank does in the tests of FSDP, on processors and on GPUs alike."""

import weakref
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_unlearn import (
    LineageCallback,
    Recipe,
    Setup,
    SISACallback,
    Store,
    UnlearnError,
    load,
    verify,
    weights_hash,
)
from lightning_unlearn._weights.split.tensors import SplitTensor
from tests.models import recorded_batches, seeded
from tests.processes.split_models import Tower, data

GONE, LATER = [3, 17, 20], [8]


def tracking(store="store"):
    return LineageCallback(store, ids="ids", val_ids="ids")


def twin(split, without, make=Tower, **flags):
    """The hash of an untracked fit on data that lacks the rows."""
    model = seeded(make)
    split(**flags).fit(model, *data(without))
    return weights_hash(model)


def of_all_ranks(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def anew(split, ids, without, *callbacks, store="store", make=Tower, flags=(), **options):
    """A request from objects that are built again, as in a new process."""
    model, (train, val) = seeded(make), data(without)
    own = split(tracking(store), *callbacks, **dict(flags))
    return own.unlearn(ids, model=model, train_dataloaders=train, val_dataloaders=val, **options)


def a_fit_and_its_requests(split):
    # Without a sanity check, the first step follows the fit's last validation.
    flags = {"num_sanity_val_steps": 0}
    model, (train, val) = seeded(Tower), data()
    own = split(tracking(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1), **flags)
    own.fit(model, train, val)
    seen = of_all_ranks(model.trained_on)
    assert recorded_batches(Store("store")) == [[*chain(*step)] for step in zip(*seen, strict=True)]
    fitted = Store("store").models()[0].weights
    assert weights_hash(model) == fitted == twin(split, (), **flags)

    # The independent reference: torch gathers the weights, and the hash is taken in one process.
    whole = split(in_parts=False, **flags)
    whole.fit(seeded(Tower), *data())
    whole.save_checkpoint("whole.ckpt")
    assert weights_hash(torch.load("whole.ckpt")["state_dict"]) == fitted
    assert weights_hash(load("store", Tower())) == fitted

    own.save_checkpoint("by-hand.ckpt")
    folders = [*Path("saved").iterdir(), Path("by-hand.ckpt")]
    tainted = {file.resolve() for folder in folders for file in folder.iterdir()}
    assert len(tainted) == 3 * (2 + own.world_size)
    train.dataset.forbidden = set(GONE)
    result = own.unlearn(GONE)
    assert (result.status, result.isolation, result.notes) == ("done", "assumed", [])
    assert result.weights_after == weights_hash(model) == twin(split, GONE, **flags) != fitted
    assert set(result.leftovers) == tainted

    for path in ("saved/epoch=0.ckpt", "whole.ckpt"):
        with pytest.raises(UnlearnError, match="would come back"):
            split(tracking()).validate(bystander := seeded(Tower), val, ckpt_path=path)
        assert weights_hash(bystander) == weights_hash(seeded(Tower))
    own.save_checkpoint("clean.ckpt")

    result = anew(split, LATER, GONE + LATER, flags=flags, purge=True)
    assert (result.isolation, result.notes) == ("checked", [])
    assert result.weights_after == weights_hash(result.model) == twin(split, GONE + LATER, **flags)
    assert {path.parent.name for path in result.purged} >= {"by-hand.ckpt", "clean.ckpt"}
    assert not any(path.is_file() for path in Path().glob("**/*.ckpt/*"))
    with pytest.raises(UnlearnError, match="may have been purged"):
        split(tracking()).fit(seeded(Tower), *data(), ckpt_path="clean.ckpt")

    fresh, (train, val) = seeded(Tower), data(GONE + LATER)
    given = {"model": fresh, "train_dataloaders": train, "val_dataloaders": val}
    checks = verify(result.receipt, trainer=split(tracking(), **flags), **given).checks
    statuses = {check.name: check.status for check in checks}
    assert [statuses[name] for name in ("weights", "start", "replay")] == ["passed"] * 3
    assert weights_hash(load("store", fresh)) == result.weights_after


def a_resume_from_one_file(split):
    a_resumed_fit(split, in_parts=False)


def a_resumed_fit(split, in_parts=True):
    def in_two(without, folder, *callbacks):
        folder += f"-{in_parts}"
        first = split(*(c() for c in callbacks), ModelCheckpoint(folder, "last"), **flags(1))
        first.fit(unscheduled(), *data(without))
        model, second = unscheduled(), split(*(c() for c in callbacks), **flags(2))
        second.fit(model, *data(without), ckpt_path=f"{folder}/last.ckpt")
        return second, model

    def flags(epochs):
        return {"max_epochs": epochs, "in_parts": in_parts}

    def unscheduled():
        model = seeded(Tower)
        model.schedule = False
        return model

    own, model = in_two((), "first", lambda: tracking(f"chain-{in_parts}"))
    result = own.unlearn(GONE)
    assert result.weights_after == weights_hash(model) == weights_hash(in_two(GONE, "twin")[1])
    assert result.samples_full == 2 * 32


class Unbuilt(Tower):
    """Its layers are made in ``configure_model``, without memory, and drawn by Lightning."""

    def __init__(self):
        L.LightningModule.__init__(self)
        self.schedule, self.trained_on, self.validated_on = True, [], []

    def forward(self, x):
        return self.net(x)

    def configure_model(self):
        with torch.device("meta"):
            self.net = nn.Sequential(nn.Sequential(nn.Linear(6, 7), nn.Dropout()), nn.Linear(7, 3))
        super().configure_model()


def a_recipe_whose_layers_start_without_memory(split):
    def build(run):
        model = seeded(Unbuilt)
        gone = [row for row, kept in enumerate(run.keeps(range(108))) if not kept]
        train, val = data(gone)
        return Setup(split(tracking(run.store)), model, train, val)

    recipe = Recipe(build, store="recipe")
    recipe.fit()
    result = recipe.unlearn(GONE)
    assert (result.isolation, result.weights_after) == ("checked", twin(split, GONE, Unbuilt))


def lower_precision_and_running_statistics(split):
    def make():
        return Tower(nn.BatchNorm1d)

    flags, model = {"precision": "bf16-mixed"}, seeded(make)
    own = split(tracking("mixed"), **flags)
    own.fit(model, *data())
    result = own.unlearn(GONE)
    assert result.weights_after == weights_hash(model) == twin(split, GONE, make, **flags)
    assert len(set(of_all_ranks(model.net[0][1].running_mean.sum().item()))) == 1
    # The retraining has recorded the start as it was built, and not as FSDP rounded it.
    plan = anew(split, LATER, GONE + LATER, store="mixed", make=make, flags=flags, dry_run=True)
    assert (plan.isolation, plan.compared["differences"]) == ("checked", [])


class Failing(Tower):
    def on_train_epoch_end(self):
        raise RuntimeError("out of memory")


def refusals(split):
    model, own = seeded(Failing), split(tracking("failed"))
    with pytest.raises(RuntimeError, match="out of memory"):
        own.fit(model, *data())
    own.save_checkpoint("rescued.ckpt")
    split(tracking("failed")).fit(seeded(Tower), *data())
    with pytest.raises(UnlearnError, match="ended in an error"):
        own.unlearn(GONE)
    with pytest.raises(UnlearnError, match="An approximate method needs the whole model"):
        anew(split, GONE, (), store="failed", method="finetune")
    result = anew(split, GONE, GONE, store="failed")
    assert {path.parent.name for path in result.leftovers} == {"rescued.ckpt"}
    with pytest.raises(UnlearnError, match=r"SISA.* needs the whole model"):
        split(SISACallback("shards", shards=2)).fit(Tower(), *data())


def equals_its_twin(split, store, make=Tower, **flags):
    flags["num_sanity_val_steps"] = 0
    model, own = seeded(make), split(tracking(store), **flags)
    own.fit(model, *data())
    result = own.unlearn(GONE)
    assert result.weights_after == weights_hash(model) == twin(split, GONE, make, **flags)


def few_tensors_are_whole(split):
    """Counts the gathered tensors that are alive at once, out of the model's twelve."""
    gather, alive, counts = SplitTensor.gather, [], []

    def counted(tensor):
        alive.append(weakref.ref(gathered := gather(tensor)))
        counts.append(sum(reference() is not None for reference in alive))
        return gathered

    with patch.object(SplitTensor, "gather", counted):
        split(tracking("counted"), max_epochs=1).fit(seeded(Tower), *data())
        anew(split, GONE, GONE, store="counted", flags={"max_epochs": 1})
    assert len(counts) > 12 and max(counts) <= 3


class WrappedByHand(Tower):
    def configure_model(self):
        self.net, self.scale = wrap(self.net), wrap(self.scale)


def other_ways_to_wrap(split):
    equals_its_twin(split.but(sharding_strategy="SHARD_GRAD_OP"), "a", accumulate_grad_batches=3)
    equals_its_twin(split.but(sharding_strategy="NO_SHARD"), "b", precision="bf16-mixed")
    equals_its_twin(split.but(auto_wrap_policy=None), "c", precision="bf16-true")
    equals_its_twin(split.but(auto_wrap_policy=None), "d", WrappedByHand)
    equals_its_twin(split.but(activation_checkpointing_policy={nn.LayerNorm}), "e")


class Columns(Unbuilt):
    def configure_model(self):
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        if self.device_mesh["data_parallel"].size() > 1:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def tensor_parallelism(split):
    sizes = {"data_parallel_size": split.flags["devices"] // 2, "tensor_parallel_size": 2}
    equals_its_twin(split.but(**sizes), "columns", Columns)
