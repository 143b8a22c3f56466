"""A store and receipts of format 1, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_unlearn import Store, load, verify, weights_hash
from tests.formats.first_project import IDS, MODULES, data, trainer, unlearn

FIXTURE = Path(__file__).parent / "1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")


@pytest.fixture
def store():
    return Store(shutil.copytree(FIXTURE / "store", "store"))


def test_its_models_requests_and_verdicts(store):
    weights = {name: weights_hash(load(store, make(), name)) for name, make in MODULES.items()}
    assert weights == EXPECTED["weights"]
    requests = [(r.status, r.samples, len(r.receipts), r.outstanding) for r in store.requests()]
    assert requests == [("done", 3, 3, []), ("open", 1, 1, ["shards", "ridge"])]
    exposures = store.trace(["row-3", "row-8", "row-20", "stranger"], subjects=["owner-0"])
    found = [[e.model, e.verdict, e.shard, e.slice, e.forgotten] for e in exposures]
    assert found == EXPECTED["exposures"]


def test_its_receipts_verify(store):
    receipts = [receipt for request in store.requests() for receipt in request.receipts]
    for receipt in receipts:
        checked = verify(receipt, public_key="store/signing-key.pub")
        passed = {check.name for check in checked.checks if check.status == "passed"}
        assert checked.ok and passed >= {"signature", "signer", "journal", "record", "files"}
    assert len(receipts) == 4


@pytest.mark.parametrize("name", MODULES)
def test_it_serves_a_new_request(store, name):
    # The private key is not committed, so the store starts a new pair.
    Path("store/signing-key.pub").unlink()
    result = unlearn(name, ["row-20"])
    assert (result.status, result.guarantee, result.request) == ("done", "exact", 2)
    assert {e.verdict for e in store.trace(["row-3", "row-20"]) if e.model == name} == {"clean"}
    given = {"trainer": trainer(name), "model": MODULES[name](), "train_dataloaders": data()}
    checked = verify(result.receipt, **given)
    assert not [check for check in checked.checks if check.status == "failed"]
    assert checked["inputs"].status == "passed"
    # The stages that SISA kept have the rounding of the processor that made the fixture.
    possible = {"passed", "inconclusive"} if name == "shards" else {"passed"}
    assert checked["replay"].status in possible, checked


def test_a_new_fit_plans_the_batches_that_it_recorded(store):
    def batches(store):
        numbers, lineage = store.registry.numbers("sample", IDS).tolist(), store.lineage
        runs = sorted(lineage.runs(lineage.require("shards")), key=lambda r: (r.shard, r.slice))
        return [[numbers.index(n) for n in b] for run in runs for _, b in lineage.batches(run)]

    own = trainer("shards", "new")
    own.fit(MODULES["shards"](), data())
    own.unlearn(["row-3"], subjects=["owner-4"])
    assert batches(Store("new")) == batches(store)
