"""Missing buckets, refusals, throttling, cut connections, damage and machines that stall."""

import random
import shutil
import sys
import traceback
from pathlib import Path

import pytest

from lightning_unlearn import Store, UnlearnError, verify
from lightning_unlearn.store.remote import bucket, leases
from tests.requests.kills import exit_code, started
from tests.store.buckets import refusing_endpoint
from tests.store.building import erase, is_borne_out, record_fit
from tests.store.s3_server import KEY_ID, SECRET


@pytest.fixture
def store(remote, monkeypatch):
    monkeypatch.setattr(bucket, "TRIES_IN_A_ROUND", 1)
    monkeypatch.setattr(bucket, "ROUNDS", 3)
    store = Store(remote.url, create=True)
    with store.journal.transaction():
        record_fit(store, "model", range(100))
    return store


def request(store):
    return erase(store, [1], "model", range(2, 100))


def refusal(action, words):
    """Nothing that a traceback prints may hold a credential."""
    with pytest.raises(UnlearnError, match=words) as caught:
        action()
    printed = "".join(traceback.format_exception(caught.value))
    assert KEY_ID not in printed and SECRET not in printed


def test_a_wrong_url_bucket_endpoint_or_credentials_and_a_missing_extra(remote, monkeypatch):
    def opening(url=remote.url):
        return lambda: Store(url, create=True)

    monkeypatch.setattr(bucket, "TRIES_IN_A_ROUND", 1)
    for url in (f"s3://{KEY_ID}:{SECRET}@b/p", f"s3://b/p?token={SECRET}", "s3://", "s3://b/../p"):
        refusal(opening(url), "not of the form s3://bucket/prefix")
    refusal(opening(f"gs://{SECRET}@b/p"), "gs:// cannot be a store")
    refusal(opening("s3://absent/p"), "there is no bucket 'absent'")
    for code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "AccessDenied"):
        remote.s3.fail("", [403, code], times=1)
        refusal(opening(), rf"refused.*\({code}\)")
    monkeypatch.setenv("AWS_ENDPOINT_URL", refusing_endpoint())
    refusal(opening(), "could not be reached after 5 rounds")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    refusal(opening(), "its 's3' extra")
    assert not remote.contents() and not Path("s3:").exists()


@pytest.mark.parametrize("how", ["unconditional", [501, "NotImplemented"]])
def test_a_service_without_conditional_writes_is_refused(remote, how):
    remote.s3.fail("PUT", how)
    refusal(lambda: Store(remote.url, create=True), "does not enforce conditional writes")
    assert not remote.contents()


def test_passing_faults_are_retried_without_a_draw_from_the_users_generator(remote, store):
    for calls, how in [
        ("GET .*list-type", [503, "SlowDown"]),
        ("PUT .*/objects/", "cut"),
        ("PUT .*/locks/writing", "lost"),
        ("PUT .*/log/", [409, "ConditionalRequestConflict"]),
        ("PUT .*/log/", "lost"),
        ("PUT .*/receipts/", "lost"),
        ("POST .*delete", [500, "InternalError"]),
    ]:
        remote.s3.fail(calls, how, times=1)
    state = random.getstate()
    result = request(store)
    assert random.getstate() == state
    assert [each.status for each in Store(remote.url).requests()] == ["done"]
    assert is_borne_out(result.receipt)
    assert KEY_ID.encode() not in remote.everything() and SECRET.encode() not in remote.everything()


@pytest.mark.parametrize(
    ("calls", "how", "words"),
    [
        ("PUT .*/objects/", "cut", "could not be reached after 3 rounds"),
        ("PUT .*/receipts/", [503, "SlowDown"], "still throttling"),
        pytest.param("POST .*delete", "cut", "could not be reached", marks=pytest.mark.exhaustive),
    ],
)
def test_a_lasting_fault_is_named_and_the_same_call_finishes(remote, store, calls, how, words):
    remote.s3.fail(calls, how)
    refusal(lambda: request(store), words)
    remote.s3.mend()
    assert [each.status for each in store.requests()] == ["pending"]
    remote.become("second")
    assert is_borne_out(request(Store(remote.url)).receipt)
    assert [each.status for each in store.requests()] == ["done"]
    assert len(remote.contents("objects/")) == 1


@pytest.mark.parametrize("remote", ["versioned"], indirect=True)
@pytest.mark.parametrize("denied", ["POST .*delete", r"GET .*\?versions"])
def test_old_versions_that_cannot_be_deleted_are_leftovers(remote, store, denied):
    [tainted] = remote.contents("objects/")
    remote.s3.fail(denied, [403, "AccessDenied"])
    result = request(store)
    assert [url.partition("?")[0] for url in result.leftovers] == [f"{remote.url}/{tainted}"]
    assert result.unpurgeable == result.leftovers and "DeleteObjectVersion" in result.notes[-1]
    assert b"weights of 1" in remote.everything() and not is_borne_out(result.receipt)
    remote.s3.mend()
    assert request(store).leftovers == [] and b"weights of 1" not in remote.everything()


def test_a_damaged_bucket_is_named_even_where_the_cache_is_whole(remote, store):
    receipt, whole = request(store).receipt, remote.s3.contents(remote.bucket)
    [weights], [tokens] = remote.contents("objects/"), remote.contents("blobs/").keys()
    for key, check in ((weights, "files"), (tokens, "files"), ("log/000000000002", "journal")):
        remote.put(key, b"weights of 9")
        assert verify(receipt)[check].status == "failed"
        remote.s3.restore(remote.bucket, whole)
    remote.s3.fail("HEAD", [403, "AccessDenied"], times=1)
    assert verify(receipt)["files"].status == "inconclusive"

    remote.put(max(remote.contents("log/")), None)
    refusal(store.requests, "truncated")
    refusal(lambda: Store(remote.url), "truncated")
    remote.become("second")
    remote.put("log/000000000002", None)
    refusal(lambda: Store(remote.url, create=True), "log/000000000002 is missing")


def test_a_damaged_cache_is_fetched_again_and_a_deleted_store_is_forgotten(remote, store):
    for path in (path for path in store.path.rglob("*") if path.is_file()):
        path.write_bytes(b"rubbish" * 99)
    again = Store(remote.url)
    assert again.trace([1])[0].verdict == "trained"
    assert again.journal.objects.get(again.models()[0].files["weights"]) == b"weights of 1"
    remote.s3.restore(remote.bucket, {})
    refusal(lambda: Store(remote.url), "no store at")
    assert not list(store.path.glob("objects/*")) and Store(remote.url, create=True).models() == []


@pytest.mark.parametrize("lock", ["requests", "writing"])
def test_a_machine_that_stalls_is_taken_over_and_then_publishes_nothing(remote, store, lock):
    def take_over():
        remote.become("second")
        other = Store(remote.url)
        with other.serving() if lock == "requests" else other.journal.transaction():
            if lock == "writing":
                other.record([2])

    remote.patch.setattr(leases, "SECONDS", 0.2)
    remote.patch.setattr(leases.Lease, "_renew", lambda lease: None)
    holding = store.serving() if lock == "requests" else store.journal.transaction()
    with pytest.raises(UnlearnError, match="Another machine took over"), holding:
        assert exit_code(started(take_over)) == 0
        store.record([1], ticket="stalled")
    assert "stalled" not in [each.ticket for each in store.requests()]
    assert store.record([1], ticket="again").id == 1 + (lock == "writing")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_holder_that_lives_keeps_its_turn(remote, store):
    def wait_for_the_turn():
        remote.become("second")
        with Store(remote.url).serving():
            Path("had-it").touch()

    remote.patch.setattr(leases, "SECONDS", 3)
    with store.serving():
        (rival := started(wait_for_the_turn)).join(10)
        assert rival.is_alive() and not Path("had-it").exists()
    assert exit_code(rival) == 0 and Path("had-it").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_large_file_goes_in_parts_and_an_abandoned_upload_is_removed(remote, store):
    def uploads():
        client = store.journal.home.bucket._client()
        return client.list_multipart_uploads(remote.bucket)

    data, model = bytes(range(256)) * (410 << 10), store.models()[0]
    remote.s3.fail("PUT .*partNumber=2", "cut")
    remote.s3.fail("DELETE .*uploadId", "cut")
    refusal(lambda: store.recording.add_file(model, data, "large"), "could not be reached")
    remote.s3.mend()
    assert uploads()
    store.record([1])
    store.journal.collect_garbage()
    assert not uploads()
    digest = store.recording.add_file(model, data, "large")
    shutil.rmtree(store.path)
    assert Store(remote.url).journal.objects.get(digest) == data
