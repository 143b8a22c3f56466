"""Requests that were recorded by file name or subject, and are served later."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lightning_unlearn import Store, UnlearnError, verify
from lightning_unlearn.cli import app
from tests.integrations.yolo.making import (
    contents,
    dataset,
    digest,
    exported,
    holders,
    photo,
    same_tensors,
    train,
    verdicts,
)
from tests.isolation.script import Script
from tests.store.building import record_fit

table = Script("sisa").recipe().function


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--store", "store", "--json"])
    assert result.exit_code == status, (result.output, result.exception)
    return json.loads(result.stdout)


def statuses():
    return [request.status for request in Store("store").requests()]


def test_one_retraining_serves_every_request_and_its_receipts_replay(project, ultralytics):
    data, copies = dataset("d"), exported("d", "a.jpg", "mirrored", "tilted")
    project.version(data, subjects={"val1.jpg": "ann"})
    train(project, "m", data)
    recorded = command("request", "--id", copies[0].name, "--ticket", "A")
    assert (recorded["outstanding"], recorded["unknown_names"]) == (["m"], [])
    command("request", "--subject", "ann")
    assert project.record(Path("d/images/train/train2.jpg")).outstanding == ["m"]
    before = contents()
    [planned] = command("serve", "--dry-run")["models"]
    assert (planned["name"], planned["status"], contents()) == ("m", "planned", before)

    served = command("serve", "--purge")
    [model] = served["models"]
    assert (model["status"], model["requests"], statuses()) == (
        "retrained",
        [1, 2, 3],
        ["done"] * 3,
    )
    _, fresh = train(None, "fresh", dataset("never", without=["val1.jpg", "train2.jpg"]))
    assert same_tensors(model["best_checkpoint"], fresh)
    assert holders(b"a_jpg.rf") == []
    assert command("serve")["requests"] == []

    receipts = [request["receipt"] for request in served["requests"]]
    assert all(verify(receipt).ok for receipt in receipts)
    checks = command("verify", receipts[0], "--replay", "--id", copies[0].name)["checks"]
    assert {check["status"] for check in checks if check["level"] == "replay"} == {"passed"}
    certificate = project.store.certificate(1, "a.json", id=copies[0].name)
    assert verify(certificate).outcome == "erased"


def test_a_recorded_name_bars_its_image_before_it_is_served(project, ultralytics):
    project.store.record(["train2.jpg"])
    with pytest.raises(UnlearnError, match=r"erased image.*train2\.jpg"):
        train(project, "m", dataset("d"))
    assert project.models() == []
    assert project.serve(purge=True).ok
    assert not Path("d/images/train/train2.jpg").exists()


def test_a_failed_retraining_leaves_everything_whole(project, ultralytics):
    def fail(trainer):
        raise RuntimeError("out of luck")

    _, weights = train(project, "m", dataset("d"))
    [version], old = project.versions(), digest(weights)
    project.store.record(["train2.jpg"])
    result = project.serve(purge=True, callbacks={"on_model_save": fail})
    assert "out of luck" in str(result)
    assert (result.ok, statuses()) == (False, ["pending"])
    assert (digest(weights), version.check()) == (old, [])
    assert [path.name for path in Path("runs").iterdir()] == ["m"]
    assert Path("d/images/train/train2.jpg").exists()
    assert verdicts(project, "train2.jpg") == {"m": "trained"}
    assert project.serve().ok
    assert verdicts(project, "train2.jpg") == {"m": "clean"}


@pytest.mark.parametrize("spelling", ["a.jpg", "copy", "hash"])
def test_the_copies_are_barred_with_the_name(spelling, project):
    data, copies = dataset("d"), exported("d", "a.jpg", "mirrored", "tilted")
    project.version(data)
    name = {"copy": copies[0].name, "hash": f"sha256:{digest(copies[0])}"}.get(spelling, spelling)
    name = f"./d/images/train/{name}" if spelling == "copy" else name
    project.store.record([name])
    assert project.serve().ok
    assert project.versions()[-1].splits["train"] == 6
    with pytest.raises(UnlearnError, match="2 erased images"):
        project.version(data)


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_copy_stays_barred_when_the_request_that_found_it_is_cancelled(cancelled, project):
    data, copies = dataset("d"), exported("d", "a.jpg", "mirrored", "tilted", "cropped")
    project.version(data)
    for copy in copies[:2]:
        project.store.record([digest(copy)])
    # Any request seeks the copies for those that wait.
    project.unlearn("train0.jpg")
    project.store.cancel(cancelled)
    assert project.serve(purge=True).ok
    assert not any(copy.exists() for copy in copies)


def test_an_ambiguous_name_waits_and_holds_up_no_other(project):
    data = dataset("d")
    photo("d/images/val/train2.jpg", seed="other")
    project.version(data)
    for name in ("train2.jpg", "train3.jpg", "typo.jpg"):
        project.store.record([name])
    first, _, typo = command("serve", "--purge", status=1)["requests"]
    assert "matches 2 different images" in first["waits_because"]
    assert (statuses(), typo["unknown"]) == (["pending", "done", "done"], 1)
    assert len(list(Path("d/images").rglob("train[23].jpg"))) == 2


def test_a_doubtful_copy_waits_for_the_users_word(project):
    data, (own, blank) = dataset("d"), exported("d", "a.jpg", "tilted", "blank")
    project.version(data)
    project.store.record([own.name])
    assert blank.name in command("serve", status=1)["requests"][0]["waits_because"]
    command("serve", "--unrelated", blank, "--purge")
    assert (own.exists(), blank.exists()) == (False, True)


def test_recipes_serve_the_other_models_once_the_images_are_settled(project):
    data, (own, blank) = dataset("d"), exported("d", "a.jpg", "tilted", "blank")
    project.version(data)
    Script("sisa").recipe("store").fit()
    for name in (7, own.name):
        project.store.record([name])
    recipe = ["--recipe", f"{__name__}:table"]
    command("serve", *recipe, status=1)
    assert statuses() == ["pending", "pending"]
    served = command("serve", *recipe, "--unrelated", blank, "--purge")
    assert [(model["status"], model["requests"]) for model in served["models"]] == [
        ("retrained", [1])
    ]
    assert (statuses(), own.exists()) == (["done", "done"], False)
    assert all(request["receipt"] for request in served["requests"])


def test_options_for_yolo_are_refused_on_another_store():
    record_fit(Store("store", create=True), "table", ["7"])
    assert "No recipe" in command("serve", status=2)["error"]
    assert "for YOLO models" in command("serve", "--device", "cpu", status=2)["error"]
    assert "for YOLO models" in command("verify", "a.json", "--replay", status=2)["error"]
    assert "Add --replay" in command("verify", "a.json", "--start", "a.pt", status=2)["error"]
