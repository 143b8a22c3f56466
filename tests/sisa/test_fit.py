"""A SISA fit: its budget, its files and logs, and the use of its ensemble."""

import csv
import inspect
import threading
from collections import Counter

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_unlearn import Store, UnlearnError, load, weights_hash
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn.sisa import ShardEnsemble
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan
from tests.models import Net, Rows, loader, recorded_batches, seeded
from tests.sisa.fresh import fresh_hash, ids_in, sharded

X = torch.stack([Rows()[index][0] for index in range(9)])


class Spy(L.Callback):
    """Its lists are on the class, since a callback's own attributes are reset for each stage."""

    def __init__(self):
        type(self).batches, type(self).rates = [], []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch[2].tolist())
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def test_each_shard_gets_the_full_budget_and_the_record_is_what_the_steps_saw():
    spy = Spy()
    sharded(spy, slices=3, flags={"max_epochs": 6}).fit(seeded(), loader())
    store, visits = Store("store"), Counter(i for batch in spy.batches for i in batch)
    assert recorded_batches(store) == spy.batches
    assert sorted(visits) == list(range(60))
    for members in (ids_in(store, 0), ids_in(store, 1)):
        assert sum(visits[i] for i in members) == pytest.approx(6 * len(members), rel=0.1)
        assert all(
            set(batch) <= set(members) or not set(batch) & set(members) for batch in spy.batches
        )


def test_a_one_cycle_schedule_spans_all_of_a_shards_stages():
    spy = Spy()
    sharded(spy, shards=1, slices=3, flags={"max_epochs": 10}).fit(seeded(), loader())
    peak = int(np.argmax(spy.rates))
    assert spy.rates[peak] == pytest.approx(0.05, rel=0.02)
    assert spy.rates[: peak + 1] == sorted(spy.rates[: peak + 1])
    assert spy.rates[peak:] == sorted(spy.rates[peak:], reverse=True)
    assert spy.rates[-1] < 1e-4


@settings(max_examples=60)
@given(st.integers(1, 8), st.integers(0, 12), st.integers(40, 300), st.integers(2, 32))
def test_even_slices_get_their_budget_and_visit_every_sample(slices, extra, per_slice, size):
    rows, epochs = np.arange(slices * per_slice), slices + extra
    batching = Batching(epochs, size, drop_last=False)
    plan = ShardPlan(Sharding(1, slices), batching, 0, rows, rows % slices, list(map(str, rows)))
    stages = [plan.stage(stage) for stage in plan.stages]
    visited = np.concatenate([batch for s in stages for epoch in s.epochs for batch in epoch])
    assert set(visited) == set(rows)
    assert len(visited) == pytest.approx(epochs * len(rows), rel=0.1)
    assert [s.first_epoch for s in stages] + [epochs] == [0] + [s.end_epoch for s in stages]


def test_the_module_and_the_trainer_answer_with_the_ensemble():
    model, trainer = seeded(), sharded()
    trainer.fit(model, loader())
    for _ in range(2):
        members = load("store", Net()).members
        expected = (members[0](X) + members[1](X)) / 2
        loss = nn.functional.cross_entropy(expected, torch.arange(9) % 3).item()
        nine = loader(Rows(range(9)), batch_size=9, shuffle=False)
        assert torch.allclose(model(X), expected)
        assert torch.allclose(trainer.predict(model, nine)[0], expected)
        assert trainer.validate(model, nine, verbose=False)[0]["val_loss"] == pytest.approx(loss)
        assert trainer.test(dataloaders=nine, verbose=False)[0]["test_loss"] == pytest.approx(loss)
        assert sharded().test(Net(3), nine, verbose=False)[0]["test_loss"] == pytest.approx(loss)
        trainer.unlearn(range(20, 30))
    assert model.double()(X.double()).dtype == torch.float64


def test_aggregates():
    members = [nn.Linear(6, 4) for _ in range(3)]
    outputs = torch.stack([member(X) for member in members])
    expected = {
        "mean": outputs.sum(0) / 3,
        "probs": (outputs.softmax(2).sum(0) / 3).log(),
        "vote": nn.functional.one_hot(outputs.argmax(2), 4).sum(0) / 3,
        (lambda stacked: stacked.median(0).values): outputs.sort(0).values[1],
    }
    for aggregate, value in expected.items():
        assert torch.allclose(ShardEnsemble(members, aggregate)(X), value, atol=1e-6)
    with pytest.raises(UnlearnError, match="aggregate='max' is unknown"):
        ShardEnsemble(members, "max")


class FrozenBase(Net):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 50_000).requires_grad_(False)


def test_frozen_parameters_are_stored_and_held_once(tmp_path):
    sharded(shards=3).fit(seeded(FrozenBase), loader())
    frozen = 7 * 50_000 * 4
    assert frozen < sum(p.stat().st_size for p in tmp_path.glob("store/objects/*")) < 1.2 * frozen
    first, second, _ = load("store", FrozenBase()).members
    assert first.base.weight is second.base.weight


def test_loggers_checkpoints_and_one_progress_bar(tmp_path, capsys):
    flags = {"logger": CSVLogger("logs"), "log_every_n_steps": 1, "enable_progress_bar": True}
    trainer = sharded(ModelCheckpoint("saved"), flags=flags)
    trainer.fit(seeded(), loader())
    shown = capsys.readouterr()
    assert shown.err.count("\n") == 1
    assert "Shards: 100%" in shown.err
    assert "Epoch" not in shown.out + shown.err
    with open(tmp_path / "logs/lightning_logs/version_0/metrics.csv") as file:
        assert {"shard-0/train_loss", "shard-1/train_loss"} <= set(next(csv.reader(file)))
    [clean], [tainted] = (list(tmp_path.glob(f"saved/shard-{shard}/*")) for shard in (0, 1))
    result = trainer.unlearn(ids_in(Store("store"), 1, 1)[0], purge=True)
    assert result.purged == [tmp_path / "saved/ensemble.ckpt", tainted]
    assert (result.leftovers, clean.exists()) == ([], True)


class Locked(Net):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Closes(Net):
    def __init__(self):
        super().__init__()
        self.apply_net = lambda x: self.net(x)

    def forward(self, x):
        return self.apply_net(x)


@pytest.mark.parametrize("make", [Locked, Closes])
def test_a_module_that_cannot_be_copied_needs_a_factory(make):
    with pytest.raises(UnlearnError, match="Pass model_factory="):
        sharded().fit(seeded(make), loader())
    trainer = sharded(model_factory=make)
    trainer.fit(seeded(make), loader(Rows(augment=True)))
    assert trainer.unlearn([5]).weights_after == fresh_hash([5])
    assert weights_hash(load("store", make(), model_factory=make)) == fresh_hash([5])


def test_fitting_again_starts_from_the_same_weights_and_keeps_the_earlier_fit():
    model, trainer = seeded(), sharded()
    trainer.fit(model, loader())
    first = weights_hash(model)
    sharded().fit(model, loader())
    assert weights_hash(model) == first
    assert [model.label for model in Store("store").models()] == ["model@1", "model"]


def test_every_trainer_argument_is_copied_to_children_or_left_out_on_purpose():
    set_by_us = {"accelerator", "devices", "plugins", "precision", "callbacks", "logger"}
    set_by_us |= {f"enable_{what}" for what in ("checkpointing", "progress_bar", "model_summary")}
    process_wide = {"deterministic", "benchmark"}
    as_callbacks_or_flags = {"max_time", "fast_dev_run", "barebones"}
    many_processes = {"strategy", "num_nodes", "sync_batchnorm", "use_distributed_sampler"}
    parents_only = {"profiler", "inference_mode", "model_registry", "enable_autolog_hparams"}
    parents_only |= {"limit_test_batches", "limit_predict_batches"}
    known = set_by_us | process_wide | as_callbacks_or_flags | many_processes | parents_only
    arguments = set(inspect.signature(L.Trainer.__init__).parameters) - {"self"}
    assert arguments - known == set(flags_of(sharded()))
