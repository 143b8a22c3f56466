"""Every way in which Ultralytics lets a dataset name its images, read without side effects."""

import os
from collections.abc import Sequence
from pathlib import Path

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.yolo._datasets.sources.class_folders import list_class_folders
from lightning_unlearn.integrations.yolo._datasets.sources.data_yaml import list_yaml
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import Inventory
from lightning_unlearn.integrations.yolo._datasets.sources.ndjson import (
    is_local,
    list_ndjson,
    read_records,
)

__all__ = ["ARCHIVE_SUFFIXES", "Inventory", "is_copied_before_use", "list_dataset"]

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2", ".txz", ".tbz2")


def list_dataset(
    data: str | Path, task: str | None = None, roots: Sequence[Path] = (), base: Path | None = None
) -> Inventory:
    """List what ``model.train(data=data)`` would read. Nothing is downloaded, run or written."""
    path = Path(os.path.abspath(data))
    suffix = path.suffix.lower()
    if not os.path.exists(path):
        raise UnlearnError(
            f"The dataset {str(data)!r} does not exist. Give the path of a data.yaml, an NDJSON "
            "file or a classification folder on this machine."
        )
    if path.is_dir():
        config = None if task == "classify" else _yaml_in(path, anywhere=task is not None)
        return list_yaml(config, roots) if config else list_class_folders(path, roots)
    if suffix == ".ndjson":
        return list_ndjson(path, roots)
    if suffix in (".yaml", ".yml") and task != "classify":
        return list_yaml(path, roots, base)
    mend = "Unpack it first." if suffix in ARCHIVE_SUFFIXES else "Give one of those."
    raise UnlearnError(
        f"{str(data)!r} is not a data.yaml, an NDJSON file or, for classification, a folder. {mend}"
    )


def _yaml_in(folder: Path, *, anywhere: bool) -> Path | None:
    patterns = ["*.yaml", "*.yml", *(["**/*.yaml", "**/*.yml"] if anywhere else [])]
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        chosen = found if len(found) == 1 else [p for p in found if p.stem == folder.stem]
        if len(chosen) == 1:
            return chosen[0]
        if found:
            raise UnlearnError(
                f"{str(folder)!r} holds several YAML files: {some([p.name for p in found])}. "
                "Give the path of one."
            )
    if anywhere:
        raise UnlearnError(f"{str(folder)!r} holds no data.yaml. Give the path of one.")
    return None


def is_copied_before_use(data: Path, task: str | None) -> bool:
    """Whether Ultralytics trains on a copy that cannot be worked out from ``data`` alone."""
    suffix = data.suffix.lower()
    if data.is_file():
        return suffix in ARCHIVE_SUFFIXES or (
            suffix == ".ndjson" and not is_local(read_records(data)[0])
        )
    return task == "classify" and data.is_dir() and not (data / "train").is_dir()
