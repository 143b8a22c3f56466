import shutil

import pytest

from lightning_unlearn import Store, UnlearnError, UnlearnResult
from lightning_unlearn.requests import open_request
from tests.store.building import erase, numbers, record_fit, verdicts


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "project" / "store", create=True)
    record_fit(store, "model", [1, 2, 3])
    return store


def statuses(store):
    return [request.status for request in store.requests()]


def saved_checkpoint(store, name="model"):
    path = store.path.parent / f"{name}.ckpt"
    path.write_text(f"the weights of {name}")
    store.artifacts.add(path, store.lineage.require(name))
    return path


def test_a_request_is_open_until_every_model_is_served_or_retired(store):
    record_fit(store, "second", [1, 4])
    record_fit(store, "third", [1])
    record_fit(store, "unrelated", [4])
    assert erase(store, [1], "model", [2, 3]).outstanding == ["second", "third"]
    assert erase(store, [1], "second", [4]).outstanding == ["third"]
    assert statuses(store) == ["open"]
    store.retire("third")
    [request] = store.requests()
    assert request.status == "done"
    assert [path.exists() for path in request.receipts] == [True, True]


def test_a_repeat_writes_nothing(store):
    first = erase(store, [1, 2], "model", [3])
    head = store.records.hash
    repeat = erase(store, ["2", 1, 1], "model", [3])
    assert (repeat.status, repeat.receipt) == ("nothing_to_do", first.receipt)
    assert erase(store, [2], "model", [3]).status == "nothing_to_do"
    assert store.records.hash == head


def test_unknown_ids_refuse_the_whole_request_or_are_barred(store):
    with pytest.raises(UnlearnError, match="Unknown ids '007'"):
        erase(store, [1, "007"], "model", [2, 3])
    assert statuses(store) == []
    assert erase(store, [1, "007"], "model", [2, 3], unknown="record").unknown == ["007"]
    assert set(numbers(store, [1, "007"])) == set(store.erasures.all().barred)


def test_a_failure_leaves_a_pending_request_that_the_same_call_finishes(store):
    with pytest.raises(ZeroDivisionError), open_request(store, [1]) as cycle:
        model = store.lineage.require("model")
        record_fit(store, "model", [2, 3], replaces=model, request=cycle.record())
        raise ZeroDivisionError
    assert statuses(store) == ["pending"]
    assert verdicts(store, [1]) == {("model", "1"): "trained"}
    assert erase(store, [1], "model", [2, 3]).status == "done"
    assert statuses(store) == ["done"]
    assert [p.read_text() for p in (store.path / "objects").iterdir()] == ["weights of 3"]


def test_only_a_request_that_published_nothing_can_be_cancelled(store):
    with open_request(store, [2]) as cycle:
        cycle.record()
    store.cancel(store.requests()[0])
    assert len(store.erasures.all().barred) == 0
    erase(store, [1], "model", [2, 3])
    with pytest.raises(UnlearnError, match="published new weights"):
        store.cancel(2)
    with pytest.raises(UnlearnError, match="no request 9"):
        store.cancel(9)
    assert statuses(store) == ["cancelled", "done"]


def test_a_readmitted_row_taints_old_weights_but_not_new_ones(store):
    old = store.lineage.require("model")
    erase(store, [1], "model", [2, 3])
    with pytest.raises(UnlearnError, match="Cannot readmit '2'"):
        store.readmit([1, 2], reason="renewed consent")
    store.readmit([1], reason="renewed consent")
    new = record_fit(store, "model", [1, 2, 3])
    erased = store.erasures.all()
    assert (len(store.lineage.tainted(old, erased)), len(store.lineage.tainted(new, erased))) == (
        1,
        0,
    )
    assert statuses(store) == ["done"]
    assert erase(store, [1], "model", [2, 3]).request == 2


def test_readmitting_one_subject_keeps_a_shared_row_barred_for_the_other(store):
    owners = store.registry.register("subject", ["ann", "ann", "bob"])
    store.registry.link(owners, numbers(store, [1, 2, 2]))
    erase(store, [], "model", [3], subjects=["ann", "bob"])
    store.readmit(subjects=["ann"], reason="renewed consent")
    assert store.erasures.all().barred.tolist() == numbers(store, [2]).tolist()


def test_leftovers_are_listed_and_go_only_with_purge(store):
    checkpoint = saved_checkpoint(store)
    copy = shutil.copy(checkpoint, checkpoint.with_name("copy.ckpt"))
    record_fit(store, "second", [1, 4])
    in_service = saved_checkpoint(store, "second")
    assert erase(store, [1], "model", [2, 3]).leftovers == [copy, checkpoint]
    assert checkpoint.exists()
    result = erase(store, [1], "model", [2, 3], purge=True)
    assert (result.status, result.purged, result.leftovers) == ("done", [copy, checkpoint], [])
    assert (checkpoint.exists(), in_service.exists()) == (False, True)


def test_a_purge_spares_a_file_that_was_overwritten(store):
    checkpoint = saved_checkpoint(store)
    checkpoint.write_text("the user's new notes")
    assert erase(store, [1], "model", [2, 3], purge=True).purged == []
    assert checkpoint.exists()


def test_a_copied_project_purges_its_own_files_only(store, tmp_path):
    original = saved_checkpoint(store)
    copy = shutil.copytree(store.path.parent, tmp_path / "copy")
    result = erase(Store(copy / "store"), [1], "model", [2, 3], purge=True)
    assert result.purged == [copy / "model.ckpt"]
    assert original.exists()


def test_a_result_keeps_users_text_as_text():
    result = UnlearnResult("done", "approximate", unknown=["<script>\x1b[2J"])
    assert "<script>" not in result._repr_html_()
    assert "\x1b" not in str(result)
    assert "approximate" in str(result)
