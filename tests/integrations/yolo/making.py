"""Tiny datasets and models."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageOps

SIZE = 32
_BOX = "0.5 0.5 0.5 0.5"
_CORNERS = "0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"
_SHAPES = {"segment": _CORNERS, "obb": _CORNERS, "pose": f"{_BOX} 0.4 0.4 2 0.6 0.6 2"}
_HEADS = {
    "detect": [[[2], 1, "Detect", ["nc"]]],
    "segment": [[[1, 2], 1, "Segment", ["nc", 4, 8]]],
    "pose": [[[2], 1, "Pose", ["nc", "kpt_shape"]]],
    "obb": [[[2], 1, "OBB", ["nc", 1]]],
    "semantic": [[[1, 2], 1, "SemanticSegment", ["nc"]]],
    "depth": [[[0, 1, 2], 1, "Depth", [8]]],
    "classify": [[-1, 1, "Classify", ["nc"]]],
}


def photo(path, seed=None, size=SIZE):
    """A smooth random picture that depends on the file's stem, or on ``seed``."""
    path = Path(path)
    rng = np.random.default_rng(zlib.crc32((seed or path.stem).encode()))
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse.resize((size, size), Image.Resampling.BICUBIC).save(path)
    return path


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return Path(path)


def label(name, task="detect"):
    return f"{zlib.crc32(name.encode()) % 2} {_SHAPES.get(task, _BOX)}\n"


def dataset(root, task="detect", *, prefix="", without=(), train=6, val=3):
    """Images named like ``train0.jpg``. Returns what to give as ``data=``."""
    root = Path(root).resolve()
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            name = f"{split}{prefix}{number}"
            if f"{name}.jpg" in without:
                continue
            if task == "classify":
                photo(root / split / ("cat", "dog")[number % 2] / f"{name}.jpg")
                continue
            photo(root / "images" / split / f"{name}.jpg")
            plane = np.full((SIZE, SIZE), number % 2, np.uint8)
            plane[0, : number + 1] = 1
            folder = root / {"semantic": "masks", "depth": "depth"}.get(task, "labels") / split
            folder.mkdir(parents=True, exist_ok=True)
            if task == "semantic":
                Image.fromarray(plane).save(folder / f"{name}.png")
            elif task == "depth":
                np.save(folder / f"{name}.npy", plane.astype(np.float32) + 1)
            else:
                write(folder / f"{name}.txt", label(name, task))
    if task == "classify":
        return root
    config = {"train": "images/train", "val": "images/val", "names": {0: "cat", 1: "dog"}}
    if task == "pose":
        config |= {"kpt_shape": [2, 3], "flip_idx": [1, 0]}
    return write(root / "data.yaml", yaml.safe_dump(config))


def ndjson(root, *, splits=("train",) * 11 + ("val",) * 2):
    lines = [
        {"type": "dataset", "task": "detect", "path": ".", "class_names": {"0": "a", "1": "b"}}
    ]
    for number, split in enumerate(splits):
        photo(Path(root, "images", split, f"shot{number}.jpg"))
        boxes = [[number % 2, 0.5, 0.5, 0.2 + number / 100, 0.5]]
        lines.append({"file": f"shot{number}.jpg", "split": split, "annotations": {"boxes": boxes}})
    return write(Path(root, "shots.ndjson"), "".join(json.dumps(line) + "\n" for line in lines))


def architecture(task="detect"):
    backbone = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]]
    config = {"nc": 80, "kpt_shape": [2, 3], "backbone": backbone, "head": _HEADS[task]}
    return str(write(Path(f"tiny-{task}.yaml").resolve(), yaml.safe_dump(config)))


def settings(name, **changes):
    quick = {"epochs": 1, "imgsz": 64, "batch": 4, "nbs": 4, "warmup_epochs": 0, "close_mosaic": 0}
    plain = {"amp": False, "plots": False, "device": "cpu", "verbose": False}
    return quick | plain | {"project": str(Path("runs").resolve()), "name": name} | changes


def train(project, name, data, start=None, *, task="detect", **changes):
    """Train, tracked if there is a project. Returns the model and the path of its best weights."""
    from ultralytics import YOLO

    model = start if isinstance(start, YOLO) else YOLO(start or architecture(task), task=task)
    if project:
        project.track(model, name=name)
    model.train(data=str(data), **settings(name, **changes))
    return model, Path(model.trainer.best)


def same_tensors(first, second):
    """Compared as torch loads them, independently of the library's own reader."""
    import torch

    one, other = (torch.load(p, weights_only=False)["model"].state_dict() for p in (first, second))
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def contents(folder="."):
    files = (path for path in Path(folder).resolve().rglob("*") if path.is_file())
    return {path: digest(path) for path in files if path.suffix != ".lock"}


def holders(needle, folder="."):
    """Every file that has these bytes in its content or in its name."""
    files = contents(folder)
    return [p for p in files if needle in p.read_bytes() or needle in p.name.encode()]


def verdicts(project, *images, **keywords):
    return {found.model: found.verdict for found in project.trace(images, **keywords)}


AUGMENTATIONS = {
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: image.crop((10, 16, 86, 92)).resize(image.size),
    "tilted": lambda image: image.rotate(14),
    "dimmed": lambda image: image.rotate(-99).point(lambda value: value * 0.7),
    "blank": lambda image: Image.new("RGB", image.size, "grey"),
}


def exported(root, upload, *augmentations, seed=None, split="train"):
    """Copies of the upload as Roboflow names them. ``seed`` sets its picture apart."""
    rng = np.random.default_rng(zlib.crc32((seed or upload).encode()))
    coarse = Image.fromarray(rng.integers(0, 256, (10, 10, 3), np.uint8))
    picture, paths = coarse.resize((96, 96), Image.Resampling.BICUBIC), []
    for kind in augmentations:
        tag = hashlib.sha256(f"{root}{seed}{kind}".encode()).hexdigest()[:32]
        stem = f"{upload.replace('.', '_').replace(' ', '-')}.rf.{tag}"
        write(Path(root, "labels", split, f"{stem}.txt"), label(upload))
        paths.append(Path(root, "images", split, f"{stem}.jpg").resolve())
        AUGMENTATIONS[kind](picture).save(paths[-1])
    return paths
