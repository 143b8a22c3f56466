"""A version serves Ultralytics the images of its source, in their order and with their labels."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.yolo import YOLOProject
from lightning_unlearn.integrations.yolo._datasets import copier, layout
from tests.integrations.yolo.making import contents, dataset, digest, label, ndjson, photo, write

NAMES = "names: [cat, dog]\n"


def served(data, task="detect"):
    """What stock Ultralytics reads: the classes, and each split's images with their targets."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data import ClassificationDataset, build_yolo_dataset, utils

    settings = get_cfg(overrides={"task": task, "imgsz": 32})
    data = utils.convert_ndjson_to_yolo_if_needed(str(data))
    config = (utils.check_cls_dataset if task == "classify" else utils.check_det_dataset)(data)
    found = {key: config.get(key) for key in ("kpt_shape", "flip_idx", "channels")}
    for split in filter(config.get, ("train", "val", "test")):
        if task == "classify":
            samples = ClassificationDataset(config[split], settings, names=config["names"]).samples
            found[split] = [(digest(path), number) for path, number, *_ in samples]
            continue
        images = build_yolo_dataset(settings, config[split], 4, config, mode="val")
        found[split] = []
        for place, path in enumerate(images.im_files):
            item = images.get_image_and_label(place)
            shapes = item["instances"]
            targets = (shapes.bboxes, shapes.segments, shapes.keypoints, item["cls"])
            targets += (item.get("semantic_mask"), item.get("depth"))
            found[split].append((digest(path), [np.asarray(t).tolist() for t in targets]))
    return found | {"names": config["names"]}


def labelled(*paths):
    for path in paths:
        photo(path, seed=path)
        head, found, tail = path.rpartition("/images/")
        write(Path(f"{head}/labels/{tail}" if found else path).with_suffix(".txt"), label(path))


def nested_folders():
    labelled("d/images/t/b.jpg", "d/images/t/c/a.PNG", "d/images/t/c.JPG", "d/images/t/c0.bmp")
    labelled("d/images/t/.hidden.jpg", "d/images/v/é 犬.jpeg")
    photo("d/images/t/background.jpg")
    return write("d/data.yaml", f"train: images/t\nvalidation: images/v\n{NAMES}")


def text_lists():
    labelled("d/images/z.jpg", "d/images/a b.jpg", "d/more/images/a b.jpg", "d/images/v.jpg")
    lines = ["./images/z.jpg", os.path.abspath("d/images/a b.jpg"), "./more/images/a b.jpg"]
    write("d/train.txt", "\ufeff" + "\r\n".join([*lines, "", "./images/z.jpg"]) + "\r\n")
    write("d/val.txt", "d/images/v.jpg")
    return write("d/data.yaml", "\ufefftrain: train.txt\r\nval: val.txt\r\nnc: 2\r\n")


def lists_of_both():
    labelled("d/b/images/x.jpg", "d/a/images/x.jpg", "d/c/y.jpg", "d/v/images/x.jpg")
    write("d/extra.txt", "./c/y.jpg\n")
    splits = "train: [b/images, extra.txt, a/images]\nval: [v/images]\ntest: c\n"
    return write("d/data.yaml", splits + NAMES)


def roboflow():
    labelled("d/train/images/a.rf.1f.jpg", "d/valid/images/b.rf.2e.jpg")
    splits = "train: ../train/images\nval: ../valid/images\n"
    return write("d/data.yaml", f"{splits}nc: 2\n{NAMES}roboflow: {{version: 3}}\n")


def relative_path():
    dataset("my data")
    return write("cfg/d.yml", f"path: my data\ntrain: images/train\nval: images/val\n{NAMES}")


def path_is_the_working_directory():
    dataset(".")
    return write("data.yaml", f"path: .\ntrain: images/train\nval: images/train\n{NAMES}")


def yaml_apart_from_its_data():
    root = dataset("d").parent
    return write("cfg/d.yaml", f"train: {root}/images/train\nval: ../d/images/val\n{NAMES}")


def folder_of_the_yaml():
    return dataset("d").parent


def links_within():
    data = dataset("d")
    Path("d/images/train/link.jpg").symlink_to(photo("d/raw/x.jpg").resolve())
    return data


def trailing_bytes():
    data = dataset("d")
    with open("d/images/train/train0.jpg", "ab") as file:
        file.write(b"a phone's trailer")
    return data


def ndjson_with_val():
    return ndjson("d")


def ndjson_without_val():
    return ndjson("d", splits=["train"] * 21)


@pytest.mark.parametrize(
    "make",
    [
        *(nested_folders, text_lists, lists_of_both, roboflow, relative_path, links_within),
        *(path_is_the_working_directory, yaml_apart_from_its_data, folder_of_the_yaml),
        *(trailing_bytes, ndjson_with_val, ndjson_without_val),
    ],
)
def test_every_way_of_naming_images(make, project, datasets_folder):
    data = make()
    before = contents()
    version = project.version(data)
    assert {p: h for p, h in before.items() if "store" not in p.parts}.items() <= contents().items()
    assert served(version.data_yaml) == served(data)
    assert version.check() == []
    assert project.version(data) == version
    assert not {"path", "download"} & yaml.safe_load(version.data_yaml.read_text()).keys()


@pytest.mark.parametrize(
    "task", ["detect", "segment", "pose", "obb", "classify", "semantic", "depth"]
)
def test_every_task_is_versioned_cut_and_purged(task, project, ultralytics):
    assert len(ultralytics.cfg.TASKS) == 7
    data = dataset("d", task)
    first = project.version(data)
    assert served(first.data_yaml, task) == served(data, task)
    result = project.unlearn(["train1.jpg", "val2.jpg"], purge=True)
    reference = dataset("reference", task, without=["train1.jpg", "val2.jpg"])
    assert served(result.version.data_yaml, task) == served(reference, task)
    left = [path for path in contents() if path.stem in ("train1", "val2")]
    assert (left, first.check(), result.version.check()) == ([], [], [])


def test_masks_in_a_folder_of_another_name(project, ultralytics):
    data = dataset("d", "semantic")
    shutil.move("d/masks", "d/annotations")
    write(data, data.read_text() + "masks_dir: annotations\n")
    assert served(project.version(data).data_yaml, "semantic") == served(data, "semantic")


def test_class_numbers_survive_an_emptied_class(project, ultralytics):
    for name in ("train/ant/a", "train/bee/b", "train/bee/x/a", "valid/ant/c", "valid/bee/d"):
        photo(f"d/{name}.png", seed=name)
    assert served(project.version("d").data_yaml, "classify") == served("d", "classify")
    after = served(project.unlearn(["d/train/ant/a.png"]).version.data_yaml, "classify")
    assert after["names"] == {0: "ant", 1: "bee"}
    assert [number for _, number in after["train"]] == [1, 1]


def test_an_unsplit_classification_folder_is_split_as_ultralytics_would(project, ultralytics):
    for number in range(11):
        photo(f"d/{('ant', 'bee')[number % 2]}/{number}.jpg")
    assert served(project.version("d").data_yaml, "classify") == served("d", "classify")
    project.unlearn(["3.jpg"], purge=True)
    assert [path for path in contents() if path.name == "3.jpg"] == []


@pytest.mark.parametrize("task", ["detect", "classify"])
def test_a_large_split_is_shared_between_versions(task, project, ultralytics, monkeypatch):
    for module in (copier, layout):
        monkeypatch.setattr(module, "LARGE_SPLIT", 10)
    monkeypatch.setattr(copier, "PART_IMAGES", 6)
    data = dataset("d", task, train=40)
    first = project.version(data)
    assert list(Path("store").rglob("*.pack"))
    assert served(first.data_yaml, task) == served(data, task)
    second = project.unlearn(["train7.jpg"], purge=True).version
    reference = dataset("reference", task, train=40, without=["train7.jpg"])
    assert served(second.data_yaml, task) == served(reference, task)
    assert project.version(data) == second
    assert first.check() == second.check() == []
    stored = [path for path in contents("store") if path.suffix == ".jpg"]
    assert len({path.stat().st_ino for path in stored}) == 39 + 3
    assert not [path for path in contents("store") if b"train7." in path.read_bytes()]


def broken(text):
    return lambda: write("d/data.yaml", text)


def listed(line):
    def spoil():
        write("d/list.txt", f"./images/train/train0.jpg\n{line}\n")
        write("d/data.yaml", f"train: list.txt\nval: images/val\n{NAMES}")

    return spoil


def linked(name, target):
    def spoil():
        Path(name).unlink(missing_ok=True)
        Path(name).symlink_to(Path(target).resolve())

    return spoil


def cut_short():
    image = Path("d/images/val/val1.jpg")
    image.write_bytes(image.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (broken("train: [images/train\nval: x"), "not valid YAML"),
        (broken("just text"), "key: value"),
        (broken("train: !!python/object/apply:os.getcwd []"), "not valid YAML"),
        (broken(f"train: images/train\n{NAMES}"), "no 'val' split"),
        (broken("train: images/train\nval: images/val\n"), "neither 'names' nor 'nc'"),
        (broken(f"train: images/train\nval: images/val\nnc: 3\n{NAMES}"), "'nc: 3' but 2 names"),
        (broken(f"train: 7\nval: images/val\n{NAMES}"), "holds 7"),
        (broken(f"train: labels\nval: images/val\n{NAMES}"), "has no images"),
        (
            broken(f"train: images/train\nval: absent\n{NAMES}download: open('ran','w')"),
            "never run",
        ),
        (broken(f"train: ../private\nval: images/val\n{NAMES}"), "outside the dataset"),
        (listed("./images/train/lost.jpg"), r"lost\.jpg \(it is missing"),
        (listed("./../private/secret.jpg"), "outside the dataset"),
        (linked("d/images/train/x.jpg", "private/secret.jpg"), "outside the dataset"),
        (linked("d/images/train/more", "private"), "outside the dataset"),
        (linked("d/labels/train/train0.txt", "private/secret.jpg"), "outside the dataset"),
        (linked("d/images/train/loop", "d/images/train"), "links to a folder that holds it"),
        (lambda: write("d/images/val/bad.png", "<html>"), r"bad\.png \(it is not an image"),
        (lambda: write("d/images/val/bad.png", ""), r"bad\.png \(it is empty"),
        (cut_short, r"val1\.jpg \(it is cut short"),
    ],
)
def test_a_bad_dataset_is_refused_and_nothing_changes(spoil, message, project):
    dataset("d")
    photo("private/secret.jpg")
    spoil()
    before = contents()
    with pytest.raises(UnlearnError, match=message):
        project.version("d/data.yaml")
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{oops", "Line 15 .* is not JSON"),
        ('{"file": "../x.jpg", "split": "train"}', "must be a bare name"),
        ('{"file": "x.jpg", "split": "train", "annotations": [1]}', "malformed annotations"),
        ('{"file": "x.jpg", "split": "val", "annotations": {"boxes": [[Infinity]]}}', "malformed"),
    ],
)
def test_bad_ndjson_is_refused(line, message, project):
    data = ndjson("d")
    with pytest.raises(UnlearnError, match=message):
        project.version(write(data, data.read_text() + line))


def test_roots_allow_a_link_to_another_folder():
    data = dataset("d")
    linked("d/images/train/x.jpg", photo("disk/x.jpg"))()
    project = YOLOProject("store", roots="disk")
    assert project.version(data).splits["train"] == 7
    purged = project.unlearn("x.jpg", purge=True).purged
    assert {Path("disk/x.jpg").resolve(), data.parent / "images/train/x.jpg"} <= set(purged)
