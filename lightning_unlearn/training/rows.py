"""The rows beneath a dataset's ``Subset``s and ``ConcatDataset``s, and their columns."""

import copy
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers
from lightning_unlearn.training.randomness import isolated

ELSEWHERE = -1


def parts_of(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset) and len(dataset) == len(dataset.indices):
        return parts_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in parts_of(inner)]
    if not hasattr(dataset, "__len__"):
        raise UnlearnError(
            f"The dataset {type(dataset).__name__} has no length, so its rows cannot be given "
            "ids. Add __len__, or make it an IterableDataset whose batches carry their ids."
        )
    return [dataset]


class Rows:
    """Base datasets, each once, with their rows numbered one after another."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = list({id(part): part for part in parts}.values())
        self._starts = np.cumsum([0, *map(len, self.parts)])
        self._places = {id(part): place for place, part in enumerate(self.parts)}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __contains__(self, part: Any) -> bool:
        return id(part) in self._places

    def positions(self, dataset: Any) -> Numbers:
        """The row behind each index of ``dataset``, or ``ELSEWHERE``."""
        if dataset in self:
            place = self._places[id(dataset)]
            return np.arange(self._starts[place], self._starts[place + 1])
        if isinstance(dataset, Subset):
            return self.positions(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
        if isinstance(dataset, ConcatDataset):
            return np.concatenate([NO_NUMBERS, *map(self.positions, dataset.datasets)])
        return np.full(len(dataset), ELSEWHERE)

    def read(self, position: int) -> Any:
        place = int(np.searchsorted(self._starts, position, side="right")) - 1
        return _reader(self.parts[place])[position - int(self._starts[place])]

    def column(self, source: Any, what: str) -> list[Any]:
        """A value a row, from a sequence, a column's name or a function of the dataset."""
        with isolated(*self.parts):
            if isinstance(source, str | int):
                values = [v for part in self.parts for v in _named_column(part, source, what)]
            elif callable(source):
                values = self._computed_column(source, what)
            else:
                values = _as_list(source, what)
        if len(values) != len(self):
            raise UnlearnError(
                f"{what} has {len(values):,} values, but the dataset has {len(self):,} rows. "
                f"{what} lines up with the dataset beneath any Subset, and concatenated parts "
                "follow one another. After deleting rows, delete their values too."
            )
        return values

    def _computed_column(self, function: Any, what: str) -> list[Any]:
        if len(self.parts) > 1:
            # A function may be written for the concatenation or for each of its parts.
            with suppress(AttributeError, TypeError, KeyError):
                return _as_list(function(ConcatDataset(self.parts)), what)
        return [value for part in self.parts for value in _as_list(function(part), what)]


def field_of(row: Any, name: str | int) -> Any:
    """A field of a row or batch, by key, place or attribute. Raises ``LookupError``."""
    if isinstance(row, Mapping) or (isinstance(name, int) and isinstance(row, list | tuple)):
        return row[name]  # type: ignore[index]
    if isinstance(name, str) and hasattr(row, name) and not callable(getattr(row, name)):
        return getattr(row, name)
    raise KeyError(name)


def _reader(part: Any) -> Any:
    # A dataset that opens its file on first use expects that to happen in each worker.
    return part if isinstance(part, list | np.ndarray) else copy.copy(part)


def _as_list(values: Any, what: str) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Set | Mapping | str) or not isinstance(values, Iterable):
        raise UnlearnError(
            f"{what} is a {type(values).__name__}, which has no order to line up with the rows. "
            "Give a sequence, a column's name, or a function of the dataset."
        )
    return list(values)


def _named_column(part: Any, name: str | int, what: str) -> list[Any]:
    if name in (getattr(part, "column_names", None) or ()):
        return _as_list(part[name], what)
    attribute = getattr(part, name, None) if isinstance(name, str) else None
    if attribute is not None and not callable(attribute):
        return _as_list(attribute, what)
    reader = _reader(part)
    try:
        return [field_of(reader[index], name) for index in range(len(part))]
    except LookupError:
        raise UnlearnError(
            f"{what}={name!r} is not a column, an attribute or a field of the rows of "
            f"{type(part).__name__}. Check the name, or give a sequence or a function."
        ) from None
