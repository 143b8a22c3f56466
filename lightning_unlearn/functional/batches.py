"""Counting and picking the rows of a batch, however it is nested."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError

Batch: TypeAlias = Any
"""Whatever a user's loader yields: tensors in any nesting of tuples, mappings and dataclasses."""

_ARRAYS = (Tensor, np.ndarray)


def count_rows(batch: Batch) -> int:
    """The number of samples in a batch: the length of its first tensor."""
    lengths = [len(part) for part in (_fields_of if _is_unstacked(batch) else _arrays_in)(batch)]
    if not lengths:
        raise UnlearnError(
            f"A batch of type {type(batch).__name__} holds no tensor with a row a sample, so its "
            "samples cannot be told apart. Collate into tensors, or tuples or dicts of them."
        )
    return lengths[0]


def pick_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """A batch of the same shape with only these rows. Values that are not by row are kept."""
    count, rows, unstacked = count_rows(batch), list(rows), _is_unstacked(batch)

    def pick(value: Any) -> Any:
        if isinstance(value, _ARRAYS):
            return value[rows] if value.ndim and len(value) == count else value
        if _lists_rows(value, count) or unstacked:
            return type(value)(value[row] for row in rows)
        return map_fields(value, pick)

    return pick(batch) if isinstance(batch, _ARRAYS) else map_fields(batch, pick)


def copied_batch(batch: Batch) -> Batch:
    """A copy that a step or a hook may change in place."""
    return map_tensors(batch, torch.clone)


def map_tensors(batch: Batch, function: Callable[[Tensor], object]) -> Batch:
    """A batch of the same shape with ``function`` applied to each tensor in it."""
    if isinstance(batch, Tensor):
        return function(batch)
    return map_fields(batch, lambda field: map_tensors(field, function))


def map_fields(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a container with ``function`` applied to each field; anything else as it is."""
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = function(item)
        return mapped
    if isinstance(value, Mapping):
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(map(function, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, function(getattr(value, field.name)))
        return changed
    return value


def _is_unstacked(batch: Batch) -> bool:
    """Whether each field is a list with an item a sample, as in detection, where sizes differ."""
    fields = _fields_of(batch)
    if not all(type(field) in (list, tuple) for field in fields):
        return False
    return len(set(map(len, fields))) == 1 and len(set(map(len, _arrays_in(batch)))) != 1


def _lists_rows(value: Any, count: int) -> bool:
    """Whether this is a list with an item a sample, and not a list of fields."""
    if type(value) not in (list, tuple) or len(value) != count:
        return False
    return {len(array) for array in _arrays_in(value)} != {count}


def _fields_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else []


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _ARRAYS):
        if value.ndim:
            yield value
    else:
        for field in _fields_of(value):
            yield from _arrays_in(field)
