"""The YOLO integration: requests on BCCD, and versions of 100,000 generated images.

    python benchmarks/yolo.py requests     # five trainings, four of them of three to four minutes
    python benchmarks/yolo.py lookalikes
    python benchmarks/yolo.py copies
    python benchmarks/yolo.py versions
    python benchmarks/yolo.py first_trace

The first three need BCCD (github.com/Shenggan/BCCD_Dataset, MIT) in YOLO format, as bccd.tar.gz
in the folder that LIGHTNING_UNLEARN_DATA names. To run the first in two sittings, run `originals`
and then `requests` with the same --folder.
"""

import argparse
import hashlib
import io
import multiprocessing
import os
import random
import shutil
import statistics
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import combinations
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from lightning_unlearn.integrations.yolo import YOLOProject
from lightning_unlearn.integrations.yolo._datasets.appearances import (
    LOOKALIKE_BITS,
    appearances,
    turned_appearances,
)
from lightning_unlearn.integrations.yolo._datasets.matching import Picture, compare

T = TypeVar("T")
TRAINING = {"imgsz": 160, "batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.002}
TRAINING |= {"warmup_epochs": 0, "mosaic": 0, "amp": False, "plots": False, "device": "cpu"}


def bccd(folder: Path) -> Path:
    archive = Path(os.environ.get("LIGHTNING_UNLEARN_DATA", "."), "bccd.tar.gz")
    if not archive.is_file():
        raise SystemExit(f"{archive} is missing. Set LIGHTNING_UNLEARN_DATA to its folder.")
    with tarfile.open(archive) as content:
        content.extractall(folder, filter="data")
    return folder / "bccd"


def use_ultralytics_alone(folder: Path) -> None:
    """With no download, and with none of the loggers that happen to be installed."""
    config = folder / "config" / "Ultralytics"
    config.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), config / "Arial.ttf")
    os.environ.update(YOLO_CONFIG_DIR=str(config.parent), YOLO_OFFLINE="true", YOLO_VERBOSE="false")
    from ultralytics import settings

    settings.update(sync=False, mlflow=False, tensorboard=False)


def in_turns(**jobs: Callable[[Callable[..., None]], Any]) -> dict[str, tuple[Any, float, float]]:
    """Each job's result, clock time and processor time.

    The jobs are processes, of which one runs at a time until it calls its argument. So whatever
    else slows the machine down meets them all alike.
    """

    def run(job: Callable[[Callable[..., None]], Any], pipe: Connection) -> None:
        pipe.recv()
        result = job(lambda *_: (pipe.send(None), pipe.recv()))
        pipe.send((result, time.process_time()))

    context, pipes = multiprocessing.get_context("fork"), {}
    for name, job in jobs.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=run, args=(job, theirs), daemon=True).start()
        theirs.close()
    clocks, outcomes = dict.fromkeys(jobs, 0.0), {}
    while waiting := [name for name in jobs if name not in outcomes]:
        for name in waiting:
            started = time.perf_counter()
            pipes[name].send(None)
            answer = pipes[name].recv()
            clocks[name] += time.perf_counter() - started
            if answer:
                outcomes[name] = (answer[0], clocks[name], answer[1])
    return outcomes


def chosen_images(source: Path) -> tuple[list[Path], list[Path]]:
    """A fifth of each split, which may be withdrawn, and the ten of them that are."""
    chooser, withdrawable, erased = random.Random(0), [], []
    for split, count in (("train", 8), ("val", 2)):
        images = sorted(source.glob(f"images/{split}/*"))
        fifth = chooser.sample(images, len(images) // 5)
        withdrawable += fifth
        erased += fifth[:count]
    return withdrawable, erased


def train(model: Any, folder: Path, epochs: int) -> Path:
    where = {"data": str(folder / "bccd/data.yaml"), "project": str(folder / "runs")}
    model.train(epochs=epochs, **where, **TRAINING)
    return Path(model.trainer.best)


def originals(folder: Path, options: argparse.Namespace) -> None:
    """The models that the requests are for: one trained as usual, and one in two phases."""
    use_ultralytics_alone(folder)
    from ultralytics import YOLO

    def fit(kind: str, _: object) -> float:
        withdrawable, _ = chosen_images(bccd(folder / kind))
        project, late = YOLOProject(folder / kind / "store"), kind == "phases" and withdrawable
        model = project.track(YOLO("yolo26n.yaml"), name="detector", withdrawable=late)
        train(model, folder / kind, options.epochs)
        return project.models()[-1].metrics["mAP50"]

    lacking = [kind for kind in ("plain", "phases") if not (folder / kind).exists()]
    fitted = in_turns(**{kind: partial(fit, kind) for kind in lacking})
    for kind, (score, _, processor) in fitted.items():
        print(f"original training, {kind:<6} processor {processor:6.1f} s  mAP50 {score:.3f}")


def requests(folder: Path, options: argparse.Namespace) -> None:
    originals(folder, options)
    import torch
    from ultralytics import YOLO

    erased = {kind: chosen_images(folder / kind / "bccd")[1] for kind in ("plain", "phases")}
    for image in chosen_images(bccd(folder / "bare"))[1]:
        image.unlink()

    def bare(give_way: Callable[..., None]) -> tuple[Path, dict[str, float]]:
        model = YOLO("yolo26n.yaml")
        model.add_callback("on_train_batch_end", give_way)
        weights = train(model, folder / "bare", options.epochs)
        by_class = {f"mAP50/{row['Class']}": row["mAP50"] for row in model.metrics.summary()}
        return weights, {"mAP50": model.metrics.box.map50, **by_class}

    def request(kind: str, give_way: Callable[..., None]) -> tuple[Path, dict[str, float]]:
        project, callbacks = YOLOProject(folder / kind / "store"), {"on_train_batch_end": give_way}
        result = project.unlearn(erased[kind], purge=True, callbacks=callbacks)
        scores = {name: score["after"] for name, score in result.metrics["detector"].items()}
        return result.models["detector"], scores

    runs = in_turns(bare=bare, **{kind: partial(request, kind) for kind in erased})
    (fresh, _), bare_clock, bare_processor = runs["bare"]
    for kind in ("bare", *erased):
        (_, scores), clock, processor = runs[kind]
        shown = "  ".join(f"{n} {s:.3f}" for n, s in scores.items() if not n.startswith("mAP50-"))
        print(
            f"{kind:<6}  clock {clock:6.1f} s, {clock / bare_clock:.3f}x  "
            f"processor {processor:6.1f} s, {processor / bare_processor:.3f}x  {shown}"
        )
    ours, theirs = (YOLO(path).model.state_dict() for path in (runs["plain"][0][0], fresh))
    print(f"plain equals bare, bit for bit: {all(torch.equal(ours[k], theirs[k]) for k in theirs)}")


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
            found += alike(own, appearances([(name, copy.getvalue())])[name])
        print(f"{name}: {found} of {len(contents)} copies found")
    pairs = list(combinations(turns, 2))
    close = sum(alike(one, other[0]) for one, other in pairs)
    print(f"{close} of {len(pairs):,} pairs of different files look alike")


def copies(folder: Path, options: argparse.Namespace) -> None:
    """Both pictures of a pair are augmented, each with draws of its own, as in an export."""
    draw = random.Random(1)

    def cropped(image: Image.Image, most: float) -> Image.Image:
        (width, height), cut = image.size, draw.uniform(0, most)
        x, y = draw.uniform(0, cut * width), draw.uniform(0, cut * height)
        return image.crop((x, y, x + width * (1 - cut), y + height * (1 - cut)))

    def moved(image: Image.Image) -> Image.Image:
        image = image.transpose(draw.choice(list(Image.Transpose)))
        return cropped(image, 0.2).rotate(draw.uniform(-15, 15))

    def relit(image: Image.Image) -> Image.Image:
        image = ImageEnhance.Brightness(moved(image)).enhance(draw.uniform(0.75, 1.25))
        return image.filter(ImageFilter.GaussianBlur(draw.uniform(0, 2.5)))

    def cut_out(image: Image.Image) -> Image.Image:
        image = moved(image)
        for _ in range(3):
            x, y = (draw.uniform(0, 0.9 * side) for side in image.size)
            box = (x, y, x + image.width / 10, y + image.height / 10)
            ImageDraw.Draw(image).rectangle(box, "black")
        return image

    def sheared(image: Image.Image) -> Image.Image:
        image, (across, down) = moved(image), (draw.uniform(-0.25, 0.25) for _ in range(2))
        return image.transform(image.size, Image.Transform.AFFINE, (1, across, 0, down, 1, 0))

    def picture(path: Path, change: Callable[[Image.Image], Image.Image]) -> Picture | None:
        change(Image.open(path)).resize((416, 416)).save(content := io.BytesIO(), "JPEG")
        return Picture.of(content.getvalue())

    paths = sorted(bccd(folder).rglob("*.jpg"))
    for change in (moved, relit, cut_out, sheared, partial(cropped, most=0.5)):
        pairs = ((picture(p, change), picture(p, change)) for p in draw.sample(paths, 50))
        print(getattr(change, "__name__", "cropped"), Counter(compare(*pair) for pair in pairs))
    others = ([picture(path, moved) for path in draw.sample(paths, 2)] for _ in range(100))
    print("different photographs", Counter(compare(*pair) for pair in others))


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
        started = time.perf_counter()
        result = work()
        seconds.setdefault(name, []).append(time.perf_counter() - started)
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


def first_trace(folder: Path, options: argparse.Namespace) -> None:
    """The search that decodes every image, beside doing only that with ``Image.open``."""
    data = generate(folder / "data", options.images)
    YOLOProject(folder / "store").version(data)
    started = time.process_time()
    YOLOProject(folder / "store").trace("000011.jpg")
    traced = time.process_time()
    for path in data.parent.glob("images/*/*"):
        with Image.open(path) as image:
            image.draft("L", (64, 64))
            image.load()
    print(f"first trace {traced - started:.1f} s, Pillow {time.process_time() - traced:.1f} s")


def main() -> None:
    functions = (originals, requests, lookalikes, copies, versions, first_trace)
    cases = {case.__name__: case for case in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--epochs", type=int, default=18)
    parser.add_argument("--folder", help="Where to work. By default, a temporary folder.")
    parser.add_argument("--images", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[options.case](Path(options.folder or folder).resolve(), options)


if __name__ == "__main__":
    main()
