"""Dataset versions: immutable manifests, each with a folder that Ultralytics can train on."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.integrations.yolo._datasets.images import sha256
from lightning_unlearn.integrations.yolo._datasets.layout import (
    Manifest,
    PartPlacement,
    build,
    faults,
)
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.store import Store
from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.shared_folders import YOLO_PARTS


@dataclass(frozen=True)
class Image:
    """An image in one version.

    Attributes:
        hash: The SHA-256 of its content, which is its id in the store.
        name: Its file name, or None after a purge.
        version: The version's name.
        split: ``train``, ``val`` and so on.
        annotations: The hashes of its annotations, or its class.
    """

    hash: str
    name: str | None
    version: str
    split: str
    annotations: str


@dataclass(frozen=True)
class Difference:
    """What the second of two versions changes. A renamed image is not a change.

    Attributes:
        added: Images that only the second has.
        removed: Images that only the first has.
        relabelled: Images whose annotations or class changed.
        moved: Images that changed split.
        settings_changed: Whether the classes or other settings of the dataset changed.
    """

    added: list[Image]
    removed: list[Image]
    relabelled: list[Image]
    moved: list[Image]
    settings_changed: bool


@dataclass(frozen=True)
class Version:
    """One state of a dataset.

    Attributes:
        name: ``v1``, ``v2`` and so on.
        digest: SHA-256 of the manifest.
        created: When it was recorded.
        splits: The number of images in each split.
        parent: The version that this one was cut from, by a request or for a first phase.
        first_phase: Whether it lacks the withdrawable images, for a training's first phase.
    """

    name: str
    digest: str
    created: datetime
    splits: dict[str, int]
    parent: str | None
    _catalog: "Catalog" = field(repr=False, compare=False)
    _blob: str = field(repr=False, compare=False)
    first_phase: bool = field(default=False, kw_only=True)

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def manifest(self) -> Manifest:
        """Which of the store's images and settings it consists of."""
        content = json.loads(self._catalog.store.journal.ledger.get(self._blob))
        return Manifest(
            **content | {"placements": [PartPlacement(*p) for p in content["placements"]]}
        )

    @property
    def location(self) -> Path:
        """Where the folder lies, whether or not it has been built."""
        return self._catalog.folder / "versions" / self.name

    @property
    def folder(self) -> Path:
        """The dataset itself. It is built on first use, and again if it was deleted."""
        return self._build(self._catalog.pool())

    @property
    def data_yaml(self) -> Path:
        """What to give as ``data=``: the ``data.yaml`` or, for classification, the folder."""
        return self.folder if self.manifest.classifies else self.folder / "data.yaml"

    def _build(self, pool: Pool) -> Path:
        if not self.location.exists():
            with pool.locked(), explain_write_errors(self.location):
                if not self.location.exists():
                    build(self.location, self.manifest, pool)
        return self.location

    def images(self) -> list[Image]:
        """List its images.

        Returns:
            Every image, split by split, in the order in which Ultralytics reads them.
        """
        return list(images_in(self, self._catalog.pool()))

    def without(self, hashes: Collection[str]) -> "Version":
        """Cut the next version, less some images. It erases nothing, and touches no model.

        Args:
            hashes: The content hashes of the images to leave out.

        Returns:
            The new version, with its folder built.

        Raises:
            UnlearnError: If a split would be left empty, or the store cannot be written.
        """
        return self._cut(set(hashes), first_phase=self.first_phase)

    def _cut(self, hashes: set[str], *, first_phase: bool) -> "Version":
        pool = self._catalog.pool()
        with pool.locked():
            pool.sweep()
            require_splits_survive(self, pool, hashes)
            placements = [
                placement._replace(part=rest.id)
                for placement in self.manifest.placements
                if (rest := pool.without(pool[placement.part], hashes))
            ]
            manifest = replace(self.manifest, placements=placements)
            successor = self._catalog.add(pool, manifest, parent=self, first_phase=first_phase)
            successor._build(pool)
        return successor

    def compare(self, later: "Version") -> Difference:
        """Compare it with another version.

        Args:
            later: The other version.

        Returns:
            What ``later`` adds, removes, relabels and moves.
        """
        old, new = _by_hash(self.images()), _by_hash(later.images())

        def changed(facet: str) -> list[Image]:
            return [
                copies[0]
                for image, copies in new.items()
                if image in old
                and {getattr(c, facet) for c in copies} != {getattr(c, facet) for c in old[image]}
            ]

        before, after = self.manifest, later.manifest
        return Difference(
            added=[copy for image in new if image not in old for copy in new[image]],
            removed=[copy for image in old if image not in new for copy in old[image]],
            relabelled=changed("annotations"),
            moved=changed("split"),
            settings_changed=(before.files, before.folders) != (after.files, after.folders),
        )

    def check(self, *, excused: Collection[str] = ()) -> list[str]:
        """Hash every file again, and compare it with the manifest.

        Args:
            excused: The content hashes of images that may be missing or changed.

        Returns:
            A line for each file that was changed, lost or added. Empty if the version is intact.
        """
        pool = self._catalog.pool()
        if self.manifest.digest(pool) != self.digest:
            return [f"the manifest in {pool.folder} was changed"]
        return list(faults(self.location, self.manifest, pool, excused, self._catalog.progress))

    def require_intact(self, excused: Collection[str] = ()) -> None:
        """Refuse a version whose files fail :meth:`check`.

        Args:
            excused: The content hashes of images that may be missing or changed.

        Raises:
            UnlearnError: If a file was changed, lost or added.
        """
        if found := self.check(excused=excused):
            raise UnlearnError(
                f"Version {self.name} was edited on disk: {some(found)}. Put the files back as "
                f"they were. If only {str(self.location)!r} is affected, delete that folder and "
                "it is built again. To change data, edit the source and make a new version."
            )


def cut_for_first_phase(version: Version, withdrawable: set[str]) -> Version:
    """Such a version and its successors never stand for their dataset."""
    return version._cut(withdrawable, first_phase=True)


def images_in(version: Version, pool: Pool, hashes: set[str] | None = None) -> Iterator[Image]:
    """A version's images: all of them, or those that have one of the ``hashes``."""
    for split, target, name in version.manifest.placements:
        part = pool[name]
        if hashes is None or not hashes.isdisjoint(part.images):
            for image, file, row in zip(part.images, part.names, part.rows, strict=True):
                if hashes is None or image in hashes:
                    own = row.partition(" ")[2]
                    label = target.partition("/")[2] if version.manifest.classifies else own
                    yield Image(image, file, version.name, split, label)


def needs_successor(version: Version, pool: Pool, erased: set[str]) -> bool:
    """Whether it holds one of the ``erased`` images, or has lost one to a purge."""
    parts = (pool[placement.part] for placement in version.manifest.placements)
    return any(None in part.names or not erased.isdisjoint(part.images) for part in parts)


def require_splits_survive(version: Version, pool: Pool, hashes: set[str]) -> None:
    lost = Counter(image.split for image in images_in(version, pool, hashes))
    for split, size in version.splits.items():
        if lost[split] == size:
            raise UnlearnError(
                f"This would leave the {split!r} split of version {version.name} empty: it has "
                f"only {counted(size, 'image')}. Add images to that split and make a new "
                "version, retire the models of the old one, then repeat the request."
            )


def _by_hash(images: list[Image]) -> dict[str, list[Image]]:
    copies: dict[str, list[Image]] = {}
    for image in images:
        copies.setdefault(image.hash, []).append(image)
    return copies


class Catalog:
    """The versions in a store, and the sources that they were read from."""

    def __init__(self, store: Store, *, progress: bool = False) -> None:
        self.store, self.progress = store, progress
        self.folder = store.path / "yolo"

    def pool(self) -> Pool:
        with explain_write_errors(self.folder):
            self.folder.mkdir(exist_ok=True)
        return Pool(self.store.journal.home.shared(YOLO_PARTS), self._keyed)

    def entries(self, kind: str) -> list[dict[str, Any]]:
        self.store.journal.refresh()
        wanted = (entry for entry in self.store.records.others if entry.kind == f"yolo.{kind}")
        return [entry.payload | {"time": entry.time} for entry in wanted]

    def all(self) -> list[Version]:
        return [
            Version(
                entry["name"],
                entry["digest"],
                datetime.fromisoformat(entry["time"]),
                entry["splits"],
                entry["parent"],
                self,
                entry["manifest"],
                first_phase=entry.get("first_phase", False),
            )
            for entry in self.entries("version")
        ]

    def whole(self) -> list[Version]:
        """Those that stand for their dataset."""
        return [version for version in self.all() if not version.first_phase]

    def get(self, wanted: "Version | str | int") -> Version:
        name = wanted.name if isinstance(wanted, Version) else f"v{str(wanted).removeprefix('v')}"
        versions = {version.name: version for version in self.all()}
        if name not in versions:
            raise UnlearnError(
                f"The store at {self.store.location} has no version {wanted!r}. It has "
                f"{some(list(versions)) or 'none'}."
            )
        return versions[name]

    def sources(self) -> list[tuple[str, dict[str, Any]]]:
        """Each version's name with a description of a place where it was found."""
        private = self.store.journal.private
        return [(entry["version"], private(entry["source"])) for entry in self.entries("source")]

    def origin(self, version: Version) -> str:
        """The path of the dataset that this version descends from."""
        root = self._root(version).name
        return next(source["path"] for name, source in self.sources() if name == root)

    def newest(self) -> list[Version]:
        """Each dataset's latest version. A cut of an older one does not displace it."""
        in_order = sorted(self.whole(), key=lambda version: int(self._root(version).name[1:]))
        return list({self.origin(version): version for version in in_order}.values())

    def _root(self, version: Version) -> Version:
        return self._root(self.get(version.parent)) if version.parent else version

    def add(
        self,
        pool: Pool,
        manifest: Manifest,
        *,
        parent: Version | None = None,
        source: dict[str, Any] | None = None,
        first_phase: bool = False,
    ) -> Version:
        """Record a version, or find the one that has the same content and names."""
        parts = [pool[placement.part] for placement in manifest.placements]
        digest = manifest.digest(pool)
        names = json.dumps([name for part in parts for name in part.names])
        # After a readmission, content that was purged from a version can come back as a new one.
        epoch = len(self.store.records.readmissions)
        identity = self._keyed(f"{epoch} {digest} {sha256(names.encode())}{' first' * first_phase}")
        pool.save()
        journal = self.store.journal
        with journal.transaction():
            entries = self.entries("version")
            name = next((e["name"] for e in entries if e["identity"] == identity), None)
            if name is None:
                name = f"v{len(entries) + 1}"
                splits: Counter[str] = Counter()
                for placement, part in zip(manifest.placements, parts, strict=True):
                    splits[placement.split] += len(part.images)
                earlier = parent or next(reversed(self.all()), None)
                known = {p.part for p in earlier.manifest.placements} if earlier else set()
                images = (i for part in parts if part.id not in known for i in part.images)
                self.store.registry.register("sample", images)
                journal.append(
                    "yolo.version",
                    name=name,
                    digest=digest,
                    identity=identity,
                    splits=splits,
                    parent=parent.name if parent else None,
                    first_phase=first_phase,
                    manifest=journal.ledger.put(json.dumps(vars(manifest)).encode()),
                )
            if source and (name, source) not in self.sources():
                journal.append("yolo.source", version=name, source=journal.put_private(source))
        return self.get(name)

    def _keyed(self, text: str) -> str:
        return hex_tokens(self.store.registry.tokens("content", [text]))[0]
