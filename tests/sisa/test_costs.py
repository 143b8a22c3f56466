"""What stages keep in memory and on disk, and how their time is shared and foreseen."""

import gc
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import Subset, TensorDataset, default_collate

from lightning_unlearn import Store, verify, weights_hash
from lightning_unlearn.sisa import shards, single, stage_modules
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan
from lightning_unlearn.sisa.restarts import Restart
from lightning_unlearn.sisa.turns import turns_of
from lightning_unlearn.store import RunRecord
from tests.models import Net, Rows, loader, seeded
from tests.sisa.fresh import fresh_hash, ids_in, sharded


class Modules(Callback):
    seen, most = [], 0

    def on_train_start(self, trainer, module):
        Modules.seen.append(weakref.ref(module))
        Modules.most = max(Modules.most, sum(seen() is not None for seen in Modules.seen))


def test_one_stages_module_is_alive_at_a_time(monkeypatch):
    monkeypatch.setattr(stage_modules, "_MOST_LEFT_OVER", 0)
    # Only what is made from here on has to be searched.
    gc.freeze()
    try:
        sharded(Modules()).fit(seeded(), loader())
    finally:
        gc.unfreeze()
    assert (len(Modules.seen), Modules.most) == (4, 1)


def test_no_optimiser_state_is_kept_that_nothing_resumes_from():
    def risk(rows):
        return [float(number < 10) for number in rows.ids]

    options = {"shards": 1, "slices": 5, "erasure_risk": risk, "flags": {"max_epochs": 5}}
    trainer = sharded(ModelCheckpoint("saved"), **options)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    for path in Path("saved").glob("shard-0/*"):
        assert "optimizer_states" not in torch.load(path, weights_only=True)
    store = Store("store")
    runs = store.lineage.runs(store.lineage.require("model"))
    assert [run.slice for run in runs if store.journal.objects.intact(run.checkpoint)] == [2, 3, 4]

    result = trainer.unlearn([2])
    assert result.samples_retrained < 0.4 * result.samples_full
    assert result.weights_after == fresh_hash([2], **options)
    data = loader(Rows(without=[2], augment=True))
    for seed in range(3):
        given = {"trainer": sharded(**options), "model": seeded(), "train_dataloaders": data}
        assert verify(result, **given, stages=1, seed=seed, require=["replay"]).ok


def test_tensors_that_are_gathered_train_as_rows_that_are_stacked():
    table = TensorDataset(*default_collate([Rows()[index] for index in range(60)]))
    sharded(ids=2).fit(model := seeded(), loader(Subset(table, torch.arange(-50, 0))))
    assert weights_hash(model) == fresh_hash(None, data=[loader(Rows(range(10, 60)))])


@pytest.mark.parametrize("way", [None, "distil"])
def test_a_dry_run_foresees_the_time_from_the_recorded_stages(monkeypatch, way):
    class Clock:
        """A row takes a second, and nothing else takes any time."""

        now, perf_counter = 0, staticmethod(lambda: Clock.now)

    class Slow(Net):
        def loss(self, batch):
            Clock.now += len(batch[0])
            return super().loss(batch)

    monkeypatch.setattr(shards, "time", Clock)
    monkeypatch.setattr(single, "time", Clock)
    trainer = sharded(single=way)
    trainer.fit(seeded(Slow), loader())
    gone, began = ids_in(Store("store"), 1, 1)[:1], time.perf_counter()
    plan, Clock.now = trainer.unlearn(gone, dry_run=True), 0
    planning = time.perf_counter() - began
    assert trainer.unlearn(gone).estimated_seconds is None
    assert plan.estimated_seconds == pytest.approx(Clock.now, abs=2 * planning)
    assert f"about {plan.estimated_seconds:.1f} s" in str(plan)


def test_a_rank_takes_short_stages_while_another_has_a_long_one():
    def restart(shard, kept):
        rows, batching = np.arange(500), Batching(10, 10, drop_last=False)
        plan = ShardPlan(Sharding(3, 5), batching, shard, rows, rows % 5, [*map(str, rows)])
        return Restart(plan, [RunRecord(0, 0, shard, number) for number in range(kept)])

    restarts = [restart(0, 4), restart(1, 0), restart(2, 3)]
    turns = turns_of(restarts, 2)
    for own in restarts:
        tasks = [task for turn in turns for tasks in turn for task in tasks if task.restart is own]
        assert [task.stage for task in tasks] == own.stages
    span = sum(max(sum(task.visits for task in tasks) for tasks in turn) for turn in turns)
    assert span < 0.6 * sum(own.visits for own in restarts)


@pytest.mark.timeout(5)
def test_a_stage_without_visits_takes_its_turn():
    restart = SimpleNamespace(stages=[0, 1], visits=0, plan=SimpleNamespace(visits=lambda _: 0))
    assert [[task.stage for task in tasks] for [tasks] in turns_of([restart], 1)] == [[0], [1]]
