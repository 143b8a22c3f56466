import json
from pathlib import Path

from tests.cli.test_commands import answer, run
from tests.report.pages import Page, later_request, measured_on, request


def saved(weights, **changes):
    Path("e.json").write_text(json.dumps(measured_on(weights) | {"charts": {}} | changes))
    return "e.json"


def test_it_reports_the_latest_request_or_the_one_asked_for():
    first = request()
    later_request(first)
    assert "Report: report.html" in run("report").stdout
    assert "request-2-1.json" in Page("report.html")["checks"]
    for choice in (["--request", 1], [first.receipt]):
        said = answer("report", *choice, "--evaluation", saved(first.weights_after), "-o", "a.html")
        assert (said["ok"], said["verdict"]) == (True, "indistinguishable")
        assert "request-1-1.json" in Page("a.html")["checks"]
        assert "signature passed" in Page("a.html")["checks"]


def test_a_failed_check_or_a_bad_verdict_still_writes_the_page_and_exits_1():
    result = request()
    run("report", "--public-key", "ed25519:" + "5" * 64, status=1)
    assert "signer failed" in Page("report.html")["checks"]
    verdict = measured_on("")["verdict"] | {"outcome": "under_forgotten", "headline": "Under"}
    said = run("report", "--evaluation", saved(result.weights_after, verdict=verdict), status=1)
    assert "Verdict: Under" in said.stdout and "None stated" in Page("report.html")["guarantee"]


def test_bad_input():
    request()
    for arguments, message in [
        (["--store", "elsewhere"], "elsewhere"),
        (["--request", 7], "no receipt for request 7. Requests that have one: 1"),
        (["--evaluation", "absent.json"], "not a readable evaluation: No such file"),
        (["--evaluation", "best.ckpt"], "not a readable evaluation"),
        (["--evaluation", "unlearn/receipts/request-1-1.json"], "another kind of JSON"),
        (["--evaluation", {"version": 2}], "version 2"),
        (["--evaluation", {"measurements": [{}]}], "lacks something"),
        (["--evaluation", {"verdict": None}], "lacks something"),
        (["--store", "unlearn", "--evaluation", {}], "measured the weights other"),
    ]:
        given = [saved("other", **each) if isinstance(each, dict) else each for each in arguments]
        assert message in run("report", *given, status=2).stderr
    assert not Path("report.html").exists()
