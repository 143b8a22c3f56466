"""Machines that share only a bucket and their keys."""

import json
import secrets
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import Recipe, Setup, Store, UnlearnError, load, weights_hash
from lightning_unlearn.store.columns import Ids
from lightning_unlearn.store.numbers import as_set
from lightning_unlearn.store.remote import log
from tests.cli.test_commands import answer, run
from tests.models import Net, Rows, loader, seeded
from tests.requests.kills import exit_code, started
from tests.sisa.fresh import fresh_hash, ids_in, sharded
from tests.store.building import erase, is_borne_out, record_fit, verdicts


def build(run):
    rows = Rows(np.flatnonzero(run.keeps(range(60))).tolist(), augment=True)
    return Setup(sharded(store=run.store), seeded(), train_dataloaders=loader(rows))


def files_in(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["versioned"], indirect=True)
def test_one_machine_fits_a_second_records_and_a_third_serves(remote):
    def objects():
        return {data for versions in remote.contents("objects/").values() for data in versions}

    first = remote.become("first")
    Recipe(build, remote.url).fit()
    gone, fitted = ids_in(Store(remote.url), 1, 1)[0], objects()
    remote.become("second")
    assert answer("request", "--store", remote.url, gone)["outstanding"] == ["model"]
    third = remote.become("third")
    served = answer("serve", "--store", remote.url, "--recipe", f"{__name__}:build")
    assert served["ok"] and served["models"][0]["isolation"] == "checked"
    assert "Other machines" in served["notes"][0] and not served["leftovers"]
    assert (tainted := fitted - objects()) and tainted.isdisjoint(files_in(third))
    assert b"PRIVATE KEY" not in remote.everything()

    remote.become("first")
    assert tainted <= files_in(first)
    assert weights_hash(load(remote.url, Net())) == fresh_hash([gone])
    assert tainted.isdisjoint(files_in(first))
    remote.become("auditor")
    run("verify", f"{remote.url}/receipts/request-1-1.json", "--id", gone, "--require", "purge")


def record_and_serve(remote, number):
    remote.become(f"machine-{number // 2}")
    store = Store(remote.url)
    request = store.record([number], ticket=number)
    with store.serving():
        store.journal.append("turn.taken", seen=len(store.records.others))
    erased = set(range(8))
    assert erase(store, [], "model", set(range(20)) - erased, requests=[request.id]).receipt


@pytest.mark.slow
def test_eight_processes_that_record_and_serve_at_once_lose_no_request(remote):
    with (store := Store(remote.url, create=True)).journal.transaction():
        record_fit(store, "model", range(20))
    rivals = [started(record_and_serve, remote, number) for number in range(8)]
    assert list(map(exit_code, rivals)) == [0] * 8
    requests = store.requests()
    assert sorted(request.ticket for request in requests) == list(map(str, range(8)))
    assert {(request.status, request.samples) for request in requests} == {("done", 1)}
    assert [entry.payload["seen"] for entry in store.records.others] == list(range(8))
    assert all(request.receipts[0].is_file() for request in requests)
    assert len(remote.contents("objects/")) == 1 and not remote.contents("locks/")


def test_a_new_machine_records_from_a_few_pages_and_answers_as_a_folder_does(remote):
    count, source, holds = 150_000, np.random.default_rng(0), {}
    local = Store("store", create=True)
    with local.journal.transaction():
        rows = local.registry.register("sample", Ids(np.arange(count)))
        owners = local.registry.register("subject", Ids(np.arange(count // 3)))
        local.registry.link(owners.repeat(3), rows)
        # One set is stored as a bitmap, and the other as a list.
        for name, share in (("dense", 0.5), ("sparse", 0.03)):
            holds[name] = source.random(count) < share
            members = as_set(rows[holds[name]])
            model = local.recording.begin_model(name, "fit", recipe={})
            own = local.recording.begin_run(model, members=members)
            local.recording.add_visits(own, "train", 0, [members])
            local.recording.finish_run(own)
            local.recording.publish(model, name)
    local.copy_to(remote.url)
    in_list = np.flatnonzero(np.isin(rows, members))
    ends = rows.argmin(), rows.argmax(), *(np.flatnonzero(rows == n)[0] for n in members[[0, -1]])
    # A row for each of the four ways to be in the two sets.
    each_way = np.unique(2 * holds["dense"] + holds["sparse"], return_index=True)[1]
    asked = [([row], []) for row in (*ends, *each_way, "stranger")]
    answers = set()
    for number, (ids, subjects) in enumerate([*asked, ([], [in_list[9] // 3]), ([], ["nobody"])]):
        remote.become(f"machine-{number}"), remote.s3.traffic()
        theirs, ours = Store(remote.url).record(ids, subjects), local.record(ids, subjects)
        assert sum(sent + received for _, sent, received in remote.s3.traffic()) < 120_000
        facts = [(each.samples, each.unknown, *each.outstanding) for each in (theirs, ours)]
        assert facts[0] == facts[1]
        answers.add(facts[0])
    assert len(answers) >= 5


def test_a_reader_that_is_far_behind_takes_packs_and_pages(remote, monkeypatch):
    monkeypatch.setattr(log, "PACK", 4)
    store = Store(remote.url, create=True)
    for days in range(1, 14):
        store.set_deadline(days=days)
    remote.put("packs/000000000008", None)
    remote.become("second"), remote.s3.traffic()
    assert Store(remote.url).records.hash == store.records.hash
    read = [call for call, *_ in remote.s3.traffic() if "/log/0" in call.partition("?")[0]]
    assert len(read) == 4 + 2
    assert len(list(store.journal.home.bucket.keys("log/", page=3))) == 14


@pytest.mark.parametrize("was_copied", [False, True])
def test_a_checkpoint_on_another_machine_is_listed(remote, monkeypatch, was_copied):
    store = Store("store" if was_copied else remote.url, create=True)
    far, namesake, mounted = (Path(f"{n}.ckpt").resolve() for n in ("far", "namesake", "mounted"))
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "gpu-7")
        with store.journal.transaction():
            model = record_fit(store, "model", [1, 2])
            for path in (far, namesake, mounted):
                path.write_text(path.name)
                store.artifacts.add(path, model)
        store = store.copy_to(remote.url) if was_copied else store
    # This machine lacks one, and has a clean file of its own at the path of another.
    far.unlink()
    namesake.write_text("clean")
    with store.journal.transaction():
        store.artifacts.add(namesake, record_fit(store, "other", [2]))
    result = erase(store, [1], "model", [2], purge=True)
    assert result.purged == [mounted] and namesake.exists()
    # A store in a folder does not record what tells a mounted file from a copy.
    unseen = {f"gpu-7:{path}" for path in (far, namesake, *[mounted] * was_copied)}
    assert set(result.leftovers) == set(result.unpurgeable) == unseen
    assert "on 'gpu-7'" in result.notes[-1]


def test_a_pseudonym_key_that_the_user_supplies_is_not_in_the_store(place, monkeypatch, request):
    def supply(text):
        Path("own.key").write_bytes(text)
        monkeypatch.setenv("LIGHTNING_UNLEARN_PSEUDONYM_KEY", "own.key")

    key = secrets.token_bytes(32)
    supply(key.hex().encode() + b"\n")
    with (store := Store(place, create=True)).journal.transaction():
        record_fit(store, "model", [1])
    assert store.journal.home.read("pseudonym.key") is None
    for same in (key, f"{key.hex().upper()}\r\n".encode("utf-16")):
        supply(same)
        assert verdicts(Store(place), [1]) == {("model", "1"): "trained"}
    for other, words in ((bytes(32), "names another"), (b"hunter2", "neither 32 bytes")):
        supply(other)
        with pytest.raises(UnlearnError, match=words):
            Store(place).trace([1])
    monkeypatch.setenv("LIGHTNING_UNLEARN_PSEUDONYM_KEY", key.hex())
    with pytest.raises(UnlearnError, match="cannot be read") as refusal:
        Store(place).trace([1])
    assert key.hex() not in str(refusal.value)
    monkeypatch.delenv("LIGHTNING_UNLEARN_PSEUDONYM_KEY")
    with pytest.raises(UnlearnError, match="is not set"):
        Store(place).record([1])


def test_a_request_needs_the_operators_signing_key_before_any_work(remote, monkeypatch):
    with (store := Store(remote.url, create=True)).journal.transaction():
        record_fit(store, "model", [1, 2])
    monkeypatch.delenv("LIGHTNING_UNLEARN_SIGNING_KEY")
    with pytest.raises(UnlearnError, match=r"never put in a bucket.*LIGHTNING_UNLEARN_SIGNING_KEY"):
        erase(store, [1], "model", [2])
    assert store.requests() == []


def test_a_store_is_copied_there_and_back(remote, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("LIGHTNING_UNLEARN_SIGNING_KEY")
        local = Store("store", create=True)
        record_fit(local, "model", range(400))
        erase(local, [1], "model", range(2, 400))
    secret = local.journal.put_private("holiday-photo.jpg")
    Path("store/mpu").mkdir()
    Path("store/mpu/round.key").write_text("a round's secret")
    shutil.copytree("store", "stale")

    remote.s3.fail("PUT .*/log/", [403, "AccessDenied"])
    with pytest.raises(UnlearnError, match="AccessDenied"):
        local.copy_to(remote.url)
    remote.s3.mend()
    with pytest.raises(UnlearnError, match="a copy to it has not finished"):
        Store(remote.url, create=True)
    assert answer("copy", "store", remote.url)["destination"] == remote.url
    assert b"PRIVATE KEY" not in remote.everything()

    remote.become("second")
    there = Store(remote.url)
    there.journal.shred(secret)
    erase(there, [2], "model", range(3, 400))
    remote.become("third")
    for name in ("store", "fresh"):
        back = Store(remote.url).copy_to(name)
        assert back.records.hash == there.records.hash
        assert files_in(f"{name}/objects") == {b"weights of 3"}
        assert files_in(f"{name}/mpu") == {b"a round's secret"}
        assert not any(b"holiday" in content for content in files_in(name))
        assert [is_borne_out(request.receipts[0]) for request in back.requests()] == [True, True]

    Store("stale").record([9])
    record_fit(Store("other", create=True), "model", [1])
    Path("mine/mpu").mkdir(parents=True)
    Path("mine/mpu/notes.txt").write_text("the user's own")
    refusals = {"stale": "has recorded things", "other": "another store", "mine": "is not empty"}
    for name, words in refusals.items():
        before = files_in(name)
        with pytest.raises(UnlearnError, match=words):
            there.copy_to(name)
        assert files_in(name) == before


@pytest.mark.exhaustive
def test_an_mpu_round_is_applied_on_another_machine(remote):
    tiny = pytest.importorskip("tests.mpu.tiny")
    from lightning_unlearn.mpu import MPUServer

    MPUServer(tiny.tiny(), remote.url).publish("out", subjects=["author-7"], unknown="record")
    tiny.answer()
    [[secret]] = remote.contents("shared/").values()
    remote.become("second")
    result = MPUServer(tiny.tiny(), remote.url).apply("updates")
    assert json.loads(result.receipt.read_text())["guarantee"] == "approximate"
    assert secret in files_in(first := remote.become("first"))
    Store(remote.url)
    assert secret not in files_in(first) and secret not in remote.everything()


def test_a_cache_that_ultralytics_would_unpickle_is_not_fetched(remote):
    ledger = Store(remote.url, create=True).journal.ledger
    with ledger.transaction(write=True):
        digest = ledger.shared_files.put(b"a pickle")
        for name in ("labels.cache", "labels/a.txt"):
            ledger.share(f"yolo/parts/1/{name}", digest)
    remote.become("second")
    (parts := Store(remote.url).journal.home.shared("yolo/parts")).fetch()
    assert [path.name for path in parts.path.rglob("*.*")] == ["a.txt"]
