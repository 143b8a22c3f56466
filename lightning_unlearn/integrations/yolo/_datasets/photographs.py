"""A photograph is all of its copies: those that share its upload's name and show its picture."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.barred import barred_among, barred_images
from lightning_unlearn.integrations.yolo._datasets.names import is_exported, upload_of
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from lightning_unlearn.integrations.yolo._datasets.matching import Likeness, Picture

_ENTRY = "yolo.photographs"


@dataclass
class Copies:
    """What a search for the copies of some images found. Each key is a content hash."""

    same: dict[str, str] = field(default_factory=dict)
    """For each copy, the image that led to it."""
    doubtful: dict[str, str] = field(default_factory=dict)
    """The path of each image that may or may not be a copy."""
    settled: list[dict[str, Any]] = field(default_factory=list)
    """What to record, since a purge deletes the names and pictures that showed it."""

    def refuse_doubtful(self) -> None:
        if self.doubtful:
            choices = "".join(f"\n  {image}  {path}" for image, path in self.doubtful.items())
            raise UnlearnError(
                "These images have the same upload's name as one that is to be erased, and their "
                "pictures do not settle whether they are its copies. Look at each, and add it to "
                f"the request or name it in unrelated= or --unrelated:{choices}"
            )

    def record(self, store: Store) -> None:
        if self.settled:
            with store.journal.transaction():
                store.journal.append(_ENTRY, blob=store.journal.put_private(self.settled))


class _Group(NamedTuple):
    """The images that one request erased under one upload's name, and that are still barred."""

    images: set[str]
    has_exports: bool
    is_whole: bool
    """False once a cancellation or a readmission has freed some."""


class Photographs:
    """One operation's view of the uploads in the pool, and of those that were erased."""

    def __init__(self, store: Store, pool: Pool, files: Mapping[str, Path] | None = None) -> None:
        self._store, self._pool, self._files = store, pool, files or {}
        self._pictures: dict[str, Picture | None] = {}

    def exports_of(self, name: str) -> list[str]:
        """The images that were exported from an upload of this name."""
        return list(self._exports.get(upload_of(name), ()))

    def erased_exports_of(self, name: str) -> list[set[str]]:
        """The same for each request that has erased some, even if it has purged them."""
        return [group.images for group in self._groups_of(upload_of(name)) if group.has_exports]

    def path(self, image: str) -> str:
        return next(self._pool.paths({image}), (image, "(purged)"))[1]

    def copies_of(self, names: Iterable[tuple[str, str]], unrelated: Collection[str]) -> Copies:
        """``names`` are the file names of the wanted images, each with its hash."""
        uploads: dict[str, dict[str, bool]] = defaultdict(dict)
        for name, image in names:
            own = uploads[upload_of(name)]
            own[image] = own.get(image, False) or is_exported(name)
        copies, wanted = Copies(), {image for own in uploads.values() for image in own}
        for upload, own in uploads.items():
            done = set().union(*(g.images for g in self._groups_of(upload) if g.is_whole))
            if new := {image: flag for image, flag in own.items() if image not in done}:
                self._search(upload, new, {*wanted, *unrelated}, copies)
        for image in (*copies.same, *barred_among(self._store, list(copies.doubtful))):
            copies.doubtful.pop(image, None)
        return copies

    def settled_copies(self, images: Collection[str]) -> dict[str, str]:
        """Those that an earlier request found, each with the image that led to it."""
        return {
            c: image for image in images for c in self._settled.get(image, ()) if c not in images
        }

    def may_be_erased(self, name: str) -> bool:
        """Whether a file's name alone makes it worth comparing with the erased photographs."""
        if is_exported(name):
            return self._is_any_erased
        # The upload itself may turn up after its exported copies were erased.
        return self._is_any_export_erased and bool(self.erased_exports_of(name))

    def likeness(
        self, name: str, image: str, read: Callable[[], bytes], *, beside_a_copy: bool = False
    ) -> "Likeness":
        """How a file compares with the erased photographs of its upload's name.

        ``beside_a_copy`` says that its folder has one of them again, so that the file needs more
        in its favour than a picture that could not be matched.
        """
        upload = upload_of(name)
        members = self._members(upload)
        erased = self._barred & members.keys()
        erased.update(*(group.images for group in self._groups_of(upload)))
        if image in members:
            # Their requests have looked at it, or it has passed this screen since.
            erased -= self._settled.keys()
        if not erased:
            return "different"
        from lightning_unlearn.integrations.yolo._datasets.matching import Picture, compare

        picture = self._picture(image) if image in members else Picture.of(read())
        verdicts = set()
        for other in sorted(erased):
            verdicts.add(compare(self._picture(other), picture))
            if "same" in verdicts:
                return "same"
        if not (beside_a_copy or "doubtful" in verdicts):
            return "different"
        is_new = image not in members and erased <= self._settled.keys()
        kept = sorted(members.keys() - erased) if is_new else []
        is_kept = any(compare(self._picture(other), picture) == "same" for other in kept)
        return "different" if is_kept else "doubtful"

    def _search(self, upload: str, own: dict[str, bool], skipped: set[str], copies: Copies) -> None:
        """A copy's copies are followed too: two crops may share less than each with a third."""
        is_any_export = any(own.values()) or upload in self._exports
        members = self._members(upload) if is_any_export else {}
        others = {image: path for image, path in members.items() if image not in skipped}
        group = [(image, is_export, image) for image, is_export in own.items()]
        for image, is_export, first in group:
            for other, path in list(others.items()):
                if not (is_export or _is_export(path)):
                    continue
                likeness = self._compare(image, other)
                if likeness == "same":
                    copies.same[other] = first
                    group.append((other, _is_export(others.pop(other)), first))
                elif likeness == "doubtful":
                    copies.doubtful[other] = path
        images, flags, _ = zip(*group, strict=True)
        copies.doubtful |= self._unaccounted(upload, set(images), others)
        copies.settled.append(
            {"upload": self._pool.keyed(upload), "images": images, "exported": any(flags)}
        )

    def _unaccounted(self, upload: str, found: set[str], others: dict[str, str]) -> dict[str, str]:
        """Namesakes in a folder where fewer copies were found than its other uploads have.

        An export makes equally many of each, and a mosaic or a strong shear hides one's picture.
        """
        own = self._exports.get(upload, {})
        counts = Counter(os.path.dirname(own[image]) for image in found & own.keys())
        return {
            image: path
            for image, path in others.items()
            if (count := counts[folder := os.path.dirname(path)])
            and count < self._usual_copies(folder, upload)
        }

    def _usual_copies(self, folder: str, but: str) -> int:
        sizes = Counter(
            sum(os.path.dirname(path) == folder for path in paths.values())
            for upload, paths in self._exports.items()
            if upload != but
        )
        return next((size for size, _ in sizes.most_common() if size), 0)

    def _groups_of(self, upload: str) -> list["_Group"]:
        return self._groups.get(self._pool.keyed(upload), []) if self._groups else []

    def _compare(self, one: str, other: str) -> "Likeness":
        # SciPy takes longer to load than most traces take.
        from lightning_unlearn.integrations.yolo._datasets.matching import compare

        return compare(self._picture(one), self._picture(other))

    def _picture(self, image: str) -> "Picture | None":
        from lightning_unlearn.integrations.yolo._datasets.matching import Picture

        if image not in self._pictures:
            given = self._files.get(image)
            content = given.read_bytes() if given else self._pool.contents([image]).get(image)
            self._pictures[image] = Picture.of(content) if content else None
        return self._pictures[image]

    def _members(self, upload: str) -> dict[str, str]:
        """The path of each image that has this upload's name, by hash."""
        return self._plain.get(upload, {}) | self._exports.get(upload, {})

    @cached_property
    def _exports(self) -> dict[str, dict[str, str]]:
        return self._by_upload(exported=True)

    @cached_property
    def _plain(self) -> dict[str, dict[str, str]]:
        return self._by_upload(exported=False)

    def _by_upload(self, *, exported: bool) -> dict[str, dict[str, str]]:
        uploads: dict[str, dict[str, str]] = {}
        for part in self._pool.parts.values():
            for name, image in zip(part.names, part.images, strict=True):
                if name and is_exported(name) == exported:
                    uploads.setdefault(upload_of(name), {})[image] = part.path(name)
        return uploads

    @cached_property
    def _is_any_erased(self) -> bool:
        return self._store.erasures.all().bars_anything

    @cached_property
    def _is_any_export_erased(self) -> bool:
        return any(group.has_exports for own in self._groups.values() for group in own)

    @cached_property
    def _barred(self) -> set[str]:
        return set(barred_images(self._store, self._pool, self._store.erasures.all()))

    @cached_property
    def _groups(self) -> dict[str, list["_Group"]]:
        """By keyed upload."""
        store = self._store
        blobs = (entry.payload["blob"] for entry in store.records.others if entry.kind == _ENTRY)
        groups = [group for blob in blobs for group in store.journal.private(blob)]
        barred = barred_among(store, [image for group in groups for image in group["images"]])
        by_upload = defaultdict(list)
        for group in groups:
            if images := barred.intersection(group["images"]):
                is_whole = barred.issuperset(group["images"])
                by_upload[group["upload"]].append(_Group(images, group["exported"], is_whole))
        return by_upload

    @cached_property
    def _settled(self) -> dict[str, set[str]]:
        """Each barred image whose copies have been sought, with those copies."""
        settled: dict[str, set[str]] = {}
        for group in (group for own in self._groups.values() for group in own):
            for image in group.images:
                settled.setdefault(image, set()).update(group.images if group.has_exports else ())
        return settled


def _is_export(path: str) -> bool:
    return is_exported(Path(path).name)
