"""The move from format 1 to format 2, and stores of format 2 that later versions must open."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from lightning_unlearn import Store, UnlearnError, load, verify
from tests.formats import release
from tests.formats.first_project import MODULES, unlearn
from tests.formats.projects import allow_new_keys
from tests.formats.projects.second_release import BUCKET, FIXTURES, PROJECTS
from tests.formats.projects.stores import median
from tests.formats.projects.training import ExactNet, bits
from tests.models import folder_content

HERE = Path(__file__).parent
OLD_STORES = sorted([HERE / "1/store", *(p.parent for p in release.FIXTURES.rglob("*.sqlite"))])

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")


def format_of(store):
    with closing(sqlite3.connect(store.path / "ledger.sqlite")) as ledger:
        return ledger.execute("PRAGMA user_version").fetchone()[0]


def verdicts(store):
    return [verify(path).summary() for request in store.requests() for path in request.receipts]


@pytest.mark.parametrize("folder", OLD_STORES, ids=lambda folder: folder.parent.name)
def test_a_released_store_is_read_unchanged_and_migrated_by_its_first_write(folder):
    store = Store(shutil.copytree(folder, "store"))
    untouched = folder_content(store.path)
    store.journal.ledger.forbid_writes("It is read-only.")
    entries, requests, before = store.journal.ledger.entries(), store.requests(), verdicts(store)
    assert all(request.due > request.received and not request.ticket for request in requests)
    with pytest.raises(UnlearnError, match="read-only"):
        store.record(["someone"])
    store = Store("store")
    with pytest.raises(ZeroDivisionError), store.journal.transaction():
        store.record(["someone"])
        raise ZeroDivisionError
    assert format_of(store) == 1 and folder_content(store.path) == untouched

    request = store.record(["someone"], received="2024-01-31", ticket="DSR-1")
    store = Store("store")
    assert format_of(store) == 2 and store.journal.ledger.entries()[:-1] == entries
    assert store.requests() == [*requests, request] and verdicts(store) == before


def test_a_released_store_serves_its_queue():
    store = Store(shutil.copytree(HERE / "1/store", "store"))
    # The private key is not committed, so the store starts a new pair.
    Path("store/signing-key.pub").unlink()
    numbers = [store.record([row]).id for row in ("row-11", "row-12")]
    for name in MODULES:
        result = unlearn(name, requests=numbers, receipts=name == "ridge")
    assert [request.status for request in store.requests()] == ["done"] * 4
    assert sorted(result.receipts) == [2, 3, 4]
    assert all(verdict.startswith("Passed") for verdict in verdicts(store))
    assert verify(store.certificate(1, "c.json", subject="owner-4")).outcome == "erased"


@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_the_release_refuses_a_migrated_store_instead_of_misreading_it():
    Store(shutil.copytree(HERE / "1/store", "store")).record(["row-11"])
    release.archive("lightning_unlearn").extractall()
    command = [sys.executable, "-m", "lightning_unlearn.cli", "status", "--store", "store"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "has format 2, from a newer version" in done.stderr


def test_a_store_of_format_2_opens_whole():
    store = Store(shutil.copytree(HERE / "2/store", "store"))
    found = [
        (r.status, r.ticket, r.due.isoformat(), len(r.receipts), r.unknown, r.extensions)
        for r in store.requests()[2:]
    ]
    assert found == [
        ("done", "DSR-1", "2024-02-29T00:00:00+00:00", 1, 0, []),
        ("done", "007", "2024-03-01T09:30:00+01:00", 1, 1, []),
        ("pending", None, "2024-05-30T00:00:00+00:00", 0, 0, ["A hard case."]),
    ]
    assert [verdict[:6] for verdict in verdicts(store)] == ["Passed"] * 7
    checked = verify(
        HERE / "2/certificate.json", public_key="store/signing-key.pub", subjects="owner-7"
    )
    assert checked.ok and checked.outcome == "erased"


@pytest.mark.parametrize("name", PROJECTS)
def test_a_project_of_format_2_goes_on_as_it_did_when_it_was_written(name, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, "work"))
    assert format_of(store := Store("store")) == 2
    assert all(verdict.startswith("Passed") for verdict in verdicts(store))
    allow_new_keys()
    found = json.loads(json.dumps(PROJECTS[name].resume()))
    assert found == json.loads((FIXTURES / f"{name}.json").read_text())


def test_a_bucket_of_format_2_opens_whole(remote):
    for path in filter(Path.is_file, BUCKET.rglob("*")):
        remote.put(path.relative_to(BUCKET).as_posix(), path.read_bytes())
    store, expected = Store(remote.url), json.loads((FIXTURES / "sisa.json").read_text())["opened"]
    assert [request.status for request in store.requests()] == ["done", "pending"]
    assert verify(*store.requests()[0].receipts, store=store).ok
    assert bits(load(remote.url, ExactNet(), aggregate=median)) == expected["bits"]
