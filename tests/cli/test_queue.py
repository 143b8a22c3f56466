import csv
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import openpyxl
import pytest

from lightning_unlearn import Store
from tests.cli.test_commands import answer, run
from tests.report.pages import Page
from tests.store.building import erase, numbers, record_fit

FORMULA = '=HYPERLINK("x","<b>y</b>")'


@pytest.fixture
def store():
    store = Store("unlearn", create=True)
    base = record_fit(store, "base", ["007", "12", "13"])
    record_fit(store, "tuned", ["13"], parents=[base.id])
    store.registry.link(store.registry.register("subject", ["ann@x.org"]), numbers(store, ["12"]))
    return store


def test_request_takes_a_workbook_and_reports_unknown_names(store):
    book = openpyxl.Workbook()
    for value in ("id", 7, "13"):
        book.active.append([value])
    book.save("march.xlsx")
    words = ["request", "--ids-file", "march.xlsx", "--received", "2 March 2024", "--ticket", "D-1"]
    said = run(*words).stdout
    assert "Request 1 is recorded: 1 sample, held by base, tuned" in said
    assert "due on 2 April 2024" in said and "Did you mean '007' for '7'?" in said
    again = answer(*words)
    assert (again["id"], again["new"], again["unknown_names"]) == (1, False, ["7"])
    assert "ambiguous" in run("request", "12", "--received", "03/04/2024", status=2).stderr
    Path("empty.csv").write_text("id\n")
    assert "nothing to do" in run("request", "--ids-file", "empty.csv").stdout
    assert len(store.requests()) == 1


def test_status_shows_deadlines_and_the_cost(store):
    run("request", "--id", "007", "--received", date.today() - timedelta(40), "--ticket", "late")
    run("request", "--subject", "ann@x.org")
    said = run("status").stdout
    assert "Waiting: 2 requests, 1 overdue (request 1)" in said and said.count("OVERDUE") == 1
    cost = [(c["model"], c["requests"], c["samples_retrained"]) for c in answer("status")["cost"]]
    assert cost == [("base", [1, 2], 3), ("tuned", [1, 2], 1)]
    assert "Overdue: request 1." in run("status", "--fail-overdue", status=1).stderr
    assert "45 days" in run("deadline", "--days", 45).stdout
    run("status", "--fail-overdue")
    due = answer("extend", 1, "--days", 45, "--reason", "A complex case.")["due"]
    assert due.startswith(str(date.today() + timedelta(50)))
    assert [request["id"] for request in answer("status", "--waiting")["requests"]] == [2, 1]


def test_the_cost_of_shards_counts_from_the_first_tainted_stage():
    store = Store("unlearn", create=True)
    model = store.recording.begin_model("model", "sisa", recipe={})
    for shard, place, rows in [(0, 0, [1]), (0, 1, [1, 2]), (0, 2, [1, 2, 3]), (1, 0, [4])]:
        members = numbers(store, rows)
        stage = store.recording.begin_run(model, members=members, shard=shard, slice=place)
        store.recording.add_visits(stage, "train", 0, [members])
        store.recording.finish_run(stage)
    store.recording.publish(model, "hash")
    store.record([2])
    [cost] = answer("status")["cost"]
    assert (cost["samples_retrained"], cost["samples_full"]) == (5, 7)


def test_tickets_stay_text_in_sheets(store):
    for ticket in (FORMULA, "007", "bell\x07"):
        store.record(["13"], ticket=ticket)
    for name in ("r.xlsx", "r.csv", "r.xlsx", "r.csv"):
        run("status", "--out", name)
    cells = openpyxl.load_workbook("r.xlsx").active["B"][1:]
    assert [cell.value for cell in cells] == [FORMULA, "007", "bell\ufffd"]
    assert {cell.data_type for cell in cells} == {"s"}
    with open("r.csv", encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["ticket"] == f"'{FORMULA}"
    for name in ("ids.csv", "ids.xlsx"):
        Path(name).write_text("id\n7\n")
        assert "not written over" in run("status", "--out", name, status=2).stderr
        assert Path(name).read_text() == "id\n7\n"


def test_a_certificate_from_the_command_line(store):
    run("request", "--subject", "ann@x.org", "--subject", "bob@x.org")
    said = answer("certificate", 1, "--subject", "ann@x.org", "--out", "a.json", "--page", "a.html")
    assert said["outcome"] == "waiting" and "ann@x.org" in Page("a.html")["request"]
    check = ["verify", "a.json", "--public-key", "unlearn/signing-key.pub", "--subject"]
    assert "It is still in 2 models" in run(*check, "ann@x.org").stdout
    run(*check, "bob@x.org", status=1)
    run("certificate", 1, "--subject", "cat@x.org", status=2)


def test_the_report_answers_for_every_model_and_for_a_request_that_waits(store):
    store.record(["13"], ticket=FORMULA, received="2024-01-01")
    run("report", "--request", 1)
    page = Page("report.html")
    assert "Not yet" in page["answer"] and "overdue" in page["open"]
    for name in ("base", "tuned"):
        erase(store, ["13"], name, ["12"])
    # These stores have no real weights, so their receipts do not pass every check.
    run("report", "--request", 1, status=1)
    assert "cannot be confirmed" in Page("report.html")["answer"]

    store.record(["12"], ticket="second", received="2024-01-01")
    run("report", "--all", "-o", "all.html")
    page = Page("all.html")
    assert "1 request" in page["waiting"] and "1 request" in page["overdue"]
    assert page["requests"].index("second") < page["requests"].index(FORMULA)


def test_taking_and_answering_a_request_import_no_torch(store):
    script = """
import sys
from lightning_unlearn.cli import main
issue, check = "certificate 1 --id 12 --page c.html", "verify certificate.json --id 12"
for words in ("request 12 --ticket T", issue, check, "report --all"):
    try:
        main(words.split())
    except SystemExit as end:
        assert end.code == 0
assert not {"torch", "lightning", "matplotlib", "scipy"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
