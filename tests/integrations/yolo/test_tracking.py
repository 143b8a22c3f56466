"""Real trainings of every other kind: tracked, imported, resumed and repeated."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import UnlearnError, UnlearnWarning
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from tests.integrations.yolo.making import (
    architecture,
    contents,
    dataset,
    holders,
    ndjson,
    photo,
    same_tensors,
    settings,
    train,
    verdicts,
    write,
)

pytestmark = pytest.mark.usefixtures("ultralytics")
ERASED = "train2.jpg"


@pytest.fixture(scope="module")
def base(ultralytics, tmp_path_factory):
    """Untracked weights whose dataset is not on this machine, like the published ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("base"))
        _, weights = train(None, "base", dataset("public", prefix="-public"))
        shutil.rmtree("public")
        return weights


def tracked(project, name, start=None):
    from ultralytics import YOLO

    return project.track(YOLO(start or architecture()), name=name)


def test_tracking_changes_no_weight_and_a_base_outlives_its_file(project, base):
    data, copy = dataset("d"), shutil.copy(base, "published.pt")
    _, weights = train(project, "detector", data, copy)
    assert same_tensors(weights, train(None, "plain", data, base)[1])
    Path(copy).unlink()
    result = project.unlearn(ERASED)
    _, fresh = train(None, "fresh", dataset("never", without=[ERASED]), base)
    assert same_tensors(result.models["detector"], fresh)
    assert "'published.pt'" in result.receipt.read_text()

    second = project.unlearn("train3.jpg")
    _, fresh = train(None, "fresh2", dataset("never2", without=[ERASED, "train3.jpg"]), base)
    assert same_tensors(second.models["detector"], fresh)
    assert second.models["detector"].parents[1].name == "detector-v3"


def test_classification_is_retrained_exactly_and_purged(project):
    data = dataset("d", "classify", val=4)
    pixels = Path("d/train/cat", ERASED).read_bytes()
    model, _ = train(project, "parent", data, task="classify", plots=True)
    train(project, "child", data, model, task="classify")
    result = project.unlearn([ERASED, "val3.jpg"], purge=True)
    never = dataset("never", "classify", val=4, without=[ERASED, "val3.jpg"])
    model, fresh = train(None, "fresh", never, task="classify", plots=True)
    assert same_tensors(result.models["parent"], fresh)
    assert same_tensors(
        result.models["child"], train(None, "next", never, model, task="classify")[1]
    )
    assert holders(pixels) == holders(b"train2.") == []
    scores = result.metrics["parent"]
    by_class = [scores[f"accuracy_top1/{name}"] for name in ("cat", "dog")]
    for when in ("before", "after"):
        overall = (2 * by_class[0][when] + by_class[1][when]) / 3
        assert scores["accuracy_top1"][when] == pytest.approx(overall, abs=1e-4)


@pytest.mark.parametrize("task", ["segment", "pose", "obb", "semantic", "depth"])
def test_the_other_tasks_are_retrained_exactly(task, project):
    erased = [ERASED, "val0.jpg"]
    train(project, "model", dataset("d", task), task=task)
    result = project.unlearn(erased)
    _, fresh = train(None, "fresh", dataset("never", task, without=erased), task=task)
    assert same_tensors(result.models["model"], fresh)
    assert None not in [score["before"] for score in result.metrics["model"].values()]


def test_only_the_images_really_used_are_recorded(project):
    data = dataset("d")
    write("d/labels/train/train0.txt", "9 0.5 0.5 0.5 0.5")
    write("d/images/val/broken.jpg", "\xff")
    photo("d/images/test/held.jpg")
    write(data, data.read_text() + "test: images/test")
    with pytest.warns(UnlearnWarning, match=r"broken\.jpg"):
        train(project, "m", data, fraction=0.5)
    found = [verdicts(project, name)["m"] for name in ("train0.jpg", ERASED, "train3.jpg")]
    assert found == ["clean", "trained", "clean"]
    assert verdicts(project, "typo.jpg") == {"m": "unknown"}
    result = project.unlearn(ERASED)
    assert any("fraction=" in note for note in result.notes)
    assert verdicts(project, "train1.jpg") == {"m": "trained"}


def test_download_is_never_run(project):
    dataset("d")
    config = "train: images/train\nval: absent\nnc: 2\ndownload: open('ran', 'w')"
    with pytest.raises(UnlearnError, match="never run"):
        train(project, "m", write("d/data.yaml", config))
    assert not Path("ran").exists()


def test_a_resumed_run_keeps_its_parent(project):
    def stop(trainer):
        raise KeyboardInterrupt

    _, parent = train(project, "parent", dataset("d"))
    other = dataset("other", prefix="-other")
    child = tracked(project, "child", parent)
    child.add_callback("on_model_save", stop)
    with pytest.raises(KeyboardInterrupt):
        child.train(data=str(other), **settings("child", epochs=2))
    assert verdicts(project, ERASED)["child@1"] == "inherited"
    tracked(project, None, "runs/child/weights/last.pt").train(resume=True)
    assert verdicts(project, ERASED) == {"parent": "trained", "child": "inherited"}
    with pytest.warns(UnlearnWarning, match="on_model_save"):
        result = project.unlearn(ERASED)
    _, fresh = train(None, "fresh", other, result.models["parent"], epochs=2)
    assert same_tensors(result.models["child"], fresh)


def test_a_child_whose_parent_cannot_be_rebuilt_is_refused_by_name(project):
    model, _ = train(project, "parent", dataset("d"))
    other = dataset("other", prefix="-other")
    parent = model.model.state_dict()
    child = tracked(project, "child")
    child.add_callback("on_train_start", lambda trainer: trainer.model.load_state_dict(parent))
    child.train(data=str(other), **settings("child"))
    train(project, "tuned", other, model)
    assert set(verdicts(project, ERASED).values()) == {"trained", "inherited"}
    project.store.retire("parent")
    before = contents()
    with pytest.raises(UnlearnError) as refusal:
        project.unlearn(ERASED, purge=True)
    refusal.match("'child' cannot be retrained.*your own code gave it tensors of 'parent'")
    refusal.match("'tuned' cannot be retrained: its tainted parent 'parent@1'.*retired")
    assert contents() == before


def test_training_twice_under_one_name_rebuilds_both_steps(project):
    model = tracked(project, "m")
    model.train(data=str(dataset("d")), **settings("first", time=1e-9))
    model.train(data=str(dataset("other", prefix="-other")), **settings("second"))
    result = project.unlearn(ERASED)
    assert list(result.models) == ["m@1", "m"]
    assert verdicts(project, ERASED) == {"m@1": "clean", "m": "clean"}
    assert any("time=" in note for note in result.notes)


def test_a_custom_trainer_and_callbacks_must_be_given_again(project):
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Halved(DetectionTrainer):
        def preprocess_batch(self, batch):
            return super().preprocess_batch(batch | {"img": batch["img"] // 2})

    def slower(trainer):
        trainer.args.box = 1.0

    def fit(model, data, name):
        model.add_callback("on_pretrain_routine_end", slower)
        model.train(data=str(data), trainer=Halved, **settings(name))
        return model.trainer

    trainer = fit(tracked(project, "m"), dataset("d"), "m")
    # Training on several devices sends the callbacks to other processes.
    assert pickle.loads(pickle.dumps(trainer.callbacks["on_train_end"][0])).__self__.model.name
    with pytest.raises(UnlearnError, match="Halved, was not given as trainer="):
        project.unlearn(ERASED)
    result = project.unlearn(ERASED, trainer=Halved, callbacks={"on_pretrain_routine_end": slower})
    from ultralytics import YOLO

    fresh = fit(YOLO(architecture()), dataset("never", without=[ERASED]), "fresh")
    assert same_tensors(result.models["m"], fresh.best)


def test_an_image_that_only_ultralytics_copy_still_has_is_recorded(project):
    from ultralytics.data.split import split_classify_dataset

    for number in range(10):
        photo(f"d/{('ant', 'bee')[number % 2]}/{number}.jpg")
    split_classify_dataset(Path("d").resolve())
    pixels = Path("d/bee/3.jpg").read_bytes()
    Path("d/bee/3.jpg").unlink()
    train(project, "m", "d", task="classify", batch=8)
    assert verdicts(project, "3.jpg")["m"] in ("trained", "validated")
    project.unlearn(["3.jpg", "4.jpg"], purge=True)
    assert holders(pixels) == holders(b"4.jpg") == []


def test_ndjson_is_traced_by_its_own_names(project, datasets_folder):
    train(project, "m", ndjson("d"))
    assert verdicts(project, "shot4.jpg") == {"m": "trained"}
    assert verdicts(project, "shot12.jpg") == {"m": "validated"}


def test_an_archive_is_tracked_and_listed_but_never_deleted(project, datasets_folder):
    dataset("d")
    archive = Path(shutil.make_archive("d", "zip", ".", "d")).resolve()
    shutil.rmtree("d")
    train(project, "m", archive)
    assert project.unlearn(ERASED, purge=True).leftovers == [archive]
    assert not list(datasets_folder.rglob(ERASED))


def test_a_series_of_datasets_gives_a_model_each(project, base):
    data = [str(dataset("d")), str(dataset("other", prefix="-other"))]
    tracked(project, "m", base).train(data=data, **settings("series"))
    assert verdicts(project, ERASED) == {"m/d": "trained", "m/other": "clean"}


def test_imported_runs_are_inferred_and_retrained(project):
    data, other = dataset("d"), dataset("other", prefix="-other")
    _, parent = train(None, "old", data, optimizer="auto")
    train(project, "child", other, parent)
    project.version(data)
    assert verdicts(project, ERASED) == {"child": "unknown"}
    with pytest.raises(UnlearnError, match=r"'best\.pt', were trained on a dataset that holds"):
        project.unlearn(ERASED, retrain_unknown=True)

    imported = project.import_run("runs/old")
    assert project.import_run(parent) == imported
    assert (imported.name, imported.version) == ("old", "v2")
    assert verdicts(project, ERASED) == {"child": "inherited", "old": "trained"}
    assert verdicts(project, "train-other0.jpg") == {"child": "trained", "old": "unknown"}
    assert all("inferred" in exposure.reason for exposure in project.trace(ERASED))

    result = project.unlearn(ERASED, purge=True)
    _, fresh = train(None, "fresh", dataset("never", without=[ERASED]), optimizer="auto")
    assert same_tensors(result.models["old"], fresh)
    assert verdicts(project, ERASED) == {"child": "clean", "old": "clean"}
    assert not parent.exists()


def test_an_imported_run_needs_its_dataset_and_its_start(project, base):
    data = dataset("d")
    with pytest.raises(UnlearnError, match="is not a run"):
        project.import_run("d")
    with pytest.raises(UnlearnError, match="not there now"):
        project.import_run(base)
    _, weights = train(None, "old", data, shutil.copy(base, "start.pt"))
    Path("start.pt").unlink()
    project.import_run(weights.parents[1])
    with pytest.raises(UnlearnError, match=r"'start\.pt' were gone"):
        project.unlearn(ERASED)
    project.store.retire("old")
    project.import_run(weights.parents[1], start=base)
    _, fresh = train(None, "fresh", dataset("never", without=[ERASED]), base)
    assert same_tensors(project.unlearn(ERASED).models["old"], fresh)


def test_a_checkpoint_is_read_as_torch_reads_it_but_runs_no_code(base):
    import torch

    class Touch:
        def __reduce__(self):
            return open, ("ran", "w")

    content = torch.load(base, weights_only=False)
    torch.save(content | {"extra": Touch()}, "hostile.pt")
    checkpoint = read_checkpoint(Path("hostile.pt"))
    assert not Path("ran").exists()
    state = {k: t for k, t in content["model"].state_dict().items() if t.is_floating_point()}
    assert checkpoint.tensors.keys() == state.keys()
    assert all(np.array_equal(checkpoint.tensors[name], state[name].numpy()) for name in state)
    assert checkpoint.arguments == content["train_args"]
    Path("short.pt").write_bytes(base.read_bytes()[:999])
    with pytest.raises(UnlearnError, match="not a readable Ultralytics checkpoint"):
        read_checkpoint(Path("short.pt"))
