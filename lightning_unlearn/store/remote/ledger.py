"""The ledger of a remote store. It lives in memory, and follows the log in the bucket."""

import base64
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.ledger import Ledger, blob_name, chain
from lightning_unlearn.store.remote.blobs import Blob, described
from lightning_unlearn.store.remote.bucket import Bucket, at_once
from lightning_unlearn.store.remote.leases import Lease, leases_held, taken_over
from lightning_unlearn.store.remote.log import Commit, Log
from lightning_unlearn.store.remote.mirrors import Mirror
from lightning_unlearn.store.remote.shelves import Shelf, parts_of
from lightning_unlearn.store.shared_folders import SHARED

WRITING = "writing"
_LARGEST_INLINE = 512
_MOST_WAITING_BYTES = 64 << 20


class RemoteLedger(Ledger):
    """A write transaction holds a lease, and ends by publishing one commit.

    Attributes:
        files: The key, size and ETag of each live file, by its shelf and digest.
        given_up: The keys of all files that once were live.
        shared: The digest of each file in the shared folders, by its path.
        trusts_cache: False reads each blob from the bucket.
    """

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        super().__init__(Path(":memory:"), bucket.url)
        self.create()
        self.bucket, self.folder, self.log = bucket, folder, Log(bucket, folder)
        self.files: dict[tuple[str, str], tuple[str, int, str]] = {}
        self.given_up: list[str] = []
        self.shared: dict[str, str] = {}
        self.trusts_cache, self.is_versioned, self.sweeps_after_commit = True, False, False
        self.objects = Shelf(self, "objects", ".safetensors")
        self.shared_files, self._private = Shelf(self, "shared"), Shelf(self, "private")
        self._blobs: dict[str, Blob] = {}
        self._commit, self._applied = Commit(), 0
        self._waiting: dict[str, bytes] = {}
        self._follow(self.log.cached())
        self._follow(self.log.news())
        self._drop_dead_copies()

    def catch_up(self) -> None:
        if self._applied != self.log.position:
            raise UnlearnError(f"The store at {self.location} was left half read. Open it again.")
        if not self.in_transaction and self._follow(self.log.news()):
            self._drop_dead_copies()

    def forbid_writes(self, refusal: str) -> None:
        self._refusal = refusal

    def require_writable(self) -> None:
        if self._refusal:
            raise UnlearnError(self._refusal)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        if self.in_transaction or not write:
            with super().transaction(write=False):
                yield
        elif self._refusal:
            self.catch_up()
            with super().transaction(write=False):
                yield
        else:
            with Lease(self.bucket, self.folder, WRITING).held():
                self.catch_up()
                with self._undone_on_failure(), super().transaction(write=True):
                    yield
                    self._publish()
                self._applied = self.log.position
            if self.sweeps_after_commit:
                self.sweeps_after_commit = False
                self._sweep()

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold a lease across several transactions."""
        lease = Lease(self.bucket, self.folder, name)
        with lease.held():
            if lease.was_taken_over:
                # An empty commit takes the place of any that the last holder is about to publish.
                with self.transaction(write=True):
                    self._commit.writer = secrets.token_hex(8)
            yield

    def put(self, data: bytes, *, private: bool = False) -> str:
        self.require_writable()
        if private:
            # The log is never deleted, so what may be shredded has a file of its own.
            return self._private.put(data)
        digest = blob_name(data)
        with self.transaction(write=True):
            if self.has(digest):
                return digest
            if len(data) <= _LARGEST_INLINE:
                self._commit.inline.append(base64.b64encode(data).decode())
                return super().put(data)
            self._commit.blobs[digest], self._waiting[digest] = described(data), data
            self._blobs[digest] = Blob(
                self.bucket, self.folder, digest, *self._commit.blobs[digest]
            )
            if sum(map(len, self._waiting.values())) > _MOST_WAITING_BYTES:
                self._upload()
        return digest

    def has(self, digest: str) -> bool:
        return digest in self._blobs or bool(self._private.key(digest)) or super().has(digest)

    def get(self, digest: str) -> bytes:
        if not self.has(digest):
            self.catch_up()
        if digest in self._waiting:
            return self._waiting[digest]
        if digest in self._blobs:
            return self._blobs[digest].whole(from_cache=self.trusts_cache)
        if not self._private.key(digest):
            return super().get(digest)
        if not self._private.path(digest).exists():
            # They are tickets and paths, and whoever reads one reads them all.
            at_once(self._private.prefetch, self._private.listed())
        return self._private.get(digest)

    def in_part(self, digest: str, searches: int) -> Blob | None:
        blob = self._blobs.get(digest) if digest not in self._waiting else None
        return blob if blob and self.trusts_cache and blob.is_cheaper_in_part(searches) else None

    def digests(self) -> set[str]:
        return super().digests() | self._blobs.keys() | self._private.listed()

    def delete(self, digest: str) -> None:
        with self.transaction(write=True):
            self._private.give_up(digest)

    def add_file(self, key: str, size: int, etag: str) -> None:
        if replaced := self.files.get(parts_of(key)):
            self.drop_file(replaced[0])
        self._commit.files[key], self.files[parts_of(key)] = [size, etag], (key, size, etag)

    def drop_file(self, key: str) -> None:
        self.require_writable()
        self._commit.files[key], self.sweeps_after_commit = None, True
        del self.files[parts_of(key)]

    def share(self, path: str, digest: str | None) -> None:
        self.require_writable()
        self._commit.shared[path] = digest
        _set_or_remove(self.shared, path, digest)

    def undeleted(self) -> list[str]:
        """The URLs of files that were given up, and whose bytes the bucket has or may have."""
        return [url for shelf in self._used_shelves() for url in shelf.undeleted()]

    def insert(self, time: str, kind: str, payload: str) -> tuple[int, str]:
        self.require_writable()
        with self.transaction(write=True):
            self._commit.entries.append([time, kind, payload])
            return super().insert(time, kind, payload)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        files, shared, self._commit = dict(self.files), dict(self.shared), Commit()
        try:
            yield
        except BaseException:
            for digest in self._commit.blobs:
                del self._blobs[digest]
            self.files, self.shared, self.sweeps_after_commit = files, shared, False
            raise
        finally:
            self._waiting = {}

    def _publish(self) -> None:
        commit = self._commit
        if commit.is_empty and not commit.writer:
            return
        self._upload()
        for name, lease in leases_held(self.folder).items():
            # Whoever takes one over commits first, so that this check cannot come too early.
            if name != WRITING:
                lease.confirm()
        commit.writer, commit.is_versioned = secrets.token_hex(8), self.bucket.is_versioned
        if not self.log.append(commit):
            raise taken_over(self.bucket)
        self.is_versioned |= commit.is_versioned
        self.given_up += [key for key, facts in commit.files.items() if facts is None]

    def _upload(self) -> None:
        at_once(lambda digest: self._blobs[digest].upload(self._waiting[digest]), self._waiting)
        self._waiting = {}

    def _follow(self, commits: Iterable[Commit]) -> bool:
        """Returns whether they gave up any file."""
        deletes = False
        for commit in commits:
            deletes |= None in commit.files.values() or bool(commit.shared)
            try:
                self._apply(commit)
                self._applied += 1
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise self.damaged(f"a commit in its log makes no sense: {error!r}") from error
        return deletes

    def _apply(self, commit: Commit) -> None:
        sequence, digest = self.head()
        rows = []
        for time, kind, payload in commit.entries:
            digest = chain(digest, sequence := sequence + 1, time, kind, payload)
            rows.append((sequence, time, kind, payload, digest))
        self.insert_rows(rows)
        for text in commit.inline:
            Ledger.put(self, base64.b64decode(text))
        for name, facts in commit.blobs.items():
            self._blobs[name] = Blob(self.bucket, self.folder, name, *facts)
        for key, facts in sorted(commit.files.items(), key=lambda item: item[1] is not None):
            _set_or_remove(self.files, parts_of(key), facts and (key, *facts))
            self.given_up += [key] * (facts is None)
        for path, content in commit.shared.items():
            _set_or_remove(self.shared, path, content)
        self.is_versioned |= commit.is_versioned

    def _used_shelves(self) -> list[Shelf]:
        """Listing the others is spared until one of their files has been given up."""
        used = {parts_of(key)[0] for key in self.given_up}
        others = (self.shared_files, self._private)
        return [self.objects, *(shelf for shelf in others if shelf.folder.name in used)]

    def _sweep(self) -> None:
        self._drop_dead_copies()
        for shelf in self._used_shelves():
            shelf.sweep()

    def _drop_dead_copies(self) -> None:
        for shelf in self._used_shelves():
            shelf.drop_dead_copies()
        for name in SHARED:
            Mirror(self, name).drop_deleted()


def _set_or_remove(table: dict, key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
