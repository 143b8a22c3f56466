"""The values that a module's code refers to beyond its weights: closures, globals, attributes.

A teacher, a row count or a table of hard examples can lie there. The search is bounded and may miss
one, so it only adds to a replay: it says when to replay more, and what to name.
"""

import copy
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._data.rows import parts_of
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.pre_fit_state import users_callbacks
from lightning_unlearn._lightning.snapshot import is_data
from lightning_unlearn._runtime.internals import is_metric
from lightning_unlearn._runtime.randomness import owned_generators, restore_states, states_of
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn._weights.split.internals import own_attributes, own_class
from lightning_unlearn._weights.split.modules import own_tensors
from lightning_unlearn._weights.split.tensors import is_dtensor

_OURS = "lightning_unlearn"
_MOST_VALUES = 5000
_DEPTH = 10
_ENDS = 16
_SAMPLED = 4096
_LARGEST_KEPT = 1 << 22
# What these make is compared as the start and the rows.
_SET_UP_METHODS = {"__init__", "setup", "prepare_data"} | {
    f"{use}_dataloader" for use in ("train", "val", "test", "predict")
}
_SKIPPED = (ModuleType, *classes("Trainer", "loggers.Logger"))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

# What training has left in learned values during this process, as names and digests.
_left_behind: set[tuple[str, str]] = set()


class OutsideState:
    """One look at those values.

    Args:
        others: What else takes part in training, such as another library's callbacks.
        skipped: Objects that are not to be looked into.

    Attributes:
        digests: A digest for each variable, by its name in the user's code.
        learned: The names of those that could hold something learned: floats, but no mere log.
        logs: After training, the other ones that it changed, such as counters.
    """

    def __init__(
        self,
        trainer: Trainer,
        module: nn.Module,
        loaders: Iterable[Any],
        others: Sequence[Any] = (),
        skipped: Sequence[Any] = (),
    ) -> None:
        self._arguments = trainer, module, list(loaders), others, skipped
        self._package = own_class(module).__module__.partition(".")[0]
        self._leaves: dict[str, list[Any]] = defaultdict(list)
        self._savers: list[Callable[[], Callable[[], Any]]] = []
        self.learned: set[str] = set()
        self.logs: set[str] = set()
        callbacks = [c for c in users_callbacks(trainer) if self._is_users(type(c))]
        parts = [part for part in module.modules() if not is_metric(part)]
        weights = own_tensors(module)
        # Holding them keeps their ids from being used again.
        known = (*module.modules(), *weights, *users_callbacks(trainer), *skipped)
        self._seen = {id(value): value for value in known}
        self._most = len(self._seen) + _MOST_VALUES
        for other in others:
            self._visit(type(other).__name__, other, _DEPTH)
        for owner in (*callbacks, *parts):
            learned = set(self.learned)
            for name, value in own_attributes(owner).items():
                if _is_unrecorded(owner, name, value, self._is_users(own_class(owner))):
                    self._visit(name, value, _DEPTH)
            if not isinstance(owner, nn.Module):
                # A callback's attributes are reset for each child Trainer.
                self.learned = learned
        for owner in (*callbacks, *parts):
            self._visit("", type(owner), _DEPTH)
        for loader in self._arguments[2]:
            self._visit("collate_fn", getattr(loader, "collate_fn", None), _DEPTH)
        self._visit_data(trainer, self._arguments[2])
        self.digests = {name: digest_of(leaves) for name, leaves in self._leaves.items()}

    def left_by_training(self) -> list[str]:
        """The learned values that still are as an earlier fit in this process left them."""
        return sorted(name for name in self.learned if (name, self.digests[name]) in _left_behind)

    def after_training(self) -> list[str]:
        """Look again, and return the learned values that have changed."""
        now = OutsideState(*self._arguments)
        changed = sorted(n for n in now.learned if now.digests[n] != self.digests.get(n))
        _left_behind.update((name, now.digests[name]) for name in changed)
        self.logs = {n for n, mark in self.digests.items() if now.digests.get(n) != mark} - {
            *changed
        }
        return changed

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For training that is only a check: put the user's own values back afterwards."""
        restorers = [save() for save in self._savers]
        try:
            yield
        finally:
            for restore in restorers:
                restore()

    def _visit_data(self, trainer: Trainer, loaders: list[Any]) -> None:
        """Statistics on a DataModule or a dataset. Larger values are taken for rows."""
        parts = [part for own in loaders if not is_stream(own) for part in parts_of(own.dataset)]
        few = min(map(len, parts), default=0) // 16
        for owner in (vars(trainer).get("datamodule"), *parts):
            for name, value in vars(owner).items() if self._is_users(type(owner)) else ():
                with suppress(TypeError, ValueError, RuntimeError):
                    if isinstance(value, float) or (_is_array(value) and np.ndim(value) <= 1):
                        array = np.asarray(value)
                        if array.dtype.kind == "f" and array.size <= max(few, _ENDS):
                            self._visit(name, array, 1, own=False)

    def _visit(self, name: str, value: Any, depth: int, *, own: bool = True) -> None:
        """``own`` is false inside a library's object, which is compared and never put back."""
        if isinstance(value, int | float | np.number):
            self._leaves[name].append(value)
            if isinstance(value, float | np.floating):
                self.learned.add(name)
            return
        is_spent = not depth or len(self._seen) > self._most
        if is_spent or id(value) in self._seen or isinstance(value, _SKIPPED) or is_data(value):
            return
        self._seen[id(value)] = value
        visit = partial(self._visit, name, depth=depth - 1, own=own)
        if isinstance(value, Tensor | np.ndarray):
            self._array(name, value, own)
        elif _is_array(value):
            with suppress(TypeError, ValueError):
                self._array(name, np.asarray(value), own=False)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._container(name, value, visit, own)
        elif isinstance(value, FunctionType | type):
            self._code(value, depth - 1)
        elif isinstance(value, MethodType):
            visit((value.__func__, value.__self__))
        elif isinstance(value, partial):
            visit((value.func, value.args, value.keywords))
        # What stands in for a part of an ensemble passes ``isinstance``, and has no weights.
        elif issubclass(type(value), nn.Module):
            visit((type(value), *own_tensors(value)))
        elif generators := [found for found in owned_generators(value) if found is value]:
            self._leaves[name].append(states_of(generators))
            self._savers.append(lambda: partial(restore_states, generators, states_of(generators)))
        elif hasattr(value, "__dict__") and _holds_values(type(value)):
            visit(type(value))
            is_own = self._is_users(type(value)) or isinstance(value, SimpleNamespace)
            visit(vars(value), own=own and is_own)

    def _array(self, name: str, value: Any, own: bool) -> None:
        # Split, sparse, lazy and other unusual tensors go uncompared.
        if is_dtensor(value):
            return
        with suppress(RuntimeError, TypeError, ValueError):
            tensor = (value if isinstance(value, Tensor) else torch.tensor(_sample(value))).detach()
            self._leaves[name].append([tuple(value.shape), digest_of(_sample(tensor))])
            if tensor.is_floating_point():
                self.learned.add(name)
            if own and np.prod(value.shape) <= _LARGEST_KEPT:
                self._savers.append(partial(_save_array, value))

    def _container(self, name: str, value: Any, visit: Callable[[Any], None], own: bool) -> None:
        items = [*value.values()] if isinstance(value, dict) else [*value]
        ends = items if len(items) <= 2 * _ENDS else items[:_ENDS] + items[-_ENDS:]
        self._leaves[name].append(len(items))
        if own and not isinstance(value, tuple):
            self._savers.append(partial(_save_container, value))
        for item in () if isinstance(value, set) else ends:
            if isinstance(value, list) and isinstance(item, float):
                self._leaves[name].append(item)
            else:
                visit(item)

    def _code(self, value: Any, depth: int) -> None:
        if isinstance(value, type):
            for kind in filter(self._is_users, value.__mro__):
                for name, member in vars(kind).items():
                    is_code = isinstance(member, FunctionType)
                    if name not in _SET_UP_METHODS and (is_code or not name.startswith("__")):
                        inner = getattr(member, "fget", None) or getattr(member, "__func__", member)
                        self._visit(name, inner, depth)
            return
        self._visit("", getattr(value, "__wrapped__", None), depth)
        if not self._is_users_code(value):
            return
        self._visit(value.__name__, value.__defaults__, depth)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                self._visit(name, cell.cell_contents, depth)
                self._savers.append(partial(_save_cell, cell))
        for name in sorted(_names_in(value.__code__) & value.__globals__.keys()):
            self._visit(name, value.__globals__[name], depth)
            self._savers.append(partial(_save_global, value.__globals__, name))

    def _is_users(self, kind: type) -> bool:
        package = kind.__module__.partition(".")[0]
        return package == self._package != _OURS or not _is_installed(kind.__module__)

    def _is_users_code(self, function: FunctionType) -> bool:
        package = (function.__module__ or "").partition(".")[0]
        is_installed = function.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
        return package != _OURS and (package == self._package or not is_installed)


@cache
def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package in (*sys.stdlib_module_names, _OURS) or file.startswith(_INSTALLED)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _is_unrecorded(owner: Any, name: str, value: Any, is_users: bool) -> bool:
    """A module's public numbers are compared with its start, and a library's own are its affair."""
    if name.startswith("_"):
        return is_users and name not in _lightnings_attributes()
    return not (isinstance(owner, nn.Module) and isinstance(value, int | float | tuple))


@cache
def _lightnings_attributes() -> set[str]:
    return {*vars(LightningModule())}


def _holds_values(kind: type) -> bool:
    """Of the standard library's objects, loggers and locks lead everywhere and hold nothing."""
    package = kind.__module__.partition(".")[0]
    return package in ("types", "argparse") or package not in sys.stdlib_module_names


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _sample(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat[:: len(flat) // _SAMPLED + 1]


def _save_array(array: Any) -> Callable[[], Any]:
    target: Any = array.detach() if isinstance(array, Tensor) else array
    kept = target.clone() if isinstance(array, Tensor) else target.copy()

    def restore() -> None:
        if target.shape == kept.shape and digest_of(target) != digest_of(kept):
            target[...] = kept

    return restore


def _save_container(container: Any) -> Callable[[], Any]:
    kept = copy.copy(container)

    def identities(items: Any) -> list[int]:
        return [*map(id, items.values() if isinstance(items, dict) else items)]

    def restore() -> None:
        if identities(container) != identities(kept):
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(kept)

    return restore


def _save_cell(cell: Any) -> Callable[[], Any]:
    return partial(setattr, cell, "cell_contents", cell.cell_contents)


def _save_global(namespace: dict[str, Any], name: str) -> Callable[[], Any]:
    return partial(namespace.__setitem__, name, namespace[name])
