"""Which sample stands behind each index of a user's loaders."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.ids import TOKEN, require_unique
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains, union
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.token_search import among, may_repeat
from lightning_unlearn.training.loaders import (
    Mask,
    is_stream,
    loaders_in,
    offered_indices,
    restricted,
)
from lightning_unlearn.training.packing import Packing, is_packed
from lightning_unlearn.training.rows import ELSEWHERE, Rows, parts_of
from lightning_unlearn.training.streams import Gate, gated


@dataclass
class Naming:
    """How rows get their ids and subjects: each is a sequence, a column's name or a function."""

    ids: Any = None
    subjects: Any = None
    val_ids: Any = None
    val_subjects: Any = None

    def __post_init__(self) -> None:
        # They are read again for every request.
        for name, source in vars(self).items():
            if isinstance(source, Iterator):
                setattr(self, name, list(source))


class Catalogue:
    """Some base datasets, with each row's id, subjects and sample number."""

    def __init__(self, rows: Rows, ids: Any, subjects: Any, store: Store, prefix: str = "") -> None:
        self.rows, self.positional, self._store = rows, ids is None, store
        what = f"{prefix}ids"
        values = range(len(rows)) if ids is None else rows.values(ids, what)
        owners = () if subjects is None else rows.values(subjects, f"{prefix}subjects")
        self._packing = Packing(values, owners, prefix) if is_packed(values, what) else None
        self.ids = Ids(self._packing.names if self._packing else values, what)
        self.subjects = Subjects(owners, f"{prefix}subjects")
        # A large dataset's columns would add to the peak of hashing.
        del values, owners
        self.numbers, self._new_tokens = store.registry.identify("sample", self.ids)
        if not self.positional and self._may_have_duplicates():
            require_unique(self.ids, what)

    def register(self) -> None:
        registry, names = self._store.registry, self.subjects.names
        with self._store.journal.transaction():
            if len(self._new_tokens):
                self._number_new_rows()
            if self._packing:
                self._packing.register(registry, self.numbers)
            elif names:
                registry.link(registry.register("subject", names), self.numbers[self.subjects.rows])

    def barred(self, erased: Erased) -> Mask:
        mask = contains(erased.barred, self.numbers)
        if len(self._new_tokens):
            is_new = self.numbers == UNKNOWN
            named = among(erased.sample_tokens, self._new_tokens)
            mask[is_new] = named | self.owned(erased)[is_new]
            if self._packing:
                mask[self._packing.barred_rows(self._store.registry, erased)] = True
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


class Census:
    """The training and validation loaders of one fit, with their samples.

    Taking it writes nothing; :meth:`register` gives numbers to samples that are new.
    """

    def __init__(self, store: Store, naming: Naming, train: Any) -> None:
        self.store, self.naming = store, naming
        self.train: list[Any] = loaders_in(train)
        self.val: list[Any] = []
        self.val_collection: Any = None
        parts = self._parts(self.train)
        ids, subjects = (naming.ids, naming.subjects) if parts else ([], None)
        self.catalogue = Catalogue(Rows(parts), ids, subjects, store)
        self.val_catalogue: Catalogue | None = None

    def add_validation(self, val: Any) -> None:
        self.val, self.val_collection = loaders_in(val), val
        others = [part for part in self._parts(self.val) if part not in self.catalogue.rows]
        naming, self.val_catalogue = self.naming, None
        if others and naming.val_ids is not None:
            rows = Rows(others)
            self.val_catalogue = Catalogue(
                rows, naming.val_ids, naming.val_subjects, self.store, "val_"
            )

    def register(self) -> None:
        for catalogue in self.catalogues:
            catalogue.register()

    @property
    def catalogues(self) -> list[Catalogue]:
        return [self.catalogue, *([self.val_catalogue] if self.val_catalogue else [])]

    @property
    def validation_is_checked(self) -> bool:
        """Whether every validation row has an id."""
        if self.naming.val_ids is not None:
            return True
        parts = self._parts(self.val)
        return all(part in self.catalogue.rows for part in parts) and not any(
            map(is_stream, self.val)
        )

    def samples(self, loader: DataLoader[Any]) -> Numbers:
        """The sample behind each index of the loader's dataset, or ``UNKNOWN``."""
        return self._spread(loader, [c.numbers for c in self.catalogues], UNKNOWN)

    def kept(self, loader: DataLoader[Any], erased: Erased) -> Mask:
        return self._spread(loader, [~c.barred(erased) for c in self.catalogues], True)

    def members(self, use: Use, erased: Erased) -> Numbers | None:
        """The known samples on offer, less the barred ones. A stream's cannot be known."""
        loaders = self.train if use == "train" else self.val
        if use == "train" and any(map(is_stream, loaders)):
            return None
        offered = [NO_NUMBERS]
        for loader in loaders:
            if not is_stream(loader):
                chosen = np.zeros(len(loader.dataset), bool)
                chosen[offered_indices(loader)] = True
                offered.append(self.samples(loader)[chosen & self.kept(loader, erased)])
        members = union(offered)
        return members[members != UNKNOWN]

    def gate(self, use: Use, erased: Erased) -> Gate | None:
        """For streams; None for a validation stream without ``val_ids``."""
        naming = self.naming
        if use == "train":
            return Gate(self.store, erased, naming.ids, naming.subjects)
        if naming.val_ids is None:
            return None
        return Gate(self.store, erased, naming.val_ids, naming.val_subjects)

    def without_erased(self, loader: Any, use: Use, erased: Erased) -> Any:
        if not is_stream(loader):
            kept = self.kept(loader, erased)
            self.store.registry.free_memory()
            return restricted(loader, kept)
        gate = self.gate(use, erased)
        return gated(loader, gate) if gate else loader

    def require_rows(self, erased: Erased) -> None:
        for loader in self.train:
            if is_stream(loader) or not len(indices := offered_indices(loader)):
                continue
            if not self.kept(loader, erased)[indices].any():
                raise UnlearnError(
                    f"All {len(indices):,} rows of a training loader would be erased, which leaves "
                    "nothing to train on. Delete the model, and record that with "
                    "Store(path).retire(name)."
                )

    def _spread(self, loader: DataLoader[Any], columns: list[Any], default: Any) -> Any:
        for catalogue, column in zip(self.catalogues, columns, strict=True):
            if (span := catalogue.rows.span(loader.dataset)) is not None:
                return column[span]
        values = np.full(len(loader.dataset), default)  # type: ignore[arg-type]
        for catalogue, column in zip(self.catalogues, columns, strict=True):
            positions = catalogue.rows.positions(loader.dataset)
            here = positions != ELSEWHERE
            values[here] = column[positions[here]]
        return values

    @staticmethod
    def _parts(loaders: list[Any]) -> list[Any]:
        return [p for loader in loaders if not is_stream(loader) for p in parts_of(loader.dataset)]
