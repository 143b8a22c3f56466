import gzip
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from lightning_unlearn import Store, UnlearnError
from lightning_unlearn.store import ledger
from tests.store.buckets import in_a_folder
from tests.store.building import erase, numbers, record_fit, verdicts


@pytest.fixture
def store(place):
    return Store(place, create=True)


def all_bytes(store, request):
    """Of its folder or cache, and of its bucket."""
    local = b"".join(path.read_bytes() for path in store.path.rglob("*") if path.is_file())
    if not store.journal.url:
        return local
    remote = request.getfixturevalue("remote")
    commits = (gzip.decompress(versions[0]) for versions in remote.contents("log/").values())
    return b"".join([local, remote.everything(), *commits])


def run_sql(store, statement):
    with closing(sqlite3.connect(store.path / "ledger.sqlite")) as database, database:
        database.execute(statement)


def test_all_five_verdicts(store):
    parent = record_fit(store, "parent", [1, 2], validated=[3])
    record_fit(store, "child", [4], parents=[parent.id])
    assert verdicts(Store(store.path), [1, 3, 4, "nobody"]) == {
        ("parent", "1"): "trained",
        ("parent", "3"): "validated",
        ("parent", "4"): "clean",
        ("parent", "nobody"): "unknown",
        ("child", "1"): "inherited",
        ("child", "3"): "inherited",
        ("child", "4"): "trained",
        ("child", "nobody"): "unknown",
    }


def test_a_fit_that_died_and_a_gap_are_never_clean(store):
    record_fit(store, "died", [1], finish=False)
    imported = record_fit(store, "imported", [2], gap="it was imported")
    record_fit(store, "child", [2], parents=[imported.id])
    assert verdicts(store, [1]) == {
        ("died@1", "1"): "unknown",
        ("imported", "1"): "unknown",
        ("child", "1"): "unknown",
    }


def test_a_clean_verdict_says_when_validation_was_not_checked(store):
    record_fit(store, "checked", [1])
    model = record_fit(store, "model", [2])
    store.recording.amend_model(model, recipe={"unchecked_validation": True})
    [caveat] = [exposure for exposure in store.trace([1, 2]) if exposure.reason]
    assert (caveat.model, caveat.id, caveat.verdict) == ("model", "1", "clean")
    assert "without val_ids" in caveat.reason


def test_subjects_are_traced_through_their_samples(store):
    owners = store.registry.register("subject", ["ann", "ann", "bob"])
    store.registry.link(owners, numbers(store, [1, 2, 3]))
    record_fit(store, "model", [2])
    found = {e.subject: (e.verdict, e.samples) for e in store.trace(subjects=["ann", "bob", "cy"])}
    assert found == {"ann": ("trained", 1), "bob": ("clean", 1), "cy": ("unknown", 0)}


def test_an_earlier_fit_is_traceable_until_retired(store):
    record_fit(store, "model", [1])
    record_fit(store, "model", [2])
    assert verdicts(store, [1]) == {("model@1", "1"): "trained", ("model", "1"): "clean"}
    store.retire("model@1")
    assert verdicts(store, [1]) == {("model", "1"): "clean"}
    assert len(list((store.path / "objects").iterdir())) == 1
    with pytest.raises(UnlearnError, match="no model named 'other'"):
        store.retire("other")


def test_no_id_or_subject_is_in_clear_text(store, request):
    owners = store.registry.register("subject", ["ann@example.com"])
    store.registry.link(owners, numbers(store, ["row-secret"]))
    record_fit(store, "model", ["row-secret", "kept"])
    erase(store, ["row-secret"], "model", ["kept"], subjects=["ann@example.com"])
    content = all_bytes(store, request)
    assert b"row-secret" not in content
    assert b"ann@example" not in content
    assert store.journal.url or (store.path / "pseudonym.key").stat().st_mode & 0o777 == 0o600


def test_a_shredded_value_leaves_the_file(store, request):
    blob = store.journal.put_private("holiday-photo.jpg")
    assert store.journal.private(blob) == "holiday-photo.jpg"
    assert b"holiday-photo" in all_bytes(store, request)
    store.journal.shred(blob)
    assert store.journal.private(blob) is None
    assert b"holiday-photo" not in all_bytes(store, request)


def test_a_failed_transaction_leaves_no_trace(store):
    with pytest.raises(ZeroDivisionError), store.journal.transaction():
        record_fit(store, "model", [1])
        raise ZeroDivisionError
    assert store.models() == Store(store.path).models() == []
    assert store.registry.count("sample") == 0


@in_a_folder
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE journal SET payload = '{}' WHERE sequence = 3", "entry 3 was edited"),
        ("DELETE FROM journal WHERE sequence = 2", "entry 2 is missing"),
        ("DELETE FROM journal WHERE sequence > 4", "truncated"),
        ("UPDATE blobs SET data = x'00'", "blob .* was edited"),
        ("DROP TABLE blobs", "damaged"),
        ("PRAGMA user_version = 99", "format 99, from a newer version"),
    ],
)
def test_a_tampered_ledger_is_named(store, statement, cause):
    record_fit(store, "model", [1])
    run_sql(store, statement)
    with pytest.raises(UnlearnError, match=cause):
        Store(store.path).trace([1])


@in_a_folder
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ledger.sqlite", b"not a database" * 100),
        ("ledger.sqlite", b""),
        ("ledger.sqlite", None),
        ("pseudonym.key", b"another key"),
        ("pseudonym.key", None),
    ],
)
def test_a_damaged_store_is_never_replaced_by_an_empty_one(store, name, content):
    record_fit(store, "model", [1])
    path = store.path / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UnlearnError, match="damaged"):
        Store(store.path, create=True).trace([1])
    assert (path.read_bytes() if path.exists() else None) == content


@in_a_folder
def test_a_locked_store_says_so(store, monkeypatch):
    monkeypatch.setattr(ledger, "LOCK_WAIT_SECONDS", 0.05)
    with closing(sqlite3.connect(store.path / "ledger.sqlite")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(UnlearnError, match="locked"):
            Store(store.path)


def test_a_mistyped_path_makes_no_store(place, tmp_path):
    with pytest.raises(UnlearnError, match="no store at"):
        Store(place)
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_a_store_pickles_as_its_path_and_needs_no_torch(store):
    record_fit(store, "model", [1])
    assert verdicts(pickle.loads(pickle.dumps(store)), [1]) == {("model", "1"): "trained"}
    script = (
        "import sys, lightning_unlearn as lu; lu.Store(sys.argv[1]).trace(1); lu.UnlearnResult;"
        "print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, store.location], text=True)
    assert output.strip() == "False"
