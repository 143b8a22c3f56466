"""The rows beneath a dataset's ``Subset``s and ``ConcatDataset``s, and their columns."""

import copy
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers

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

    def span(self, dataset: Any) -> slice | None:
        """The rows of ``dataset``, if it is one of the parts."""
        place = self._places.get(id(dataset))
        return None if place is None else slice(*self._starts[place : place + 2].tolist())

    def positions(self, dataset: Any) -> Numbers:
        """The row behind each index of ``dataset``, or ``ELSEWHERE``."""
        if span := self.span(dataset):
            return np.arange(span.start, span.stop)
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
        return _as_list(self.values(source, what))

    def values(self, source: Any, what: str) -> Any:
        """As :meth:`column`, but a range or an array stays one. It may be the user's own."""
        with isolated(*self.parts):
            if isinstance(source, str | int):
                values = _joined([_named_column(part, source, what) for part in self.parts])
            elif callable(source):
                values = self._computed_column(source, what)
            else:
                values = as_column(source, what)
        if len(values) != len(self):
            raise UnlearnError(
                f"{what} has {len(values):,} values, but the dataset has {len(self):,} rows. "
                f"{what} lines up with the dataset beneath any Subset, and concatenated parts "
                "follow one another. After deleting rows, delete their values too."
            )
        return values

    def _computed_column(self, function: Any, what: str) -> Any:
        if len(self.parts) > 1:
            # A function may be written for the concatenation or for each of its parts.
            with suppress(AttributeError, TypeError, KeyError):
                return as_column(function(ConcatDataset(self.parts)), what)
        return _joined([as_column(function(part), what) for part in self.parts])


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


def _as_list(values: Any) -> list[Any]:
    return list(values.tolist() if isinstance(values, np.ndarray) else values)


def _joined(columns: list[Any]) -> Any:
    if len(columns) == 1:
        return columns[0]
    kinds = {(c.dtype, c.ndim) if isinstance(c, np.ndarray) else None for c in columns}
    if len(kinds) == 1 and None not in kinds and columns[0].ndim == 1:
        return np.concatenate(columns)
    return [value for column in columns for value in _as_list(column)]


def as_column(values: Any, what: str) -> Any:
    """A list, tuple, range or NumPy array."""
    if isinstance(values, Tensor) and not values.is_floating_point():
        values = values.numpy(force=True)
    dtype = getattr(values, "dtype", None)
    is_array = isinstance(dtype, np.dtype) and dtype.kind in "iuUO" and np.ndim(values) > 0
    if is_array and not np.ma.isMaskedArray(values):
        return np.asarray(values)
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Set | Mapping | str) or not isinstance(values, Iterable):
        raise UnlearnError(
            f"{what} is a {type(values).__name__}, which has no order to line up with the rows. "
            "Give a sequence, a column's name, or a function of the dataset."
        )
    return values if isinstance(values, list | tuple | range) else list(values)


def _named_column(part: Any, name: str | int, what: str) -> Any:
    if name in (getattr(part, "column_names", None) or ()):
        # A Hugging Face dataset's transform expects whole rows, and its format may hide the column.
        plain = part.with_format(None) if hasattr(part, "with_format") else part
        return as_column(plain[name][:], what)
    attribute = getattr(part, name, None) if isinstance(name, str) else None
    if attribute is not None and not callable(attribute):
        return as_column(attribute, what)
    reader = _reader(part)
    try:
        return [field_of(reader[index], name) for index in range(len(part))]
    except LookupError:
        raise UnlearnError(
            f"{what}={name!r} is not a column, an attribute or a field of the rows of "
            f"{type(part).__name__}. Check the name, or give a sequence or a function."
        ) from None
