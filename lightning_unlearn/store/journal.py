"""A store's folder: its key, its ledger and files, and the records folded from the journal."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import Objects, explain_write_errors, locked, write_atomically
from lightning_unlearn.store.ledger import Entry, Ledger
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, pack_set, unpack_set
from lightning_unlearn.store.records import Records

LEDGER_NAME = "ledger.sqlite"
KEY_NAME = "pseudonym.key"
LOCK_NAME = "requests.lock"
_SALT_BYTES = 16


class Journal:
    """All writing goes through :meth:`append`, so the journal is the whole truth."""

    def __init__(self, folder: Path, *, create: bool) -> None:
        self.folder = folder
        if not (folder / LEDGER_NAME).is_file():
            _start(folder, create)
        self.ledger = Ledger(folder / LEDGER_NAME)
        self.ledger.check_format()
        self.objects = Objects(folder / "objects")
        self.records = Records()
        self._sets: dict[str, Numbers] = {}
        self.refresh()
        self._key: bytes | None = None

    @property
    def key(self) -> bytes:
        """Read on first use, so that an auditor can check a store that came without it."""
        if self._key is None:
            path = self.folder / KEY_NAME
            try:
                key = path.read_bytes()
            except OSError as error:
                cause = f"its key, {KEY_NAME}, cannot be read ({error.strerror})"
                raise self.ledger.damaged(cause) from error
            if _key_check(key) != self.records.identity.get("key_check"):
                raise self.ledger.damaged(f"{KEY_NAME} is not the key that it was made with")
            self._key = key
        return self._key

    def refresh(self) -> None:
        """Take in what other processes have written."""
        for entry in self.ledger.entries(self.records.sequence, self.records.hash):
            try:
                self.records.apply(entry)
            except (KeyError, TypeError, ValueError) as error:
                cause = f"journal entry {entry.sequence} ({entry.kind}) makes no sense: {error!r}"
                raise self.ledger.damaged(cause) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that is appended inside takes effect together, or not at all."""
        if self.ledger.in_transaction:
            yield
            return
        written_from = None
        try:
            with self.ledger.transaction(write=True):
                self.refresh()
                written_from = self.records.sequence
                yield
        except BaseException:
            if written_from not in (None, self.records.sequence):
                self.records = Records()
                self.refresh()
            raise

    def append(self, kind: str, /, **payload: Any) -> Entry:
        with self.transaction():
            entry = self.ledger.append(kind, payload)
            self.records.apply(entry)
        return entry

    def put_set(self, numbers: Numbers) -> str:
        return self.ledger.put(pack_set(numbers))

    def set(self, blob: str | None) -> Numbers:
        if blob is None:
            return NO_NUMBERS
        if blob not in self._sets:
            self._sets[blob] = unpack_set(self.ledger.get(blob))
        return self._sets[blob]

    def put_private(self, value: Any) -> str:
        """Keep a JSON value that can be shredded. Salted, so that its hash tells nothing after."""
        return self.ledger.put(secrets.token_bytes(_SALT_BYTES) + json.dumps(value).encode())

    def private(self, blob: str) -> Any:
        """The value, or None once it is shredded."""
        if blob in self.records.shredded:
            return None
        return json.loads(self.ledger.get(blob)[_SALT_BYTES:])

    def shred(self, blob: str) -> None:
        with self.transaction():
            self.append("blob.shredded", blob=blob)
            self.ledger.delete(blob)

    def collect_garbage(self) -> None:
        """Delete the files that no model names. Writers add files only inside a transaction."""
        with self.transaction():
            models = self.records.models.values()
            self.objects.keep_only({digest for model in models for digest in model.files.values()})


def _key_check(key: bytes) -> str:
    return hashlib.sha256(b"key check" + key).hexdigest()


def _start(folder: Path, create: bool) -> None:
    if (folder / "objects").exists() and (folder / KEY_NAME).exists():
        raise UnlearnError(
            f"The store at {folder} is damaged: {LEDGER_NAME} is missing. Restore it from a "
            "backup. An empty ledger would forget what was erased."
        )
    if not create:
        raise UnlearnError(
            f"There is no store at {folder}: it holds no {LEDGER_NAME}. Give the folder that the "
            "callback recorded to; by default that is <default_root_dir>/unlearn."
        )
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / LOCK_NAME):
        if not (folder / LEDGER_NAME).is_file():
            _write_empty_store(folder)


def _write_empty_store(folder: Path) -> None:
    key = secrets.token_bytes(32)
    write_atomically(folder / KEY_NAME, key, mode=0o600)
    ledger = Ledger(Path(":memory:"))
    ledger.create()
    ledger.append("store.created", {"id": secrets.token_hex(16), "key_check": _key_check(key)})
    write_atomically(folder / LEDGER_NAME, ledger.serialize())
