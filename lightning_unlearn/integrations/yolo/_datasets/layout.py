"""A version's folder: built from the pool, and checked against the manifest."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.copier import LARGE_SPLIT
from lightning_unlearn.integrations.yolo._datasets.files import link_or_copy, read_bytes
from lightning_unlearn.integrations.yolo._datasets.images import is_image, sha256
from lightning_unlearn.integrations.yolo._datasets.parts import Part, Pool


class PartPlacement(NamedTuple):
    split: str
    target: str
    part: str


@dataclass(frozen=True)
class Manifest:
    placements: list[PartPlacement]
    files: dict[str, str]
    folders: list[str]

    @property
    def classifies(self) -> bool:
        return "data.yaml" not in self.files

    def digest(self, pool: Pool) -> str:
        """Covers the settings and each image's place and content, but no name."""
        lines = [json.dumps([self.files, self.folders], sort_keys=True)]
        for _, target, part in self.placements:
            lines.append(f"{target} " + f"\n{target} ".join(pool[part].rows))
        return sha256("\n".join(lines).encode("utf-8", "surrogatepass"))

    def shelves(self, pool: Pool) -> list["Shelf"]:
        """Numbered subfolders keep the source's order, which decides the batches."""
        totals = Counter(placement.target for placement in self.placements)
        sizes: Counter[str] = Counter()
        for split, _, part in self.placements:
            sizes[split] += len(pool[part].images)
        shelves = []
        taken: Counter[str] = Counter()
        for split, target, part in self.placements:
            directory = f"{target}/{taken[target]:06d}" if totals[target] > 1 else target
            taken[target] += 1
            # Ultralytics does not follow links to folders when it counts a class's images.
            whole = sizes[split] > LARGE_SPLIT and totals[target] > 1 and not self.classifies
            shelves.append(Shelf(split, directory, pool[part], whole))
        return shelves


@dataclass(frozen=True)
class Shelf:
    """Where a part lies in a version. With ``whole``, one link stands for all of its files."""

    split: str
    directory: str
    part: Part
    whole: bool

    def path(self, in_part: str) -> str:
        """The version's path for a path within the part, such as ``labels/a.txt``."""
        kind, slash, name = in_part.partition("/")
        if kind == "images":
            return f"{self.directory}{slash}{name}"
        return f"{kind}{self.directory.removeprefix('images')}{slash}{name}"


def build(folder: Path, manifest: Manifest, pool: Pool) -> None:
    scratch = folder.with_suffix(".tmp")
    shutil.rmtree(scratch, ignore_errors=True)
    for name in ["", *manifest.folders]:
        (scratch / name).mkdir(parents=True, exist_ok=True)
    for name, text in manifest.files.items():
        (scratch / name).write_bytes(text.encode())
    up = os.path.relpath(pool.folder, folder)
    for shelf in manifest.shelves(pool):
        source = str(pool.directory(shelf.part))
        kinds = ["images", *shelf.part.annotations]
        from_root = f"{up}/{shelf.part.id}"
        if shelf.whole and all(_link(scratch, shelf.path(k), f"{from_root}/{k}") for k in kinds):
            continue
        for kind in kinds:
            (scratch / shelf.path(kind)).mkdir(parents=True, exist_ok=True)
        for path in shelf.part.files_without():
            # Labels get edited in place, and through a link the edit would reach every version.
            place = link_or_copy if path.startswith("images/") else shutil.copyfile
            if os.path.exists(f"{source}/{path}"):
                place(f"{source}/{path}", f"{scratch}/{shelf.path(path)}")
    scratch.rename(folder)


def copy_out(folder: Path, manifest: Manifest, pool: Pool) -> dict[str, str]:
    """Build a version outside the store, which is only read. Returns each image's hash by path."""

    def inside(name: str) -> Path:
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise UnlearnError(f"The version's manifest names {name!r}, which is outside it.")
        return path

    def write(name: str, content: bytes) -> None:
        inside(name).parent.mkdir(parents=True, exist_ok=True)
        inside(name).write_bytes(content)

    for name in manifest.folders:
        inside(name).mkdir(parents=True, exist_ok=True)
    for name, text in manifest.files.items():
        write(name, text.encode())
    images = {}
    for shelf in manifest.shelves(pool):
        read = pool.reader(shelf.part)
        for path, digest in shelf.part.files_without().items():
            if (content := read(path)) is None or sha256(content) != digest:
                raise UnlearnError(f"The store's copy of {path!r} is missing or was changed.")
            write(shelf.path(path), content)
            if path.startswith("images/"):
                images[str(inside(shelf.path(path)))] = digest
    return images


def _link(root: Path, name: str, folder: str) -> bool:
    """Link ``name`` to ``folder``. Both are relative to ``root``, so that the store can move."""
    link = f"{root}/{name}"
    if not os.path.isdir(os.path.dirname(link)):
        os.makedirs(os.path.dirname(link))
    try:
        target = os.path.normpath("../" * name.count("/") + folder)
        os.symlink(target, link, target_is_directory=True)
    except OSError:  # Windows asks for a privilege.
        return False
    return True


def faults(
    folder: Path, manifest: Manifest, pool: Pool, excused: Collection[str], progress: bool
) -> Iterator[str]:
    """Read every file again. The ``excused`` images may be missing or changed."""
    built, known = folder.exists(), set(manifest.files)
    for shelf in tqdm(manifest.shelves(pool), "Checking", unit=" parts", disable=not progress):
        files, directory = shelf.part.files_without(excused), pool.directory(shelf.part)
        yield from _differences(directory, files)
        if built:
            known.update(map(shelf.path, shelf.part.files_without() if excused else files))
            kinds = ("images", *shelf.part.annotations)
            if not all(_is_same(folder / shelf.path(kind), directory / kind) for kind in kinds):
                own = {
                    shelf.path(path): digest
                    for path, digest in files.items()
                    if not _is_same(f"{folder}/{shelf.path(path)}", f"{directory}/{path}")
                }
                yield from _differences(folder, own)
    if built:
        yield from _differences(folder, {n: sha256(t.encode()) for n, t in manifest.files.items()})
        for place, _, names in os.walk(folder, followlinks=True):
            prefix = "".join(f"{name}/" for name in Path(place).relative_to(folder).parts)
            for name in (name for name in names if prefix + name not in known):
                if (is_image(name) or name.endswith(".txt")) and not name.startswith("."):
                    yield f"{Path(place, name)} was added"


def _is_same(one: str | Path, other: str | Path) -> bool:
    try:
        first, second = os.stat(one), os.stat(other)
    except OSError:
        return False
    # Some file systems give every file the number 0.
    return bool(first.st_ino) and os.path.samestat(first, second)


def _differences(root: Path, expected: dict[str, str]) -> Iterator[str]:
    prefix = f"{root}/"
    for name, digest in expected.items():
        try:
            if sha256(read_bytes(prefix + name)) != digest:
                yield f"{root / name} was changed"
        except FileNotFoundError:
            yield f"{root / name} is missing"
        except OSError as error:
            yield f"{root / name} cannot be read ({error.strerror})"
