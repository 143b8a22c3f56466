"""What reaches a training besides its images and arguments: caches, memory and versions."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import UnlearnError, UnlearnWarning
from tests.integrations.yolo.making import dataset, same_tensors, train

pytestmark = pytest.mark.usefixtures("ultralytics")
ERASED = "train2.jpg"
AUTOBATCH = "ultralytics.engine.trainer.check_train_batch_size"


@pytest.mark.parametrize("task", ["detect", "classify"])
def test_a_cache_of_the_picture_under_another_name_is_refused_and_purged(task, project):
    import cv2

    data = dataset("d", task, val=4)
    [erased], [kept], [other] = (Path("d").resolve().rglob(f"train{n}.jpg") for n in (2, 3, 4))
    stale, sound = kept.with_suffix(".npy"), other.with_suffix(".npy")
    np.save(stale, cv2.imread(str(erased)))
    np.save(sound, cv2.imread(str(other)))
    with pytest.raises(UnlearnError, match=r"read '[^,]*train3\.npy', which"):
        train(project, "m", data, task=task, cache=task == "classify" and "disk")
    assert project.models() == []
    assert stale in project.unlearn(ERASED).leftovers
    result = project.unlearn(ERASED, purge=True)
    assert (stale.exists(), sound.exists(), kept.exists()) == (False, True, True)
    assert any("train3.npy" in note for note in result.notes)


def test_an_imported_run_keeps_the_batch_size_that_autobatch_chose(project, monkeypatch):
    monkeypatch.setattr(AUTOBATCH, lambda *_, **__: 3)
    train(None, "old", dataset("d"), batch=-1)
    assert project.import_run("runs/old").arguments["batch"] == 3
    monkeypatch.setattr(AUTOBATCH, lambda *_, **__: 2)
    result = project.unlearn(ERASED)
    _, fresh = train(None, "fresh", dataset("never", without=[ERASED]), batch=3)
    assert same_tensors(result.models["old"], fresh)


def test_a_logger_that_may_keep_copies_is_named(project, monkeypatch):
    def upload(trainer):
        pass

    def add_loggers(instance):
        instance.callbacks["on_train_end"].append(upload)

    # The real one takes seconds to import.
    upload.__module__ = "ultralytics.utils.callbacks.mlflow"
    monkeypatch.setattr("ultralytics.utils.callbacks.add_integration_callbacks", add_loggers)
    train(project, "m", dataset("d"))
    assert any("logged to MLflow" in note for note in project.unlearn(ERASED, dry_run=True).notes)


def test_a_changed_environment_is_told_and_excuses_a_replay(project, ultralytics, monkeypatch):
    _, base = train(None, "base", dataset("public", prefix="-public"))
    shutil.rmtree("public")
    with monkeypatch.context() as patch:
        patch.setattr(ultralytics, "__version__", "8.0.1")
        train(project, "m", dataset("d"), base)
    with pytest.warns(UnlearnWarning, match=r"ultralytics is '.*' but was '8\.0\.1'"):
        result = project.unlearn(ERASED)
    assert "but was '8.0.1'" in result.receipt.read_text()
    checked = project.verify(result, start=base)
    assert [checked[name].status for name in ("start", "replay")] == ["passed", "passed"]

    def other_bits(trainer):
        trainer.args.box *= 2

    monkeypatch.setattr(ultralytics, "__version__", "9.0.0")
    checked = project.verify(result, callbacks={"on_train_start": other_bits})
    assert [checked[name].status for name in ("start", "replay")] == ["not run", "inconclusive"]
    assert "'9.0.0'" in checked["replay"].detail
