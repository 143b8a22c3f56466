"""``max_steps``, and schedules that count steps."""

from collections import defaultdict

import lightning as L
import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, StepLR

from lightning_unlearn import Store, UnlearnError
from lightning_unlearn.sisa import fit, layout
from lightning_unlearn.sisa.length import Length
from tests.models import Net, Rows, loader, recorded_batches, seeded, trainer
from tests.sisa.fresh import assert_replays, fresh_hash, ids_in, sharded


class WarmsUp(Net):
    def total(self):
        return self.trainer.estimated_stepping_batches

    def schedule_for(self, optimizer):
        total = self.total()
        return LambdaLR(optimizer, lambda step: min(step / 12, (total - step) / (total - 12)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": self.schedule_for(optimizer), "interval": "step"}]


class ByMaxSteps(WarmsUp):
    def total(self):
        return self.trainer.max_steps


class NeverAsks(WarmsUp):
    def schedule_for(self, optimizer):
        return LambdaLR(optimizer, lambda step: min(step / 40, 1))


class ByHand(NeverAsks):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().step()
        self.advance()

    def advance(self):
        self.lr_schedulers().step()


class ByHandEachEpoch(ByHand):
    def schedule_for(self, optimizer):
        return StepLR(optimizer, 1, 0.5)

    def advance(self):
        if self.trainer.is_last_batch:
            super().advance()


class Rates(L.Callback):
    def __init__(self):
        Rates.seen = defaultdict(list)

    def on_train_batch_start(self, trainer, module, batch, index):
        Rates.seen[trainer.current_epoch].append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.mark.parametrize("make", [WarmsUp, ByMaxSteps, NeverAsks, ByHand, ByHandEachEpoch])
def test_each_epoch_has_the_learning_rate_of_a_plain_fit(make):
    flags = {"max_epochs": None, "max_steps": 60} if make is ByMaxSteps else {"max_epochs": 4}
    means = []
    for build in (lambda: trainer(Rates(), **flags), lambda: sharded(Rates(), flags=flags)):
        build().fit(seeded(make), loader(batch_size=4))
        means.append([np.mean(rates) for rates in Rates.seen.values()])
    np.testing.assert_allclose(*means, atol=0.012)


@pytest.mark.parametrize("steps", [5, 30])
def test_max_steps_is_shared_among_the_shards(steps):
    options = {"flags": {"max_epochs": None, "max_steps": steps}}
    own = sharded(**options)
    own.fit(seeded(), loader())
    visited = [number for batch in recorded_batches(Store("store")) for number in batch]
    assert len(visited) == pytest.approx(60 * steps / 8, rel=0.15)
    gone = [min(range(60), key=visited.count)]
    result, remaining = own.unlearn(gone), loader(Rows(without=gone))
    assert len(result.shards) == 1
    assert result.weights_after == fresh_hash(None, data=[remaining], **options)
    assert_replays(result, remaining, **options)


def test_only_a_request_that_moves_the_rounded_length_retrains_every_shard():
    options = {"flags": {"max_epochs": 3}, "slices": 1}
    own = sharded(**options)
    own.fit(seeded(WarmsUp), loader())
    gone = ids_in(Store("store"), 0)
    for count, shards in ((1, [0]), (13, [0, 1])):
        result, remaining = own.unlearn(gone[:count]), loader(Rows(without=gone[:count]))
        assert result.shards == shards
        assert result.weights_after == fresh_hash(None, make=WarmsUp, data=[remaining], **options)
    assert any("rounded length of training" in note for note in result.notes)
    assert_replays(result, remaining, WarmsUp, **options)


def test_a_model_without_a_recorded_length_keeps_its_thousand_steps(monkeypatch):
    options = {"flags": {"max_epochs": 3}, "slices": 1}
    with monkeypatch.context() as as_released:
        as_released.setattr(fit, "LENGTH", "unknown to the release")
        as_released.setattr(layout, "counts_steps", lambda *_: False)
        (own := sharded(**options)).fit(seeded(WarmsUp), loader())
        gone = ids_in(Store("store"), 0)[:13]
        twin = fresh_hash(None, make=WarmsUp, data=[loader(Rows(without=gone))], **options)
    result = own.unlearn(gone)
    assert (result.shards, result.weights_after) == ([0], twin)


def test_a_length_is_a_little_short_and_seldom_moves():
    lengths = [
        Length.of(max_epochs=1, max_steps=-1, slices=1, steps_an_epoch=steps).plain_steps
        for steps in range(1000, 2000)
    ]
    assert all(0.84 * steps <= own <= steps for steps, own in enumerate(lengths, 1000))
    assert len(set(lengths)) <= 5


def test_training_without_an_end_is_refused():
    with pytest.raises(UnlearnError, match="max_epochs=-1 with max_steps=-1"):
        sharded(flags={"max_epochs": -1}).fit(seeded(schedule=False), loader())
