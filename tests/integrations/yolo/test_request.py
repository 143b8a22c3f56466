"""One whole job, with real trainings: a family of detectors, a request and a purge."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_unlearn import UnlearnError, verify
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.making import (
    architecture,
    contents,
    dataset,
    holders,
    same_tensors,
    train,
    verdicts,
)

ERASED = ["train2.jpg", "val1.jpg"]
PARENT = {"epochs": 2, "save_period": 1, "optimizer": "auto", "plots": True, "cache": "disk"}
CHILDREN = ["tuned", "loaded", "pretrained", "student"]


def train_family(project, data, other):
    """Each way in which Ultralytics lets one model learn from another."""
    from ultralytics import YOLO

    model, parent = train(project, "detector", data, **PARENT)
    last = str(parent.with_name("last.pt"))
    return model, {
        "detector": parent,
        "tuned": train(project, "tuned", other, parent)[1],
        "loaded": train(project, "loaded", other, YOLO(architecture()).load(parent))[1],
        "pretrained": train(project, "pretrained", other, pretrained=last)[1],
        "student": train(project, "student", other, distill_model=str(parent))[1],
    }


@pytest.fixture(scope="module")
def job(ultralytics, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        job = SimpleNamespace(root=tmp_path_factory.mktemp("job"))
        patch.chdir(job.root)
        project = job.project = YOLOProject("store")
        job.data, job.other = dataset("pets"), dataset("zoo", prefix="-zoo")
        shutil.copy("pets/images/train/train2.jpg", "pets/images/val/copy.JPG")
        job.pixels = [Path("pets/images", n[:-5], n).read_bytes() for n in ERASED]
        model, job.old = train_family(project, job.data, job.other)
        job.export = Path(model.export(format="torchscript"))
        job.validation = model.val(project=str(job.root / "runs"), name="look").save_dir
        _, job.unrelated = train(
            project, "unrelated", job.other, job.old["detector"], pretrained=False
        )
        Path("runs/detector/weights/best_notes.txt").write_text("mine")

        job.verdicts = {name: verdicts(project, name) for name in ERASED}
        job.before = contents()
        job.plan = project.unlearn(ERASED, dry_run=True, purge=True)
        job.after_plan = contents()

        def interrupt_child(trainer):
            if "detector" not in trainer.save_dir.name:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            project.unlearn(ERASED, callbacks={"on_train_start": interrupt_child})
        job.first_status, started = project.store.requests()[0].status, []
        note = {"on_train_start": lambda trainer: started.append(trainer.save_dir.name)}
        job.result = YOLOProject("store").unlearn(ERASED, callbacks=note)
        job.started, job.after = started, contents()
        shutil.copy(job.old["detector"], job.root.parent / "tainted.pt")
        job.purge = project.unlearn(ERASED, purge=True)
        job.after_purge = contents()
        return job


def test_trace_finds_every_kind_of_parent_and_no_false_one(job):
    inherited = dict.fromkeys(CHILDREN, "inherited") | {"unrelated": "clean"}
    assert job.verdicts["train2.jpg"] == inherited | {"detector": "trained"}
    assert job.verdicts["val1.jpg"] == inherited | {"detector": "validated"}


def test_a_dry_run_lists_the_work_and_changes_nothing(job):
    assert job.plan.status == "planned"
    assert list(job.plan.models) == ["detector", *CHILDREN]
    assert job.after_plan == job.before
    assert set(job.plan.leftovers) == set(job.result.leftovers)


def test_every_model_equals_one_that_never_had_the_images(job):
    _, fresh = train_family(None, dataset("pets", without=ERASED), dataset("zoo", prefix="-zoo"))
    assert list(job.result.models) == list(fresh)
    for name, weights in fresh.items():
        assert same_tensors(job.result.models[name], weights), name
    assert not same_tensors(job.root.parent / "tainted.pt", fresh["detector"])


def test_an_interrupted_request_goes_on_where_it_stopped(job):
    assert job.first_status == "pending"
    assert job.started == [f"{name}-v2" for name in CHILDREN]
    assert job.result.status == job.project.store.requests()[0].status == "done"
    assert len(job.project.store.requests()) == 1


def test_without_purge_no_file_of_the_user_changes(job):
    own = {path: h for path, h in job.before.items() if "store" not in path.parts}
    assert own.items() <= job.after.items()


def test_the_unrelated_model_is_left_alone(job):
    assert job.after_purge[job.unrelated] == job.before[job.unrelated]
    assert "unrelated" not in job.result.models
    assert job.result.outstanding == []


def test_the_result_reports_the_version_scores_and_exports(job):
    result = job.result
    assert (result.guarantee, result.version.splits) == ("exact", {"train": 5, "val": 2})
    assert result.version.check() == []
    scores = result.metrics["detector"]
    assert {"mAP50", "mAP50-95"} < scores.keys()
    assert any(name.startswith("mAP50/") for name in scores)
    assert all(isinstance(value, float) for score in scores.values() for value in score.values())
    assert result.exports == {"detector": [result.models["detector"].with_suffix(".torchscript")]}
    assert str(result.models["tuned"]) in str(result)


def test_receipts_verify_and_name_no_image(job):
    for receipt in job.project.store.requests()[0].receipts:
        assert verify(receipt).ok, verify(receipt)
        assert "train2" not in receipt.read_text()
        assert str(job.root) not in receipt.read_text()
    models = json.loads(job.result.receipt.read_text())["models"]
    assert [model["name"] for model in models] == ["detector", *CHILDREN]


def test_leftovers_cover_every_place_where_an_image_lingers(job):
    listed = {os.path.relpath(path, job.root) for path in job.result.leftovers}
    assert {
        "pets/images/train/train2.jpg",
        "pets/images/train/train2.npy",
        "pets/images/val/copy.JPG",
        "pets/labels/train/train2.txt",
        "pets/labels/train.cache",
        "pets/labels/val.cache",
        "runs/detector/train_batch0.jpg",
        "runs/detector/val_batch0_pred.jpg",
        "runs/detector/weights/best.pt",
        "runs/detector/weights/epoch0.pt",
        "runs/detector/weights/best.torchscript",
        "runs/look/val_batch0_labels.jpg",
        "runs/student/weights/last.pt",
    } <= listed


def test_a_purge_deletes_what_it_listed_and_nothing_else(job):
    assert job.after.keys() - job.after_purge.keys() == set(job.result.leftovers)
    assert set(job.purge.purged) == set(job.result.leftovers)
    assert job.purge.leftovers == []
    assert (job.root / "runs/detector/weights/best_notes.txt").exists()
    assert job.purge.models == job.result.models


def test_after_a_purge_no_file_holds_the_bytes_or_the_names(job):
    for needle in [*job.pixels, b"train2.", b"val1.", b"copy.JPG"]:
        assert holders(needle, job.root) == []
    assert holders(b"train3.", job.root)


def test_history_stays_checkable_after_a_purge(job):
    first = job.project.versions()[0]
    assert first.check() == []
    assert [image.name for image in first.compare(job.result.version).removed] == [None] * 3
    assert [(m.name, m.state) for m in job.project.models(first)] == [("detector@1", "replaced")]
    assert [model.name for model in job.project.models(job.result.version)] == ["detector"]
    assert set(verdicts(job.project, "train2.jpg").values()) == {"clean"}
    assert job.project.unlearn(ERASED, purge=True).status == "nothing_to_do"


def test_an_erased_image_is_refused_in_later_training(job):
    data = dataset("again")
    with pytest.raises(UnlearnError, match=r"2 erased images.*train2\.jpg"):
        train(job.project, "late", data)
    with pytest.raises(UnlearnError, match="erased image"):
        train(job.project, "late", job.project.versions()[0].data_yaml)
    assert not Path("runs").exists()
    assert not holders(job.pixels[0], job.root)


@pytest.mark.parametrize("way", ["file", "load", "pretrained", "distill_model"])
def test_tainted_weights_are_refused_under_any_name(job, way):
    from ultralytics import YOLO

    tainted = str(job.root.parent / "tainted.pt")
    start = {"file": tainted, "load": YOLO(architecture()).load(tainted)}.get(way)
    changes = {} if start else {way: tainted}
    with pytest.raises(UnlearnError, match=r"'detector@1'.*Use its successor"):
        train(job.project, "late", job.other, start, **changes)
    assert "late" not in [model.name for model in job.project.models()]
