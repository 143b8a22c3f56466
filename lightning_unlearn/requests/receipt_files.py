"""Closing requests: a signed receipt for each, and the journal entries that hold their hashes."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from lightning_unlearn.requests.receipts import JournalledFields, environment
from lightning_unlearn.store import Leftover, Store
from lightning_unlearn.store.erasures import Claims
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.ledger import now
from lightning_unlearn.store.signatures import Sealer

_GROUP = 250


def close_requests(
    store: Store,
    numbers: Sequence[int],
    key: Ed25519PrivateKey,
    *,
    leftovers: Sequence[Leftover],
    purged: Sequence[Leftover],
    deleted_objects: Collection[str],
) -> dict[int, Path]:
    """Give each request a receipt for the services that it has had since its last one.

    They are signed in groups, each at one head of the journal, and a group closes in one step.
    """
    journal, paths = store.journal, {}

    def write(group: Sequence[int]) -> dict[int, str]:
        """The group's receipts, by the journal as it was last read. Returns their hashes."""
        claims = store.erasures.claims([store.records.requests[number] for number in group])
        journalled, sealer, receipts = JournalledFields(store, claims), Sealer(key), {}
        left, gone = (_hashed_paths(store, claims, files) for files in (leftovers, purged))
        shared, deleted = {"ended": now(), "environment": environment()}, sorted(deleted_objects)
        # The sealer writes out one object only once, and most requests have the same files.
        listed: Callable[[Any], list[Any]] = cache(list)
        purge = cache(lambda files: {"user_files": list(files), "store_files": deleted})
        for request in claims.records:
            files = {
                "leftovers": listed(tuple(left[request.id])),
                "purged": purge(tuple(gone[request.id])),
            }
            receipts[request.id] = sealer.seal(journalled.of(request) | shared | files)
            paths[request.id] = store.receipt_path(request.id, len(request.receipts) + 1)
        journal.home.write_receipts({paths[number]: data for number, data in receipts.items()})
        return {number: hashlib.sha256(data).hexdigest() for number, data in receipts.items()}

    for start in range(0, len(numbers), _GROUP):
        group, head = numbers[start : start + _GROUP], journal.records.sequence
        # Outside the ledger's lock, so that new requests can be recorded meanwhile.
        digests = write(group)
        with journal.transaction():
            if journal.records.sequence != head:
                digests = write(group)
            for number, digest in digests.items():
                journal.append("request.closed", request=number, digest=digest)
    return paths


def _hashed_paths(store: Store, claims: Claims, files: Sequence[Leftover]) -> dict[int, list[str]]:
    """For each request, the sorted tokens of those ``files`` that hold its own samples."""
    hashed: dict[int, list[str]] = {request.id: [] for request in claims.records}
    tokens = hex_tokens(store.registry.tokens("path", (str(file.path) for file in files)))
    for token, file in sorted(zip(tokens, files, strict=True), key=lambda pair: pair[0]):
        is_shared = len(hashed) > 1 and file.artifact is not None
        for number in store.artifacts.held_in(file, claims) if is_shared else hashed:
            hashed[number].append(token)
    return hashed
