"""The stored features of one loader's rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.feature_files import CHUNK, chunk_of, feature_role, feature_roles
from lightning_unlearn.store.numbers import Numbers, contains

TRAIN = "train"
Columns = dict[str, NDArray[Any]]
"""``samples`` in rising order, with their ``digests``, ``features`` and ``targets``."""
ENCODE_AGAIN = (
    "Restore the store from a backup, or pass the data, a newly built module and "
    "method=Retrain(start='given'), which encodes what is missing."
)
_MOST_IN_MEMORY = 256 << 20


class FeatureTable:
    """One of a model's tables, with the files that it had when this was made."""

    def __init__(self, store: Store, model: Model, name: str = TRAIN) -> None:
        self._store, self._model, self._name = store, model, name
        roles = [r for r in feature_roles(model) if r == feature_role(name, chunk_of(r))]
        self.files = dict(sorted((chunk_of(role), model.files[role]) for role in roles))

    def read(self, chunk: int) -> Columns:
        return safetensors.numpy.load(self._store.journal.objects.get(self.files[chunk]))

    def chunks(self) -> Iterator[Columns]:
        return map(self.read, self.files)

    def add(self, columns: Columns) -> None:
        """Write rows whose samples come after all that it has."""
        chunks, store = columns["samples"] // CHUNK, self._store
        with store.journal.transaction():
            for chunk in np.unique(chunks).tolist():
                role, part = feature_role(self._name, chunk), rows_of(columns, chunks == chunk)
                if role in self._model.files:
                    self.files[chunk] = self._model.files[role]
                    part = joined([self.read(chunk), part])
                data = safetensors.numpy.save(part)
                self.files[chunk] = store.recording.add_file(self._model, data, role)


class MappedFeatures:
    """A dataset of the given samples' features and targets, which need not fit in memory."""

    def __init__(self, store: Store, table: FeatureTable, samples: Numbers) -> None:
        require_intact(store, table.files.values())
        paths = [store.journal.objects.path(digest) for digest in table.files.values()]
        self._parts = [safetensors.torch.load_file(path) for path in paths]
        stored = np.concatenate([samples[:0], *(part["samples"].numpy() for part in self._parts)])
        if missing := int((~contains(stored, samples)).sum()):
            raise UnlearnError(
                f"The store lacks the features of {counted(missing, 'row')}. {ENCODE_AGAIN}"
            )
        self.samples, self._rows = samples, np.searchsorted(stored, samples)
        if paths and sum(path.stat().st_size for path in paths) <= _MOST_IN_MEMORY:
            self._parts = [{n: torch.cat([p[n] for p in self._parts]) for n in self._parts[0]}]
        self._starts = np.cumsum([0, *(len(part["samples"]) for part in self._parts)])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        features, targets = self.__getitems__([index])
        return features[0], targets[0]

    def __getitems__(self, indices: Any) -> list[Tensor]:
        """One batch, collated already."""
        rows = self._rows[indices]
        return [self._column(name, rows) for name in ("features", "targets")]

    def _column(self, name: str, rows: Numbers) -> Tensor:
        first = self._parts[0][name]
        if len(self._parts) == 1:
            return first.index_select(0, torch.from_numpy(rows))
        batch = first.new_empty(len(rows), *first.shape[1:])
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners).tolist():
            own = owners == owner
            batch.numpy()[own] = self._parts[owner][name].numpy()[rows[own] - self._starts[owner]]
        return batch


def require_intact(store: Store, digests: Any) -> None:
    objects = store.journal.objects
    for digest in digests:
        if not objects.intact(digest):
            raise UnlearnError(
                f"The store at {store.location} is damaged: {objects.path(digest).name}, which "
                f"holds features, is missing or does not match its hash. {ENCODE_AGAIN}"
            )


def rows_of(columns: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
