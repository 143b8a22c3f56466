"""Which sample stands behind each index of a user's loaders."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_unlearn._data.catalogue import Catalogue, IdColumns
from lightning_unlearn._data.loader_views import collection_with
from lightning_unlearn._data.loaders import (
    Mask,
    Undivide,
    is_stream,
    loaders_in,
    offered_indices,
    restricted,
)
from lightning_unlearn._data.rows import ELSEWHERE, Rows, parts_of
from lightning_unlearn._data.spooled import can_spool, spooled
from lightning_unlearn._data.streams import Gate, gated
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, union
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN


class FitData:
    """The training and validation loaders of one fit, with their samples.

    Taking it writes nothing; :meth:`register` gives numbers to samples that are new.
    """

    def __init__(self, store: Store, id_columns: IdColumns, train: Any) -> None:
        self.store, self.id_columns = store, id_columns
        self.train: list[Any] = loaders_in(train)
        ids, subjects = id_columns.ids, id_columns.subjects
        if id_columns.needs_indices and len(self.train) == 1 and can_spool(self.train[0]):
            self.train = [spooled(self.train[0], ids, subjects)]
            train = collection_with(train, self.train)
            ids, subjects = self.train[0].dataset.ids, self.train[0].dataset.subjects
        self.train_collection = train
        self.is_arranged = False
        """Whether its loaders stand in for the user's, to give the recorded rows in order."""
        self.val: list[Any] = []
        self.val_collection: Any = None
        parts = self._parts(self.train)
        ids, subjects = (ids, subjects) if parts else ([], None)
        self.catalogue = Catalogue(Rows(parts), ids, subjects, store, chunks=id_columns.may_repeat)
        self.val_catalogue: Catalogue | None = None

    def add_validation(self, val: Any) -> None:
        self.val, self.val_collection = loaders_in(val), val
        others = [part for part in self._parts(self.val) if part not in self.catalogue.rows]
        id_columns, self.val_catalogue = self.id_columns, None
        if others and id_columns.val_ids is not None:
            rows = Rows(others)
            self.val_catalogue = Catalogue(
                rows,
                id_columns.val_ids,
                id_columns.val_subjects,
                self.store,
                "val_",
                chunks=id_columns.may_repeat,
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
        if self.id_columns.val_ids is not None:
            return True
        parts = self._parts(self.val)
        return all(part in self.catalogue.rows for part in parts) and not any(
            map(is_stream, self.val)
        )

    def samples(self, loader: DataLoader[Any]) -> Numbers:
        """The sample behind each index of the loader's dataset, or ``UNKNOWN``."""
        return self._spread(loader, [c.numbers for c in self.catalogues], UNKNOWN)

    def ids_at(self, loader: DataLoader[Any], indices: Numbers) -> list[str]:
        """The ids behind some indices of the loader's dataset."""
        ids = np.empty(len(indices), object)
        for catalogue in self.catalogues:
            positions = catalogue.rows.positions(loader.dataset)[indices]
            ids[positions != ELSEWHERE] = catalogue.ids.at(positions[positions != ELSEWHERE])
        return [*ids]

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
        id_columns = self.id_columns
        if use == "train":
            return Gate(self.store, erased, id_columns.ids, id_columns.subjects)
        if id_columns.val_ids is None:
            return None
        return Gate(self.store, erased, id_columns.val_ids, id_columns.val_subjects)

    def without_erased(
        self, loader: Any, use: Use, erased: Erased, undivide: Undivide | None = None
    ) -> Any:
        if not is_stream(loader):
            kept = self.kept(loader, erased)
            self.store.registry.free_memory()
            return restricted(loader, kept, undivide)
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
