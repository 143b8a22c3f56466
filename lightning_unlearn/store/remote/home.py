"""A store that lives in a bucket, of which this machine's folder is only a cache."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from lightning_unlearn.store.files import Objects, explain_write_errors, write_atomically
from lightning_unlearn.store.home import Home
from lightning_unlearn.store.ledger import damaged
from lightning_unlearn.store.remote.bucket import Bucket, at_once
from lightning_unlearn.store.remote.leases import leases_held
from lightning_unlearn.store.remote.ledger import RemoteLedger
from lightning_unlearn.store.remote.log import Log
from lightning_unlearn.store.remote.mirrors import Mirror
from lightning_unlearn.store.shared_folders import SharedFolder

_CACHES = (
    "Other machines that have used this store may still hold the deleted files in their caches. "
    "Each drops them the next time that it opens the store; on one that will not, delete the cache."
)
_UNDELETED = (
    "The bucket still has, or may have, files or old versions that the store gave up. They are "
    "among the leftovers. Allow s3:ListBucketVersions and s3:DeleteObjectVersion and repeat the "
    "call, or delete them yourself."
)


class RemoteHome(Home):
    def __init__(self, folder: Path, url: str) -> None:
        super().__init__(folder)
        self.url = self.location = url
        self.bucket = Bucket(url)

    @cached_property
    def ledger(self) -> RemoteLedger:
        return RemoteLedger(self.bucket, self.folder)

    @cached_property
    def objects(self) -> Objects:
        return self.ledger.objects

    def exists(self) -> bool:
        return Log(self.bucket, self.folder).exists()

    def is_begun(self) -> bool:
        return self.ledger.log.position > 0

    def is_empty(self) -> bool:
        # The S3 console makes a folder by writing a key that is only the prefix.
        return all(not key or key.startswith("locks/") for key in self.bucket.keys(""))

    def require_no_remains(self) -> None:
        has_weights = any(key.endswith(".safetensors") for key in self.bucket.keys("objects/"))
        if has_weights and not self.exists():
            raise damaged(self.location, "its log is missing, or a copy to it has not finished")

    @contextmanager
    def beginning(self) -> Iterator[RemoteLedger | None]:
        self._make_folder()
        with self.ledger.transaction(write=True):
            yield None if self.is_begun() else self.ledger

    def read(self, name: str) -> bytes | None:
        return self.bucket.read(name)

    def keep(self, name: str, data: bytes, *, mode: int | None = None) -> bytes:
        """Never over another, since a stalled writer could then replace a key that is in use."""
        return self.bucket.create(name, data) or b""

    def locked(self, name: str) -> AbstractContextManager[None]:
        return self.ledger.locked(name)

    def shared(self, name: str) -> SharedFolder:
        return Mirror(self.ledger, name)

    def write_receipts(self, receipts: Mapping[Path, bytes]) -> None:
        at_once(lambda path: self._write_receipt(path, receipts[path]), receipts)

    def fetch_receipts(self, digests: Mapping[Path, str]) -> None:
        def is_cached(path: Path) -> bool:
            with suppress(OSError):
                return hashlib.sha256(path.read_bytes()).hexdigest() == digests[path]
            return False

        at_once(self.fetch, (path for path in digests if not is_cached(path)))

    def distrust_cache(self) -> None:
        self.ledger.trusts_cache = False
        self.ledger.log.check_bucket()
        names = [Path(key).name for key in self.bucket.keys("receipts/") if key.endswith(".json")]
        receipts = (self.folder / "receipts" / name for name in names)
        at_once(self.fetch, [path for path in receipts if not path.exists()])

    def undeleted(self) -> list[str]:
        return self.ledger.undeleted()

    def notes(self, undeleted: list[str]) -> list[str]:
        return [_CACHES, _UNDELETED] if undeleted else [_CACHES]

    def fetch(self, path: Path) -> None:
        if (data := self.bucket.read(f"receipts/{path.name}")) is not None:
            write_atomically(path, data)

    def _write_receipt(self, path: Path, data: bytes) -> None:
        key = f"receipts/{path.name}"
        while not self.bucket.write_if(key, data, None):
            # An attempt that never closed its request left one. A stalled writer must not take
            # the receipt of the one that took over for such a one.
            etag = (self.bucket.head(key) or {}).get("ETag")
            for lease in leases_held(self.folder).values():
                lease.confirm()
            if self.bucket.write_if(key, data, etag):
                break
        write_atomically(path, data)

    def _make_folder(self) -> None:
        with explain_write_errors(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
