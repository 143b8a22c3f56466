"""Putting a module or a callback back as it was before training changed its attributes."""

import copy
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.training.packages import classes

T = TypeVar("T")

# What torch and Lightning keep on these objects is theirs to manage.
_MANAGED = {
    *vars(nn.Module()),
    "_trainer",
    "_device",
    "_dtype",
    "_current_fx_name",
    "log",
    "log_dict",
}
_DATA = (Dataset, DataLoader, *classes("LightningDataModule"))
_DEPTH = 6


class Remembered(Generic[T]):
    """A value for each of some objects, for as long as the object lives, and not stored on it."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> T:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None)
        self._values[id(owner)] = value
        return value


def is_data(value: Any) -> bool:
    return isinstance(value, _DATA) or hasattr(value, "column_names")


class Snapshot:
    """Copies of one object's attributes.

    Restoring in place, unlike training a copy, keeps closures and locks working. ``shared``
    objects, such as the Trainer and the parameters, are referred to and never copied.
    """

    def __init__(self, owner: object, shared: Iterable[object]) -> None:
        memo = {id(item): item for item in shared}
        self.values = {name: _copy(value, memo) for name, value in _attributes(owner).items()}
        self._untouched: set[str] = set()

    def settle(self, owner: object) -> None:
        """Forget what training left alone, so that a user's later changes to it stand."""
        for name, value in _attributes(owner).items():
            if name in self.values and _same(value, self.values[name], _DEPTH):
                del self.values[name]
                self._untouched.add(name)

    def restore(
        self, owner: object, shared: Iterable[object], *, weights_only: bool = False
    ) -> None:
        memo = {id(item): item for item in shared}
        current = _attributes(owner)
        for name in (current.keys() | self.values.keys()) - self._untouched:
            if weights_only and not _holds_tensors(current.get(name), _DEPTH, memo):
                continue
            home = owner._buffers if name in getattr(owner, "_buffers", ()) else vars(owner)  # type: ignore[attr-defined]
            if name in self.values:
                home[name] = _copy(self.values[name], memo)
            elif home is vars(owner):
                del home[name]


def _attributes(owner: object) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(owner).items() if name not in _MANAGED}
    if isinstance(owner, nn.Module):
        attributes |= {name: owner._buffers.get(name) for name in owner._non_persistent_buffers_set}
    return attributes


def _copy(value: Any, shared: dict[int, Any]) -> Any:
    if not is_data(value):
        # Locks and open files cannot be copied, and hold no weights.
        with suppress(Exception):
            return copy.deepcopy(value, dict(shared))
    return value


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return None if isinstance(value, type) else getattr(value, "__dict__", None)


def _same(one: Any, other: Any, depth: int) -> bool:
    if one is other:
        return True
    if type(one) is not type(other) or not depth:
        return False
    if isinstance(one, Tensor):
        return one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    mine, theirs = _parts(one), _parts(other)
    if not mine or not theirs:
        return (one == other) is True
    return mine.keys() == theirs.keys() and all(
        _same(value, theirs[key], depth - 1) for key, value in mine.items()
    )


def _holds_tensors(value: Any, depth: int, shared: dict[int, Any]) -> bool:
    if id(value) in shared or is_data(value) or not depth:
        return False
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return any(_holds_tensors(part, depth - 1, shared) for part in (_parts(value) or {}).values())
