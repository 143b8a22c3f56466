"""Where a store lives: all that differs between a folder and a bucket is behind this class."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from lightning_unlearn.store.files import (
    Objects,
    atomic_replacement,
    explain_write_errors,
    locked,
    write_atomically,
)
from lightning_unlearn.store.ledger import LEDGER_NAME, Ledger, damaged
from lightning_unlearn.store.pseudonym_key import KEY_NAME, is_supplied
from lightning_unlearn.store.remote.urls import url_of
from lightning_unlearn.store.shared_folders import SharedFolder

REQUESTS = "requests"
"""The lock by which requests take turns."""
_WRITERS = 8


def home_of(folder: Path) -> "Home":
    if url := url_of(folder):
        from lightning_unlearn.store.remote.home import RemoteHome

        return RemoteHome(folder, url)
    return Home(folder)


class Home:
    """A store that is a folder.

    Attributes:
        location: The folder or the URL, for messages.
        url: None for a folder.
    """

    url: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder, self.location = folder, str(folder)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.folder / LEDGER_NAME)

    @cached_property
    def objects(self) -> Objects:
        return Objects(self.folder / "objects")

    def exists(self) -> bool:
        """Whether there is a store, without reading it."""
        return os.path.isfile(self.folder / LEDGER_NAME)

    def is_begun(self) -> bool:
        """The same, for a caller that is about to read it."""
        return self.exists()

    def is_empty(self) -> bool:
        """Whether the place has nothing but locks and half-written files."""
        with explain_write_errors(self.folder):
            names = os.listdir(self.folder) if self.folder.exists() else ()
        return all(name.endswith((".lock", ".partial")) for name in names)

    def require_no_remains(self) -> None:
        """Where there is no ledger, there must be no sign that there was one."""
        has_key = (self.folder / KEY_NAME).exists() or is_supplied()
        if (self.folder / "objects").exists() and has_key and not self.exists():
            raise damaged(self.location, f"{LEDGER_NAME} is missing")

    @contextmanager
    def beginning(self) -> Iterator[Ledger | None]:
        """An empty ledger, which becomes the store when the block ends. None if there is one."""
        with explain_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with self.locked(REQUESTS):
            if self.exists():
                yield None
                return
            with atomic_replacement(self.folder / LEDGER_NAME) as draft, Ledger.new(draft) as new:
                yield new

    def read(self, name: str) -> bytes | None:
        """One of the files that lie beside the ledger, such as a key."""
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise damaged(self.location, f"{name} cannot be read ({error.strerror})") from error

    def keep(self, name: str, data: bytes, *, mode: int | None = None) -> bytes:
        """Write such a file for a store that is beginning. Returns what it then holds."""
        write_atomically(self.folder / name, data, mode=mode)
        return data

    def locked(self, name: str) -> AbstractContextManager[None]:
        return locked(self.folder / f"{name}.lock")

    def shared(self, name: str) -> SharedFolder:
        return SharedFolder(self.folder, name)

    def write_receipts(self, receipts: Mapping[Path, bytes]) -> None:
        # Most of the time goes in waiting for the disk, once for each file.
        with ThreadPoolExecutor(_WRITERS) as pool:
            list(pool.map(write_atomically, receipts, receipts.values()))

    def fetch_receipts(self, digests: Mapping[Path, str]) -> None:
        """Make sure that this machine has the receipts that have these paths and hashes."""

    def fetch(self, path: Path) -> None:
        """Put the receipt of that name at ``path``, if the store has one."""

    def distrust_cache(self) -> None:
        """For an audit: from now on, read the store itself and no copy of it."""

    def undeleted(self) -> list[str]:
        """The URLs of files that the store gave up, and could not delete for certain."""
        return []

    def notes(self, undeleted: list[str]) -> list[str]:
        """What a request's result must say about where the deleted files may still be."""
        return []
