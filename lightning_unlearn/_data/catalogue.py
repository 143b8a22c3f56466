"""The ids, subjects and sample numbers of a dataset's rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_unlearn._data.loaders import (
    Mask,
)
from lightning_unlearn._data.packed_rows import PackedRows, is_packed
from lightning_unlearn._data.rows import Rows
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.ids import TOKEN, require_unique
from lightning_unlearn.store.numbers import as_set, contains
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.token_search import among, may_repeat


@dataclass
class IdColumns:
    """How rows get their ids and subjects: each is a sequence, a column's name or a function."""

    may_repeat: ClassVar[bool] = False
    """Whether rows that share an id are the chunks of one document, and no mistake."""
    needs_indices: ClassVar[bool] = False
    """Whether a stream is first read into a file, so that its rows have indices."""

    ids: Any = None
    subjects: Any = None
    val_ids: Any = None
    val_subjects: Any = None

    def __post_init__(self) -> None:
        # They are read again for every request.
        for name, source in vars(self).items():
            if isinstance(source, Iterator):
                setattr(self, name, list(source))


class IndexedIdColumns(IdColumns):
    needs_indices = True


class Catalogue:
    """Some base datasets, with each row's id, subjects and sample number."""

    def __init__(
        self,
        rows: Rows,
        ids: Any,
        subjects: Any,
        store: Store,
        prefix: str = "",
        *,
        chunks: bool = False,
    ) -> None:
        self.rows, self.positional, self._store = rows, ids is None, store
        what = f"{prefix}ids"
        values = range(len(rows)) if ids is None else rows.values(ids, what)
        owners = () if subjects is None else rows.values(subjects, f"{prefix}subjects")
        if chunks and ids is not None and not is_packed(values, what):
            values = _chunks_listed(values, what)
        self._packed_rows = PackedRows(values, owners, prefix) if is_packed(values, what) else None
        self.ids = Ids(self._packed_rows.names if self._packed_rows else values, what)
        self.subjects = Subjects(owners, f"{prefix}subjects")
        # A large dataset's columns would add to the peak of hashing.
        del values, owners
        self.numbers, self._new_tokens = store.registry.identify("sample", self.ids)
        if not self.positional and self._may_have_duplicates():
            require_unique(self.ids, what)

    @property
    def is_packed(self) -> bool:
        return self._packed_rows is not None

    def register(self) -> None:
        registry, names = self._store.registry, self.subjects.names
        with self._store.journal.transaction():
            if len(self._new_tokens):
                self._number_new_rows()
            if self._packed_rows:
                self._packed_rows.register(registry, self.numbers)
            elif names:
                registry.link(registry.register("subject", names), self.numbers[self.subjects.rows])

    def barred(self, erased: Erased) -> Mask:
        mask = contains(erased.barred, self.numbers)
        if len(self._new_tokens):
            is_new = self.numbers == UNKNOWN
            named = among(erased.sample_tokens, self._new_tokens)
            mask[is_new] = named | self.owned(erased)[is_new]
            if self._packed_rows:
                mask[self._packed_rows.barred_rows(self._store.registry, erased)] = True
        return mask

    def owned(self, erased: Erased) -> Mask:
        """The rows that, by the subjects given now, belong to a barred subject."""
        mask = np.zeros(len(self.ids), bool)
        if len(erased.subject_tokens) and self.subjects.names:
            tokens = self._store.registry.tokens("subject", self.subjects.names)
            mask[self.subjects.rows[among(erased.subject_tokens, tokens)]] = True
        return mask

    def _number_new_rows(self) -> None:
        new = self._store.registry.register_tokens("sample", self._new_tokens)
        self.numbers, self._new_tokens = self.numbers.copy(), np.empty(0, TOKEN)
        self.numbers[self.numbers == UNKNOWN] = new
        # Loaders share it.
        self.numbers.flags.writeable = False

    def _may_have_duplicates(self) -> bool:
        known = self.numbers[self.numbers != UNKNOWN]
        return len(as_set(known)) < len(known) or may_repeat(self._new_tokens)


def _chunks_listed(values: Any, what: str) -> Any:
    """Each repeated id in a list, so that its rows are samples of their own that go with it."""
    names = list(Ids(values, what))
    counts = Counter(names)
    if len(counts) == len(names):
        return values
    return [[name] if counts[name] > 1 else name for name in names]
