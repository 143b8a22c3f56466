"""Withdrawable images in a last phase: the requests, their replay and their report."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_unlearn import UnlearnError, UnlearnWarning, verify
from lightning_unlearn.integrations.yolo import YOLOProject
from lightning_unlearn.report import write_report
from tests.integrations.yolo.making import (
    architecture,
    contents,
    dataset,
    same_tensors,
    settings,
    verdicts,
)

OWNERS = {"train1.jpg": "ann", "val1.jpg": "ann", "train4.jpg": "bob"}
ANNS = ["train1.jpg", "val1.jpg"]
FIRST = "m-first-phase"


def script(project, data, name="m", without=()):
    from ultralytics import YOLO

    owners = {image: owner for image, owner in OWNERS.items() if image not in without}
    model = project.track(YOLO(architecture()), name="m", subjects=owners, withdrawable=True)
    model.train(data=str(data), **settings(name, epochs=2, plots=True))
    return model


def by_hand(without):
    """The two phases as the manual describes them, with nothing of this library."""
    from ultralytics import YOLO

    model = YOLO(architecture())
    early = dataset("early", without=[*without, *OWNERS])
    model.train(data=str(early), **settings("early", epochs=2, lrf=1 / 3))
    gentle = {"optimizer": "AdamW", "lr0": 0.01 / 6 / 3, "momentum": 0.9, "warmup_epochs": 1}
    model.train(data=str(dataset("whole", without=without)), **settings("whole", **gentle))
    return model.trainer.best


@pytest.fixture(scope="module")
def job(ultralytics, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        job = SimpleNamespace(root=tmp_path_factory.mktemp("phases"), started=[])
        patch.chdir(job.root)
        project = job.project = YOLOProject("store")
        script(project, dataset("d"))
        job.verdicts = verdicts(project, ANNS[0])
        job.plan = project.unlearn(subjects="ann", dry_run=True)
        note = {"on_train_start": lambda trainer: job.started.append(trainer.save_dir.name)}
        job.cheap = project.unlearn(subjects="ann", callbacks=note)
        job.cheap_weights = shutil.copy(job.cheap.models["m"], job.root / "cheap.pt")
        job.cheap_store = shutil.copytree("store", job.root / "copy")
        with pytest.warns(UnlearnWarning, match="on_train_start"):
            job.full = project.unlearn("train2.jpg", purge=True)
        return job


def test_a_withdrawable_image_costs_the_last_phase_alone(job):
    assert job.verdicts == {FIRST: "clean", "m": "trained"}
    assert list(job.plan.models) == list(job.cheap.models) == ["m"]
    assert job.started == ["m-v3"]
    assert (job.cheap.samples_retrained, job.cheap.samples_full) == (5, 5 + 2 * 4)
    assert (job.cheap.version.splits, job.cheap.outstanding) == ({"train": 5, "val": 2}, [])


def test_the_result_equals_the_script_and_plain_ultralytics_without_the_images(job):
    twin = script(YOLOProject("twin"), dataset("never", without=ANNS), without=ANNS)
    assert same_tensors(job.cheap_weights, twin.trainer.best)
    assert same_tensors(job.cheap_weights, by_hand(ANNS))


def test_any_other_image_costs_both_phases(job):
    assert list(job.full.models) == [FIRST, "m"]
    assert any("both phases" in note for note in job.full.notes)
    assert same_tensors(job.full.models["m"], by_hand([*ANNS, "train2.jpg"]))
    assert job.full.version.splits == {"train": 4, "val": 2}
    assert [v.first_phase for v in job.project.versions()].count(True) == 2


def test_the_receipt_replays_and_nothing_is_written(job):
    from ultralytics import YOLO

    job.project.track(YOLO(job.full.models["m"])).save("later.pt")
    before = contents(job.root)
    checked = job.project.verify(job.full, require=["inputs", "start", "replay"])
    assert checked.ok, checked
    assert checked.catch_probability == 1
    assert contents(job.root) == before
    assert "YOLOProject.verify" in verify(job.full)["replay"].detail
    assert "request 2" in job.project.verify(job.cheap)["replay"].detail


def test_the_report_has_the_validation_before_and_after(job):
    scores = json.loads(job.cheap.receipt.read_text())["models"][0]["metrics"]
    page = write_report("report.html", result=job.cheap).read_text()
    table = page[page.index("Validation of m") :].partition("</table>")[0]
    assert table.count('<th scope="row">') == len(scores) > 2
    for name, score in scores.items():
        cells = "".join(
            f'<td class="number">{score[when]:.3f}</td>' for when in ("before", "after")
        )
        assert f"{name}</th>{cells}" in table


def test_a_replay_catches_weights_that_the_training_did_not_give(job):
    def nudge(trainer):
        trainer.args.box *= 2

    project = YOLOProject(job.cheap_store)
    receipt = project.store.requests()[0].receipts[0]
    checked = project.verify(receipt, callbacks={"on_train_start": nudge})
    assert checked["replay"].status == "failed", checked
    for label in job.cheap_store.glob("yolo/parts/*/labels/train0.txt"):
        label.write_text("")
    assert "missing or was changed" in project.verify(receipt, stages=1)["replay"].detail


@pytest.mark.parametrize(
    ("tracking", "training", "words"),
    [
        ({"withdrawable": True}, {}, "there is no subjects="),
        ({"withdrawable": [3]}, {}, "withdrawable= holds 3"),
        ({"last_phase": {"epochs": 2}}, {}, "needs withdrawable="),
        ({"withdrawable": ANNS, "last_phase": 2}, {}, "no mapping"),
        ({"withdrawable": ANNS, "last_phase": {"data": "x"}}, {}, "cannot change 'data'"),
        ({"withdrawable": ANNS, "last_phase": {"epoks": 2}}, {}, "epoks"),
        ({"withdrawable": ANNS}, {"resume": True}, "resume="),
        ({"withdrawable": ANNS}, {"data": ["a", "b"]}, "needs one dataset"),
        ({"withdrawable": lambda path: "val" in path.name}, {}, "'val' split is withdrawable"),
    ],
)
def test_bad_input_is_refused_before_training(tracking, training, words, project, ultralytics):
    arguments = settings("m", data=str(dataset("d"))) | training
    with pytest.raises(UnlearnError, match=words):
        project.track(ultralytics.YOLO(architecture()), **tracking).train(**arguments)
    assert not Path("runs").exists()
    assert project.models() == []
