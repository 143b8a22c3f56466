"""From the ``data=`` of a training to a version."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.integrations.yolo.layout import Manifest, Placement
from lightning_unlearn.integrations.yolo.parts import Part
from lightning_unlearn.integrations.yolo.screening import Screen, Subjects
from lightning_unlearn.integrations.yolo.snapshot import Snapshot
from lightning_unlearn.integrations.yolo.sources import Listing, list_dataset
from lightning_unlearn.integrations.yolo.versions import Catalog, Version


@dataclass
class Dataset:
    """A version, and where its images lie for the training that is about to read them."""

    version: Version
    directories: list[tuple[str, Part]]
    dropped: dict[str, str]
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
    ) -> Dataset:
        """``copied_from`` is the folder, archive or NDJSON that Ultralytics made ``data`` from."""
        self.catalog.store.journal.refresh()
        screen = Screen(self.catalog.store, subjects)
        if version := self.version_at(data):
            return self._own(version, screen, drop_erased)
        listing = list_dataset(data, task, self.roots, base)
        pool = self.catalog.pool()
        with pool.lock:
            pool.sweep()
            try:
                snapshot = Snapshot(pool, listing, screen, self.link, self.catalog.progress)
                snapshot.take()
                if not drop_erased:
                    screen.refuse_erased(data)
                _report_unreadable(snapshot, unreadable)
                placements = [Placement(g.split, g.target, part.id) for g, part in snapshot.placed]
                _require_every_split(listing, placements)
                manifest = Manifest(placements, listing.files, listing.folders)
                source = {
                    "path": str(listing.source),
                    "roots": [str(root) for root in listing.bounds.roots],
                    "lists": listing.lists,
                    "directories": sorted({group.directory for group in listing.groups}),
                    "copied_from": copied_from,
                }
                version = self.catalog.add(pool, manifest, source=source)
            finally:
                pool.sweep()
        screen.record_subjects()
        directories = [(group.directory, part) for group, part in snapshot.placed]
        return Dataset(version, directories, screen.erased)

    def version_at(self, data: str | Path) -> Version | None:
        """The version whose own folder or ``data.yaml`` this is."""
        path = Path(data).resolve()
        folder = path.parent if path.name == "data.yaml" else path
        own = folder.parent == self.catalog.folder / "versions"
        return self.catalog.get(folder.name) if own else None

    def _own(self, version: Version, screen: Screen, drop_erased: bool) -> Dataset:
        shelves = version.manifest.shelves(self.catalog.pool())
        directories = [(str(version.location / shelf.directory), shelf.part) for shelf in shelves]
        purged = set()
        for directory, part in directories:
            pairs = list(zip(part.names, part.images, strict=True))
            screen.barred(directory, [name or image for name, image in pairs], part.images)
            purged |= {image for name, image in pairs if name is None}
        if not drop_erased:
            screen.refuse_erased(version.location)
        gone = purged | set(screen.erased.values())
        version.require_intact(gone)
        screen.record_subjects()
        if gone:
            version = version.without(gone)
        _ = version.folder  # Ultralytics is about to read it.
        return Dataset(version, directories, screen.erased)


def _report_unreadable(snapshot: Snapshot, unreadable: str) -> None:
    if not snapshot.skipped:
        return
    causes = some([f"{path} ({cause})" for path, cause in snapshot.skipped.items()])
    message = f"{counted(len(snapshot.skipped), 'image')} cannot be read: {causes}."
    if unreadable == "raise":
        raise UnlearnError(f"{message} Restore or remove them, or pass unreadable='skip'.")
    warn(f"{message} Ultralytics skips such files, and the version leaves them out.")


def _require_every_split(listing: Listing, placements: list[Placement]) -> None:
    empty = {group.split for group in listing.groups} - {place.split for place in placements}
    if empty:
        raise UnlearnError(
            f"No usable image is left in the {some(sorted(empty))} split of "
            f"{str(listing.source)!r}: each is erased or unreadable. Add some."
        )
