"""Which rows a recipe may use, in a fit, a request or a replay."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_unlearn._data.loaders import Mask
from lightning_unlearn._learners.recipe_inputs import recorded_input_order
from lightning_unlearn.sisa.plan import hashes_of
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.numbers import Numbers, contains, union
from lightning_unlearn.store.records import INPUTS, Use
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.reopening import reopened
from lightning_unlearn.store.store import has_store
from lightning_unlearn.store.token_search import among


@dataclass
class RowChoice:
    """Rows that the store has erased are always left out.

    Attributes:
        recorded: The name of a model, whose fit must have had the row.
        ids: Those of a request that is not recorded yet, as are ``subjects``.
        keeps_request: Keep the request's rows, since an approximate method has to read them.
        requests: The numbers of recorded requests, in place of ``ids`` and ``subjects``.
        segment: How many fits of the same model come before this one in its chain.
    """

    store: Path
    recorded: str | None = None
    ids: list[str] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)
    keeps_request: bool = False
    requests: list[int] = field(default_factory=list)
    segment: int = 0

    def keeps(self, ids: Ids, subjects: Subjects) -> Mask:
        if not has_store(self.store):
            return np.ones(len(ids), bool)
        store = reopened(self.store)
        is_asked = _barred(store, self._asked(store), ids, subjects)
        kept = ~_barred(store, store.erasures.all(), ids, subjects)
        kept = kept | is_asked if self.keeps_request else kept & ~is_asked
        if self.recorded is None:
            return kept
        lineage, numbers = store.lineage, store.registry.numbers("sample", ids)
        model = lineage.require(self.recorded)
        if INPUTS not in model.recipe:
            return kept & (numbers != UNKNOWN)
        # A fit that was resumed outside the recipe has had rows beyond its inputs.
        had = union([lineage.inputs(model), *map(lineage.members, lineage.runs(model))])
        return kept & contains(had, numbers)

    def reaches(self, model: Model) -> bool:
        """Whether ``model`` holds rows that are erased, or that the request is about to erase."""
        store = reopened(self.store)
        erased = Erased.combined([store.erasures.all(), self._asked(store)])
        return bool(len(store.lineage.held(model, erased, "exact")))

    def _asked(self, store: Store) -> Erased:
        if self.requests and self.keeps_request:
            return store.erasures.claims(list(map(store.queue.find, self.requests))).erased
        tokens = store.registry.tokens
        return store.erasures.of_tokens(
            tokens("sample", self.ids), tokens("subject", self.subjects)
        )

    def order(self, ids: Ids) -> Numbers:
        if self.recorded is None:
            return np.arange(len(ids))
        store = reopened(self.store)
        recorded = recorded_input_order(store, store.lineage.require(self.recorded))
        numbers = store.registry.numbers("sample", ids)
        places = np.full(max(recorded.max(initial=0), numbers.max(initial=0)) + 2, len(recorded))
        places[recorded] = np.arange(len(recorded))
        return np.argsort(places[numbers], kind="stable")

    def side(self, use: Use, ids: Ids, proposed: Mask) -> Mask:
        if self.recorded is None:
            return proposed
        store = reopened(self.store)
        lineage = store.lineage
        runs = lineage.runs(lineage.require(self.recorded))
        had = union(of(run, use) for run in runs for of in (lineage.members, lineage.used))
        # Validation rows are recorded only where they have ids.
        return contains(had, store.registry.numbers("sample", ids)) if len(had) else proposed


@dataclass
class TrialChoice(RowChoice):
    """For a twin test: about ``most`` of the rows, less ``without``, split as in ``first``."""

    most: int | None = None
    without: frozenset[str] = frozenset()
    first: RowChoice | None = None
    share: float | None = None

    def keeps(self, ids: Ids, subjects: Subjects) -> Mask:
        kept = super().keeps(ids, subjects)
        if self.most is not None:
            # The first call sets the share, so that every call agrees on each id.
            self.share = self.share or self.most / max(len(ids), 1)
            kept &= hashes_of(0, "trial", ids) / 2.0**64 < self.share
        return kept & np.fromiter((text not in self.without for text in ids), bool, len(ids))

    def side(self, use: Use, ids: Ids, proposed: Mask) -> Mask:
        return self.first.side(use, ids, proposed) if self.first else proposed


def _barred(store: Store, erased: Erased, ids: Ids, subjects: Subjects) -> Mask:
    registry = store.registry
    numbers = registry.numbers("sample", ids)
    barred = among(erased.sample_tokens, registry.tokens("sample", ids))
    if subjects.names:
        owned = among(erased.subject_tokens, registry.tokens("subject", subjects.names))
        barred[subjects.rows[owned]] = True
    # The store has the last word on a sample that it has erased, which may be readmitted.
    return np.where(contains(erased.samples, numbers), contains(erased.barred, numbers), barred)
