"""The receipt of a request."""

import json
from pathlib import Path

from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.ledger import now
from lightning_unlearn.store.records import RequestRecord


def make_receipt(
    store: Store,
    request: RequestRecord,
    *,
    purged: list[Path],
    leftovers: list[Path],
    outstanding: list[str],
) -> bytes:
    """The receipt for the services that ``request`` has had since its last one."""
    registry = store.registry
    receipt = {
        "request": request.id,
        "received": request.received,
        "ended": now(),
        "samples": hex_tokens(registry.tokens_in(request.samples)),
        "subjects": hex_tokens(registry.tokens_in(request.subjects)),
        "services": request.services[request.receipted :],
        "purged": hex_tokens(registry.tokens("path", map(str, purged))),
        "leftovers": hex_tokens(registry.tokens("path", map(str, leftovers))),
        "outstanding": outstanding,
        "journal": {"sequence": store.records.sequence, "hash": store.records.hash},
    }
    return json.dumps(receipt).encode()
