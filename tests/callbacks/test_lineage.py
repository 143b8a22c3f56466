"""What the store records is compared with what the module's own steps received."""

import pickle

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from lightning_unlearn import LineageCallback, Store, UnlearnError, UnlearnWarning, weights_hash
from tests.models import Net, Rows, Steps, loader, recorded_batches, seeded, trainer
from tests.store.building import verdicts


class Manual(Net):
    def __init__(self):
        super().__init__(schedule=False)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
        self.trained_on.append(batch[2].tolist())

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[i].parameters(), 0.1) for i in (0, 4)]


class TakesIterator(Net):
    def training_step(self, dataloader_iter):
        batch, index, _ = next(dataloader_iter)
        return super().training_step(batch, index)


class Doubling(DataLoader):
    def __iter__(self):
        for x, y, ids in super().__iter__():
            yield 2 * x, y, ids


def reversed_collate(rows):
    x, y, ids = default_collate(rows)
    return -x, y, ids


def set_augment(worker):
    get_worker_info().dataset.augment = True


def own_generator():
    return torch.Generator().manual_seed(5)


CASES = {
    "shuffled": (lambda: loader(Rows(augment=True)), {}),
    "workers and a limit": (
        lambda: loader(Rows(augment=True), num_workers=2),
        {"limit_train_batches": 3},
    ),
    "persistent workers": (
        lambda: loader(num_workers=1, persistent_workers=True, worker_init_fn=set_augment),
        {},
    ),
    "own generator": (lambda: loader(generator=own_generator()), {}),
    "weighted": (lambda: loader(sampler=WeightedRandomSampler(range(1, 61), 32)), {}),
    "subset sampler": (lambda: loader(sampler=SubsetRandomSampler(range(10, 42))), {}),
    "batches as indices": (
        lambda: DataLoader(Rows(), batch_sampler=BatchSampler(RandomSampler(Rows()), 6, True)),
        {},
    ),
    "collate": (lambda: loader(collate_fn=reversed_collate), {}),
    "loader subclass": (lambda: Doubling(Rows(), 8, shuffle=True), {}),
    "nested subsets": (lambda: loader(Subset(Subset(Rows(), range(59, 9, -1)), range(3, 43))), {}),
    "concatenated": (
        lambda: loader(ConcatDataset([Subset(Rows(range(30)), range(8, 28)), Rows(range(30, 60))])),
        {},
    ),
    "accumulation": (loader, {"accumulate_grad_batches": 3}),
    "overfitting": (loader, {"overfit_batches": 2}),
    "max_steps": (loader, {"max_steps": 11}),
}


def fit_twice(tmp_path, make_loader, make=Net, package=L, **flags):
    plain = seeded(make)
    trainer(package=package, **flags).fit(plain, make_loader())
    tracked = seeded(make)
    trainer(LineageCallback(tmp_path / "store"), package=package, **flags).fit(
        tracked, make_loader()
    )
    assert weights_hash(tracked) == weights_hash(plain)
    assert recorded_batches(Store(tmp_path / "store")) == tracked.trained_on != []


@pytest.mark.filterwarnings("ignore:You requested to overfit")
@pytest.mark.parametrize("case", CASES)
def test_batches_are_recorded_and_the_weights_are_unchanged(tmp_path, case):
    make_loader, flags = CASES[case]
    fit_twice(tmp_path, make_loader, **flags)


@pytest.mark.filterwarnings("ignore:.*`dataloader_iter`")
@pytest.mark.parametrize("make", [Manual, TakesIterator])
def test_other_kinds_of_step(tmp_path, make):
    fit_twice(tmp_path, loader, make)


def test_the_pytorch_lightning_package(tmp_path):
    class Old(Steps, pl.LightningModule):
        pass

    fit_twice(tmp_path, loader, Old, pl)


def test_several_loaders_are_numbered_one_after_another(tmp_path):
    class Two(Net):
        def training_step(self, batch, index):
            return sum(Net.training_step(self, batch[name], index) for name in "ab")

    both = CombinedLoader({"a": loader(Rows(range(24))), "b": loader(Rows(range(24, 64)))})
    given = list(both.flattened)
    model = seeded(Two)
    trainer(LineageCallback(tmp_path / "store")).fit(model, both)
    assert recorded_batches(Store(tmp_path / "store")) == model.trained_on
    assert both.flattened == given


class Split(L.LightningDataModule):
    """Draws random numbers whenever it is asked for a loader."""

    def setup(self, stage):
        self.rows = Rows()

    def train_dataloader(self):
        return loader(Subset(self.rows, torch.randperm(40)[:32]))

    def val_dataloader(self):
        return DataLoader(Subset(self.rows, range(40, 50)), 5)


@pytest.mark.parametrize("reload", [0, 1])
def test_a_datamodule_and_validation_from_the_same_dataset(tmp_path, reload):
    flags = {"reload_dataloaders_every_n_epochs": reload}
    plain = seeded(schedule=False)
    trainer(**flags).fit(plain, Split())
    model = seeded(schedule=False)
    trainer(LineageCallback(tmp_path / "store"), **flags).fit(model, Split())
    store = Store(tmp_path / "store")
    assert weights_hash(model) == weights_hash(plain)
    assert recorded_batches(store) == model.trained_on
    assert recorded_batches(store, use="validate") == model.validated_on
    assert verdicts(store, [45, 55]) == {("model", "45"): "validated", ("model", "55"): "clean"}


@pytest.mark.parametrize("ids", ["ids", 2, lambda dataset: dataset.ids, list(range(100, 160))])
def test_ids_as_an_attribute_a_field_a_function_or_a_sequence(tmp_path, ids):
    model = seeded()
    callback = LineageCallback(tmp_path / "store", ids=ids, val_ids="ids")
    trainer(callback).fit(model, loader(Rows(range(100, 160))), DataLoader(Rows(range(9)), 9))
    store = Store(tmp_path / "store")
    assert recorded_batches(store) == model.trained_on
    assert recorded_batches(store, use="validate") == model.validated_on


def test_a_resumed_fit_is_one_model(tmp_path):
    first = seeded(schedule=False)
    saver = ModelCheckpoint(tmp_path, save_last=True)
    trainer(LineageCallback("store"), saver, max_epochs=1, limit_train_batches=2).fit(
        first, loader()
    )
    second = Net(seed=1, schedule=False)
    resumed = trainer(LineageCallback("store"), ModelCheckpoint(tmp_path), limit_train_batches=2)
    with pytest.warns(UserWarning, match="not empty"):
        resumed.fit(second, loader(), ckpt_path=saver.last_model_path)
    store = Store("store")
    assert [model.label for model in store.models()] == ["model"]
    assert recorded_batches(store) == first.trained_on + second.trained_on


def test_resuming_an_unrecorded_checkpoint_is_unknown_and_not_retrainable(tmp_path):
    untracked = trainer(max_epochs=1)
    untracked.fit(seeded(schedule=False), loader())
    untracked.save_checkpoint("old.ckpt")
    resumed = trainer(LineageCallback("store"))
    resumed.fit(Net(schedule=False), loader(Subset(Rows(), range(30))), ckpt_path="old.ckpt")
    assert verdicts(Store("store"), [50]) == {("model", "50"): "unknown"}
    with pytest.raises(UnlearnError, match="resumed from a checkpoint whose training"):
        resumed.unlearn([3])


def test_a_failed_fit_is_traceable(tmp_path):
    class Fails(Net):
        def on_train_epoch_end(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer(LineageCallback("store")).fit(seeded(Fails), loader())
    assert verdicts(Store("store"), [1]) == {("model@1", "1"): "trained"}


def test_a_model_inherits_through_part_of_another_models_weights():
    parent = seeded()
    trainer(LineageCallback("store", name="parent", ids="ids")).fit(parent, loader(Rows(range(30))))
    child, unrelated = Net(seed=1), Net()
    child.net[0] = parent.net[0]
    for name, model in (("child", child), ("unrelated", unrelated)):
        callback = LineageCallback("store", name=name, ids="ids")
        trainer(callback, precision="64-true").fit(model, loader(Rows(range(30, 60))))
    assert verdicts(Store("store"), [3]) == {
        ("parent", "3"): "trained",
        ("child", "3"): "inherited",
        ("unrelated", "3"): "clean",
    }


class Stream(IterableDataset):
    def __init__(self, **options):
        self.rows = Rows(**options)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.parametrize(
    ("kind", "flags"), [(Stream, {}), (Stream, {"limit_train_batches": 3}), (SizedStream, {})]
)
def test_a_stream_is_recorded_and_retrained_by_a_field_of_its_batches(kind, flags):
    model, tracked = seeded(schedule=False), trainer(LineageCallback("store", ids=2), **flags)
    tracked.fit(model, DataLoader(kind(), 10))
    assert recorded_batches(Store("store")) == model.trained_on
    gone = range(1, 11)
    fresh = seeded(schedule=False)
    trainer(**flags).fit(fresh, DataLoader(kind(without=gone), 10))
    assert tracked.unlearn(gone).weights_after == weights_hash(fresh)


class Batches:
    def __iter__(self):
        return iter(loader())


def test_an_erased_row_in_a_finished_batch_stops_the_fit():
    tracked = trainer(LineageCallback("store", ids=2))
    tracked.fit(seeded(schedule=False), Batches())
    with pytest.raises(UnlearnError, match="holds '4', which is erased"):
        tracked.unlearn(4)
    assert [request.status for request in Store("store").requests()] == ["pending"]


class OwnIterator(DataLoader):
    def __iter__(self):
        yield default_collate([self.dataset[0], self.dataset[1]])


class EarlyEstimate(L.LightningDataModule):
    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return loader()


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        (lambda: DataLoader(Stream(), 10), None),
        (lambda: DataLoader(Stream(), 10), "absent"),
        (lambda: OwnIterator(Rows(), 2), None),
        (EarlyEstimate, None),
    ],
)
def test_a_batch_that_cannot_be_attributed_raises(data, ids):
    with pytest.raises(UnlearnError, match="cannot be attributed"):
        trainer(LineageCallback("store", ids=ids)).fit(seeded(schedule=False), data())
    assert "clean" not in verdicts(Store("store"), [0]).values()


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([*range(59), "7"], "duplicates: '7'"),
        (range(59), "59 values, but the dataset has 60 rows"),
        ([i / 1 for i in range(60)], "float 0.0"),
        (set(range(60)), "no order"),
        ("absent", "not a column"),
    ],
)
def test_bad_ids_stop_the_fit_and_record_nothing(ids, cause):
    with pytest.raises(UnlearnError, match=cause):
        trainer(LineageCallback("store", ids=ids)).fit(seeded(), loader())
    assert Store("store").records.sequence == 1


def test_other_rows_under_the_same_positions_make_the_earlier_model_unknown():
    trainer(LineageCallback("store", name="old")).fit(seeded(), loader(Subset(Rows(), range(20))))
    with pytest.warns(UnlearnWarning, match="other rows under the same ids"):
        trainer(LineageCallback("store")).fit(seeded(), loader(Rows(without=[0, 1])))
    assert verdicts(Store("store"), [30])["old", "30"] == "unknown"


def test_a_used_trainer_still_pickles_and_the_default_store_is_under_its_root(tmp_path):
    used = trainer(LineageCallback(), default_root_dir=tmp_path / "root")
    used.fit(seeded(), loader())
    assert pickle.loads(pickle.dumps(used.callbacks[0])).tracker.name == "model"
    assert [model.label for model in Store(tmp_path / "root" / "unlearn").models()] == ["model"]
