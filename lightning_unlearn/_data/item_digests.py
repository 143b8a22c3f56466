"""Reading a dataset's items for their keyed digests, many at a time."""

import copy
import hashlib
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import Forwarding, own_reads
from lightning_unlearn._data.loaders import is_stream, offered_indices, read_by_workers
from lightning_unlearn._runtime.randomness import (
    global_state,
    isolated,
    owned_generators,
    seed_generators,
    seed_globals,
    states_of,
)
from lightning_unlearn._weights.hashes import bytes_of, digest_of
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, contains
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.row_digests import RowDigests

_CHUNK = 256
_WORTH_WORKERS = 8 * _CHUNK
_DEPTH = 8
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@dataclass
class ItemReader:
    """Digests of the rows that a fit's loaders offer.

    Attributes:
        own_seeds: Read each row under a seed of its own. An item that mixes in another row now and
            then shows that way, but two equal rows no longer read alike.
        drew: Afterwards, whether reading took random numbers, so that the seeds mattered.
    """

    fit_data: FitData
    key: bytes
    own_seeds: bool = False
    drew: bool = False

    def read(
        self, erased: Erased | None, among: Numbers | None = None, seconds: float | None = None
    ) -> RowDigests:
        """With ``seconds``, it stops after that time with a sample of the rows."""
        fit_data, digests = self.fit_data, RowDigests(NO_NUMBERS, np.empty(0, np.uint64))
        deadline = None if seconds is None else time.perf_counter() + seconds
        for loader in (*fit_data.train, *fit_data.val):
            if is_stream(loader):
                continue
            indices = np.unique(offered_indices(loader))
            samples = fit_data.samples(loader)[indices]
            wanted = (samples != UNKNOWN) & ~contains(digests.samples, samples)
            wanted &= True if erased is None else fit_data.kept(loader, erased)[indices]
            wanted &= True if among is None else contains(among, samples)
            # Samples are numbered in the order of their hashes, so the first are a fair sample.
            order = np.argsort(samples[wanted]) if deadline else slice(None)
            indices, samples = indices[wanted][order], samples[wanted][order]
            values = self.digests(loader, indices, samples, deadline)
            digests = digests.joined(RowDigests(samples[: len(values)], values))
        return digests

    def digests(
        self, loader: Any, indices: Numbers, seeds: Numbers, deadline: float | None = None
    ) -> NDArray[np.uint64]:
        """Those of the items at ``indices``. At least one chunk is read, whatever the deadline."""
        # A dataset that opens its file on first use expects that to happen in each worker.
        dataset = loader.dataset
        chunks: Any = _Chunks(
            dataset if isinstance(dataset, list | np.ndarray) else copy.copy(dataset),
            _indices=indices,
            _seeds=seeds if self.own_seeds else np.zeros_like(seeds),
            _key=self.key,
            _id_field=self.fit_data.id_columns.ids,
            _draws=False,
        )
        parts = [b""]
        with isolated(dataset), own_reads:
            uses_workers = loader.num_workers and not deadline and len(indices) > _WORTH_WORKERS
            for part, drew in read_by_workers(chunks, loader) if uses_workers else chunks.all():
                parts.append(part)
                self.drew |= drew
                if deadline and time.perf_counter() > deadline:
                    break
        return np.frombuffer(b"".join(parts), np.uint64)


class _Chunks(Forwarding):
    """A dataset whose items are the digests of a chunk of the wrapped one's."""

    def __len__(self) -> int:
        return -(-len(self._indices) // _CHUNK)

    def all(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> tuple[bytes, bool]:
        span = slice(number * _CHUNK, (number + 1) * _CHUNK)
        indices = self._indices[span]
        states = [*map(hashlib.sha256, [self._key] * len(indices))]
        if type(self.wrapped) is TensorDataset:
            for place, column in enumerate(self.wrapped.tensors):
                if not self._is_id(place):
                    rows = torch.as_tensor(indices, device=column.device)
                    _add_stacked(states, column.index_select(0, rows))
        else:
            items = self._items(indices.tolist(), self._seeds[span].tolist())
            has_id = isinstance(self._id_field, str | int)
            _add(states, [*map(self._without_id, items)] if has_id else items, _DEPTH)
        whole = np.frombuffer(b"".join(map(type(states[0]).digest, states)), np.uint64)
        return whole.reshape(len(states), -1)[:, 0].tobytes(), self._draws

    def _items(self, indices: list[int], seeds: list[int]) -> list[Any]:
        dataset = self.wrapped
        generators = owned_generators(dataset)
        if not self._draws:
            # Seeding costs more than reading a small row, and most datasets draw nothing.
            before = _marks(generators)
            items = [dataset[index] for index in indices]
            if _marks(generators) == before:
                return items
            self._draws: bool = True
        items = []
        for index, seed in zip(indices, seeds, strict=True):
            seed_globals(seed)
            seed_generators(generators, seed)
            items.append(dataset[index])
        return items

    def _is_id(self, field: Any) -> bool:
        return isinstance(self._id_field, str | int) and field == self._id_field

    def _without_id(self, item: Any) -> Any:
        """Two rows are the same even if each carries its own id."""
        if isinstance(item, Mapping):
            return {name: value for name, value in item.items() if not self._is_id(name)}
        if isinstance(item, list | tuple) and isinstance(self._id_field, int):
            return [value for place, value in enumerate(item) if not self._is_id(place)]
        return item


def _marks(generators: list[Any]) -> list[Any]:
    """Quick to compare, and changed by any draw."""
    state = global_state()
    return [
        state["python"],
        digest_of([state["torch"], state["numpy"], state["cuda"], states_of(generators)]),
    ]


def _add(states: list[Any], values: Sequence[Any], depth: int) -> None:
    """Hash each value into its state. Like values go column by column, to the same effect."""
    first = values[0]
    if len(values) > 1 and not _are_alike(values):
        for state, value in zip(states, values, strict=True):
            _add([state], [value], depth)
    elif isinstance(first, Tensor):
        _add_stacked(states, torch.stack([*values]) if len(values) > 1 else first.unsqueeze(0))
    elif depth and isinstance(first, Mapping):
        for name in sorted(first, key=repr):
            _update(states, [repr(name).encode()] * len(states))
            _add(states, [value[name] for value in values], depth - 1)
    elif depth and isinstance(first, list | tuple) and not _is_flat(first):
        for column in zip(*values, strict=True):
            _add(states, column, depth - 1)
    elif depth and hasattr(first, "__dict__") and not _is_array(first):
        _add(states, [vars(value) for value in values], depth - 1)
    else:
        _update(states, [_bytes_of_leaf(value) for value in values])


def _are_alike(values: Sequence[Any]) -> bool:
    def agree(describe: Callable[[Any], Any]) -> bool:
        return len({*map(describe, values)}) == 1

    first = values[0]
    if not agree(type):
        return False
    if isinstance(first, Tensor):
        return agree(attrgetter("dtype", "shape"))
    if isinstance(first, list | tuple):
        return agree(len) and agree(_is_flat)
    return not isinstance(first, Mapping) or agree(tuple)


def _is_flat(items: Sequence[Any]) -> bool:
    """A list of tokens is quicker as one text than as a column for each place."""
    return len(items) > 8 and {*map(type, items)} <= {int, float, str}


def _add_stacked(states: list[Any], stacked: Tensor) -> None:
    _update(states, [f"{stacked.dtype}{tuple(stacked.shape[1:])}".encode()] * len(states))
    if stacked.numel():
        _update(states, bytes_of(stacked).reshape(len(states), -1))


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__")


def _bytes_of_leaf(value: Any) -> bytes:
    if _is_array(value):
        array = np.asarray(value)
        if array.dtype != object:
            return f"{array.dtype.str}{array.shape}".encode() + array.tobytes()
        value = array.tolist()
    text = repr(value) if isinstance(value, int | float | str) else _ADDRESS.sub("", repr(value))
    return text.encode(errors="backslashreplace") + b"\0"


def _update(states: list[Any], parts: Any) -> None:
    # With map, no Python code runs for each row.
    deque(map(type(states[0]).update, states, parts), maxlen=0)
