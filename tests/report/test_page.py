import json
import shutil
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import pytest
from torch.utils.data import Subset

from lightning_unlearn import LineageCallback, Store, UnlearnError, evaluate, verify
from lightning_unlearn.report import write_overview, write_report
from lightning_unlearn.report.files import read_evaluation
from tests.evaluation.cases import Lookup, numbered
from tests.evaluation.test_tasks import X
from tests.models import Net, Rows, loader, seeded, trainer
from tests.report.pages import IDS, Page, evaluation, fitted, later_request, measured_on, request


def test_the_whole_report():
    result = request()
    with mpl.rc_context({"text.usetex": True}):
        path = write_report(
            "out/r.html",
            measured_on(result.weights_after),
            result=result,
            verification=verify(result),
        )
        assert mpl.rcParams["text.usetex"]
    page = Page(path)
    assert " ".join(page.sections) == (
        "answer open verdict guarantee work comparison losses roc groups relearning "
        "lineage leftovers checks basis measurements"
    )
    assert "Indistinguishable from retraining" in page["verdict"]
    assert "Exact" in page["guarantee"]
    assert "still in 1 model: tuned" in page["open"] and "still in 1 file" in page["open"]
    assert "started from no. 1" in page["lineage"] and "holds 1" in page["lineage"]
    assert str(Path("best.ckpt").resolve()) in page["leftovers"]
    assert "signature passed" in page["checks"] and "replay not run" in page["checks"]
    assert f"{evaluation().metrics['test_accuracy']:.1%}" in page["comparison"]
    assert all(name in page["measurements"] for name in evaluation().measurements)
    assert evaluation().weights["retrained"][1] in page["measurements"]
    assert "ann-0017" not in path.read_text()
    links = [
        value for _, found in page.tags for key, value in found.items() if key in ("src", "href")
    ]
    assert len(links) > 4 and all(link.startswith(("data:", "#")) for link in links)


def test_it_opens_with_the_answer_for_every_model():
    first = request()
    page = Page(write_report("r.html", result=first))
    assert page.sections[0] == "answer" and "Not yet" in page["answer"]
    assert "base out" in page["answer"] and "tuned still in it" in page["answer"]
    tuned = trainer(LineageCallback(name="tuned", ids=IDS), max_epochs=1)
    data = loader(Subset(Rows(range(8)), range(4, 8)))
    last = tuned.unlearn("ann-0017", model=Net(schedule=False), train_dataloaders=data)
    page = Page(write_report("r.html", result=last, verification=verify(last)))
    assert "Yes The data has been erased" in page["answer"]
    assert all(f"{name} out" in page["answer"] for name in ("base", "tuned"))
    assert all(f"{name} retrain (exact" in page["work"] for name in ("base", "tuned"))


def test_a_name_that_was_never_seen_is_not_answered_with_yes():
    request()
    store = Store("unlearn")
    page = Page(write_report("r.html", store=store, request=store.record(["ann-17"])))
    assert "No record under this spelling" in page["answer"] and "Yes" not in page["answer"]


def test_the_overview_shows_ancestry_through_a_deleted_model():
    request()
    fitted("apart", seeded(schedule=False, seed=1), range(1, 8))
    store = Store("unlearn")
    store.retire("base")
    store.retire("apart")
    models = Page(write_overview("all.html", store))["models"]
    assert "base@1 deleted" in models and "↳ tuned in use base@1" in models
    assert "apart" not in models and "Not shown: 1 deleted model" in models


def test_an_evaluation_alone_claims_no_guarantee_and_names_what_is_missing():
    regression = evaluate(Lookup(X[:, 0]), **numbered(X[:, 1], 1, 40))
    page = Page(regression.to_html("r.html"))
    assert "Too few samples to tell" in page["verdict"] and "None stated" in page["guarantee"]
    assert all(reason in page["measurements"] for reason in regression.missing.values())
    assert not {"groups", "lineage", "checks"} & set(page.sections)


def test_the_page_tells_how_the_request_stands_now():
    result = request()
    store = Store("unlearn")
    store.retire("tuned")
    Path("best.ckpt").unlink()
    store.readmit(["ann-0017"], reason="consent renewed")
    page = Page(write_report("r.html", result=result.receipt))
    assert "Not measured" in page["verdict"]
    assert "tuned" not in page["open"] and "Readmitted since" in page["open"]
    assert "checks were not run" in page["open"]
    assert "1 could not be found" in page["leftovers"]


def test_leftovers_that_were_not_found_and_a_contrary_verdict_stay_open():
    result = request(copies=["gone.ckpt"])
    Path("gone.ckpt").unlink()
    measured = measured_on(result.weights_after) | {"charts": {}}
    measured["verdict"]["outcome"] = "under_forgotten"
    points = Page(write_report("r.html", measured, result=result.receipt))["open"]
    assert "still in 1 file" in points and "1 leftover file that could not be found" in points
    assert "verdict disagrees with the guarantee" in points


def test_a_remote_leftover_is_listed_by_its_url():
    result = request()
    result = replace(result, leftovers=[*result.leftovers, "s3://bucket/best.ckpt"])
    assert "s3://bucket/best.ckpt" in Page(write_report("r.html", result=result))["leftovers"]


def test_a_receipt_without_its_store():
    shutil.copy(request().receipt, "receipt.json")
    page = Page(write_report("r.html", result="receipt.json", verification=verify("receipt.json")))
    assert "store could not be read" in page["open"] and "1 model: tuned" in page["open"]
    assert "lineage" not in page.sections and "journal not run" in page["checks"]


def test_a_failed_check_or_an_altered_receipt_takes_the_guarantee_away():
    result = request()
    for path in Path("unlearn/objects").iterdir():
        path.write_bytes(b"swapped")
    page = Page(write_report("r.html", result=result, verification=verify(result)))
    assert "Not confirmed" in page["guarantee"] and "files failed" in page["checks"]
    result.receipt.write_text(
        json.dumps(json.loads(result.receipt.read_text()) | {"outstanding": []})
    )
    page = Page(write_report("r.html", result=result))
    assert "the receipt was altered" in page["guarantee"] and "work" not in page.sections


def test_evidence_about_something_else_is_refused():
    result = request()
    with pytest.raises(
        UnlearnError, match=r"measured the weights \w{12}, but request 1 left \w{12}"
    ):
        evaluation().to_html("r.html", result=result)
    later = later_request(result)
    with pytest.raises(UnlearnError, match=r"verification= is about the receipt .*request-2"):
        write_report("r.html", result=result, verification=verify(later))
    assert not Path("r.html").exists()


def test_another_kind_of_file_is_never_written_over():
    result = request()
    before = result.receipt.read_bytes()
    with pytest.raises(UnlearnError, match="is not an HTML file"):
        write_report(result.receipt, result=result)
    with pytest.raises(UnlearnError, match="is not a saved evaluation"):
        evaluation().to_json(result.receipt)
    with pytest.raises(UnlearnError, match="not the name of a file"):
        write_report("unlearn", result=result)
    assert result.receipt.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_evaluation_reads_back(encoding):
    path = evaluation().to_json(evaluation().to_json("e.json"))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_evaluation(path) == json.loads(json.dumps(evaluation().to_dict()))


def test_it_prints_in_a_terminal_and_a_notebook():
    lines = repr(evaluation()).splitlines()
    assert lines[0] == "Indistinguishable from retraining at this sample size"
    rows = [line.split() for line in lines]
    assert ["original", "unlearned", "retrained", "gap"] in rows
    assert ["forget_accuracy", "100.0%", "0.0%", "0.0%", "0.0", "pt"] in rows
    assert "<td>forget_accuracy</td><td>100.0%</td>" in evaluation()._repr_html_()
