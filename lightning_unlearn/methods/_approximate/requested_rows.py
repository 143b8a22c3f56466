"""Rows that approximate methods have treated, known by keyed hashes of their content.

Rows given as ``forget=`` may have no ids. Their hashes keep them out of later retain sets, and let
a repeated call be recognised.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.ids import TOKEN, Tokens
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.records import RequestRecord

_KIND = "rows.requested"


class RequestedRows:
    def __init__(self, store: Store) -> None:
        self._store = store
        entries = (entry.payload for entry in store.records.others if entry.kind == _KIND)
        requests = store.records.requests
        self._entries = [entry for entry in entries if not requests[entry["request"]].cancelled]

    def record(self, request: int, digests: Collection[bytes]) -> None:
        with self._store.journal.transaction():
            rows = self._store.registry.put_tokens(self._tokens(digests))
            self._store.journal.append(_KIND, request=request, rows=rows)

    def were_erased(self, digests: Sequence[bytes]) -> Sequence[bool]:
        if not self._entries:
            return [False] * len(digests)
        return contains(self._everything, self._tokens(digests)).tolist()

    def request_for(self, digests: Collection[bytes]) -> RequestRecord | None:
        """The latest request that named exactly these rows, and no ids."""
        tokens, store = np.sort(self._tokens(digests)), self._store
        for entry in reversed(self._entries if digests else ()):
            request = store.records.requests[entry["request"]]
            named = store.erasures.of(request).bars_anything
            if not named and np.array_equal(store.registry.tokens_in(entry["rows"]), tokens):
                return request
        return None

    def has_served(self, request: RequestRecord, model: Model | None) -> bool:
        """Whether ``model`` comes from that request's result by approximate requests alone."""
        approximate = {entry["request"] for entry in self._entries}
        while model is not None and model.request != request.id:
            if model.request not in approximate or model.replaces is None:
                return False
            model = self._store.lineage.model(model.replaces)
        return model is not None

    @cached_property
    def _everything(self) -> Tokens:
        blobs = [self._store.registry.tokens_in(entry["rows"]) for entry in self._entries]
        return np.unique(np.concatenate([np.empty(0, TOKEN), *blobs]))

    def _tokens(self, digests: Collection[bytes]) -> Tokens:
        return self._store.registry.tokens("sample", [f"\0row {row.hex()}" for row in digests])
