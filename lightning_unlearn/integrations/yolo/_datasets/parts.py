"""The project's own copy of images and annotations, in parts that versions share.

A part is a run of images from one directory. Its files lie in ``<id>/images``, ``<id>/labels``
and so on, and ``<id>.json`` describes them. Creating a small file costs several times as much as
reading it, so a part of a large split waits in one ``<id>.pack`` until its files are needed.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.files import (
    link_or_copy,
    read_bytes,
    read_json,
    write_json,
)
from lightning_unlearn.integrations.yolo._datasets.images import sha256, stem
from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.shared_folders import SharedFolder

_DIGEST_LENGTH = 64


@dataclass
class Part:
    id: str
    images: list[str]
    """Content hashes."""
    sizes: list[int]
    annotations: dict[str, list[str | None]]
    """For each kind and image, the file's content hash followed by its suffix."""
    names: list[str | None]
    """None once the image has been purged."""
    originals: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The image and the file size by the hash of a JPEG from before it was re-encoded."""
    places: list[dict[str, str]] = field(default_factory=list)
    """Where the files came from: the directories of the images and of each kind."""
    stamps: list[str] = field(default_factory=list)
    """Hashes of the sizes and times of source files that are known to have this content."""

    def files(self, row: int) -> dict[str, str]:
        """The content hash of an image and of its annotations, by path within the part."""
        name = self.names[row]
        if name is None:
            return {}
        files = {f"images/{name}": self.images[row]}
        for kind, column in self.annotations.items():
            if entry := column[row]:
                files[f"{kind}/{stem(name)}{entry[_DIGEST_LENGTH:]}"] = entry[:_DIGEST_LENGTH]
        return files

    def path(self, name: str) -> str:
        """Where the image of that name was found."""
        return os.path.join(self.places[0]["images"], name)

    def files_without(self, images: Collection[str] = ()) -> dict[str, str]:
        kept = (row for row, image in enumerate(self.images) if image not in images)
        return {path: digest for row in kept for path, digest in self.files(row).items()}

    @cached_property
    def rows(self) -> list[str]:
        """The manifest's lines: an image's hash, then those of its annotations."""
        rows = self.images
        for kind, column in sorted(self.annotations.items()):
            pairs = zip(rows, column, strict=True)
            rows = [f"{row} {kind}:{entry}" if entry else row for row, entry in pairs]
        return rows

    def select(self, rows: list[int]) -> "Part":
        """A new part, as yet without an id."""
        images = [self.images[row] for row in rows]
        return Part(
            "",
            images,
            [self.sizes[row] for row in rows],
            {kind: [column[row] for row in rows] for kind, column in self.annotations.items()},
            [self.names[row] for row in rows],
            {old: new for old, new in self.originals.items() if new[0] in images},
            list(self.places),
        )


class Pool:
    """One operation's view of the parts. ``keyed`` hashes text under the store's key."""

    def __init__(self, shared: SharedFolder, keyed: Callable[[str], str]) -> None:
        shared.fetch()
        self._shared, self.folder = shared, shared.path
        self.keyed = keyed
        self._lock = FileLock(self.folder.with_suffix(".lock"), is_singleton=True)
        self._unsaved: dict[str, Part] = {}

    @cached_property
    def parts(self) -> dict[str, Part]:
        names = sorted(os.listdir(self.folder)) if self.folder.is_dir() else []
        records = (read_json(self.folder / name) for name in names if name.endswith(".json"))
        return {record["id"]: Part(**record) for record in records}

    def __getitem__(self, part: str) -> Part:
        if part not in self.parts:
            raise UnlearnError(
                f"{str(self.folder / part)!r}.json, a piece of a version's manifest, is missing. "
                "Restore the store from a backup."
            )
        return self.parts[part]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Whoever changes the pool or a version's folder holds this lock. It is re-entrant."""
        with explain_write_errors(self._lock.lock_file):
            acquired = self._lock.acquire()
        with acquired, self._shared.changing():
            yield

    def holding(self, images: Collection[str]) -> Iterator[tuple[Part, int]]:
        """Each part and row that has one of these images."""
        wanted = set(images)
        for part in self.parts.values():
            if not wanted.isdisjoint(part.images):
                yield from ((part, row) for row, i in enumerate(part.images) if i in wanted)

    def paths(self, images: Collection[str]) -> Iterator[tuple[str, str]]:
        """Each of these images that is not purged, with each place where it was found."""
        for part, row in self.holding(images):
            if name := part.names[row]:
                yield part.images[row], part.path(name)

    def add(self, part: Part, contents: Mapping[str, bytes | str], *, pack: bool = False) -> Part:
        """Keep a part's files, given as bytes or as a file to link to. ``save`` makes it last."""
        part.annotations = {kind: rows for kind, rows in part.annotations.items() if any(rows)}
        text = "\0".join([*part.rows, *filter(None, part.names)])
        listed = sha256(text.encode("utf-8", "surrogatepass"))
        part.id = self.keyed(listed)[:24]
        known = self.parts.get(part.id)
        if known is None or None in known.names:
            with explain_write_errors(self.folder):
                self._write(part.id, contents, pack=pack and known is None)
        if known:
            part.originals |= known.originals
            part.places += [place for place in known.places if place not in part.places]
            part.stamps += known.stamps[:3]
        self.parts[part.id] = self._unsaved[part.id] = part
        return part

    def without(self, part: Part, images: Collection[str]) -> Part | None:
        """The part less these and any purged images, or None if that leaves nothing."""
        rows = [row for row, i in enumerate(part.images) if i not in images and part.names[row]]
        if len(rows) in (0, len(part.images)):
            return part if rows else None
        rest, directory = part.select(rows), str(self.directory(part))
        return self.add(rest, {path: f"{directory}/{path}" for path in rest.files_without()})

    def forget_names(self, images: Collection[str]) -> None:
        for part, row in self.holding(images):
            if part.names[row] is not None:
                part.names[row], part.stamps = None, []
                self._unsaved[part.id] = part
        self.save()

    def save(self) -> None:
        while self._unsaved:
            _, part = self._unsaved.popitem()
            write_json(
                self.folder / f"{part.id}.json",
                {f.name: getattr(part, f.name) for f in fields(part)},
            )
        # Before a version names them.
        self._shared.publish()

    def sweep(self) -> None:
        """Delete what a failed or interrupted operation wrote and never described."""
        with explain_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            for half_built in self.folder.parent.glob("versions/*.tmp"):
                shutil.rmtree(half_built)
            names = set(os.listdir(self.folder))
            for name in names:
                part, _, suffix = name.partition(".")
                unpacked = suffix == "pack" and part in names
                if f"{part}.json" not in names or suffix.endswith(("tmp", "partial")) or unpacked:
                    path = self.folder / name
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def directory(self, part: Part) -> Path:
        """The folder of a part's files, which are unpacked if need be."""
        directory, pack = self.folder / part.id, self.folder / f"{part.id}.pack"
        if os.path.exists(pack):
            with self.locked(), explain_write_errors(directory):
                if not directory.exists():
                    self._write(part.id, _unpacked(pack), pack=False)
                pack.unlink(missing_ok=True)
        return directory

    def reader(self, part: Part) -> Callable[[str], bytes | None]:
        """Gives a part's file by its path, or None if that is gone, without unpacking."""
        pack, folder = self.folder / f"{part.id}.pack", f"{self.folder / part.id}/"
        packed = _unpacked(pack) if pack.exists() else {}

        def read(path: str) -> bytes | None:
            try:
                return packed[path] if path in packed else read_bytes(folder + path)
            except FileNotFoundError:
                return None

        return read

    def images(self, part: Part, wanted: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """The hash and the bytes of each wanted image that is still there."""
        read = self.reader(part)
        for image, name in zip(part.images, part.names, strict=True):
            if name is not None and image in wanted and (content := read(f"images/{name}")):
                yield image, content

    def contents(self, images: Collection[str]) -> dict[str, bytes]:
        """The bytes of those of these images that are still there, by hash."""
        found: dict[str, bytes] = {}
        lacking = set(images)
        for part in self.parts.values():
            if not lacking.isdisjoint(part.images):
                found |= self.images(part, lacking)
                lacking -= found.keys()
        return found

    def _write(self, part: str, contents: Mapping[str, bytes | str], *, pack: bool) -> None:
        if pack:
            bodies = [
                c if isinstance(c, bytes) else Path(c).read_bytes() for c in contents.values()
            ]
            index = json.dumps(dict(zip(contents, map(len, bodies), strict=True)))
            (self.folder / f"{part}.pack").write_bytes(b"".join([index.encode(), b"\n", *bodies]))
            return
        final, scratch = self.folder / part, self.folder / f"{part}.tmp"
        prefix = f"{scratch}{os.sep}"
        shutil.rmtree(scratch, ignore_errors=True)
        for kind in {path.partition("/")[0] for path in contents}:
            (scratch / kind).mkdir(parents=True)
        for path, content in contents.items():
            if isinstance(content, bytes):
                with open(prefix + path, "wb") as file:
                    file.write(content)
            else:
                link_or_copy(content, prefix + path)
        shutil.rmtree(final, ignore_errors=True)
        scratch.rename(final)


def _unpacked(pack: Path) -> dict[str, bytes]:
    with pack.open("rb") as file:
        try:
            return {path: file.read(size) for path, size in json.loads(file.readline()).items()}
        except ValueError as error:
            raise UnlearnError(
                f"{str(pack)!r}, which holds images of a version, is damaged. Restore the store "
                "from a backup."
            ) from error
