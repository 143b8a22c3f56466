"""Copying a store between folders and buckets. The copy appears, or moves on, in one step."""

import socket

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.home import REQUESTS, Home
from lightning_unlearn.store.journal import Journal, looks_private
from lightning_unlearn.store.ledger import Ledger
from lightning_unlearn.store.other_machines import COPIED_BY
from lightning_unlearn.store.pseudonym_key import KEY_NAME, supplied_key
from lightning_unlearn.store.shared_folders import SHARED

_MARK = "copied-from"
_PUBLIC_KEY = "signing-key.pub"


def copy_store(source: Journal, target: Home) -> None:
    """The caller holds the source's turn, so that no request deletes its files meanwhile."""
    if target.folder == source.folder:
        raise UnlearnError(f"{target.location} is the store itself. Give another destination.")
    if not target.is_begun():
        _require_vacant(source, target)
        with target.beginning() as ledger:
            if ledger is not None:
                _copy_side_files(source, target)
                _copy_content(source, target, ledger)
    with target.locked(REQUESTS):
        copy = Journal(target.folder, create=False)
        with copy.transaction():
            _require_older_copy(source, copy)
            if copy.records.sequence < source.records.sequence:
                _copy_content(source, copy.home, copy.ledger)
        copy.collect_garbage()


def _require_vacant(source: Journal, target: Home) -> None:
    """A copy replaces and deletes files, so there may be none but those of an earlier try."""
    if not (target.is_empty() or target.read(_MARK) == source.records.identity["id"].encode()):
        raise UnlearnError(
            f"{target.location} is not empty, and holds no store, so nothing was copied. Give a "
            "new folder or prefix."
        )


def _require_older_copy(source: Journal, copy: Journal) -> None:
    if copy.records.identity["id"] != source.records.identity["id"]:
        raise UnlearnError(
            f"{copy.location} holds another store, so nothing was copied. Give an empty place."
        )
    rows = source.ledger.rows(copy.records.sequence - 1)
    if copy.records.sequence > source.records.sequence or rows[0][-1] != copy.records.hash:
        raise UnlearnError(
            f"The copy at {copy.location} has recorded things that the store at {source.location} "
            "has not, and they may be requests. Nothing was copied. Copy the other way, or to an "
            "empty place; if both were used, record one's requests again in the other."
        )


def _copy_side_files(source: Journal, target: Home) -> None:
    target.keep(_MARK, source.records.identity["id"].encode())
    if target.url:
        target.keep(COPIED_BY, source.home.read(COPIED_BY) or socket.gethostname().encode())
    if public := source.home.read(_PUBLIC_KEY):
        target.keep(_PUBLIC_KEY, public)
    # A key that the user supplies stays with the user.
    key = source.home.read(KEY_NAME)
    if key and key != supplied_key() and target.keep(KEY_NAME, key, mode=0o600) != key:
        raise UnlearnError(
            f"{target.location} holds the {KEY_NAME} of another store. Give an empty place."
        )


def _copy_content(source: Journal, target: Home, ledger: Ledger) -> None:
    """All that ``ledger`` lacks, within its transaction."""
    records, (after, digest) = source.records, ledger.head()
    # That checks the chain, which the copy must not take on trust.
    source.ledger.entries(after, digest)
    for sequence, time, kind, payload, _ in source.ledger.rows(after):
        if sequence <= records.sequence:
            ledger.insert(time, kind, payload)
    for blob in source.ledger.digests() - ledger.digests():
        data = source.ledger.get(blob)
        ledger.put(data, private=looks_private(data))
    for blob in records.shredded:
        ledger.delete(blob)
    for file in {file for model in records.models.values() for file in model.files.values()}:
        if not target.objects.intact(file):
            target.objects.put(source.objects.get(file))
    for name in SHARED:
        target.shared(name).copy_from(source.home.shared(name))
    _copy_receipts(source, target)


def _copy_receipts(source: Journal, target: Home) -> None:
    hashes = source.receipt_hashes(*source.records.requests.values())
    source.home.fetch_receipts(hashes)
    there = (path for path in hashes if path.is_file())
    target.write_receipts({target.folder / "receipts" / p.name: p.read_bytes() for p in there})
