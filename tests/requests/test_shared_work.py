"""One retraining for several requests."""

import json

import pytest
from torch.utils.data import Subset

from lightning_unlearn import LineageCallback, Store, UnlearnError, verify, weights_hash
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.requests import open_request, receipt_files
from lightning_unlearn.store import home
from tests.models import Rows, loader, seeded, trainer
from tests.store.building import erase, record_fit


def fitted(rows=range(60)):
    model, tracked = seeded(), trainer(LineageCallback("store"))
    tracked.fit(model, loader(Subset(Rows(), rows)))
    return tracked, model


def test_an_interrupted_request_gets_its_receipt_from_the_next_retraining():
    tracked, _ = fitted()
    with open_request(Store("store"), [7]) as cycle:
        cycle.record()
    result = tracked.unlearn([8])
    requests = Store("store").requests()
    assert [request.status for request in requests] == ["done", "done"]
    assert result.receipts == {request.id: request.receipts[0] for request in requests}
    given = {"trainer": trainer(LineageCallback("store")), "train_dataloaders": loader()}
    checked = verify(result.receipts[1], ids=[7], model=seeded(), **given)
    assert checked.ok and checked["replay"].status == "passed", checked
    assert not verify(result.receipts[1], ids=[8]).ok
    assert tracked.unlearn([7]).status == "nothing_to_do"


def test_queued_requests_are_barred_at_once_and_served_by_number():
    tracked, model = fitted()
    store = Store("store")
    numbers = [store.record([row]).id for row in (3, 4)]
    with pytest.warns(Warning, match="erased"):
        other = seeded()
        trainer(LineageCallback("store", name="other")).fit(other, loader())
    assert not {3, 4} & {row for batch in other.trained_on for row in batch}
    result = tracked.unlearn(requests=numbers)
    assert weights_hash(model) == weights_hash(other)
    assert all(verify(result.receipts[n], ids=[row]).ok for n, row in ((1, 3), (2, 4)))
    assert tracked.unlearn(requests=numbers).status == "nothing_to_do"
    store.cancel(store.record([5]))
    for options, message in [
        ({"requests": [9]}, "no request 9"),
        ({"requests": [3]}, "it is cancelled"),
        ({"requests": [1], "ids": [3]}, "not both"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            tracked.unlearn(**options)


def test_an_approximate_method_serves_only_the_requests_that_it_is_given():
    tracked, _ = fitted()
    store = Store("store")
    for row in (3, 4):
        store.record([row])
    result = tracked.unlearn(requests=[1], method=GradientAscent(goal="suppress"))
    assert (result.guarantee, list(result.receipts)) == ("approximate", [1])
    assert store.requests()[1].status == "pending"
    certificate = json.loads(store.certificate(1, "c.json", id=3).read_text())
    assert certificate["outcome"] == ("reduced" if result.status == "done" else "waiting")


def test_a_request_is_not_served_by_weights_that_never_held_it_or_still_do():
    store = Store("store", create=True)
    record_fit(store, "a", [1, 2, 3])
    record_fit(store, "b", [2, 4])
    for row in (2, 3, 4):
        store.record([row])
    assert list(erase(store, [1], "a", [3]).receipts) == [4, 1]
    states = [(r.status, r.outstanding) for r in store.requests()]
    assert states == [("open", ["b"]), ("pending", ["a"]), ("pending", ["b"]), ("done", [])]
    with pytest.raises(UnlearnError, match="has published new weights"):
        store.cancel(1)


def test_a_request_that_arrives_while_receipts_are_written_spoils_none(monkeypatch):
    store = Store("store", create=True)
    record_fit(store, "a", [1])
    numbers = [store.record([row]).id for row in range(2, 7)]
    write = home.write_atomically

    def interrupted(path, data):
        if len(store.records.requests) == 5 and not store.journal.ledger.in_transaction:
            Store("store").record(["late"])
        write(path, data)

    monkeypatch.setattr(receipt_files, "_GROUP", 2)
    monkeypatch.setattr(home, "write_atomically", interrupted)
    with open_request(store, requests=numbers) as cycle:
        receipts = cycle.finish().receipts
    assert [request.status for request in store.requests()] == [*["done"] * 5, "pending"]
    assert [verify(receipts[number])["record"].status for number in numbers] == ["passed"] * 5
