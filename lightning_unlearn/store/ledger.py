"""The SQLite file: a hash-chained journal, and the blobs that its entries name by hash."""

import hashlib
import json
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn.errors import UnlearnError

if TYPE_CHECKING:
    from lightning_unlearn.store.remote.blobs import Blob

LEDGER_NAME = "ledger.sqlite"
FORMAT = 2
"""Format 2 adds kinds of entries and fields, which a reader of format 1 would misread."""
LOCK_WAIT_SECONDS = 10.0
NO_HASH = "0" * 64

Row = tuple[int, str, str, str, str]
"""An entry's sequence, time, kind, payload and hash."""

_SCHEMA = (
    "CREATE TABLE journal (sequence INTEGER PRIMARY KEY, time TEXT NOT NULL, kind TEXT NOT NULL,"
    " payload TEXT NOT NULL, hash TEXT NOT NULL)",
    "CREATE TABLE blobs (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE head (sequence INTEGER NOT NULL, hash TEXT NOT NULL)",
    f"INSERT INTO head VALUES (0, '{NO_HASH}')",
    f"PRAGMA user_version = {FORMAT}",
)


@dataclass(frozen=True)
class Entry:
    sequence: int
    time: str
    kind: str
    payload: dict[str, Any]
    hash: str


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def chain(previous: str, sequence: int, time: str, kind: str, payload: str) -> str:
    return hashlib.sha256(f"{previous}\n{sequence}\n{time}\n{kind}\n{payload}".encode()).hexdigest()


def damaged(location: str, cause: str) -> UnlearnError:
    return UnlearnError(
        f"The store at {location} is damaged: {cause}. Restore it from a backup. Do not start an "
        "empty store in its place: it would forget what was erased."
    )


def newer_format(location: str, found: int) -> UnlearnError:
    return UnlearnError(
        f"The store at {location} has format {found}, from a newer version of lightning-unlearn; "
        f"this one reads format {FORMAT}. Upgrade lightning-unlearn."
    )


class Ledger:
    """Reads and appends. Every read checks the hashes of what it returns."""

    def __init__(self, path: Path, location: str | None = None) -> None:
        self.path, self.location = path, location or str(path.parent)
        self._refusal: str | None = None
        self._left_as = self._stamp()
        with self._explained():
            self._database = sqlite3.connect(
                path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, self._database.close)
            # Shredded blobs must not linger in free pages; a foreign file's schema must not run.
            self._database.execute("PRAGMA secure_delete = ON")
            self._database.execute("PRAGMA trusted_schema = OFF")

    @classmethod
    @contextmanager
    def new(cls, draft: Path) -> Iterator["Ledger"]:
        """In an empty file, which the caller makes durable or throws away."""
        ledger = cls(draft)
        with closing(ledger._database):
            ledger._query("PRAGMA journal_mode = MEMORY")
            ledger._query("PRAGMA synchronous = OFF")
            with ledger.transaction(write=True):
                ledger.create()
                yield ledger

    def create(self) -> None:
        for statement in _SCHEMA:
            self._query(statement)

    def forbid_writes(self, refusal: str) -> None:
        """From now on a transaction takes no lock, and a write raises with this message."""
        self._query("PRAGMA query_only = ON")
        self._refusal = refusal

    def catch_up(self) -> None:
        """Take in what other machines have written. A file shows that by itself."""

    def is_as_left(self) -> bool:
        """Whether nobody else has touched the file since this object opened it or last wrote."""
        return not (self._refusal or self.in_transaction) and self._left_as == self._stamp()

    def check_format(self) -> int:
        [(found,)] = self._query("PRAGMA user_version")
        if found > FORMAT:
            raise newer_format(self.location, found)
        if found < 1:
            raise self.damaged("its ledger is empty or is another program's database")
        return int(found)

    @property
    def in_transaction(self) -> bool:
        return self._database.in_transaction

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[None]:
        if self.in_transaction:
            yield
            return
        self._query("BEGIN IMMEDIATE" if write and not self._refusal else "BEGIN")
        try:
            yield
            self._query("COMMIT")
        except BaseException:
            self._database.rollback()
            raise
        if write:
            self._left_as = self._stamp()

    def head(self) -> tuple[int, str]:
        rows = self._query("SELECT sequence, hash FROM head")
        if len(rows) != 1:
            raise self.damaged("the journal's head is missing")
        return rows[0]

    def rows(self, after: int = 0) -> list[Row]:
        """The entries after that number as they are stored, unchecked."""
        return self._query("SELECT * FROM journal WHERE sequence > ? ORDER BY sequence", after)

    def entries(self, after: int = 0, previous: str = NO_HASH) -> list[Entry]:
        """The entries that follow number ``after``, whose hash was ``previous``."""
        with self.transaction(write=False):
            rows, head = self.rows(after), self.head()
        entries = []
        for sequence, time, kind, payload, recorded in rows:
            after += 1
            if sequence != after:
                raise self.damaged(f"journal entry {after} is missing")
            previous = chain(previous, sequence, time, kind, payload)
            if previous != recorded:
                raise self.damaged(f"journal entry {after} was edited: its hash does not match")
            try:
                entries.append(Entry(sequence, time, kind, json.loads(payload), recorded))
            except ValueError:
                raise self.damaged(f"journal entry {after} is not JSON") from None
        if head != (after, previous):
            raise self.damaged(
                f"the journal was truncated or replaced: it ends at entry {after}, and does not "
                f"match its head, entry {head[0]}"
            )
        return entries

    def append(self, kind: str, payload: dict[str, Any]) -> Entry:
        time, text = now(), json.dumps(payload, separators=(",", ":"), allow_nan=False)
        sequence, digest = self.insert(time, kind, text)
        return Entry(sequence, time, kind, json.loads(text), digest)

    def insert(self, time: str, kind: str, payload: str) -> tuple[int, str]:
        """Returns the new head."""
        self._migrate()
        last, previous = self.head()
        digest = chain(previous, last + 1, time, kind, payload)
        self.insert_rows([(last + 1, time, kind, payload, digest)])
        return last + 1, digest

    def insert_rows(self, rows: list[Row]) -> None:
        if rows:
            with self._explained():
                self._database.executemany("INSERT INTO journal VALUES (?,?,?,?,?)", rows)
            self._query("UPDATE head SET sequence = ?, hash = ?", rows[-1][0], rows[-1][-1])

    def put(self, data: bytes, *, private: bool = False) -> str:
        """Only a ``private`` one may be deleted later."""
        digest = blob_name(data)
        self._query("INSERT OR IGNORE INTO blobs VALUES (?, ?)", digest, data)
        return digest

    def get(self, digest: str) -> bytes:
        rows = self._query("SELECT CAST(data AS BLOB) FROM blobs WHERE digest = ?", digest)
        if not rows:
            raise self.damaged(f"blob {digest[:12]} is missing from the ledger")
        data: bytes = rows[0][0]
        if blob_name(data) != digest:
            raise self.damaged(f"blob {digest[:12]} was edited: its hash does not match")
        return data

    def has(self, digest: str) -> bool:
        return bool(self._query("SELECT 1 FROM blobs WHERE digest = ?", digest))

    def digests(self) -> set[str]:
        return {digest for [digest] in self._query("SELECT digest FROM blobs")}

    def in_part(self, digest: str, searches: int) -> "Blob | None":
        """A sorted blob to search where it lies, if that is cheaper than ``get``."""
        return None

    def delete(self, digest: str) -> None:
        self._query("DELETE FROM blobs WHERE digest = ?", digest)

    def damaged(self, cause: str) -> UnlearnError:
        return damaged(self.location, cause)

    def _stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    def _migrate(self) -> None:
        """Older entries mean what they did, so only the mark changes, with the first new entry."""
        if self.check_format() < FORMAT:
            self._query(f"PRAGMA user_version = {FORMAT}")

    def _query(self, statement: str, *parameters: Any) -> list[Any]:
        with self._explained():
            return self._database.execute(statement, parameters).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if self._refusal and name == "SQLITE_READONLY":
                raise UnlearnError(self._refusal) from error
            if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
                raise UnlearnError(
                    f"The store at {self.location} is locked: another process has held its "
                    f"ledger for {LOCK_WAIT_SECONDS:g} s. Wait for it or end it, then try again."
                ) from error
            if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANT")):
                raise UnlearnError(
                    f"The ledger {self.path} cannot be opened or written ({error}). Free some "
                    "disk space or mend the folder's permissions, then try again."
                ) from error
            raise self.damaged(f"SQLite says: {error}") from error
