"""A shared folder of a remote store: the log lists its files, and the cache mirrors them."""

import json
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from lightning_unlearn.store.files import explain_write_errors, file_digest, write_atomically
from lightning_unlearn.store.remote.bucket import at_once
from lightning_unlearn.store.shared_folders import SharedFolder, is_shared

if TYPE_CHECKING:
    from lightning_unlearn.store.remote.ledger import RemoteLedger

Index = dict[str, list[Any]]
"""The digest and the stamp of each file, when it was last known to be the store's."""

_changing: set[tuple[int, int, Path]] = set()


class Mirror(SharedFolder):
    """The bucket is the truth: a file that vanishes from the cache is fetched again."""

    def __init__(self, ledger: "RemoteLedger", name: str) -> None:
        super().__init__(ledger.folder, name)
        self._ledger, self._shelf = ledger, ledger.shared_files
        self._lock = name.replace("/", "-")
        self._index_path = ledger.folder / f"{self._lock}.json"

    def fetch(self) -> None:
        if self._user() not in _changing:
            with explain_write_errors(self._root):
                local = FileLock(self._root / f"{self._lock}.lock").acquire()
            with local:
                self._fetch()

    def publish(self) -> None:
        with self._ledger.transaction(write=True):
            index, listed = self._index()[1], self._listed()
            now = {name: self._facts(name, index) for name in self.files()}
            new = {facts[0]: name for name, facts in now.items() if not self._shelf.key(facts[0])}
            for added in at_once(lambda digest: self._upload(digest, new[digest]), new):
                self._ledger.add_file(*added)
            digests = {name: facts[0] for name, facts in now.items()}
            names = sorted(digests.keys() | listed.keys())
            self._record({n: digests.get(n) for n in names if digests.get(n) != listed.get(n)})
        self._write_index(now)

    def note_deleted(self, paths: Collection[Path | str]) -> None:
        inside = [Path(path) for path in paths if Path(path).is_relative_to(self.path)]
        if names := {path.relative_to(self.path).as_posix() for path in inside}:
            with self._ledger.locked(self._lock):
                with self._ledger.transaction(write=True):
                    self._record(dict.fromkeys(names & self._listed().keys()))
                self._write_index({n: f for n, f in self._index()[1].items() if n not in names})

    @contextmanager
    def changing(self) -> Iterator[None]:
        if (user := self._user()) in _changing:
            yield
            return
        with self._ledger.locked(self._lock):
            self._fetch()
            _changing.add(user)
            try:
                yield
            finally:
                _changing.remove(user)
            self.publish()

    def drop_deleted(self) -> None:
        """From the cache, those that the store no longer has."""
        position, index = self._index()
        # Another process on this machine may be further on.
        if position < self._ledger.log.position and self._user() not in _changing:
            listed = self._listed()
            gone = [name for name, facts in index.items() if listed.get(name) != facts[0]]
            stale = [n for n in gone if self._stamp(n) == index[n][1:]]
            self.remove([name for name in stale if name not in listed])
            for name in listed.keys() & stale:
                (self.path / name).unlink(missing_ok=True)

    def _fetch(self) -> None:
        self._ledger.catch_up()
        index, listed, here = self._index()[1], self._listed(), self.files()
        self.remove(here - listed.keys())
        now = {name: self._facts(name, index) for name in here & listed.keys()}
        wanted = [name for name, digest in listed.items() if now.get(name, [None])[0] != digest]
        at_once(lambda name: self._download(listed[name], name), wanted)
        now |= {name: [listed[name], *self._stamp(name)] for name in wanted}
        if now != index:
            self._write_index(now)

    def _record(self, changes: dict[str, str | None]) -> None:
        for name, digest in changes.items():
            self._ledger.share(f"{self.name}/{name}", digest)
        for digest in self._shelf.listed().difference(self._ledger.shared.values()):
            self._shelf.give_up(digest)

    def _upload(self, digest: str, name: str) -> tuple[str, int, str]:
        return self._shelf.upload(digest, (self.path / name).read_bytes())

    def _download(self, digest: str, name: str) -> None:
        if (data := self._shelf.download(digest)) is None:
            raise self._shelf.lacks(digest)
        write_atomically(self.path / name, data)

    def _listed(self) -> dict[str, str]:
        shared, prefix = self._ledger.shared.items(), f"{self.name}/"
        inside = {path[len(prefix) :]: digest for path, digest in shared if path.startswith(prefix)}
        return {name: digest for name, digest in inside.items() if is_shared(name)}

    def _facts(self, name: str, index: Index) -> list[Any]:
        stamp, known = self._stamp(name), index.get(name, [])
        return known if known[1:] == stamp else [file_digest(self.path / name), *stamp]

    def _stamp(self, name: str) -> list[int]:
        with suppress(OSError):
            status = (self.path / name).stat()
            return [status.st_size, status.st_mtime_ns, status.st_ino]
        return [-1]

    def _index(self) -> tuple[int, Index]:
        with suppress(OSError, ValueError):
            position, index = json.loads(self._index_path.read_bytes())
            return position, index
        return 0, {}

    def _write_index(self, index: Index) -> None:
        write_atomically(self._index_path, json.dumps([self._ledger.log.position, index]).encode())

    def _user(self) -> tuple[int, int, Path]:
        return os.getpid(), threading.get_ident(), self.path
