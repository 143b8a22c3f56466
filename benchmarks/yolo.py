"""The YOLO integration: a request on BCCD, and versions of 100,000 generated images.

    python benchmarks/yolo.py request      # three trainings of about three minutes each
    python benchmarks/yolo.py lookalikes
    python benchmarks/yolo.py versions

The first two need BCCD (github.com/Shenggan/BCCD_Dataset, MIT) in YOLO format, as bccd.tar.gz
in the folder that LIGHTNING_UNLEARN_DATA names.
"""

import argparse
import hashlib
import io
import os
import random
import shutil
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from lightning_unlearn.integrations.yolo import YOLOProject
from lightning_unlearn.integrations.yolo._datasets.images import (
    LOOKALIKE_BITS,
    appearance,
    turned_appearances,
)

T = TypeVar("T")
TRAINING = {"imgsz": 128, "batch": 16, "nbs": 16, "optimizer": "AdamW", "lr0": 0.002}
TRAINING |= {"warmup_epochs": 0, "mosaic": 0, "amp": False, "plots": False, "device": "cpu"}


def timed(work: Callable[[], T]) -> tuple[T, float, float]:
    """The result, the seconds on the clock, and the seconds of processor time."""
    clock, processor = time.perf_counter(), time.process_time()
    return work(), time.perf_counter() - clock, time.process_time() - processor


def bccd(folder: Path) -> Path:
    archive = Path(os.environ.get("LIGHTNING_UNLEARN_DATA", "."), "bccd.tar.gz")
    if not archive.is_file():
        raise SystemExit(f"{archive} is missing. Set LIGHTNING_UNLEARN_DATA to its folder.")
    with tarfile.open(archive) as content:
        content.extractall(folder, filter="data")
    return folder / "bccd"


def request(folder: Path, options: argparse.Namespace) -> None:
    os.environ["YOLO_VERBOSE"] = "false"
    import torch
    from ultralytics import YOLO

    def train(model: Any, data: Path, name: str) -> Path:
        where = {"data": str(data / "data.yaml"), "project": str(folder / "runs"), "name": name}
        model.train(epochs=options.epochs, **where, **TRAINING)
        return Path(model.trainer.best)

    source, never = bccd(folder), folder / "never"
    shutil.copytree(source, never)
    chooser = random.Random(0)
    erased = chooser.sample(sorted(source.glob("images/train/*")), 8)
    erased += chooser.sample(sorted(source.glob("images/val/*")), 2)
    for image in erased:
        (never / image.relative_to(source)).unlink()

    project = YOLOProject(folder / "store")
    train(project.track(YOLO("yolo26n.yaml"), name="detector"), source, "original")

    # The epochs are the same work in both runs, so the time outside them is compared as well.
    epochs = {"unlearn": 0.0, "bare": 0.0}

    def stopwatch(run: str) -> dict[str, Callable[[Any], None]]:
        def tick(sign: int) -> Callable[[Any], None]:
            return lambda _: epochs.update({run: epochs[run] + sign * time.process_time()})

        return {"on_train_epoch_start": tick(-1), "on_train_epoch_end": tick(1)}

    def bare() -> Path:
        model = YOLO("yolo26n.yaml")
        for event, callback in stopwatch("bare").items():
            model.add_callback(event, callback)
        return train(model, never, "bare")

    result, clock, processor = timed(
        lambda: project.unlearn(erased, purge=True, callbacks=stopwatch("unlearn"))
    )
    fresh, bare_clock, bare_processor = timed(bare)
    ours, theirs = (YOLO(path).model.state_dict() for path in (result.models["detector"], fresh))
    for name, score in result.metrics["detector"].items():
        if name.partition("/")[0] == "mAP50":
            print(f"{name:<18} before {score['before']:.3f}  after {score['after']:.3f}")
    print(f"bit-identical to the bare run: {all(torch.equal(ours[k], theirs[k]) for k in theirs)}")
    print(f"clock      unlearn {clock:6.1f} s  bare {bare_clock:6.1f} s  {clock / bare_clock:.3f}x")
    print(
        f"processor  unlearn {processor:6.1f} s  bare {bare_processor:6.1f} s  "
        f"{processor / bare_processor:.3f}x"
    )
    extra = (processor - epochs["unlearn"]) - (bare_processor - epochs["bare"])
    print(f"extra processor time outside the epochs: {extra:.1f} s, {extra / bare_processor:.1%}")


def lookalikes(folder: Path, options: argparse.Namespace) -> None:
    changes: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
        "JPEG quality 30": (lambda image: image, 30),
        "a fifth of the size, quality 50": (lambda image: image.reduce(5), 50),
        "mirrored": (ImageOps.mirror, 75),
        "turned a quarter": (lambda image: image.rotate(90, expand=True), 75),
        "10 pixels cropped from each side": (lambda image: ImageOps.crop(image, 10), 75),
        "50 pixels cropped from each side": (lambda image: ImageOps.crop(image, 50), 75),
    }

    def alike(turns: list[int], bits: int | None) -> bool:
        return bits is not None and min((t ^ bits).bit_count() for t in turns) <= LOOKALIKE_BITS

    contents = [path.read_bytes() for path in sorted(bccd(folder).rglob("*.jpg"))]
    turns = [turned_appearances(content) for content in contents]
    for name, (change, quality) in changes.items():
        found = 0
        for content, own in zip(contents, turns, strict=True):
            copy = io.BytesIO()
            change(Image.open(io.BytesIO(content))).save(copy, "JPEG", quality=quality)
            found += alike(own, appearance(copy.getvalue()))
        print(f"{name}: {found} of {len(contents)} copies found")
    pairs = list(combinations(turns, 2))
    close = sum(alike(one, other[0]) for one, other in pairs)
    print(f"{close} of {len(pairs):,} pairs of different files look alike")


def generate(root: Path, count: int) -> Path:
    """64-pixel JPEGs of about 2 kB, each with a label file. A tenth are for validation."""
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        for split in ("train", "val"):
            (root / kind / split).mkdir(parents=True)
    for number in range(count):
        name = f"{'train' if number % 10 else 'val'}/{number:06d}"
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((64, 64), Image.Resampling.BILINEAR).save(root / "images" / f"{name}.jpg")
        (root / "labels" / f"{name}.txt").write_text(f"0 0.5 0.5 {rng.uniform(0.1, 0.9):.6f} 0.5\n")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [thing]\n")
    return root / "data.yaml"


def read_and_hash(root: Path) -> int:
    """The baseline: every image and label, with no manifest and no copy."""
    digests = []
    for directory, _, names in os.walk(root):
        for name in names:
            with open(f"{directory}/{name}", "rb") as file:
                digests.append(hashlib.sha256(file.read()).hexdigest())
    return len(digests)


def list_and_stat(root: Path) -> int:
    """The least that any tool must do to learn which files have changed."""
    walk = os.walk(root)
    return sum(os.stat(f"{folder}/{name}").st_size for folder, _, names in walk for name in names)


def pixels_in(store: Path) -> int:
    """The bytes of images on disk, counting a file with several links once."""
    files = (Path(folder, name) for folder, _, names in os.walk(store) for name in names)
    states = (path.stat() for path in files if path.suffix == ".jpg")
    return sum({state.st_ino: state.st_size for state in states}.values())


def versions(folder: Path, options: argparse.Namespace) -> None:
    data = generate(folder / "data", options.images)
    os.sync()
    seconds: dict[str, list[float]] = {}

    def measure(name: str, work: Callable[[], T]) -> T:
        result, clock, _ = timed(work)
        seconds.setdefault(name, []).append(clock)
        return result

    def opened() -> YOLOProject:
        return YOLOProject(folder / "store")

    for _ in range(3):
        shutil.rmtree(folder / "store", ignore_errors=True)
        measure("read and hash", lambda: read_and_hash(data.parent))
        measure("  the images alone", lambda: read_and_hash(data.parent / "images"))
        measure("list and stat", lambda: list_and_stat(data.parent))
        first = measure("first version", lambda: opened().version(data))
    measure("  its folder, on first use", lambda: first.data_yaml)
    before = pixels_in(folder / "store")

    chosen = random.Random(0).sample(sorted(data.parent.glob("images/*/*")), 60)
    for start in (0, 10, 20):
        for image in chosen[start : start + 10]:
            image.unlink()
        measure("next version and folder, from the source", lambda: opened().version(data).folder)
    for start in (30, 40, 50):
        hashes = {hashlib.sha256(path.read_bytes()).hexdigest() for path in chosen[start:][:10]}
        cut = opened().versions()[-1].without
        measure("next version and folder, cut", lambda cut=cut, hashes=hashes: cut(hashes).folder)
    after = pixels_in(folder / "store")

    for image in chosen[30:33]:
        measure("trace, exact", lambda image=image: opened().trace(image, lookalikes=False))
    measure("first trace with lookalikes", lambda: opened().trace(chosen[30]))
    for image in chosen[30:33]:
        measure("trace with lookalikes", lambda image=image: opened().trace(image.name))
    measure("a whole request, with no model", lambda: opened().unlearn(chosen[50:], purge=True))

    baseline = statistics.median(seconds["read and hash"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:<42} {median:6.2f} s  {median / baseline:5.2f}x  ({len(times)} runs)")
    print(f"image bytes in the store: {before:,} with 1 version, {after:,} with 7")


def main() -> None:
    cases = {case.__name__: case for case in (request, lookalikes, versions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--images", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[options.case](Path(folder).resolve(), options)


if __name__ == "__main__":
    main()
