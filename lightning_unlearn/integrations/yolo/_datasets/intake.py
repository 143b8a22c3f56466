"""From the ``data=`` of a training to a version."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.integrations.yolo._datasets.copier import DatasetCopier
from lightning_unlearn.integrations.yolo._datasets.layout import Manifest, PartPlacement
from lightning_unlearn.integrations.yolo._datasets.names import Subjects
from lightning_unlearn.integrations.yolo._datasets.parts import Part
from lightning_unlearn.integrations.yolo._datasets.queries import Images, hashes_of
from lightning_unlearn.integrations.yolo._datasets.queued import queued_names
from lightning_unlearn.integrations.yolo._datasets.screen import Screen
from lightning_unlearn.integrations.yolo._datasets.sources import Inventory, list_dataset
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog, Version


@dataclass
class LocatedVersion:
    """A version, and where its images lie for the training that is about to read them."""

    version: Version
    directories: list[tuple[str, Part]]
    dropped: dict[str, str] = field(default_factory=dict)
    """The hash of each erased image that was left out, by path."""

    def hashes(self) -> dict[str, str]:
        return {
            f"{directory}{os.sep}{name}": image
            for directory, part in self.directories
            for name, image in zip(part.names, part.images, strict=True)
        }


@dataclass
class Intake:
    catalog: Catalog
    roots: Sequence[Path] = ()
    link: bool = False

    def take(
        self,
        data: str | Path,
        task: str | None = None,
        *,
        subjects: Subjects | None = None,
        unreadable: Literal["raise", "skip"] = "raise",
        drop_erased: bool = False,
        copied_from: str | None = None,
        base: Path | None = None,
        unrelated: Images = (),
    ) -> LocatedVersion:
        """``copied_from`` is the folder, archive or NDJSON that Ultralytics made ``data`` from."""
        store, known = self.catalog.store, self.catalog.pool()
        queued_names(self.catalog, known).record(store)
        screen = Screen(store, known, subjects, hashes_of(self.catalog, known, unrelated))
        if version := self._version_at(data):
            return self._own(version, screen, drop_erased)
        inventory = list_dataset(data, task, self.roots, base)
        pool = self.catalog.pool()
        with pool.locked():
            pool.sweep()
            try:
                copier = DatasetCopier(pool, inventory, screen, self.link, self.catalog.progress)
                copier.copy()
                if not drop_erased:
                    screen.refuse_erased(data)
                screen.warn_of_doubt()
                _report_unreadable(copier, unreadable)
                placements = [
                    PartPlacement(g.split, g.target, part.id) for g, part in copier.placed
                ]
                _require_every_split(inventory, placements)
                manifest = Manifest(placements, inventory.files, inventory.folders)
                source = {
                    "path": str(inventory.source),
                    "roots": [str(root) for root in inventory.bounds.roots],
                    "lists": inventory.lists,
                    "directories": sorted({group.directory for group in inventory.groups}),
                    "copied_from": copied_from,
                }
                version = self.catalog.add(pool, manifest, source=source)
            finally:
                pool.sweep()
        screen.record_subjects()
        # A waiting request may name an image that the store meets only now.
        queued_names(self.catalog, pool).record(store)
        directories = [(group.directory, part) for group, part in copier.placed]
        return LocatedVersion(version, directories, screen.erased)

    def _version_at(self, data: str | Path) -> Version | None:
        """The version whose own folder or ``data.yaml`` this is."""
        path = Path(data).resolve()
        folder = path.parent if path.name == "data.yaml" else path
        own = folder.parent == self.catalog.folder / "versions"
        return self.catalog.get(folder.name) if own else None

    def locate(self, version: Version) -> LocatedVersion:
        """A version with the directories of its own folder."""
        shelves = version.manifest.shelves(self.catalog.pool())
        directories = [(str(version.location / shelf.directory), shelf.part) for shelf in shelves]
        return LocatedVersion(version, directories)

    def _own(self, version: Version, screen: Screen, drop_erased: bool) -> LocatedVersion:
        directories = self.locate(version).directories
        purged = set()
        for directory, part in directories:
            pairs = list(zip(part.names, part.images, strict=True))
            screen.barred(directory, [name or image for name, image in pairs], part.images)
            purged |= {image for name, image in pairs if name is None}
        if not drop_erased:
            screen.refuse_erased(version.location)
        screen.warn_of_doubt()
        gone = purged | set(screen.erased.values())
        version.require_intact(gone)
        screen.record_subjects()
        if gone:
            version = version.without(gone)
        _ = version.folder  # Ultralytics is about to read it.
        return LocatedVersion(version, directories, screen.erased)


def _report_unreadable(copier: DatasetCopier, unreadable: str) -> None:
    if not copier.skipped:
        return
    causes = some([f"{path} ({cause})" for path, cause in copier.skipped.items()])
    message = f"{counted(len(copier.skipped), 'image')} cannot be read: {causes}."
    if unreadable == "raise":
        raise UnlearnError(f"{message} Restore or remove them, or pass unreadable='skip'.")
    warn(f"{message} Ultralytics skips such files, and the version leaves them out.")


def _require_every_split(inventory: Inventory, placements: list[PartPlacement]) -> None:
    empty = {group.split for group in inventory.groups} - {place.split for place in placements}
    if empty:
        raise UnlearnError(
            f"No usable image is left in the {some(sorted(empty))} split of "
            f"{str(inventory.source)!r}: each is erased or unreadable. Add some."
        )
