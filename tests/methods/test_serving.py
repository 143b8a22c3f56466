"""Approximate requests on ensembles, streams and untracked models, and exact ones after them."""

import shutil

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_unlearn import (
    LineageCallback,
    Store,
    UnlearnError,
    UnlearnWarning,
    load,
    verify,
    weights_hash,
)
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.methods import GradientAscent, NegGradPlus, OrthoGrad
from tests.methods.cases import (
    DATA,
    FORGET,
    TRAINED,
    Classifier,
    Later,
    accuracy,
    held_out,
    kept,
    rows,
    training,
)
from tests.models import Net, Rows, Steps, folder_content, loader, seeded, trainer
from tests.sisa.fresh import fresh_hash, ids_in, sharded

BRIEFLY = NegGradPlus(goal=None, max_steps=3, max_utility_drop=None)


class Noting(ModuleTask):
    """Notes which rows of ``tests.models.Rows`` get a gradient."""

    def __init__(self):
        super().__init__()
        self.rows = set()

    def loss(self, model, batch):
        if torch.is_grad_enabled():
            self.rows.update(batch[2].tolist())
        return super().loss(model, batch)


def test_only_the_members_that_saw_the_samples_change_and_a_later_request_is_exact():
    options = {"shards": 3, "slices": 2}
    fitted = sharded(**options)
    fitted.fit(seeded(), loader(Rows(augment=True)))
    store, task = Store("store"), Noting()
    own, other = ids_in(store, shard=1), ids_in(store, shard=2)[:1]
    early = ids_in(store, shard=1, slice=0)[:2]
    before = [weights_hash(member) for member in load("store", Net()).members]

    result = fitted.unlearn(early, method=BRIEFLY, task=task)
    after = [weights_hash(member) for member in result.model.members]
    assert (result.status, result.shards) == ("done", [1])
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
    assert weights_hash(load("store", Net())) == result.weights_after == weights_hash(result.model)
    assert set(early) < task.rows <= set(own)
    assert verify(result.receipt).ok

    exact = fitted.unlearn(other)
    assert (exact.guarantee, exact.shards) == ("exact", [1, 2])
    assert exact.weights_after == fresh_hash(early + other, **options)


def test_one_member_that_misses_leaves_the_whole_ensemble():
    fitted, calls = sharded(), []
    fitted.fit(seeded(), loader())
    before = weights_hash(load("store", Net()))
    ids = [ids_in(Store("store"), shard=shard)[0] for shard in (0, 1)]

    def only_the_first(model, metrics):
        calls.append(metrics["step"])
        return calls.count(0) == 1 and metrics["step"] > 0

    method = NegGradPlus(goal=only_the_first, max_steps=2, max_utility_drop=None)
    result = fitted.unlearn(ids, method=method)
    assert result.status == "target_missed" and "Shard 1: " in result.notes[-1]
    with pytest.warns(UnlearnWarning, match="still holds 2 erased samples"):
        assert weights_hash(result.model) == weights_hash(load("store", Net())) == before


@pytest.mark.parametrize("again", [[3, 4], [9, 10]], ids=["same ids", "other ids"])
def test_a_later_retrain_makes_the_erasure_exact(again):
    fitted = trainer(LineageCallback("store", ids="ids"))
    fitted.fit(seeded(), loader())
    assert fitted.unlearn([3, 4], method=BRIEFLY).guarantee == "approximate"
    exact = fitted.unlearn(again)
    fresh = seeded()
    trainer().fit(fresh, loader(Rows(without=[3, 4, *again])))
    assert (exact.status, exact.weights_after) == ("done", weights_hash(fresh))
    assert {exposure.verdict for exposure in Store("store").trace([3, 4])} == {"clean"}


def test_held_out_data_does_not_become_the_validation_of_a_later_retrain():
    class Validated(Classifier):
        def validation_step(self, batch, index):
            pass

    def fit(callbacks, data):
        L.seed_everything(0, verbose=False)
        fitted = trainer(*callbacks, max_epochs=2)
        fitted.fit(Validated(), data)
        return fitted

    fitted = fit([LineageCallback("store")], training())
    fitted.unlearn([1, 2], method=BRIEFLY, val_dataloaders=held_out())
    fresh = fit([], rows(kept([1, 2]), shuffle=True)).lightning_module
    assert fitted.unlearn([1, 2]).weights_after == weights_hash(fresh)


def test_a_given_retain_set_loses_the_rows_that_were_erased_before():
    class Old(Steps, pl.LightningModule):
        pass

    fitted, task = trainer(LineageCallback("store", ids="ids"), package=pl), Noting()
    data = Rows()
    fitted.fit(seeded(Old), loader(data))
    fitted.unlearn([1, 2])
    result = fitted.unlearn([30], method=BRIEFLY, retain=rows(range(8), data), task=task)
    assert result.status == "done" and task.rows == {0, 3, 4, 5, 6, 7, 30}


def test_subjects_and_a_datamodule_with_a_transfer_hook():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, index):
            return [batch[0], batch[1], batch[2] + 100]

    people = [f"person {row // 3}" for row in range(60)]
    fitted, task = trainer(LineageCallback("store", subjects=people)), Noting()
    fitted.fit(seeded(), datamodule=Data())
    method = GradientAscent(goal=None, max_steps=2, max_utility_drop=None)
    assert fitted.unlearn(subjects="person 2", method=method, task=task).status == "done"
    assert task.rows == {106, 107, 108}


def test_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            for x, y, number in Rows():
                yield {"x": x, "y": y, "id": number}

    class Keyed(Net):
        def training_step(self, batch, index):
            if torch.is_grad_enabled():
                seen.update(batch["id"].tolist())
            return self.loss((batch["x"], batch["y"]))

    seen, fitted = set(), trainer(LineageCallback("store", ids="id"))
    fitted.fit(seeded(Keyed, schedule=False), DataLoader(Stream(), batch_size=20))
    assert fitted.unlearn([5, 44], method=BRIEFLY).status == "done"
    seen.clear()
    assert fitted.unlearn([6], method=BRIEFLY).status == "done"
    assert seen == set(range(60)) - {5, 44}


def test_a_dry_run_changes_nothing(later):
    before, weights = folder_content(later.store), weights_hash(later.module)
    result = later.unlearn(method="orthograd", dry_run=True)
    assert (result.status, result.guarantee) == ("planned", "approximate")
    assert result.samples_retrained > 0
    assert (folder_content(later.store), weights_hash(later.module)) == (before, weights)


def test_the_same_request_gives_the_same_weights(later):
    twin = Later(shutil.copytree(later.store, "twin"))
    assert later.unlearn(method="salun").weights_after == twin.unlearn(method="salun").weights_after


def test_a_tracked_model_whose_training_data_is_gone(later):
    copy = TensorDataset(*(tensor.clone() for tensor in DATA.tensors))
    data = {"forget": rows(FORGET, copy), "retain": rows(range(100, 200), copy)}
    result = later.unlearn(method="orthograd", train_dataloaders=None, **data)
    assert result.status == "done" and "taken on trust" in str(result)
    assert accuracy(load(later.store, Classifier()), FORGET) < 0.8


def test_rows_without_their_ids_draw_a_warning(later):
    with pytest.warns(UnlearnWarning, match="cannot bar them"):
        assert later.unlearn([], method="orthograd", forget=rows(FORGET)).status == "done"


def test_a_model_that_was_never_tracked(trained):
    plain, before = trainer(), weights_hash(trained)
    data = {"forget": rows(FORGET), "retain": rows(kept(FORGET)), "val_dataloaders": held_out()}
    missed = plain.unlearn(method=OrthoGrad(max_steps=1), model=trained, **data)
    assert missed.status == "target_missed" and weights_hash(trained) == before
    assert [request.status for request in Store("unlearn").requests()] == ["open"]

    result = plain.unlearn(method="orthograd", model=trained, **data)
    assert (result.status, result.model, result.weights_before) == ("done", trained, before)
    assert accuracy(trained, FORGET) < 0.8 and verify(result.receipt).ok
    assert weights_hash(load("unlearn", Classifier())) == weights_hash(trained)
    assert plain.unlearn(method="orthograd", model=trained, **data).status == "nothing_to_do"
    assert [request.status for request in Store("unlearn").requests()] == ["done"]
    with pytest.raises(UnlearnError):
        plain.unlearn([1], model=trained, train_dataloaders=training())


def test_an_untracked_model_never_retains_rows_that_it_forgot_before():
    model, plain, task, data = seeded(), trainer(), Noting(), Rows()
    plain.unlearn(method=BRIEFLY, model=model, forget=rows([0, 1], data), retain=rows([9], data))
    plain.unlearn(
        method=BRIEFLY, model=model, forget=rows([8], data), retain=rows(range(5), data), task=task
    )
    assert task.rows == {2, 3, 4, 8}


def test_a_plain_module_with_a_task(trained):
    class CrossEntropy:
        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

        def predict(self, model, batch):
            return model(batch[0])

    data = {"forget": DATA[:60], "retain": DATA[60:TRAINED], "val_dataloaders": held_out()}
    method = OrthoGrad(batch_size=50)
    result = trainer().unlearn(method=method, model=trained.net, task=CrossEntropy(), **data)
    assert result.model is trained.net and accuracy(trained, FORGET) < 0.8


def test_a_module_can_carry_its_task():
    model, data = seeded(), Rows()
    model.unlearning_task = task = Noting()
    trainer().unlearn(method=BRIEFLY, model=model, forget=rows([0], data), retain=rows([9], data))
    assert task.rows == {0, 9}
