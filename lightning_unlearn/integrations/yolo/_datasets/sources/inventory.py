"""The images of a dataset, in the order in which Ultralytics reads them."""

import codecs
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.images import is_image

ANNOTATION_SUFFIXES = {
    "labels": (".txt",),
    "masks": (".png", ".tif", ".tiff", ".bmp", ".webp", ".jpg", ".jpeg"),
    "depth": (".png", ".npy"),
}


@dataclass
class ImageGroup:
    """Consecutive images of one split that lie in one directory, their names ascending."""

    split: str
    target: str
    """The directory that they go to in a version, such as ``images/train`` or ``val/cat``."""
    directory: str
    names: list[str]
    annotations: dict[str, str] = field(default_factory=dict)
    """The directory of each kind of annotation."""
    labels: dict[str, str] | None = None
    """The label text by image name, for a dataset that has no label files."""


@dataclass
class Bounds:
    """The folders that a dataset may read from, and that a purge may therefore delete from."""

    roots: list[Path]

    def holds(self, path: str | Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(root) for root in self.roots)

    def check(self, path: str | Path) -> None:
        if not self.holds(path):
            raise UnlearnError(
                f"{str(path)!r} leads to {os.path.realpath(path)!r}, outside the dataset in "
                f"{str(self.roots[0])!r}. Move the file into the dataset, or allow its folder "
                "with YOLOProject(..., roots=[folder]) or --root."
            )


@dataclass
class Inventory:
    source: Path
    groups: list[ImageGroup]
    bounds: Bounds
    files: dict[str, str]
    """The text of a version's own files, such as ``data.yaml``."""
    folders: list[str] = field(default_factory=list)
    """Directories that a version needs even when they are empty."""
    lists: list[str] = field(default_factory=list)
    """Files that name images one a line."""


def grouped(split: str, target: str, paths: Iterable[str]) -> list[ImageGroup]:
    groups: list[ImageGroup] = []
    current, names = None, [""]
    for path in paths:
        directory, _, name = path.rpartition(os.sep)
        # A list may name an image twice, to train on it twice as often.
        if directory != current or name <= names[-1]:
            current, names = directory, []
            groups.append(ImageGroup(split, target, directory, names))
        names.append(name)
    return groups


def walk(
    directory: str, bounds: Bounds, skip: str, above: frozenset[str] = frozenset()
) -> Iterator[str]:
    """The images beneath a directory, less whatever has a name that starts with ``skip``."""
    bounds.check(directory)
    real = os.path.realpath(directory)
    if real in above:
        raise UnlearnError(f"{directory!r} links to a folder that holds it. Remove the link.")
    try:
        with os.scandir(directory) as found:
            entries = [entry for entry in found if not entry.name.startswith(skip)]
    except OSError as error:
        raise UnlearnError(f"Cannot list {directory!r}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from walk(entry.path, bounds, skip, above | {real})
        elif is_image(entry.name):
            yield entry.path


def encoding_of(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(encoding_of(content))
    except OSError as error:
        raise UnlearnError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UnlearnError(
            f"{str(path)!r} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from error
