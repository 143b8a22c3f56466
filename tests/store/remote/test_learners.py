"""Each kind of model is fitted on one machine, and served on another that has only the URL."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Store, load, verify, weights_hash
from tests.cli.test_commands import run
from tests.models import Net, Rows, loader, seeded, trainer

pytestmark = pytest.mark.slow


def in_both_places(remote, fit, request):
    """The results in the bucket and in a folder, which must have the same bits."""
    fit(remote.url), fit("store")
    shutil.rmtree("first")
    remote.become("second")
    there, here = request(remote.url), request("store")
    assert there.status == "done" and there.weights_after == here.weights_after
    assert len(remote.contents("objects/")) == len(list(Path("store/objects").iterdir()))
    remote.become("auditor")
    assert verify(f"{remote.url}/receipts/request-1-1.json").ok


def test_only_the_checkpoints_that_lightning_kept_are_listed_elsewhere(remote, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "gpu-7")
        saving = ModelCheckpoint("saved")
        trainer(LineageCallback(remote.url), saving).fit(seeded(), loader(Rows()))
    shutil.rmtree("saved")
    remote.become("second")
    later = trainer(LineageCallback(remote.url))
    result = later.unlearn([3], model=seeded(), train_dataloaders=loader(Rows()))
    assert result.leftovers == [f"gpu-7:{saving.best_model_path}"]
    assert len(Store(remote.url).records.artifacts) > 1
    assert weights_hash(load(remote.url, Net())) == result.weights_after
    for words in (["report"], ["report", "--all"], ["certificate", "1"], ["plan"]):
        run(*words, "--store", remote.url)


@pytest.mark.exhaustive
def test_a_probe(remote):
    from lightning_unlearn.probes import RidgeProbe

    def probe():
        torch.manual_seed(0)
        return RidgeProbe(torch.nn.Linear(4, 8), outputs=3)

    def fit(store):
        model, rows = probe(), TensorDataset(torch.randn(30, 4), torch.arange(30) % 3)
        trainer(LineageCallback(store), max_epochs=1).fit(model, DataLoader(rows, batch_size=10))

    def request(store):
        return trainer(LineageCallback(store), max_epochs=1).unlearn([5], model=probe())

    in_both_places(remote, fit, request)


@pytest.mark.exhaustive
def test_a_federation(remote):
    from lightning_unlearn.federated import Federation

    def federation(store):
        clients = {name: loader(Rows(range(n, 30, 3))) for n, name in enumerate("abc")}
        return Federation(seeded(), clients=clients, store=store, local_epochs=1)

    in_both_places(
        remote, lambda store: federation(store).fit(2), lambda store: federation(store).unlearn("a")
    )


@pytest.mark.exhaustive
def test_a_transformers_trainer(remote):
    helpdesk = pytest.importorskip("tests.integrations.huggingface.helpdesk")
    from lightning_unlearn.integrations.huggingface import HFLineageCallback

    def own(store):
        return helpdesk.plain(helpdesk.ROWS, HFLineageCallback(store))

    in_both_places(remote, lambda store: own(store).train(), lambda store: own(store).unlearn([1]))


@pytest.mark.exhaustive
def test_two_ranks(remote):
    def own(store):
        return trainer(LineageCallback(store), strategy="ddp_spawn", devices=2)

    def request(store):
        return own(store).unlearn([3], model=seeded(), train_dataloaders=loader(Rows()))

    in_both_places(remote, lambda store: own(store).fit(seeded(), loader(Rows())), request)
