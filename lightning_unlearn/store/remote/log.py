"""The log in the bucket: one immutable commit for each transaction, numbered from 1."""

import gzip
import hashlib
import json
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.ledger import FORMAT, LEDGER_NAME, damaged, newer_format
from lightning_unlearn.store.remote.bucket import Bucket, BucketError, at_once

PACK = 64
"""Each run of this many commits is also kept as one file, for a reader that is far behind."""


@dataclass
class Commit:
    """What one transaction changed.

    Attributes:
        previous: The SHA-256 of the commit before.
        entries: The time, kind and payload of each new journal entry.
        inline: Small blobs, in Base64.
        blobs: The size and both ends of each larger one, by its digest.
        files: By key, the size and ETag of each file added, and None for each given up.
        shared: By path, the digest of each file that changed in a shared folder, or None.
        is_versioned: Whether the bucket was seen to keep versions.
        writer: Random, so that a writer can recognise its own commit.
    """

    format: int = FORMAT
    previous: str = ""
    entries: list[Any] = field(default_factory=list)
    inline: list[str] = field(default_factory=list)
    blobs: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, str | None] = field(default_factory=dict)
    is_versioned: bool = False
    writer: str = ""

    def checked(self) -> "Commit":
        """Its names become paths in the cache, so none may lead outside."""
        for name in (*self.blobs, *self.files, *self.shared):
            if any(
                part in ("", "..") or PurePath(part).parts != (part,) for part in name.split("/")
            ):
                raise ValueError("a name leads outside the store")
        return self

    @property
    def is_empty(self) -> bool:
        return not (self.entries or self.inline or self.blobs or self.files or self.shared)


class Log:
    """One reader's place in the log. The commits that this machine has seen are cached.

    Attributes:
        position: The number of the last commit that was read or written.
    """

    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self._bucket, self._folder, self._cache = bucket, folder, folder / LEDGER_NAME
        self.position, self._hash = 0, ""

    def exists(self) -> bool:
        """Ask the bucket, and make the cache folder show the answer."""
        if found := any(islice(self._bucket.keys("log/", page=1), 1)):
            self._remember(0, [])
        else:
            self._forget()
        return found

    def cached(self) -> list[Commit]:
        """The commits in the cache, unless they are of a store that was deleted or made anew."""
        packed, commits = self._remembered(), []
        # Whatever follows a gap or a damaged one is fetched again.
        with suppress(UnlearnError):
            for data in packed:
                commits.append(self._advance(data))
        if not commits or self._bucket.read(_key(len(commits))) == packed[len(commits) - 1]:
            return commits
        if self._bucket.read(_key(1)) == packed[0]:
            raise self._behind()
        self.position, self._hash = 0, ""
        self._forget()
        return []

    def news(self) -> Iterator[Commit]:
        """The commits after ``position``."""
        # The last one that was read is listed too, to see that it is still there.
        known = [_key(self.position)] * bool(self.position)
        listed = self._bucket.keys("log/", _key(max(self.position - 1, 0)), page=PACK + 2)
        keys = list(islice(listed, PACK + 2))
        if keys[: len(known)] != known:
            raise self._behind()
        if len(keys) > PACK + 1:
            yield from self._accepted(self._from_packs())
            keys = list(self._bucket.keys("log/", _key(self.position)))
        keys = [key for key in keys if key not in known]
        for number, key in enumerate(keys, self.position + 1):
            if key != _key(number):
                raise damaged(self._bucket.url, f"{_key(number)} is missing")
        yield from self._accepted(self._read(keys))

    def append(self, commit: Commit) -> bool:
        """Publish it by one conditional write. False if another writer has taken its place."""
        commit.previous, number = self._hash, self.position + 1
        text = json.dumps(vars(commit), separators=(",", ":"))
        data = gzip.compress(text.encode(), mtime=0)
        if self._bucket.create(_key(number), data) != data:
            return False
        self.position, self._hash = number, hashlib.sha256(data).hexdigest()
        self._remember(number - 1, [data])
        if number % PACK == 0:
            # Readers do without a pack that is missing.
            with suppress(BucketError):
                self._write_pack(number)
        return True

    def check_bucket(self) -> None:
        """Read the log again, without the cache."""
        again = Log(self._bucket, self._folder)
        hashes = [*(commit.previous for commit in again.news()), again._hash]
        if hashes[self.position : self.position + 1] != [self._hash]:
            raise self._behind()

    def _read(self, keys: list[str]) -> list[bytes]:
        return [data or b"" for data in at_once(self._bucket.read, keys)]

    def _accepted(self, packed: list[bytes]) -> list[Commit]:
        before, digest = self.position, self._hash
        try:
            commits = list(map(self._advance, packed))
        except UnlearnError:
            self.position, self._hash = before, digest
            raise
        if packed:
            self._remember(before, packed)
        return commits

    def _advance(self, data: bytes) -> Commit:
        commit = self._parsed(data)
        if commit.previous != self._hash:
            cause = f"{_key(self.position + 1)} does not follow from the commit before it"
            raise damaged(self._bucket.url, cause)
        self.position, self._hash = self.position + 1, hashlib.sha256(data).hexdigest()
        return commit

    def _parsed(self, data: bytes) -> Commit:
        try:
            fields = json.loads(gzip.decompress(data))
            if fields["format"] > FORMAT:
                raise newer_format(self._bucket.url, fields["format"])
            return Commit(**fields).checked()
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError):
            raise damaged(self._bucket.url, f"{_key(self.position + 1)} is unreadable") from None

    def _from_packs(self) -> list[bytes]:
        """The commits after ``position``, up to the end of the last pack."""
        packs = list(self._bucket.keys("packs/", _key(self.position, "packs")))
        found: dict[str, bytes] = {}
        for key, pack in zip(packs, self._read(packs), strict=True):
            with suppress(ValueError):
                last = int(key.removeprefix("packs/"))
                keys = map(_key, range(last - PACK + 1, last + 1))
                found |= dict(zip(keys, _unpacked(pack), strict=True))
        end = int(max(found, default=_key(0)).removeprefix("log/"))
        wanted = list(map(_key, range(self.position + 1, end + 1)))
        loose = [key for key in wanted if key not in found]
        found |= zip(loose, self._read(loose), strict=True)
        return [found[key] for key in wanted]

    def _write_pack(self, last: int) -> None:
        if len(packed := self._remembered(last - PACK, last)) == PACK:
            pack = b"".join(len(data).to_bytes(8) + data for data in packed)
            self._bucket.write(_key(last, "packs"), pack)

    def _remembered(self, after: int = 0, last: int = 2**62) -> list[bytes]:
        if not self._cache.is_file():
            return []
        query = "SELECT data FROM log WHERE number > ? AND number <= ? ORDER BY number"
        try:
            with closing(sqlite3.connect(self._cache)) as cache:
                return [data for [data] in cache.execute(query, (after, last))]
        except sqlite3.Error as error:
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                with explain_write_errors(self._cache):
                    self._cache.write_bytes(b"")
            return []

    def _remember(self, after: int, packed: list[bytes]) -> None:
        """Other code takes this file's presence to mean that the folder stands for a store."""
        if not self._cache.exists():
            with explain_write_errors(self._folder):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._cache.touch()
        # What cannot be cached is fetched again.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._cache)) as cache, cache:
            cache.execute("PRAGMA synchronous = OFF")
            cache.execute("CREATE TABLE IF NOT EXISTS log (number INTEGER PRIMARY KEY, data BLOB)")
            cache.executemany("REPLACE INTO log VALUES (?, ?)", enumerate(packed, after + 1))

    def _forget(self) -> None:
        if self._cache.exists():
            with explain_write_errors(self._folder):
                for path in filter(Path.is_dir, self._folder.iterdir()):
                    shutil.rmtree(path, ignore_errors=True)
                self._cache.unlink(missing_ok=True)

    def _behind(self) -> UnlearnError:
        return UnlearnError(
            f"The store at {self._bucket.url} is damaged: its log was truncated or rewritten since "
            "this machine read it, so it may have forgotten requests. Restore it. If you did "
            f"restore an older backup, delete {self._folder} and repeat every later request."
        )


def _key(number: int, folder: str = "log") -> str:
    return f"{folder}/{number:012d}"


def _unpacked(pack: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(pack):
        size = int.from_bytes(pack[start : start + 8])
        yield pack[start + 8 : (start := start + 8 + size)]
