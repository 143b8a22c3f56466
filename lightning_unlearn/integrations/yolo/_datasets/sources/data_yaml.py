"""Datasets that a ``data.yaml`` describes: every task but classification."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_unlearn.errors import UnlearnError, require
from lightning_unlearn.integrations.yolo._datasets.images import is_image
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import (
    Bounds,
    ImageGroup,
    Inventory,
    grouped,
    read_text,
    walk,
)

SPLITS = ("train", "val", "test", "minival")
_REQUIRED = ("train", "val")
# Without `path`, a version reads its own folder. `download` is code that Ultralytics would run.
_DROPPED = {"path", "download", "yaml_file", "validation", "masks_dir", *SPLITS}
_IMAGES = f"{os.sep}images{os.sep}"


def load_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError) as error:
        raise UnlearnError(f"{str(path)!r} is not valid YAML. Mend it: {error}") from error
    if not isinstance(content, dict):
        raise UnlearnError(f"{str(path)!r} must hold 'key: value' lines, and holds none.")
    return {key: None if value == "None" else value for key, value in content.items()}


def list_yaml(path: Path, roots: Sequence[Path], base: Path | None = None) -> Inventory:
    """``base`` overrides the YAML's ``path``, as Ultralytics does for an unpacked archive."""
    config = load_yaml(path)
    if "val" not in config:
        config["val"] = config.get("validation")
    _check_classes(path, config)
    root = (base or _root(path, config.get("path"))).resolve()
    entries = {split: _entries(path, root, split, config.get(split)) for split in SPLITS}
    named = [entry for split in entries.values() for entry in split]
    bounds = Bounds([root, *roots])
    if not config.get("path") and not any(entry.is_relative_to(root) for entry in named):
        # The YAML is kept apart from its data, so the folders that it names are the dataset.
        bounds.roots[:1] = [_home(entry) for entry in named]

    masks = config.get("masks_dir") or ("masks" if (root / "masks").is_dir() else None)
    groups: list[ImageGroup] = []
    for split, places in entries.items():
        images = sorted(image for place in places for image in _images(place, bounds))
        if not images and split in _REQUIRED:
            raise UnlearnError(
                f"The {split!r} split of {str(path)!r} has no images in "
                f"{', '.join(map(str, places))}. Add some, or correct the path."
            )
        groups += grouped(split, f"images/{split}", images)
    for group in groups:
        group.annotations = annotation_directories(group.directory, masks)
    settings = {key: value for key, value in config.items() if key not in _DROPPED}
    if masks:
        settings["masks_dir"] = "masks"
    lists = [str(entry) for entry in named if entry.is_file()]
    return Inventory(path, groups, bounds, version_yaml(groups, settings), lists=lists)


def version_yaml(groups: Sequence[ImageGroup], settings: dict[str, Any]) -> dict[str, str]:
    splits = {group.split: group.target for group in groups}
    return {"data.yaml": yaml.safe_dump(splits | settings, sort_keys=False, allow_unicode=True)}


def listed_path(line: str, list_file: Path) -> str:
    """The image that a line of a text list names."""
    path = f"{list_file.parent}{os.sep}{line[2:]}" if line.startswith("./") else line
    return path.replace("/", os.sep)


def datasets_directory() -> Path:
    purpose = "Finding a dataset in Ultralytics' datasets folder"
    return Path(require("ultralytics.utils", extra="yolo", purpose=purpose).DATASETS_DIR)


def _check_classes(path: Path, config: dict[str, Any]) -> None:
    names, number = config.get("names"), config.get("nc")
    if names is None and number is None:
        raise UnlearnError(f"{str(path)!r} has neither 'names' nor 'nc'. List its classes.")
    if names is not None and not isinstance(names, list | dict):
        raise UnlearnError(f"'names' in {str(path)!r} is {names!r}. Make it a list or a mapping.")
    if names is not None and isinstance(number, int) and number != len(names):
        raise UnlearnError(
            f"{str(path)!r} has 'nc: {number}' but {len(names)} names. Make them agree."
        )


def _root(path: Path, value: object) -> Path:
    if not value:
        return path.parent
    if not isinstance(value, str):
        raise UnlearnError(f"'path' in {str(path)!r} is {value!r}. Make it one folder's path.")
    root = Path(value)
    return root if root.exists() or root.is_absolute() else datasets_directory() / root


def _entries(path: Path, root: Path, split: str, value: object) -> list[Path]:
    if not value:
        if split in _REQUIRED:
            raise UnlearnError(f"{str(path)!r} has no {split!r} split. Add a '{split}:' line.")
        return []
    names = value if isinstance(value, list) else [value]
    entries = []
    for name in names:
        if not isinstance(name, str):
            raise UnlearnError(
                f"{split!r} in {str(path)!r} holds {name!r}. Give a folder, a text file or a "
                "list of them."
            )
        entry = root / name
        if not os.path.exists(entry) and name.startswith("../"):  # As Roboflow writes them.
            entry = root / name[3:]
        if os.path.exists(entry):
            entries.append(Path(os.path.normpath(entry)))
        elif split in _REQUIRED:
            raise UnlearnError(
                f"The {split!r} split of {str(path)!r} names {str(entry)!r}, which does not "
                "exist. Correct the path, or fetch the data yourself: 'download:' is never run."
            )
    return entries


def _home(entry: Path) -> Path:
    """The folder that holds an entry's images and their annotations."""
    real = entry.resolve()
    head, found, _ = f"{real}{os.sep}".rpartition(_IMAGES)
    return Path(head) if found else real if real.is_dir() else real.parent


def _images(entry: Path, bounds: Bounds) -> list[str]:
    bounds.check(entry)
    entry = entry.resolve()
    if entry.is_dir():
        return list(walk(str(entry), bounds, skip="."))
    images = []
    for number, line in enumerate(read_text(entry).splitlines(), start=1):
        path = listed_path(line.strip(), entry)
        if not is_image(path):
            continue
        if os.path.basename(path).startswith("."):
            raise UnlearnError(
                f"Line {number} of {str(entry)!r} names the hidden file {line!r}, which "
                "Ultralytics would not see in a version's folder. Rename it."
            )
        images.append(os.path.join(os.getcwd(), path))
    return images


def annotation_directories(directory: str, masks: object) -> dict[str, str]:
    head, found, tail = f"{directory}{os.sep}".rpartition(_IMAGES)
    if not found:
        return {"labels": directory}
    kinds = {"labels": "labels", "depth": "depth", "masks": masks}
    places = {kind: os.path.join(head, str(name), tail) for kind, name in kinds.items() if name}
    return {kind: place.rstrip(os.sep) for kind, place in places.items() if os.path.isdir(place)}
