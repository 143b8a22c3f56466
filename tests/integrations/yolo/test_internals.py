"""What ``yolo/internals.py`` assumes of Ultralytics. A failure names what an upgrade changed."""

import inspect
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_unlearn.integrations.yolo import internals
from tests.integrations.yolo.making import architecture, dataset, photo, train

pytestmark = pytest.mark.usefixtures("ultralytics")


def part(name):
    module, _, attributes = name.partition(":")
    value = import_module(f"ultralytics.{module}")
    for attribute in attributes.split("."):
        assert hasattr(value, attribute), f"Ultralytics no longer has {name}."
        value = getattr(value, attribute)
    return value


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("engine.model:Model._smart_load", ["key"]),
        ("engine.model:Model._check_is_pytorch_model", []),
        ("models.yolo.model:YOLO.task_map.fget", []),
        ("engine.trainer:BaseTrainer.__init__", ["overrides", "_callbacks"]),
        ("engine.trainer:check_det_dataset", ["autodownload"]),
        ("engine.validator:check_det_dataset", ["autodownload"]),
        ("data.converter:_infer_ndjson_kpt_shape", ["image_records"]),
    ],
)
def test_each_private_name_is_there_with_its_parameters(name, parameters):
    lost = set(parameters) - inspect.signature(part(name)).parameters.keys()
    assert not lost, f"Ultralytics' {name} no longer takes {lost}."


def test_the_table_of_tasks_needs_no_model(ultralytics):
    model = ultralytics.YOLO(architecture(), task="detect")
    changed = "YOLO.task_map no longer gives the classes that a model uses."
    assert internals.task_class("detect", "trainer") is internals.trainer_class_of(model), changed
    assert internals.task_class("detect", "model") is type(model.model), changed


def test_a_trainer_is_built_from_overrides_and_callbacks(ultralytics):
    def build(overrides, callbacks):
        raise LookupError(overrides["epochs"], "on_train_start" in callbacks)

    model = ultralytics.YOLO(architecture(), task="detect")
    with pytest.raises(LookupError) as called:
        model.train(trainer=internals.as_trainer_class(build), epochs=7)
    assert called.value.args == (7, True), "Model.train() calls a trainer's class in another way."


@pytest.mark.parametrize("role", ["trainer", "validator"])
def test_datasets_are_checked_through_the_name_that_is_patched(role):
    source = inspect.getsource(part(f"engine.{role}:Base{role.title()}"))
    assert " check_det_dataset(" in source, f"The {role} no longer calls check_det_dataset."


def test_the_shape_of_keypoints_is_inferred():
    row = [0, 0.5, 0.5, 0.2, 0.2, *[0.4, 0.4, 2] * 5]
    found = internals.keypoint_shape([{"annotations": {"pose": [row]}}])
    assert found == [5, 3], "_infer_ndjson_kpt_shape reads or answers in another form."


def test_jpegs_are_decoded_as_pillow_drafts_them():
    jpegs = internals.GreyJPEGs()
    for number, (side, shrink) in enumerate([(64, 1), (64, 1), (131, 2), (517, 8)]):
        path = photo(f"{number}.jpg", size=side)
        with Image.open(path) as image:
            image.draft("L", (64, 64))
            pixels = jpegs.decode(path.read_bytes(), (side, side), shrink)
            assert np.array_equal(pixels, np.asarray(image)), "Pillow's JPEG decoder has changed."


@pytest.mark.parametrize("task", ["detect", "classify"])
def test_a_dataset_shows_its_images_and_their_pixel_caches(task):
    model, _ = train(None, "m", dataset("d", task), task=task, cache="disk")
    served = model.trainer.train_loader.dataset
    images = sorted(Path("d").resolve().rglob("train*.jpg"))
    found = sorted(map(Path, internals.image_paths(served)))
    assert found == images, f"A {task} dataset no longer lists its images in im_files or samples."
    caches = {Path(image): Path(cache) for image, cache in internals.pixel_caches(served)}
    expected = {image: image.with_suffix(".npy") for image in images}
    assert caches == expected, f"A {task} dataset no longer has npy_files, or cache_disk."
    assert task == "classify" or hasattr(served, "cv2_flag"), "A dataset no longer has cv2_flag."
