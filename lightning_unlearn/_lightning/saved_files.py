"""Recording the files that a checkpoint became: one, a folder of shards, or one at a URL."""

import os
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning_unlearn._lightning import internals
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.errors import warn
from lightning_unlearn.requests.copies.files import cause_of, describe_url, fsspec_file
from lightning_unlearn.store import Store
from lightning_unlearn.store.artifacts import describe_file
from lightning_unlearn.store.other_machines import with_machine
from lightning_unlearn.store.remote_copies import Location
from lightning_unlearn.store.urls import is_url

Owner = tuple[int, int | None]
"""A model's number, and a run's if only that run's samples taint the file."""


@dataclass
class _Write:
    path: str
    owners: list[Owner]
    locations: Future[list[Location] | None]


class SavedFiles:
    """For the rank that writes a Trainer's checkpoints."""

    def __init__(self, store: Store, strategy: Any) -> None:
        self._store, self._strategy = store, strategy
        self._writes: list[_Write] = []

    def add(self, path: str, owners: list[Owner], before: dict[Path, Any]) -> None:
        """After the strategy was asked to save. ``before`` is :func:`files_in` from before that."""
        read = partial(_read_back, path, before)
        write = internals.after_background_saves(self._strategy.checkpoint_io, read)
        if write or is_url(path) or not os.path.exists(path.removeprefix("file://")):
            # If the process dies before the bytes are read, the file is at least listed.
            self._record([describe_file(path, is_written=False)], owners)
        if write:
            self._writes.append(_Write(path, owners, write))
            self.record_written(wait=False)
        else:
            self._record(read(), owners)

    def record_written(self, *, wait: bool = True) -> None:
        """Record what was saved in the background, in its order."""
        while self._writes and (wait or self._writes[0].locations.done()):
            write = self._writes.pop(0)
            self._record(write.locations.result() or [], write.owners)

    def wait_for(self, path: str) -> None:
        if any(os.path.realpath(write.path) == os.path.realpath(path) for write in self._writes):
            self.record_written()

    def forget_if_gone(self, path: str) -> None:
        """A request that cannot look would list what Lightning has removed."""
        location = describe_file(path, is_written=False)
        # Whatever goes wrong, the file stays listed.
        with suppress(Exception):
            if "path" in location:
                is_gone = not os.path.lexists(location["path"])
            else:
                file = fsspec_file(location)
                is_gone = not (file.hides_versions or file.sizes())
            if is_gone:
                ranks_of(self._store).record(_mark_gone, self._store, location)

    def _record(self, locations: list[Location], owners: list[Owner]) -> None:
        if locations:
            ranks_of(self._store).record(add_locations, self._store, locations, owners)


def add_locations(store: Store, locations: list[Location], owners: list[Owner]) -> None:
    with store.journal.transaction():
        for location in locations:
            for model, run in owners:
                store.artifacts.add_location(location, model, run)


def files_in(path: str) -> dict[Path, Any]:
    """If it is a local folder, what tells each of its files from a rewritten one."""
    folder = Path(path.removeprefix("file://"))
    files = folder.rglob("*") if not is_url(path) and folder.is_dir() else ()
    stats = {file: file.stat() for file in files if file.is_file()}
    return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}


def _read_back(path: str, before: dict[Path, Any]) -> list[Location]:
    if is_url(path):
        location = describe_file(path)
        try:
            return [describe_url(location)]
        except Exception as error:
            warn(
                f"The checkpoint {location['remote']} could not be read back ({cause_of(error)}). "
                "A request will list it, but purge_remote=True cannot delete it."
            )
            return []
    written = [file for file, state in files_in(path).items() if before.get(file) != state]
    try:
        return [
            describe_file(file) for file in sorted(written) or [Path(path.removeprefix("file://"))]
        ]
    except (FileNotFoundError, IsADirectoryError):
        # It was removed meanwhile, or a plugin of the user's has not written it yet.
        return []


def _mark_gone(store: Store, removed: Location) -> None:
    same = {"remote": removed.get("remote"), "path": removed.get("path")}
    same["host"] = same["path"] and with_machine(removed)["host"]
    records = store.artifacts.located()
    store.artifacts.mark_gone([a.id for a, at in records if same == {k: at.get(k) for k in same}])
