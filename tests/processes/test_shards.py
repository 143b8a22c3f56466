"""SISA on two processes."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_unlearn import Store, UnlearnError, load, verify, weights_hash
from tests.models import Net, Rows, loader, recorded_batches, seeded
from tests.processes.ranks import FORKED
from tests.sisa.fresh import fresh_hash, ids_in, sharded


class Synchronising(Net):
    """Its metrics would wait for the other rank, which is in another shard."""

    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def validation_step(self, batch, index):
        self.mean(self.loss(batch))
        self.log("val_loss", self.loss(batch), sync_dist=True)
        self.log("mean", self.mean)


def test_ranks_take_whole_shards_and_the_first_records_them_all():
    def callbacks():
        return [EarlyStopping("val_loss"), ModelCheckpoint(save_top_k=-1)]

    options, val = {"shards": 3, "val_ids": "ids"}, DataLoader(Rows(range(100, 110)), 5)
    flags = FORKED | {"logger": CSVLogger("logs"), "log_every_n_steps": 1}
    model, trainer = seeded(Synchronising), sharded(*callbacks(), **options, flags=flags)
    trainer.fit(model, loader(), val)
    single = seeded(Synchronising)
    sharded(EarlyStopping("val_loss"), store="single", **options).fit(single, loader(), val)
    assert weights_hash(model) == weights_hash(single)
    assert recorded_batches(Store("store")) == recorded_batches(Store("single"))
    [version] = Path("logs/lightning_logs").iterdir()
    with (version / "metrics.csv").open() as file:
        assert {f"shard-{shard}/train_loss" for shard in range(3)} <= set(next(csv.reader(file)))

    gone = ids_in(Store("store"), 1, 0)[:1] + ids_in(Store("store"), 2, 0)[:1]
    tainted = {path.resolve() for path in version.glob("checkpoints/shard-[12]/*.ckpt")}
    tainted.add(Path(trainer.checkpoint_callback.best_model_path).resolve())
    result = trainer.unlearn(gone)
    assert (result.shards, set(result.leftovers), len(tainted)) == ([1, 2], tainted, 5)
    best = Synchronising.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert weights_hash(best) == result.weights_after
    data = [loader(Rows(without=gone)), val]
    fresh = fresh_hash(None, EarlyStopping("val_loss"), make=Synchronising, data=data, **options)
    assert weights_hash(model) == weights_hash(result.model) == fresh


def test_each_shard_can_be_trained_data_parallel():
    options = {"data_parallel": True, "flags": FORKED}
    model, trainer = seeded(), sharded(**options)
    trainer.fit(model, loader(Rows(augment=True), batch_size=4))
    batches = recorded_batches(Store("store"))
    assert (max(map(len, batches)), {i for batch in batches for i in batch}) == (8, set(range(60)))
    gone = ids_in(Store("store"), 0, 1)[:3] + ids_in(Store("store"), 1, 0)[:2]
    remaining = loader(Rows(without=gone, augment=True), batch_size=4)
    with pytest.raises(UnlearnError, match="processes is 1 but was 2"):
        sharded(data_parallel=True).unlearn(gone, model=Net(), train_dataloaders=remaining)
    result = trainer.unlearn(gone)
    assert weights_hash(model) == fresh_hash(None, data=[remaining], **options)

    given = {"model": Net(), "train_dataloaders": remaining}
    assert verify(result.receipt, trainer=trainer, **given).catch_probability == 1
    alone = verify(result.receipt, trainer=sharded(data_parallel=True), **given)
    assert {check.status for check in alone.checks} & {"inconclusive", "failed"} == {"inconclusive"}


class Plain(Net):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(6, 3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_two_half_batches_learn_what_the_whole_batch_would():
    halves, whole = seeded(Plain), seeded(Plain)
    sharded(data_parallel=True, flags=FORKED).fit(halves, loader(batch_size=4, drop_last=True))
    sharded(store="whole").fit(whole, loader(batch_size=8, drop_last=True))
    torch.testing.assert_close(halves.state_dict(), whole.state_dict())


def test_a_failure_on_the_second_rank_leaves_the_request_pending():
    trainer = sharded(flags=FORKED)
    trainer.fit(seeded(), loader(Rows(augment=True)))
    before, store = weights_hash(load("store", Net())), Store("store")
    first, second = ids_in(store, 0, 0), ids_in(store, 1, 0)
    gone = [first[0], second[0]]
    broken = Rows(augment=True, forbidden=[i for i in second if i not in spot_checked(store)][-1:])
    with pytest.raises(UnlearnError, match=r"Rank 1 failed with AssertionError\('row \d+ was read"):
        trainer.unlearn(gone, train_dataloaders=loader(broken), check=False)
    assert (store.requests()[0].status, store.models()[0].weights) == ("pending", before)
    assert trainer.unlearn(gone).weights_after == fresh_hash(gone)


def spot_checked(store):
    spots = dict(store.lineage.require("model").recipe["rows"]["spots"])
    numbers = store.registry.numbers("sample", map(str, range(60))).tolist()
    return {i for i, number in enumerate(numbers) if number in spots}
