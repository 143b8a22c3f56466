"""Classification datasets: a folder a class."""

import os
import random
from collections.abc import Sequence
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import (
    Bounds,
    Inventory,
    grouped,
    read_text,
    walk,
)

_SPLIT_FOLDERS = {"train": ("train",), "val": ("val", "validation", "valid"), "test": ("test",)}
_CONVERTED_NAMES = ".ndjson.yaml"


def list_class_folders(root: Path, roots: Sequence[Path]) -> Inventory:
    root = root.resolve()
    bounds = Bounds([root, *roots])
    splits = _splits(root, bounds) if (root / "train").is_dir() else _divided(root, bounds)
    inventory = Inventory(root, [], bounds, {})
    for split, classes in splits.items():
        for name, images in classes.items():
            # An empty class keeps its folder, or the later classes would change number.
            inventory.folders.append(f"{split}/{name}")
            in_order = sorted(images, key=os.path.split)
            inventory.groups += grouped(split, f"{split}/{name}", in_order)
    if not any(group.split == "train" for group in inventory.groups):
        raise UnlearnError(
            f"{str(root)!r} has no training images. Give a data.yaml, an NDJSON file, or a "
            "folder laid out as train/<class>/<image>."
        )
    if (root / _CONVERTED_NAMES).is_file():
        inventory.files[_CONVERTED_NAMES] = read_text(root / _CONVERTED_NAMES)
    return inventory


def _classes(folder: Path, bounds: Bounds) -> dict[str, list[str]]:
    names = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
    # Only macOS's companion files are skipped: Ultralytics reads other hidden images here.
    return {name: list(walk(str(folder / name), bounds, skip="._")) for name in names}


def _splits(root: Path, bounds: Bounds) -> dict[str, dict[str, list[str]]]:
    splits = {}
    for split, names in _SPLIT_FOLDERS.items():
        if name := next((name for name in names if (root / name).is_dir()), None):
            splits[split] = _classes(root / name, bounds)
    return splits


def _divided(root: Path, bounds: Bounds) -> dict[str, dict[str, list[str]]]:
    """The four-to-one split that Ultralytics makes of a folder that has none."""
    splits: dict[str, dict[str, list[str]]] = {"train": {}, "val": {}}
    for name, images in _classes(root, bounds).items():
        images.sort(key=Path)
        random.Random(0).shuffle(images)
        cut = int(len(images) * 0.8)
        splits["train"][name], splits["val"][name] = images[:cut], images[cut:]
    return splits
