import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import openpyxl
import pytest
from typer.testing import CliRunner

from lightning_unlearn import Store
from lightning_unlearn.cli import app
from lightning_unlearn.requests import Service, open_request
from lightning_unlearn.store import ledger
from tests.store.building import erase, numbers, record_fit

IDS = ["007", "12", "13", "[bold]x\x1b[2J"]


@pytest.fixture
def store():
    store = Store("unlearn", create=True)
    base = record_fit(store, "base", IDS, ["val"])
    record_fit(store, "tuned", ["13"], parents=[base.id])
    record_fit(store, "other", ["13"])
    store.registry.link(store.registry.register("subject", ["ann@x.org"]), numbers(store, ["12"]))
    return store


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def verdicts(*arguments):
    exposures = answer("trace", *arguments)["exposures"]
    return {(e["id"] or e["subject"], e["model"]): e["verdict"] for e in exposures}


def interrupted_request(store, ids):
    with open_request(store, ids) as cycle:
        cycle.record()


def test_status_shows_how_long_an_open_request_has_waited(store, monkeypatch):
    with monkeypatch.context() as earlier:
        then = datetime.now(UTC) - timedelta(days=31, hours=2, minutes=5)
        earlier.setattr(ledger, "now", then.isoformat)
        erase(store, ["007"], "base", IDS[1:])
    erase(store, ["val"], "base", IDS[1:])
    interrupted_request(store, ["13"])

    status = answer("status")
    assert [(r["status"], r["outstanding"]) for r in status["requests"]] == [
        ("open", ["tuned"]),
        ("done", []),
        ("pending", ["tuned", "other", "base"]),
    ]
    waits = [request["waiting_seconds"] for request in status["requests"]]
    assert (waits[0] // 3600, waits[1]) == (31 * 24 + 2, None)
    held = {model["name"]: model["erased_samples_held"] for model in status["models"]}
    assert held == {"base": 1, "tuned": 2, "other": 1}
    assert "31 d 2 h" in run("status", "--max-wait", 32).stdout
    assert "over 30 days: request 1." in run("status", "--max-wait", 30, status=1).stderr


def test_status_never_calls_an_incomplete_lineage_clean(store):
    record_fit(store, "bought", [], gap="it was trained elsewhere")
    assert "unknown: it was trained elsewhere" in run("status").stdout


def test_trace_follows_descendants(store):
    assert verdicts("007", "--subject", "ann@x.org") == {
        (who, model): verdict
        for who in ("007", "ann@x.org")
        for model, verdict in {"base": "trained", "tuned": "inherited", "other": "clean"}.items()
    }


def test_trace_reads_files(store):
    Path("ids.csv").write_bytes("March\r\n\r\nnote;id\r\na;007\r\nb; 12\r\n".encode("utf-16"))
    Path("people.jsonl").write_text('{"id": "ann@x.org"}\n')
    options = ["--ids-file", "ids.csv", "--subjects-file", "people.jsonl", "--column", "id"]
    assert verdicts("val", *options) == verdicts("val", "007", "12", "--subject", "ann@x.org")
    assert "line 1 ('March') was read as a title" in run("trace", *options).stderr


def test_a_respelled_id_is_unknown_with_a_suggestion(store):
    book = openpyxl.Workbook()
    for value in (7, "12.0", 99):
        book.active.append([value])
    book.save("ids.xlsx")
    options = ["--ids-file", "ids.xlsx", "--subject", "Ann@X.org"]
    assert set(verdicts(*options).values()) == {"unknown"}
    assert answer("trace", *options)["unknown"] == [
        {"id": "7", "suggestion": "007"},
        {"id": "12.0", "suggestion": "12"},
        {"id": "99", "suggestion": None},
        {"subject": "Ann@X.org", "suggestion": "ann@x.org"},
    ]
    assert "'7': did you mean '007'?" in run("trace", *options).stdout


def test_a_sheet_with_no_rows_is_nothing_to_do(store):
    Path("week.csv").write_text("id,received\n")
    book = openpyxl.Workbook()
    book.active.append(["id", "received"])
    book.save("week.xlsx")
    before = Store("unlearn").records.hash
    for listed in (["--ids-file", "week.csv"], ["--subjects-file", "week.xlsx", "--column", "id"]):
        assert "nothing to do" in run("trace", "--check", *listed).stdout
        assert "nothing to do" in run("readmit", "--reason", "consent", *listed).stdout
        assert answer("mpu", "publish", "out", "--model", ".", *listed) == {"copies": []}
        assert answer("trace", *listed) == {"exposures": [], "unknown": []}
        assert verdicts("007", *listed) == verdicts("007")
    assert Store("unlearn").records.hash == before


def test_trace_as_a_check(store):
    run("retire", "tuned")
    run("trace", "--check", "007", status=1)
    erase(store, ["007"], "base", IDS[1:])
    run("trace", "--check", "007")
    run("trace", "--check", "007", "never seen", status=1)


def test_ids_are_printed_as_text(store):
    output = run("trace", IDS[3]).stdout
    assert "[bold]x\\x1b[2J" in output
    assert "\x1b" not in output


def test_cancel(store):
    interrupted_request(store, ["13"])
    erase(store, ["007"], "base", IDS[1:])
    assert answer("cancel", 1) == {"cancelled": 1}
    assert "has published new weights" in run("cancel", 2, status=2).stderr
    assert "no request 3" in run("cancel", 3, status=2).stderr
    assert [request.status for request in store.requests()] == ["cancelled", "open"]


def test_readmit(store):
    erase(store, ["007"], "base", IDS[1:])
    assert "'007' for '7'" in run("readmit", "7", "--reason", "consent", status=2).stderr
    assert "--reason" in run("readmit", "007", status=2).stderr
    assert len(Store("unlearn").erasures.all().barred) == 1
    assert answer("readmit", "007", "--reason", "consent")["readmitted"]["ids"] == ["007"]
    assert len(Store("unlearn").erasures.all().barred) == 0


def test_retire(store):
    record_fit(store, "other", ["12"])
    assert "no model named 'othre'" in run("retire", "othre", status=2).stderr
    assert answer("retire", "other") == {"retired": ["other@1", "other"]}
    assert [model.label for model in store.models()] == ["base", "tuned"]


def receipt_of(store):
    """For a model that never saw the id. These hand-built models have no real weights files."""
    with store.journal.transaction():
        model = store.recording.begin_model("external", "external", recipe={})
        run = store.recording.begin_run(model, members=numbers(store, ["13"]))
        store.recording.add_visits(run, "train", 0, [numbers(store, ["13"])])
        store.recording.finish_run(run)
        store.recording.publish(model, "0" * 64)
    service = Service("external", "retrain", "exact", weights_before=model.weights)
    with open_request(store, ["007"]) as cycle:
        return cycle.finish([service]).receipt


def test_verify_whom_a_receipt_covers(store):
    receipt = receipt_of(store)
    Path("list.csv").write_text("id;name\n007;Ann\n")
    covered = run("verify", receipt, "--ids-file", "list.csv", "--column", "id")
    assert "covers the given 1 id" in covered.stdout
    assert "was read as the header" in covered.stderr
    for other in (["--id", "12"], ["--subject", "ann@x.org"]):
        assert answer("verify", receipt, *other, status=1)["summary"] == "Failed: coverage"


def test_verify(store):
    receipt = receipt_of(store)
    assert "The signer is unchecked" in run("verify", receipt).stdout
    report = answer("verify", receipt, "--public-key", "unlearn/signing-key.pub")
    assert report["ok"]
    skipped = [check["name"] for check in report["checks"] if check["status"] != "passed"]
    assert skipped == ["weights", "commitment", "inputs", "start", "replay"]
    assert "cannot be replayed" in report["checks"][-1]["detail"]
    required = answer("verify", receipt, "--require", "signer", "--require", "batches", status=1)
    assert required["summary"] == "Inconclusive: signer"
    assert "still held the data: 'base', 'tuned'" in report["notes"][0]
    refused = answer("verify", receipt, "--public-key", "ed25519:" + "11" * 32, status=1)
    assert (refused["ok"], refused["summary"]) == (False, "Failed: signer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "--store", "nowhere"], "There is no store at"),
        (["trace"], "No id or subject was given"),
        (["trace", " "], "blank value"),
        (["trace", "--ids-file", "gone.csv"], "No such file"),
        (["verify", "gone.json"], "No such file"),
        (["verify", "unlearn"], "Is a directory"),
        (["verify", "unlearn/ledger.sqlite"], "not a readable receipt"),
    ],
)
def test_bad_input_exits_with_2(store, arguments, message):
    assert message in run(*arguments, status=2).stderr
    assert message in answer(*arguments, status=2)["error"]
    assert not Path("nowhere").exists()


def test_the_store_can_be_named_in_the_environment(store, monkeypatch):
    Store("empty", create=True)
    monkeypatch.setenv("LIGHTNING_UNLEARN_STORE", "empty")
    assert "No models.\n\nNo requests." in run("status").stdout


def test_help_status_trace_and_verify_import_no_torch(store):
    receipt = receipt_of(store)
    script = f"""
import sys
from lightning_unlearn.cli import main
for arguments in (["--help"], ["status"], ["trace", "12"], ["verify", {str(receipt)!r}]):
    try:
        main(arguments)
    except SystemExit as end:
        assert end.code == 0
assert not {{"torch", "lightning", "matplotlib", "scipy", "openpyxl"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Passed; not run: signer, weights, commitment, inputs, start, replay" in done.stdout
