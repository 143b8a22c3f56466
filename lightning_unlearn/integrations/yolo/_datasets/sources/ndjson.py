"""NDJSON datasets whose images are local files."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._datasets.sources.data_yaml import version_yaml
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import (
    Bounds,
    Inventory,
    grouped,
    read_text,
)

Record = dict[str, Any]
_SPLITS = ("train", "val", "test")
_DROPPED = {"type", "class_names", "path", "download", "minival", "validation", *_SPLITS}


def read_records(path: Path) -> list[Record]:
    records = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UnlearnError(
                f"Line {number} of {str(path)!r} is not JSON ({error.msg}). Mend it."
            ) from error
        if not isinstance(record, dict):
            raise UnlearnError(f"Line {number} of {str(path)!r} is not a JSON object. Mend it.")
        records.append(record)
    if len(records) < 2:
        raise UnlearnError(f"{str(path)!r} needs a dataset line and then a line an image.")
    return records


def is_local(header: Record) -> bool:
    return isinstance(header.get("path"), str) and header.get("task") not in ("classify", "depth")


def image_path(path: Path, header: Record, record: Record) -> Path:
    split, name = record.get("split"), record.get("file")
    if split not in _SPLITS or not isinstance(name, str) or not name or name != Path(name).name:
        raise UnlearnError(
            f"{str(path)!r} has an image with file {name!r} and split {split!r}. 'file' must be "
            "a bare name, and 'split' one of train, val and test."
        )
    return (path.parent / header["path"]).resolve() / "images" / split / name


def list_ndjson(path: Path, roots: Sequence[Path]) -> Inventory:
    header, *records = read_records(path)
    if not is_local(header):
        raise UnlearnError(
            f"{str(path)!r} names its images by URL, and nothing is downloaded here. Train on it "
            "with a tracked model, or give the folder that Ultralytics converted it to."
        )
    paths = [str(image_path(path, header, record)) for record in records]
    splits = _splits(path, records)
    try:
        labels = dict(zip(paths, map(_label, records), strict=True))
        settings = _settings(header, records)
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UnlearnError(
            f"{str(path)!r} has malformed annotations or class names ({error}). Mend them."
        ) from error
    # Ultralytics names each copy after its line, and reads the copies in the order of their names.
    order = sorted(range(len(records)), key=lambda index: f"{index + 1}.")
    groups = []
    for split in _SPLITS:
        members = (paths[index] for index in order if splits[index] == split)
        groups += grouped(split, f"images/{split}", members)
    for group in groups:
        group.labels = {name: labels[str(Path(group.directory, name))] for name in group.names}
    bounds = Bounds([(path.parent / header["path"]).resolve(), *roots])
    return Inventory(path, groups, bounds, version_yaml(groups, settings), lists=[str(path)])


def _splits(path: Path, records: list[Record]) -> list[str]:
    splits = [record["split"] for record in records]
    training = [index for index, split in enumerate(splits) if split == "train"]
    if "val" not in splits:  # Ultralytics then holds out a tenth.
        random.Random(0).shuffle(training)
        for index in training[: max(1, len(training) // 10)]:
            splits[index] = "val"
    if "train" not in splits:
        raise UnlearnError(f"{str(path)!r} has too few images in its 'train' split. Add some.")
    return splits


def _rows(record: Record) -> list[list[float]]:
    return next(iter(record.get("annotations", {}).values()), [])


def _label(record: Record) -> str:
    return "".join(" ".join(map(str, row)) + "\n" for row in _rows(record))


def _settings(header: Record, records: list[Record]) -> dict[str, Any]:
    settings = {key: value for key, value in header.items() if key not in _DROPPED}
    names = {int(number): name for number, name in header.get("class_names", {}).items()}
    used = {int(row[0]) for record in records for row in _rows(record) if row}
    classes = max(used | set(names), default=0) + 1
    if names:
        settings["names"] = {n: names.get(n, f"class{n}") for n in range(classes)}
    else:
        settings["nc"] = classes
    if header.get("task") == "pose" and "kpt_shape" not in header:
        settings["kpt_shape"] = internals.keypoint_shape(records)
    return settings
