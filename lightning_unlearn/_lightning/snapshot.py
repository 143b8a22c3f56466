"""Putting a module or a callback back as it was before training changed its attributes."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn._lightning.internals import MODULE_ATTRIBUTES
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.internals import MODULE_BOOKKEEPING, buffer_table, unsaved_buffers
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn._weights.split.internals import own_attributes
from lightning_unlearn._weights.split.tensors import is_dtensor

MODES_BEFORE = "_modes_before_unlearning"
# What torch and Lightning keep on these objects is theirs to manage.
_MANAGED = MODULE_BOOKKEEPING | MODULE_ATTRIBUTES | {"log", "log_dict", MODES_BEFORE}
_DATA = (Dataset, DataLoader, *classes("LightningDataModule"))
_DEPTH = 6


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
        self.lazy: nn.Module | None = None
        """A lazy layer as it is before its first batch, which draws its weights."""
        if isinstance(owner, LazyModuleMixin) and any(map(nn.parameter.is_lazy, _tensors(owner))):
            self.lazy = _copy(owner, {})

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
        current, buffers = _attributes(owner), buffer_table(owner)
        for name in (current.keys() | self.values.keys()) - self._untouched:
            if weights_only and not _holds_tensors(current.get(name), _DEPTH, memo):
                continue
            home = buffers if name in buffers else vars(owner)
            if name in self.values:
                home[name] = _copy(self.values[name], memo)
            elif home is vars(owner):
                del home[name]


def _tensors(layer: Any) -> list[Tensor]:
    return [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]


def _attributes(owner: object) -> dict[str, Any]:
    attributes = {
        name: value for name, value in own_attributes(owner).items() if name not in _MANAGED
    }
    if isinstance(owner, nn.Module):
        attributes |= unsaved_buffers(owner)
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
    if is_dtensor(one):
        one, other = one.to_local(), other.to_local()
    if isinstance(one, Tensor) and one.layout != torch.strided:
        return digest_of(one) == digest_of(other)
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
