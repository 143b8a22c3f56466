"""A YOLO project with a trained detector, a served request and an interrupted one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import YOLO

from lightning_unlearn import Store
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.formats.projects.training import Interruption, bits

ARCHITECTURE = """
nc: 1
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]]]
head: [[[2], 1, Detect, [nc]]]
"""
QUICK = {"epochs": 1, "imgsz": 64, "batch": 4, "nbs": 4, "warmup_epochs": 0, "close_mosaic": 0}
PLAIN = {"amp": False, "plots": False, "device": "cpu", "verbose": False}


def draw_dataset():
    for number, split in enumerate(["train"] * 8 + ["val"] * 2):
        for kind in ("images", "labels"):
            Path("street", kind, split).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(f"street/images/{split}/photo{number}.jpg")
        Path(f"street/labels/{split}/photo{number}.txt").write_text("0 0.5 0.5 0.4 0.4")
    Path("street/data.yaml").write_text("train: images/train\nval: images/val\nnames: [person]")


def interrupt(trainer):
    raise Interruption


def outcome(result):
    return {
        "request": [result.status, result.guarantee, result.request, result.samples_erased],
        "version": [result.version.name, result.version.parent, result.version.splits],
        "bits": bits(torch.load(result.models["detector"], weights_only=False)["model"]),
    }


def verdicts(project):
    return [found.verdict for n in (0, 1, 2, 3, 9) for found in project.trace(f"photo{n}.jpg")]


class YOLORuns:
    def make(self):
        draw_dataset()
        Path("tiny.yaml").write_text(ARCHITECTURE)
        project = YOLOProject("store")
        model = YOLO(Path("tiny.yaml").resolve(), task="detect")
        project.track(model, name="detector", subjects={"photo2.jpg": "ann"})
        model.train(data="street/data.yaml", project=Path("runs").resolve(), **QUICK, **PLAIN)
        project.unlearn("photo0.jpg")
        with pytest.raises(Interruption):
            project.unlearn("photo1.jpg", callbacks={"on_train_batch_start": interrupt})
        assert [request.status for request in Store("store").requests()] == ["done", "pending"]

    def resume(self):
        project = YOLOProject("store", create=False)
        return {
            "opened": verdicts(project),
            "pending": outcome(project.unlearn("photo1.jpg")),
            "next": outcome(project.unlearn(subjects="ann", purge=True)),
            "served": verdicts(project),
            "places": [image.name for image in project.trace("photo3.jpg").images],
            "photos": sorted(path.name for path in Path("street/images/train").iterdir()),
            "damage": [version.check() for version in project.versions()],
        }
