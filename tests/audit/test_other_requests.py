"""Honest receipts of requests other than one exact erasure from one model."""

import lightning as L
import pytest
from torch import nn

from lightning_unlearn import LineageCallback, SISACallback, Store, load, verify
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.sisa import RidgeProbe
from tests.audit import independent
from tests.audit.operators import QUIET, Net, loader, trainer
from tests.audit.projects import statuses

EXACT_ONLY = ("commitment", "batches", "retrained", "replay")


def ascend(project, **settings):
    method = GradientAscent(**{"goal": None, "max_utility_drop": None, "max_steps": 2} | settings)
    return trainer(project.folder, sisa=project.sisa).unlearn(
        ["photo-50"], method=method, model=Net(), train_dataloaders=loader(without=project.gone)
    )


def audited(result, folder, *, sisa, without=(), name="model", model=None, **options):
    assert independent.failures(result.receipt, folder) == []
    again = {"trainer": trainer(folder, sisa=sisa, name=name), "model": model or Net()}
    verification = verify(result, train_dataloaders=loader(without), **again | options)
    assert verification.ok, verification
    return verification


def test_an_approximate_receipt_attests_only_the_procedure_until_it_is_made_exact(project):
    result, gone = ascend(project), [*project.gone, 50]
    verification = audited(result, project.folder, sisa=project.sisa, without=gone)
    assert (result.status, verification.guarantee) == ("done", "approximate")
    assert statuses(verification, "record", "files", "weights", "purge") == ["passed"] * 4
    assert statuses(verification, *EXACT_ONLY) == ["not run"] * 4
    assert "only the procedure is attested" in verification.notes[0]
    assert read_receipt(result.receipt)["models"][0]["settings"]["max_steps"] == 2
    assert verify(result, require="batches").summary() == "Inconclusive: batches"
    assert project.failures() == {}

    exact = project.unlearn([50])
    assert exact.receipt.name == "request-2-2.json"
    verification = audited(exact, project.folder, sisa=project.sisa, without=gone)
    assert statuses(verification, *EXACT_ONLY) == ["passed"] * 4
    assert verify(result).ok


def test_a_missed_target_claims_nothing(plain):
    result = ascend(plain, goal=lambda model, metrics: False)
    verification = audited(result, plain.folder, sisa=False)
    assert (result.status, verification.guarantee) == ("target_missed", "none")
    assert "claims no erasure" in verification.notes[0]
    assert "still held the data: 'model'" in verification.notes[1]


def test_a_model_that_was_never_tracked():
    method = GradientAscent(goal=None, max_utility_drop=None, max_steps=2)
    forget, retain = loader(without=range(50)), loader(without=range(50, 60))
    result = trainer("store", sisa=False).unlearn(
        method=method, model=Net(), forget=forget, retain=retain
    )
    verification = verify(result)
    assert (verification.ok, verification.guarantee) == (True, "approximate")
    assert "only the procedure is attested" in verification["replay"].detail
    assert verification["weights"].status == "passed"
    store = Store("store")
    store.recording.set_files(store.models()[0], {"weights": None})
    assert verify(result).summary() == "Failed: weights"


def test_a_model_that_never_saw_the_sample_replays_its_first_fit(project):
    without = [*project.gone, 50]
    fit = trainer(project.folder, sisa=project.sisa, name="other")
    fit.fit(Net(), loader(without))
    result = fit.unlearn(["photo-50"])
    assert not read_receipt(result.receipt)["models"][0]["published"]
    verification = audited(result, project.folder, sisa=project.sisa, without=without, name="other")
    assert statuses(verification, *EXACT_ONLY) == ["passed"] * 4
    assert "still held the data: 'model'" in verification.notes[0]


def test_a_child_starts_from_its_rebuilt_parent(plain):
    child = trainer(plain.folder, sisa=False, name="child")
    child.fit(load(plain.folder, Net()), loader(without=plain.gone))
    plain.unlearn([50])
    result = child.unlearn(["photo-50"])
    options = {"name": "child", "model": load(plain.folder, Net()), "without": [*plain.gone, 50]}
    verification = audited(result, plain.folder, sisa=False, **options)
    assert statuses(verification, "start", *EXACT_ONLY) == ["passed"] * 5
    assert verification.notes == ["The replay does not cover 'model'."]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_other_precisions_replay_without_our_callback(precision):
    flags = {"max_epochs": 1, "precision": precision, **QUIET}
    fit = L.Trainer(callbacks=[LineageCallback("store")], **flags)
    fit.fit(Net(), loader())
    result = fit.unlearn([3])
    verification = verify(
        result, trainer=L.Trainer(**flags), model=Net(), train_dataloaders=loader()
    )
    assert statuses(verification, "weights", "replay") == ["passed"] * 2, verification


def test_a_ridge_head_is_solved_from_its_runs_and_written_by_none(tmp_path):
    fit = L.Trainer(callbacks=[SISACallback("store", shards=3)], max_epochs=1, **QUIET)
    fit.fit(RidgeProbe(nn.Linear(4, 6), outputs=2), loader())
    result = fit.unlearn([3])
    assert independent.failures(result.receipt, tmp_path / "store") == []
    assert statuses(verify(result), "weights", "commitment", "batches") == ["passed"] * 3
