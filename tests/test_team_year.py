"""The example of a year in a team's life, held to twins that are trained without the library."""

import json
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest

from lightning_unlearn import Store, load, verify, weights_hash
from tests.models import trainer
from tests.report.pages import Page

EXAMPLE = Path(__file__).parents[1] / "examples/team_year.py"


def twin(team, customers, column, parent=None):
    L.seed_everything(0, verbose=False)
    model = team.Classifier()
    if parent is not None:
        model.load_state_dict(parent.state_dict())
    trainer(max_epochs=1).fit(model, team.loader(customers, column))
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")
def test_after_each_batch_the_weights_are_the_twins_and_every_certificate_verifies(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    team = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    key, erased, vanished = team.STORE / "signing-key.pub", set(), 0
    for fitted_on, certificates in team.live_a_year():
        erased |= certificates.keys()
        kept = [c for c in fitted_on if c in team.table and c not in erased]
        vanished += len(set(fitted_on) - set(team.table) - erased)
        parent = twin(team, kept, 0)
        for name, expected in (("churn", parent), ("upsell", twin(team, kept, 1, parent))):
            assert weights_hash(load(team.STORE, team.Classifier(), name)) == weights_hash(expected)

        for customer, path in certificates.items():
            checked = verify(path, public_key=key, subjects=team.email(customer))
            assert checked.ok and checked.outcome == "erased", checked
            text = path.read_text() + path.with_suffix(".html").read_text()
            assert text.count("@example.com") == text.count(team.email(customer))
            assert not verify(path, public_key=key, subjects=team.email(customer + 1)).ok
            Path("altered.json").write_text(
                json.dumps(json.loads(path.read_text()) | {"samples": 9})
            )
            assert not verify("altered.json", public_key=key, subjects=team.email(customer)).ok

    team.write_pages()
    assert "Yes" in Page(team.FOLDER / "request-50.html")["answer"]
    assert "Nothing waits" in Page(team.FOLDER / "requests.html")["waiting"]
    requests = Store(team.STORE).requests()
    assert len(erased) == 50 and vanished > 5 and len(team.table) > 200
    assert [(request.status, len(request.receipts)) for request in requests] == [("done", 1)] * 50
    assert all(verify(request.receipts[0], public_key=key).ok for request in requests[::7])
    for recipe in team.RECIPES:
        for request in requests[-2:]:
            checked = recipe.verify(request.receipts[0])
            assert checked.ok and checked["replay"].status == "passed", checked
