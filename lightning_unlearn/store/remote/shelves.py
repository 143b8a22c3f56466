"""The bucket's files that can be deleted again, and their copies in the cache.

A key ends with the number of the commit that adds it, so no key is ever used twice. Once that
commit is past, a key that the log does not list is dead for good, and anyone may delete it.
"""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import Objects, explain_write_errors, write_atomically

if TYPE_CHECKING:
    from lightning_unlearn.store.remote.ledger import RemoteLedger

_KEY = re.compile(r"(\w+)/([0-9a-f]{64})-([0-9]+)(\.safetensors)?")


def parts_of(key: str) -> tuple[str, str]:
    """Its shelf and its digest."""
    shelf, _, name = key.partition("/")
    return shelf, name.partition("-")[0]


class Shelf(Objects):
    """One folder of such files, each known by its SHA-256."""

    def __init__(self, ledger: "RemoteLedger", name: str, suffix: str = "") -> None:
        super().__init__(ledger.folder / name)
        self._ledger, self._bucket, self._name, self._suffix = ledger, ledger.bucket, name, suffix

    def key(self, digest: str) -> str | None:
        return self._ledger.files.get((self._name, digest), (None,))[0]

    def path(self, digest: str) -> Path:
        """Where the cache has it, once it was read or found intact."""
        key = self.key(digest)
        return super().path(digest) if key is None else self._ledger.folder / key

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        with self._ledger.transaction(write=True):
            if not self.intact(digest):
                key = self.upload(digest, data)
                self._ledger.add_file(*key)
                write_atomically(self.path(digest), data)
        return digest

    def upload(self, digest: str, data: bytes) -> tuple[str, int, str]:
        """Within a transaction. Returns what ``add_file`` takes."""
        self._ledger.require_writable()
        key = f"{self._name}/{digest}-{self._ledger.log.position + 1}{self._suffix}"
        return key, len(data), self._bucket.write(key, data)

    def intact(self, digest: str) -> bool:
        """In the bucket: a cached copy does not help the other machines."""
        if (stored := self._ledger.files.get((self._name, digest))) is None:
            return False
        if (head := self._bucket.head(stored[0])) is None:
            return False
        if head["ETag"] == stored[2] and super().intact(digest):
            return True
        return self._fetched(digest) is not None

    def get(self, digest: str) -> bytes:
        with suppress(OSError):
            if hashlib.sha256(data := self.path(digest).read_bytes()).hexdigest() == digest:
                return data
        if self.key(digest) is None:
            self._ledger.catch_up()
        if (fetched := self._fetched(digest)) is None:
            raise self.lacks(digest)
        return fetched

    def prefetch(self, digest: str) -> None:
        if not self.path(digest).exists():
            self._fetched(digest)

    def download(self, digest: str) -> bytes | None:
        """None if it is missing or damaged."""
        if (stored := self._ledger.files.get((self._name, digest))) is None:
            return None
        data = self._bucket.read_sized(*stored[:2])
        return data if data is not None and hashlib.sha256(data).hexdigest() == digest else None

    def lacks(self, digest: str) -> UnlearnError:
        return UnlearnError(
            f"The store at {self._bucket.url} is damaged: {self.key(digest) or digest} is missing "
            "or does not match its hash. Restore that file from a backup."
        )

    def listed(self) -> set[str]:
        """The digests of those that the log lists."""
        return {digest for shelf, digest in self._ledger.files if shelf == self._name}

    def digests(self) -> set[str]:
        return self.listed() | {parts_of(key)[1] for key in self._undeleted()}

    def keep_only(self, digests: Collection[str]) -> None:
        """The others are deleted once the transaction that gives them up is published."""
        with self._ledger.transaction(write=True):
            for digest in self.listed().difference(digests):
                self.give_up(digest)
            self._ledger.sweeps_after_commit = True

    def give_up(self, digest: str) -> None:
        if key := self.key(digest):
            self._ledger.drop_file(key)

    def sweep(self) -> None:
        """Delete each dead key, with its old versions and its unfinished uploads."""
        bucket, folder = self._bucket, f"{self._name}/"
        if (versions := bucket.versions(folder)) is None:
            for key in filter(self._is_dead, list(bucket.keys(folder))):
                bucket.delete(key)
        else:
            bucket.destroy([version for version in versions if self._is_dead(version.key)])
        bucket.abort_uploads(folder, self._is_dead)

    def undeleted(self) -> list[str]:
        """The URLs of dead files whose bytes the bucket still has, or may have."""
        return [f"{self._bucket.url}/{key}" for key in self._undeleted()]

    def drop_dead_copies(self) -> None:
        """From the cache, half-written ones too."""
        for path in self.folder.glob("*"):
            name = re.sub(r"\.[0-9a-f]+\.partial$", "", path.name)
            if self._is_dead(f"{self._name}/{name}"):
                with explain_write_errors(path):
                    path.unlink(missing_ok=True)

    def _undeleted(self) -> list[str]:
        bucket, folder = self._bucket, f"{self._name}/"
        if (versions := bucket.versions(folder)) is not None:
            kept = [v for v in versions if self._is_dead(v.key) and not v.is_marker]
            return sorted(version.name for version in kept)
        # Old versions cannot be looked for, so every file that was given up may have one.
        hidden = self._ledger.given_up if self._ledger.is_versioned else ()
        return sorted(set(filter(self._is_dead, [*bucket.keys(folder), *hidden])))

    def _is_dead(self, key: str) -> bool:
        """A name of another form is not ours, and is left alone."""
        match = _KEY.fullmatch(key)
        if not match or match[1] != self._name or (match[4] or "") != self._suffix:
            return False
        return int(match[3]) <= self._ledger.log.position and self.key(match[2]) != key

    def _fetched(self, digest: str) -> bytes | None:
        if (data := self.download(digest)) is not None:
            write_atomically(self.path(digest), data)
        return data
