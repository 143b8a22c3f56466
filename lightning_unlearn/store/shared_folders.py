"""The folders in which integrations keep plain files, beside the ledger and the objects."""

import filecmp
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_unlearn.store.files import atomic_replacement, explain_write_errors

MPU_SECRETS, YOLO_PARTS = "mpu", "yolo/parts"
SHARED = (MPU_SECRETS, YOLO_PARTS)
_BUILT_FROM = {YOLO_PARTS: "yolo/versions"}
# Half-written files, and what Ultralytics caches beside a dataset.
_UNSHARED = re.compile(r".*\.(partial|tmp|cache)|[^/]*\.tmp/.*|.*/images/[^/]*\.npy", re.S | re.I)


def is_shared(name: str) -> bool:
    """Ultralytics unpickles its caches, so none may come from another machine."""
    return not _UNSHARED.fullmatch(name)


class SharedFolder:
    """In a store that is a folder, every process sees the files as they are, so nothing is to do.

    Code that reads them calls ``fetch`` first, and code that changes them ``publish`` afterwards.
    """

    def __init__(self, store_folder: Path, name: str) -> None:
        self.name, self.path, self._root = name, store_folder / name, store_folder

    def fetch(self) -> None:
        """Make this machine's files those of the store."""

    def publish(self) -> None:
        """Make the store's files those of this machine, in one step."""

    def note_deleted(self, paths: Collection[Path | str]) -> None:
        """Delete those of ``paths`` from the store that a purge has deleted from this folder."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Fetch and then publish, while other machines wait. It is re-entrant."""
        yield

    def files(self) -> set[str]:
        """Their paths within the folder."""
        found = (Path(top, name) for top, _, names in os.walk(self.path) for name in names)
        names = (path.relative_to(self.path).as_posix() for path in found)
        return set(filter(is_shared, names))

    def remove(self, names: Collection[str]) -> None:
        """From this machine, with the copies and caches that were made of them."""
        with explain_write_errors(self.path):
            if names and self.name in _BUILT_FROM:
                shutil.rmtree(self._root / _BUILT_FROM[self.name], ignore_errors=True)
            for path in (self.path / name for name in names):
                path.unlink(missing_ok=True)
                if path.parent.name == "images":
                    path.with_suffix(".npy").unlink(missing_ok=True)

    def copy_from(self, source: "SharedFolder") -> None:
        source.fetch()
        self.fetch()
        self.remove(self.files() - (names := source.files()))
        for old, new in ((source.path / name, self.path / name) for name in names):
            if not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
                with atomic_replacement(new, mode=old.stat().st_mode & 0o777) as draft:
                    shutil.copyfile(old, draft)
        self.publish()
