"""What one call names, and how that stands with the requests that the store has already."""

from collections.abc import Sequence

import numpy as np

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests.shared_work import named_requests
from lightning_unlearn.store import Erased, Guarantee, Model, Store
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ledger import blob_name
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.registry import UNKNOWN


class Scope:
    """It only reads the store.

    Attributes:
        own: What this request erases.
        erased: That, with all that other requests have erased.
        request: Its record, once it has one. A repeated call continues the first one's.
        batch: The recorded requests that the call names in place of ids. ``own`` is then what they
            all erase, and ``request`` the first of them.
    """

    def __init__(
        self, store: Store, ids: list[str], subjects: list[str], batch: Sequence[int]
    ) -> None:
        self.store, self.ids, self.subjects = store, ids, subjects
        registry = store.registry
        self._sample_tokens = registry.tokens("sample", ids)
        self._subject_tokens = registry.tokens("subject", subjects)
        self._before = store.erasures.all()
        self.batch = named_requests(store, batch)
        if self.batch:
            self.own = store.erasures.claims(self.batch).erased
        else:
            self.own = store.erasures.of_tokens(self._sample_tokens, self._subject_tokens)
        self.erased = Erased.combined([self._before, self.own])
        self.request = self.batch[0] if self.batch else self._same_request()
        numbers = np.concatenate(
            [
                registry.lookup("sample", self._sample_tokens),
                registry.lookup("subject", self._subject_tokens),
            ]
        )
        self._is_unknown = numbers == UNKNOWN
        self._was_barred = np.concatenate(
            [
                contains(self._before.sample_tokens, self._sample_tokens)
                | contains(self._before.barred, numbers[: len(ids)]),
                contains(self._before.subject_tokens, self._subject_tokens),
            ]
        )

    @property
    def names_rows(self) -> bool:
        """Whether it has ids or subjects, as against only data to forget."""
        return bool(self.ids or self.subjects or self.own.bars_anything)

    @property
    def unknown(self) -> list[str]:
        names = self.ids + self.subjects
        return [names[place] for place in np.flatnonzero(self._is_unknown)]

    def suggestion(self) -> str:
        """Spellings of the unknown ids and subjects that the store does know."""
        unknown = set(self.unknown)
        ids, subjects = ([n for n in names if n in unknown] for names in (self.ids, self.subjects))
        return did_you_mean(self.store, ids, subjects) if unknown else ""

    def refuse_unknown(self) -> None:
        split = len(self.ids)
        parts = [
            f"{noun} {some([names[i] for i in np.flatnonzero(flags)])}"
            for noun, names, flags in (
                ("ids", self.ids, self._is_unknown[:split]),
                ("subjects", self.subjects, self._is_unknown[split:]),
            )
            if flags.any()
        ]
        if parts:
            raise UnlearnError(
                f"Unknown {' and '.join(parts)}: the store at {self.store.location} has never "
                "recorded them, so nothing was erased. Check the spelling ('007' is not '7') and "
                "the callback's ids= and subjects=, or pass unknown='record' to go on and bar them "
                f"from future training. {self.suggestion()}".rstrip()
            )

    def needs(self, model: Model, guarantee: Guarantee) -> bool:
        """Whether ``model`` is not yet rid of this request's samples with that guarantee."""
        lineage = self.store.lineage
        if len(lineage.held(model, self.own, guarantee)):
            return True
        if guarantee == "exact":
            return bool(lineage.gap(model))
        if self.batch:
            return bool(self.store.queue.in_doubt(model, self.batch))
        return self.store.is_in_doubt(model, self.own, self.request)

    def requests(self) -> list[RequestRecord]:
        named = self.batch or ([self.request] if self.request else [])
        return [self.store.records.requests[request.id] for request in named]

    def holders(self) -> list[Model]:
        store = self.store
        if not self.batch:
            return store.holders(self.own, self.request)
        return [
            model
            for model in store.lineage.live()
            if len(store.lineage.held(model, self.own))
            or store.queue.in_doubt(model, self.requests())
        ]

    def _same_request(self) -> RequestRecord | None:
        if not (self.ids or self.subjects):
            return None
        own = self.own
        names = tuple(map(blob_name, (own.sample_tokens.tobytes(), own.subject_tokens.tobytes())))
        for request in reversed(self.store.records.requests.values()):
            if (request.samples, request.subjects) == names and not request.cancelled:
                # After a readmission, the same ids are a new request.
                return request if self.store.erasures.of(request).same_as(own) else None
        return None

    def is_unfinished(self) -> bool:
        pending = any(request.pending for request in self.requests())
        all_barred = contains(self._before.barred, self.own.samples).all()
        return pending or not (self._was_barred.all() and all_barred)
