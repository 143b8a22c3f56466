"""Where an erased image lingers in datasets: the source, its copies, and older versions."""

import glob
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.images import is_image
from lightning_unlearn.integrations.yolo._datasets.names import is_exported
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.photographs import Photographs
from lightning_unlearn.integrations.yolo._datasets.queries import Found
from lightning_unlearn.integrations.yolo._datasets.sources.data_yaml import (
    annotation_directories,
    datasets_directory,
    listed_path,
)
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import (
    ANNOTATION_SUFFIXES,
    Bounds,
    encoding_of,
)
from lightning_unlearn.integrations.yolo._datasets.sources.ndjson import image_path
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog
from lightning_unlearn.integrations.yolo._request.pixel_caches import caches_of
from lightning_unlearn.store import Leftover
from lightning_unlearn.store.files import file_digest, remove_half_written, write_atomically


@dataclass(frozen=True)
class _Mention(Leftover):
    """A list of images. A purge takes out the erased images' lines, and keeps the file."""

    path: Path
    rest: bytes = b""

    def delete(self) -> bool:
        try:
            if file_digest(self.path) != self.digest:
                return False
            target = self.path.resolve()
            remove_half_written(target.parent, glob.escape(target.name))
            write_atomically(target, self.rest)
        except (OSError, UnlearnError):  # It stays in the result's leftovers.
            return False
        return True


class DataLeftovers:
    """Searches only folders that a version was read from, and Ultralytics' copies of them."""

    def __init__(self, catalog: Catalog, pool: Pool, found: Found) -> None:
        self._catalog, self._pool, self._images = catalog, pool, found.hashes
        self._sources = [source for _, source in catalog.sources()]
        self._rows = list(pool.holding(self._images))
        self._given = list(found.files.values())
        self._digests = set(self._images)
        self.misplaced_caches: list[Path] = []
        """After ``find``, the pixel caches that hold an erased picture under another's name."""
        self._sizes = {part.sizes[row] for part, row in self._rows}
        self._sizes |= {path.stat().st_size for path in found.files.values()}
        for part, _ in self._rows:
            for original, (image, size) in part.originals.items():
                if image in self._images:
                    self._digests.add(original)
                    self._sizes.add(size)
        self._copies = sorted(set(self._copied_folders()))
        roots = [Path(root) for source in self._sources for root in source["roots"]]
        self._bounds = Bounds([catalog.folder, *roots, *self._copies])
        self._annotations: dict[str, set[tuple[str, str]]] = {}
        for place in (place for part in pool.parts.values() for place in part.places):
            kinds = {(kind, folder) for kind, folder in place.items() if kind != "images"}
            self._annotations.setdefault(place["images"], set()).update(kinds)

    def lost_sources(self) -> int:
        """The number of datasets that held the images and are no longer where they were."""
        lost = (s for s in self._holders() if not any(map(os.path.isdir, s["directories"])))
        return len({source["path"] for source in lost})

    def find(self) -> list[Leftover]:
        outside = self._in_sources()
        files = [file for image in sorted(outside) for file in self._with_companions(image)]
        # A pixel cache outlives its image, even one that another has since replaced.
        files += [image.with_suffix(".npy") for image in (*outside, *self._recorded_paths())]
        inside: list[Path] = []
        copies: list[Path] = []
        directories: set[Path] = set()
        for cached, paths in self._in_versions():
            directories.update(cached)
            copies += paths[:1]
            # Through a version's link to a whole part, these are the pool's files.
            inside += [p.parent.resolve() / p.name for p in (*paths, paths[0].with_suffix(".npy"))]
        directories |= set(map(Path, self._annotations)) | {image.parent for image in outside}
        directories |= {file.parent for file in files}
        directories |= {Path(d) for kinds in self._annotations.values() for _, d in kinds}
        named = {*files, *inside}
        self.misplaced_caches = sorted(set(self._pixel_caches(outside)) - named)
        files += self.misplaced_caches
        caches = _caches(directories, [*outside, *self._recorded_paths(), *copies])
        # A link goes before its target, whose content is what identifies it.
        paths = sorted({*files, *inside, *caches}, key=lambda path: (not path.is_symlink(), path))
        leftovers = [
            Leftover(path, file_digest(path) if self._bounds.holds(path.parent) else None)
            for path in paths
            if path.is_file()
        ]
        return [*leftovers, *self._mentions(outside), *self._containers(), *self._new_exports()]

    def _copied_folders(self) -> Iterator[Path]:
        for source in self._sources:
            for path in map(Path, filter(None, (source["path"], source["copied_from"]))):
                if path.suffix.lower() == ".ndjson":
                    converted = f"{glob.escape(path.stem)}-{'[0-9a-f]' * 8}"
                    for pattern in (converted, ".ndjson-assets"):
                        yield from map(Path.resolve, datasets_directory().glob(pattern))
                elif (split := Path(f"{path.resolve()}_split")).is_dir():
                    yield from (path.resolve(), split)

    def _in_sources(self) -> set[Path]:
        """The images by their content, and the paths of those that were deleted by hand."""
        images = set()
        for directory in self._source_directories():
            with os.scandir(directory) as entries:
                for entry in entries:
                    fits = entry.is_file() and entry.stat().st_size in self._sizes
                    if fits and is_image(entry.name) and file_digest(Path(entry)) in self._digests:
                        images |= {Path(entry), Path(entry).resolve()}
        return images | {path for path in self._recorded_paths() if not path.exists()}

    def _source_directories(self) -> list[str]:
        directories = {directory for source in self._sources for directory in source["directories"]}
        directories |= {directory for copy in self._copies for directory, _, _ in os.walk(copy)}
        return sorted(filter(os.path.isdir, directories))

    def _pixel_caches(self, outside: set[Path]) -> Iterator[Path]:
        """By their content, in the sources and beside the store's copies."""
        pool = self._pool
        directories = set(map(Path, self._source_directories()))
        for version in filter(lambda version: version.location.exists(), self._catalog.all()):
            shelves = version.manifest.shelves(pool)
            directories |= {(version.location / shelf.directory).resolve() for shelf in shelves}

        def contents() -> Iterator[bytes]:
            held = pool.contents(self._images)
            yield from held.values()
            if len(held) < len(self._images):
                yield from (p.read_bytes() for p in (*self._given, *outside) if p.is_file())

        return caches_of(contents(), directories)

    def _recorded_paths(self) -> Iterator[Path]:
        for part, row in self._rows:
            if name := part.names[row]:
                yield from (Path(place["images"], name) for place in part.places)

    def _with_companions(self, image: Path) -> Iterator[Path]:
        yield image
        namesakes = image.parent.glob(f"{glob.escape(image.stem)}.*")
        others = [p for p in namesakes if is_image(p.name) and p.stem == image.stem]
        if any(file_digest(other) not in self._digests for other in others if other.is_file()):
            return  # An image that stays has the same label.
        directory = str(image.parent)
        kinds = self._annotations.get(directory)
        if kinds is None and "images" in image.parts:
            kinds = set(annotation_directories(directory, "masks").items())
        for kind, folder in kinds or ():
            yield from (Path(folder, image.stem + suffix) for suffix in ANNOTATION_SUFFIXES[kind])

    def _in_versions(self) -> Iterator[tuple[list[Path], list[Path]]]:
        """For each copy in the store: folders that may have a cache, and the copy's files."""
        own: dict[str, list[list[str]]] = {}
        for part, row in self._rows:
            needed = part.files_without(self._images)
            if paths := [path for path in part.files(row) if path not in needed]:
                own.setdefault(part.id, []).append(paths)
                directory = self._pool.directory(part)
                yield [], [directory / path for path in paths]
        for version in filter(lambda version: version.location.exists(), self._catalog.all()):
            shelves = version.manifest.shelves(self._pool)
            firsts = {shelf.split: shelf for shelf in reversed(shelves)}
            for shelf in shelves:
                # Ultralytics names a split's cache after the folder of its first annotation.
                kinds = ("images", *ANNOTATION_SUFFIXES)
                cached = [version.location / firsts[shelf.split].path(kind) for kind in kinds]
                for paths in own.get(shelf.part.id, ()):
                    yield cached, [version.location / shelf.path(path) for path in paths]

    def _mentions(self, images: set[Path]) -> Iterator[Leftover]:
        # A relative line can fit another dataset's image too, so each list sees only its own.
        lists: dict[Path, set[Path]] = {}
        for source in self._sources:
            directories = set(map(Path, source["directories"]))
            own = {image for image in images if image.parent in directories}
            for name in source["lists"]:
                lists.setdefault(Path(name), set()).update(own)
        for path in sorted(filter(Path.is_file, lists)):
            content = path.read_bytes()
            encoding = encoding_of(content)
            lines = list(io.StringIO(content.decode(encoding, "surrogateescape"), newline=""))
            kept = [line for line in lines if not _names(line, lines[0], path, lists[path])]
            if len(kept) < len(lines):
                rest = "".join(kept).encode(encoding, "surrogateescape")
                yield _Mention(path, file_digest(path), rest=rest)

    def _containers(self) -> Iterator[Leftover]:
        """Archives and NDJSON files of URLs, which also hold other images and are only listed."""
        for source in self._holders():
            if os.path.isfile(container := source["copied_from"] or ""):
                yield Leftover(Path(container), None)

    def _new_exports(self) -> Iterator[Leftover]:
        """Copies that an export has put in a source since. No version has them, so they stay."""
        photographs = Photographs(self._catalog.store, self._pool)
        recorded = {name for part in self._pool.parts.values() for name in part.names}
        for directory in self._source_directories():
            for name in filter(is_exported, sorted(os.listdir(directory))):
                path = Path(directory, name)
                if name not in recorded and is_image(name) and path.is_file():
                    is_like = photographs.likeness(name, "", path.read_bytes) != "different"
                    if is_like and file_digest(path) not in self._digests:
                        yield Leftover(path, None)

    def _holders(self) -> list[dict[str, Any]]:
        """The sources that held one of the images."""
        places = {place["images"] for part, _ in self._rows for place in part.places}
        return [source for source in self._sources if not places.isdisjoint(source["directories"])]


def _names(line: str, first: str, list_file: Path, images: set[Path]) -> bool:
    if list_file.suffix.lower() == ".ndjson":
        try:
            return image_path(list_file, json.loads(first), json.loads(line)) in images
        except (ValueError, KeyError, AttributeError, UnlearnError):
            return False
    named = listed_path(line.strip(), list_file.resolve())
    if os.path.isabs(named):
        return Path(named) in images
    return any(str(image).endswith(os.sep + named) for image in images)


def _caches(directories: Iterable[Path], images: Iterable[Path]) -> Iterator[Path]:
    """Label caches that name one of the images. They are pickles, so they are only searched."""
    names = {os.fsencode(os.path.join(image.parent.name, image.name)) for image in images}
    folders = {folder for directory in directories for folder in (directory, *directory.parents)}
    for cache in {folder.with_suffix(".cache") for folder in folders if folder.name}:
        if cache.is_file():
            content = cache.read_bytes()
            if content.startswith(b"\x93NUMPY") and any(name in content for name in names):
                yield cache
