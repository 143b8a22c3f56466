"""What a process keeps from one request to the next must never change an answer."""

import random
import shutil

import pytest

from lightning_unlearn import Store, UnlearnError
from lightning_unlearn.store.reopening import reopened
from tests.store.building import erase, record_fit
from tests.store.test_store import run_sql


@pytest.fixture
def store():
    record_fit(made := Store("store", create=True), "model", range(9))
    return reopened(made.path)


def test_it_is_read_again_only_once_someone_else_has_touched_it(store):
    shutil.copytree("store", "backup")
    store.record([1])
    assert reopened(store.path) is store
    shutil.rmtree("store")
    shutil.copytree("backup", "store")
    store = reopened(store.path)
    assert store.requests() == []
    run_sql(store, "UPDATE journal SET payload = payload || zeroblob(9000) WHERE sequence = 2")
    with pytest.raises(UnlearnError, match="entry 2 was edited"):
        reopened(store.path)


def test_one_in_a_bucket_follows_the_other_machines(remote):
    store = reopened(Store(remote.url, create=True).path)
    remote.become("second")
    Store(remote.url).record([1])
    assert reopened(store.path) is store and len(store.records.requests) == 1


def test_erasures_and_versions_are_those_that_a_new_process_finds(store):
    source = random.Random(0)
    for step in range(30):
        row = source.randrange(12)
        if step % 5 == 0:
            erase(store, [row], "model", [], unknown="record")
        elif step % 7 == 0:
            store.cancel(store.record([row], ticket=step))
        elif step % 8 == 0:
            store.record([row], ticket=step)
            store.readmit([row], reason="consent")
        elif step == 18:
            store.registry.register("sample", ["9", "10", "11"])
        else:
            store.record([row], ticket=step)
        anew = Store("store")
        assert store.erasures.all().same_as(anew.erasures.all())
        ours, theirs = (each.erasures.in_force() for each in (store, anew))
        assert ours.counts() == theirs.counts() and ours.unknown == theirs.unknown
        assert store.lineage.live() == [m for m in anew.records.models.values() if m.live]
        assert {store.lineage.latest(m).id for m in store.records.models.values()} == {
            anew.lineage.require("model").id
        }
