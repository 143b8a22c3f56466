import json
import shutil
from pathlib import Path

import pytest
import rfc8785
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from lightning_unlearn import Store, UnlearnError, verify
from lightning_unlearn.requests import Service, open_request
from lightning_unlearn.store.ids import hex_tokens
from tests.report.pages import Page
from tests.store.buckets import in_a_folder
from tests.store.building import numbers, record_fit

ANN, BOB, CAT = (f"{name}@example.com" for name in ("ann", "bob", "cat"))
ROWS = {"row-ann-1": ANN, "row-ann-2": ANN, "row-bob-1": BOB, "row-cat-1": CAT}


@pytest.fixture
def store(place):
    store = Store(place, create=True)
    base = record_fit(store, "base", list(ROWS)[:3])
    record_fit(store, "tuned", ["row-other"], parents=[base.id])
    record_fit(store, "apart", ["row-other"])
    store.registry.link(store.registry.register("subject", ROWS.values()), numbers(store, [*ROWS]))
    Path("bob-face.ckpt").write_bytes(b"weights")
    store.artifacts.add("bob-face.ckpt", base)
    store.record(subjects=[ANN, BOB, CAT, "anne@example.com"], received="2024-03-02", ticket="T-1")
    return store


def retrain(store, name, isolation="checked", guarantee="exact"):
    with open_request(store, requests=[1]) as cycle:
        old = store.lineage.require(name)
        if guarantee == "exact":
            draft = record_fit(store, name, ["row-other"], replaces=old, request=cycle.record())
        else:
            draft = store.recording.begin_treated(old, cycle.record(), cycle.own.samples)
        service = Service(name, "method", guarantee, weights_after="new", isolation=isolation)
        cycle.publish(service, draft)
        cycle.finish()


def issue(store, subject, request=1):
    """Its fields, and all of its text and its page's."""
    path = store.certificate(request, "c.json", subject=subject, page="c.html")
    return json.loads(path.read_text()), path.read_text() + Path("c.html").read_text()


def treatments(fields):
    return {model["name"]: (model["treatment"], model["isolation"]) for model in fields["models"]}


def test_it_says_erased_only_once_no_model_holds_the_person(store):
    fields, text = issue(store, ANN)
    assert fields["outcome"] == "waiting" and "erased" not in text.lower()
    retrain(store, "base")
    fields, text = issue(store, ANN)
    assert fields["outcome"] == "waiting" and "erased" not in text.lower()
    assert treatments(fields)["tuned"] == ("holds", None)
    retrain(store, "tuned", "assumed")
    fields, _ = issue(store, ANN)
    assert (fields["outcome"], fields["isolation"], fields["samples"]) == ("erased", "assumed", 2)
    assert treatments(fields) == {
        "base": ("retrained", "checked"),
        "tuned": ("retrained", "assumed"),
        "apart": ("never_used", None),
    }
    assert fields["copies"] == {"files": 1, "unconfirmed": 0}
    page = Page("c.html")
    assert "Yes" in page["answer"] and "Checked" in page["answer"] and "Assumed" in page["answer"]
    assert "2 March 2024" in page["request"] and "1 saved file" in page["copies"]
    Path("bob-face.ckpt").unlink()
    assert issue(store, ANN)[0]["copies"] == {"files": 0, "unconfirmed": 0}
    store.readmit(subjects=[ANN], reason="Consent was renewed.")
    assert [issue(store, name)[0]["outcome"] for name in (ANN, BOB)] == ["readmitted", "erased"]


@in_a_folder
def test_it_does_not_say_erased_of_what_was_never_there_or_only_reduced(store):
    retrain(store, "base", None, "approximate")
    store.retire("tuned")
    for name, outcome in [("anne@example.com", "no_record"), (CAT, "not_used"), (ANN, "reduced")]:
        fields, text = issue(store, name)
        assert fields["outcome"] == outcome and "erased" not in text.lower()
    assert treatments(fields)["tuned@1"] == ("deleted", None)
    assert "no record under this spelling" in issue(store, "anne@example.com")[1]
    record_fit(store, "bought", [], gap="it was trained elsewhere")
    assert issue(store, CAT)[0]["outcome"] == "unknown"


@in_a_folder
def test_it_shows_nothing_of_anyone_else(store):
    for name in ("base", "tuned"):
        retrain(store, name)
    _, text = issue(store, ANN)
    tokens = [store.registry.tokens("sample", ROWS), store.registry.tokens("subject", [BOB, CAT])]
    secrets = ["bob", "cat@", "anne@", "row-", *hex_tokens(tokens[0]), *hex_tokens(tokens[1])]
    assert not [secret for secret in secrets if secret in text]


@in_a_folder
def test_it_is_checked_with_the_public_key_alone(store):
    fields, _ = issue(store, ANN)
    assert verify("c.json", store="store")["journal"].status == "passed"
    key = shutil.copy("store/signing-key.pub", "operator.pub")
    shutil.rmtree("store")
    unsigned = {name: value for name, value in fields.items() if name != "signature"}
    public = load_pem_public_key(Path(key).read_bytes())
    public.verify(bytes.fromhex(fields["signature"]), rfc8785.dumps(unsigned))

    checked = verify("c.json", public_key=key, subjects=[ANN])
    assert checked.ok and (checked.outcome, checked.guarantee) == ("waiting", "none")
    for other in ({"subjects": [BOB]}, {"subjects": [ANN, BOB]}, {"ids": [ANN]}):
        checked = verify("c.json", public_key=key, **other)
        assert checked.summary() == "Failed: coverage" and not checked.notes
    assert not verify("c.json", public_key="ed25519:" + "5" * 64).ok
    assert not verify("c.json", public_key=key, require=["replay"]).ok
    for name in fields:
        for altered in (fields | {name: "other"}, {k: v for k, v in fields.items() if k != name}):
            Path("c.json").write_text(json.dumps(altered))
            checked = verify("c.json", public_key=key, subjects=[ANN])
            assert checked["signature"].status == "failed" and checked.outcome is None, name


@in_a_folder
def test_whom_it_can_be_for_and_where_it_can_go(store):
    assert verify(store.certificate(1, "c.json", id="row-bob-1"), ids=["row-bob-1"]).ok
    nameless = store.certificate(store.record(["row-other"]), "c.json")
    assert verify(nameless).ok and not verify(nameless, ids=["row-other"]).ok
    store.cancel(2)
    for arguments, message in [
        ((1, "c.json"), "for one person"),
        ((1, "c.json", "row-ann-1", ANN), "for one person"),
        ((1, "c.json", "row-other"), "does not name the id 'row-other'"),
        ((1, "c.json", None, "dan@example.com"), "does not name the subject"),
        ((2, "c.json", "row-other"), "was cancelled"),
        ((3, "c.json", None, ANN), "no request 3"),
        ((1, "bob-face.ckpt", None, ANN), "is not a certificate"),
        ((1, "store", None, ANN), "not the name of a file"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            store.certificate(*arguments)
    assert Path("bob-face.ckpt").read_bytes() == b"weights"
    assert "Not yet" in Page(store.certificate(1, "only.html", subject=ANN))["answer"]
