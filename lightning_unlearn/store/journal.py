"""A store's key, its ledger and files, and the records folded from the journal."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.home import Home, home_of
from lightning_unlearn.store.ledger import LEDGER_NAME, Entry
from lightning_unlearn.store.numbers import (
    NO_NUMBERS,
    Numbers,
    contains,
    contains_in_part,
    pack_set,
    unpack_set,
)
from lightning_unlearn.store.pseudonym_key import (
    KEY_BYTES,
    KEY_NAME,
    KEY_VARIABLE,
    key_check,
    supplied_key,
)
from lightning_unlearn.store.records import Records, RequestRecord

_SALT_BYTES = 16


class Journal:
    """All writing goes through :meth:`append`, so the journal is the whole truth.

    Attributes:
        folder: The store's folder or, if it has a ``url``, this machine's cache of it.
    """

    def __init__(self, folder: Path, *, create: bool) -> None:
        self.home = home = home_of(folder)
        self.folder, self.url, self.location = folder, home.url, home.location
        if not home.is_begun():
            _begin(home, create)
        self.ledger, self.objects = home.ledger, home.objects
        self.ledger.check_format()
        self.records = Records()
        self._sets: dict[str, Numbers] = {}
        self._fold()
        self._key: bytes | None = None

    @property
    def key(self) -> bytes:
        """Read on first use, so that an auditor can check a store that came without it."""
        if self._key is None:
            self._key = self._read_key()
        return self._key

    @property
    def has_key(self) -> bool:
        return self._is_key(supplied_key()) or self.home.read(KEY_NAME) is not None

    def refresh(self) -> None:
        """Take in what other processes have written."""
        self.ledger.catch_up()
        self._fold()

    def reopen(self) -> None:
        """Refresh, and forget what a new object would read again."""
        self._key, self._sets = None, {}
        self.refresh()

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
                self._fold()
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

    def set_contains(self, blob: str | None, numbers: Numbers) -> NDArray[np.bool_]:
        """Which of ``numbers`` are in a stored set. For a few, a remote one is not fetched."""
        part = blob and blob not in self._sets and self.ledger.in_part(blob, len(numbers))
        return contains_in_part(part, numbers) if part else contains(self.set(blob), numbers)

    def put_private(self, value: Any) -> str:
        """Keep a JSON value that can be shredded. Salted, so that its hash tells nothing after."""
        salted = secrets.token_bytes(_SALT_BYTES) + json.dumps(value).encode()
        return self.ledger.put(salted, private=True)

    def private(self, blob: str) -> Any:
        """The value, or None once it is shredded."""
        if blob in self.records.shredded:
            return None
        return json.loads(self.ledger.get(blob)[_SALT_BYTES:])

    def shred(self, blob: str) -> None:
        with self.transaction():
            self.append("blob.shredded", blob=blob)
            self.ledger.delete(blob)

    def receipt_path(self, request: int, number: int) -> Path:
        return self.folder / f"receipts/request-{request:d}-{number:d}.json"

    def receipt_hashes(self, *requests: RequestRecord) -> dict[Path, str]:
        """The path and the SHA-256 of each of their receipts, oldest first."""
        return {
            self.receipt_path(request.id, number): receipt["digest"]
            for request in requests
            for number, receipt in enumerate(request.receipts, 1)
        }

    def collect_garbage(self) -> None:
        """Delete the files that no model names. Writers add files only inside a transaction."""
        with self.transaction():
            models = self.records.models.values()
            self.objects.keep_only({digest for model in models for digest in model.files.values()})

    def _fold(self) -> None:
        for entry in self.ledger.entries(self.records.sequence, self.records.hash):
            try:
                self.records.apply(entry)
            except (KeyError, TypeError, ValueError) as error:
                cause = f"journal entry {entry.sequence} ({entry.kind}) makes no sense: {error!r}"
                raise self.ledger.damaged(cause) from error

    def _read_key(self) -> bytes:
        if (supplied := supplied_key()) and self._is_key(supplied):
            return supplied
        if (own := self.home.read(KEY_NAME)) and self._is_key(own):
            return own
        if own is not None:
            raise self.ledger.damaged(f"{KEY_NAME} is not the key that it was made with")
        if supplied or self.records.identity.get("key_is_supplied"):
            raise UnlearnError(
                f"The store at {self.location} does not hold its pseudonym key, and {KEY_VARIABLE} "
                f"{'names another' if supplied else 'is not set'}. Set it to the file of the key "
                "that the store was made with."
            )
        raise self.ledger.damaged(
            f"its key, {KEY_NAME}, cannot be read (it is missing, and {KEY_VARIABLE} is not set)"
        )

    def _is_key(self, key: bytes | None) -> bool:
        return key is not None and key_check(key) == self.records.identity.get("key_check")


def looks_private(blob: bytes) -> bool:
    """Whether ``put_private`` may have written it."""
    with suppress(ValueError, RecursionError):
        json.loads(blob[_SALT_BYTES:].decode("ascii"))
        return True
    return False


def _begin(home: Home, create: bool) -> None:
    home.require_no_remains()
    if not create:
        cause = (
            "nothing was recorded there. Check the bucket and the prefix"
            if home.url
            else f"it holds no {LEDGER_NAME}. Give the folder that the callback recorded to; by "
            "default that is <default_root_dir>/unlearn"
        )
        raise UnlearnError(f"There is no store at {home.location}: {cause}.")
    supplied = supplied_key()
    with home.beginning() as ledger:
        if ledger is not None:
            key = supplied or home.keep(KEY_NAME, secrets.token_bytes(KEY_BYTES), mode=0o600)
            identity: dict[str, Any] = {"id": secrets.token_hex(16), "key_check": key_check(key)}
            identity |= {"key_is_supplied": True} if supplied else {}
            ledger.append("store.created", identity)
