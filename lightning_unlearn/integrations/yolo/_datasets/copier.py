"""The copier that reads a listed dataset into the pool."""

import marshal
import os
import stat
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tqdm import tqdm

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.files import read_bytes
from lightning_unlearn.integrations.yolo._datasets.images import (
    CorruptImageError,
    as_trained,
    sha256,
    stem,
)
from lightning_unlearn.integrations.yolo._datasets.parts import Part, Pool
from lightning_unlearn.integrations.yolo._datasets.screen import Screen
from lightning_unlearn.integrations.yolo._datasets.sources.inventory import (
    ANNOTATION_SUFFIXES,
    ImageGroup,
    Inventory,
)

LARGE_SPLIT = 2048
"""A split of more images is cut into parts, so that a small change rewrites little."""
PART_IMAGES = 128
_SMALL_FILE = 64 * 1024

_FileStatus = tuple[str, int, int, int, int]
"""A file's path, size and inode, and its two times: copying tools set the first one back."""


@dataclass
class DatasetCopier:
    """Copies a dataset's files into the pool, reading only the parts that have changed."""

    pool: Pool
    inventory: Inventory
    screen: Screen
    link: bool = False
    progress: bool = False
    placed: list[tuple[ImageGroup, Part]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """What is wrong with each image that could not be read, by path."""
    _earlier: list[Part] = field(default_factory=list)
    _checked: set[str] = field(default_factory=set)
    _directories: dict[str, str] = field(default_factory=dict)

    def copy(self) -> None:
        sizes: Counter[str] = Counter()
        for group in self.inventory.groups:
            sizes[group.split] += len(group.names)
        stamped = {stamp: part for part in self.pool.parts.values() for stamp in part.stamps}
        self._earlier = list(self.pool.parts.values())
        bar = tqdm(desc="Hashing", total=sizes.total(), unit=" images", disable=not self.progress)
        with bar:
            for whole in self.inventory.groups:
                large = sizes[whole.split] > LARGE_SPLIT
                for group in _cut(whole) if large else [whole]:
                    found = self._find(group)
                    stamp = sha256(marshal.dumps((found, group.labels), 2))
                    part = stamped.get(stamp)
                    if not part or self.screen.barred(group.directory, group.names, part.images):
                        part = self._read(group, found, stamp, large)
                    if part:
                        self.placed.append((group, part))
                    bar.update(len(group.names))

    def _find(self, group: ImageGroup) -> dict[str, list[_FileStatus | None]]:
        for directory in {group.directory, *group.annotations.values()} - self._checked:
            self.inventory.bounds.check(directory)
            self._checked.add(directory)
        prefix = group.directory + os.sep
        found = {"images": [self._stat(prefix + name) for name in group.names]}
        for kind, directory in group.annotations.items():
            bases = [directory + os.sep + stem(name) for name in group.names]
            column: list[_FileStatus | None] = [None] * len(bases)
            for suffix in ANNOTATION_SUFFIXES[kind]:
                pairs = zip(column, bases, strict=True)
                column = [file or self._stat(base + suffix) for file, base in pairs]
            found[kind] = column
        return found

    def _stat(self, path: str) -> _FileStatus | None:
        try:
            status = os.lstat(path)
            if not stat.S_ISREG(status.st_mode):
                self.inventory.bounds.check(path)
                if not os.path.isfile(path):
                    return None
                status = os.stat(path)
        except (OSError, ValueError):
            return None
        return path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _read(
        self, group: ImageGroup, found: dict[str, list[_FileStatus | None]], stamp: str, large: bool
    ) -> Part | None:
        kinds = [kind for kind in found if kind != "images"]
        part = Part("", [], [], {kind: [] for kind in kinds}, [])
        part.places = [{"images": group.directory, **group.annotations}]
        contents: dict[str, bytes | str] = {}
        linked = False
        for row, name in enumerate(group.names):
            file = found["images"][row]
            try:
                if file is None:
                    raise CorruptImageError("it is missing")
                original = _content(file[0], file[1])
                content = as_trained(original)
            except CorruptImageError as error:
                self.skipped[os.path.join(group.directory, name)] = str(error)
                continue
            image = sha256(content)
            part.images.append(image)
            part.sizes.append(len(content))
            part.names.append(name)
            if content is not original:
                part.originals[sha256(original)] = (image, len(original))
            twin = self._twin(image, content) if image in self._held else None
            if twin is None and self.link and content is original:
                twin = os.path.realpath(file[0])
            linked = linked or twin is not None
            contents[f"images/{name}"] = twin or content
            base = stem(name)
            for kind in kinds:
                entry = None
                if file := found[kind][row]:
                    suffix = file[0][file[0].rindex(".") :]
                    contents[f"{kind}/{base}{suffix}"] = content = _content(file[0], file[1])
                    entry = sha256(content) + suffix
                part.annotations[kind].append(entry)
            if group.labels is not None:
                contents[f"labels/{base}.txt"] = content = group.labels[name].encode()
                part.annotations.setdefault("labels", []).append(sha256(content) + ".txt")
        names = [name for name in part.names if name]
        if barred := self.screen.barred(group.directory, names, part.images):
            part = part.select([row for row in range(len(names)) if row not in barred])
            contents = {path: contents[path] for path in part.files_without()}
        if not part.images:
            return None
        if len(part.images) == len(group.names):
            part.stamps = [stamp]
        small = sum(part.sizes) < _SMALL_FILE * len(part.sizes)
        return self.pool.add(part, contents, pack=large and small and not linked)

    @cached_property
    def _held(self) -> dict[str, tuple[Part, str]]:
        return {
            image: (part, name)
            for part in self._earlier
            for image, name in zip(part.images, part.names, strict=True)
            if name
        }

    def _twin(self, image: str, content: bytes) -> str | None:
        """The pool's copy of an image, if that is intact."""
        part, name = self._held[image]
        if part.id not in self._directories:
            self._directories[part.id] = str(self.pool.directory(part))
        path = f"{self._directories[part.id]}/images/{name}"
        try:
            return path if _content(path, len(content)) == content else None
        except UnlearnError:
            return None


def _cut(group: ImageGroup) -> Iterator[ImageGroup]:
    """Cut after names chosen by their hash, so that adding an image moves no other cut."""
    start, last = 0, len(group.names)
    for end, name in enumerate(group.names, start=1):
        if end == last or not zlib.crc32(name.encode("utf-8", "surrogatepass")) % PART_IMAGES:
            yield replace(group, names=group.names[start:end])
            start = end


def _content(path: str, size: int) -> bytes:
    try:
        return read_bytes(path, size)
    except OSError as error:
        raise UnlearnError(f"Cannot read {path!r}: {error.strerror}.") from error
