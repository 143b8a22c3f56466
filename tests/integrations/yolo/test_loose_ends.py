"""Situations in which a careless answer would be "clean", or a purge would take the wrong file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_unlearn import UnlearnError, UnlearnWarning
from lightning_unlearn.integrations.yolo._datasets import images
from tests.integrations.yolo.making import (
    architecture,
    dataset,
    digest,
    holders,
    photo,
    same_tensors,
    settings,
    train,
    verdicts,
    write,
)

ERASED = "train2.jpg"
PATH = Path("d/images/train", ERASED)


def test_a_model_without_subjects_is_never_clean_of_a_subject(project, ultralytics):
    other = dataset("other", prefix="-other")
    train(project, "m", other)
    project.version(dataset("d"), subjects={ERASED: "ann"})
    assert verdicts(project, subjects="ann") == {"m": "unknown"}
    result = project.unlearn(subjects="ann", retrain_unknown=True)
    assert (result.models, result.outstanding) == ({}, ["m"])
    assert project.store.requests()[0].status == "open"
    project.version(other, subjects={})
    assert verdicts(project, subjects="ann") == {"m": "clean"}
    assert project.store.requests()[0].status == "done"


def test_a_subject_that_is_learnt_later_reaches_the_model(project, ultralytics):
    other = dataset("other", prefix="-other")
    shutil.copy(photo(PATH), "other/images/train")
    train(project, "m", other)
    project.version(dataset("d"), subjects={ERASED: "ann"})
    with pytest.warns(UnlearnWarning, match="without subjects="):
        assert "without subjects=" in project.unlearn(subjects="ann").receipt.read_text()
    project.version(other, subjects={"train-other1.jpg": "ann"}, drop_erased=True)
    assert project.unlearn(subjects="ann").version.splits["train"] == 5
    assert verdicts(project, subjects="ann") == {"m": "clean"}


def test_runs_in_folders_of_one_name_stay_two_models(project, ultralytics):
    data = str(dataset("d"))
    for seed, folder in enumerate(("a", "b")):
        where = settings("train", project=os.path.abspath(folder), seed=seed)
        project.track(ultralytics.YOLO(architecture())).train(data=data, **where)
    assert list(project.unlearn(ERASED, dry_run=True).models) == ["train", "b/train"]


def test_a_reused_run_folder_gives_up_only_the_older_files(project, ultralytics):
    train(project, "m", dataset("d"), plots=True)
    export = write("runs/m/weights/best.onnx", "made by an untracked model").resolve()
    _, weights = train(project, "m", dataset("other", prefix="-other"), exist_ok=True)
    kept = [weights, write("runs/m/weights/last.onnx", "of the later run")]
    result = project.unlearn(ERASED, purge=True)
    assert not list(Path("runs").rglob("*_batch*.jpg"))
    assert all(path.exists() for path in kept)
    assert (result.leftovers, result.outstanding) == ([export], ["m@1"])
    assert "retire('m@1')" in str(result)


def test_copies_of_weights_that_a_tracked_model_meets_are_purged(project, ultralytics):
    model, weights = train(project, "m", dataset("d"))
    write("runs/m/weights/best.onnx", "made by an untracked model")
    for folder in ("saved", "deployed"):
        Path(folder).mkdir()
    model.save("saved/model.pt")
    project.track(ultralytics.YOLO(shutil.copy(weights, "deployed/model.pt")))
    ultralytics.utils.torch_utils.strip_optimizer(weights, updates={"note": "saved again"})
    result = project.unlearn(ERASED, purge=True)
    assert {"saved", "deployed", "weights"} <= {path.parent.name for path in result.purged}
    assert weights in result.purged
    assert any("not made again" in note for note in result.notes)
    later = write("runs/m/weights/best.onnx", "an export of the new weights")
    shutil.rmtree(result.models["m"].parents[1])
    assert project.unlearn(ERASED, purge=True).purged == []
    assert later.exists()


def test_weights_given_as_an_argument_are_a_parent(project, ultralytics):
    _, parent = train(project, "parent", dataset("d"))
    other = dataset("other", prefix="-other")
    train(project, "child", other, model=str(parent))
    result = project.unlearn(ERASED)
    _, fresh = train(None, "fresh", other, model=str(result.models["parent"]))
    assert same_tensors(result.models["child"], fresh)


def test_an_untracked_start_is_named_and_its_dataset_is_sought(project, ultralytics, monkeypatch):
    dataset("old/d")
    with monkeypatch.context() as patch:
        patch.chdir("old")
        _, base = train(None, "base", "d/data.yaml")
    other = dataset("other", prefix="-other")
    project.version("old/d")
    train(project, "near", other, base)
    shutil.rmtree("old/d")
    train(project, "far", other, base)
    near, far = project.trace(ERASED)
    assert (near.verdict, far.verdict) == ("unknown", "clean")
    assert "untracked 'best.pt'" in far.reason


def test_a_pixel_cache_of_a_replaced_image_is_refused_and_purged(project, ultralytics):
    import cv2

    data, blurred = dataset("d"), photo("blurred.jpg")
    project.version(data)
    original, cache = digest(PATH), PATH.with_suffix(".npy")
    np.save(cache, cv2.imread(str(PATH)))
    blurred.replace(PATH)
    with pytest.raises(UnlearnError, match=r"train2\.npy.*other pictures"):
        train(project, "m", data)
    project.unlearn(original, purge=True)
    assert (PATH.exists(), cache.exists()) == (True, False)


@pytest.mark.parametrize("packed", [False, True])
def test_download_is_not_run_for_any_missing_split(packed, project, ultralytics, datasets_folder):
    data = dataset("d")
    write(data, data.read_text() + "test: absent\ndownload: open('ran', 'w')")
    source = shutil.make_archive("d", "zip", ".", "d") if packed else data
    with pytest.raises(UnlearnError, match="never run"):
        train(project, "m", source, split="test")
    with pytest.raises(UnlearnError, match="never run"):
        project.track(ultralytics.YOLO(architecture())).val(data=str(source), split="test")
    assert not Path("ran").exists()


def test_every_image_format_of_ultralytics_is_known(ultralytics):
    assert ultralytics.data.utils.IMG_FORMATS == images.SUFFIXES


def test_an_edit_that_keeps_size_and_time_makes_a_version(project):
    data, label = dataset("d"), Path("d/labels/train/train2.txt")
    first, before = project.version(data), label.stat()
    write(label, label.read_text().replace("0.5", "0.4"))
    os.utime(label, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [image.name for image in first.compare(project.version(data)).relabelled] == [ERASED]


@pytest.mark.parametrize("query", [ERASED, f"train/{ERASED}", PATH])
def test_a_repeated_request_spares_a_later_namesake(query, project):
    data = dataset("d")
    project.version(data)
    project.unlearn(query, purge=True)
    assert project.unlearn(query, purge=True).status == "nothing_to_do"
    photo(PATH, seed="someone else")
    project.version(data)
    with pytest.raises(UnlearnError, match=r"(?s)2 different images.*purged"):
        project.unlearn(query, purge=True)
    assert project.unlearn(digest(PATH), purge=True).status == "done"


def test_a_purge_leaves_the_same_line_in_another_datasets_list(project, monkeypatch):
    lines = "images/train/train1.jpg\nimages/train/train2.jpg\n"
    for folder in ("d", "other"):
        dataset(folder)
        photo(Path(folder, "images/train", ERASED), seed=folder)
        write(f"{folder}/train.txt", lines)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            project.version(write("data.yaml", "train: train.txt\nval: images/val\nnc: 2"))
    project.unlearn(PATH, purge=True)
    assert Path("d/train.txt").read_text() == "images/train/train1.jpg\n"
    assert Path("other/train.txt").read_text() == lines


def test_a_purge_reaches_a_half_built_version_and_names_a_copy_that_it_leaves(project):
    version = project.version(dataset("d"))
    pixels, copy = PATH.read_bytes(), shutil.copy(PATH, "attachment.jpg")
    project.unlearn(copy)
    shutil.copytree(version.folder, version.folder.with_suffix(".tmp"))
    assert "attachment.jpg" in project.unlearn(copy, purge=True).notes[0]
    assert holders(pixels) == [Path(copy).resolve()]


def test_a_cut_of_an_old_version_does_not_hide_the_newest(project):
    first = project.version(dataset("d"))
    project.version(dataset("d", train=9))
    first.without([digest(PATH)])
    assert project.unlearn("train8.jpg").version.splits["train"] == 8


def test_a_moved_source_is_purged_once_it_is_shown(project):
    project.version(dataset("d"))
    pixels = PATH.read_bytes()
    shutil.move("d", "elsewhere")
    project.unlearn(ERASED, purge=True)
    project.version("elsewhere", drop_erased=True)
    project.unlearn(ERASED, purge=True)
    assert holders(pixels) == []
    assert not Path("elsewhere/labels/train/train2.txt").exists()
