"""A sampler of the user's own, such as one that buckets by length, built again for some rows."""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_unlearn._data.indexed_loader import own_reads
from lightning_unlearn._data.loaders import row_sampler
from lightning_unlearn._runtime.randomness import (
    isolated,
    owned_generators,
    seed_generators,
    seed_globals,
)
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.sisa.sampling import Hashes, Sampling, WeightedSampling
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, within

_SHUFFLING = (SequentialSampler, SubsetRandomSampler, DistributedSampler)
_LISTS = (list, tuple, range, np.ndarray, Tensor)
_NAMES_INDICES = re.compile("ind|idx")
_NAMES_A_COUNT = re.compile("^_?n$|^_?n_|num|len|size|total|count|rows")
_MOST_VISITS_A_ROW = 1000
_MEND = (
    "Have it keep each argument of __init__ as an attribute of the same name, so that it can be "
    "built again from one shard's rows. Or use shuffle=True or a WeightedRandomSampler, or "
    "LineageCallback and 'retrain'."
)


def sampling_of(loader: Any, processes: int = 1, module: nn.Module | None = None) -> Sampling:
    sampler, rows = row_sampler(loader), len(loader.dataset)
    if type(loader.batch_sampler) is BatchSampler:
        if type(sampler) in _SHUFFLING or isinstance(sampler, _LISTS):
            return Sampling()
        if type(sampler) is RandomSampler and len(sampler.data_source) == rows:
            return Sampling(sampler.num_samples, rows)
        if type(sampler) is WeightedRandomSampler:
            return WeightedSampling(sampler, rows)
    # BatchNorm cannot train on a batch of one.
    parts = () if module is None else module.modules()
    least = 2 if any(hasattr(part, "running_mean") for part in parts) else 1
    return OwnSampling(loader, processes, least * processes)


class OwnSampling(Sampling):
    """The sampler sees a stage's rows as a dataset of their own, in the dataset's order."""

    makes_batches = True

    def __init__(self, loader: Any, processes: int, least: int) -> None:
        super().__init__()
        self._sampler, self._dataset, self._least = row_sampler(loader), loader.dataset, least
        self.name, batches = type(self._sampler).__name__, loader.batch_sampler
        self._size = None if batches is self._sampler else batches.batch_size * processes
        self._drop_last = self._size is not None and batches.drop_last

    def check(self, indices: Numbers) -> None:
        """Refuse a sampler that does not follow the rows that it is given, or does not repeat."""
        indices = np.sort(indices)
        # With half of the rows, what is left over from all of them draws out of range.
        self._batches(indices[::2], 1)
        first, second = (self._batches(indices[len(indices) // 2 :], 1) for _ in range(2))
        if len(first) != len(second) or not all(map(np.array_equal, first, second)):
            raise UnlearnError(
                f"SISA cannot honour the sampler {self.name}: under one seed it drew two different "
                "orders. Have it draw from the global generators, or from one that it keeps as an "
                "attribute."
            )
        one, other = (_rows_in(self._batches(indices, seed)) for seed in (1, 2))
        drawn = _rows_in(first)
        if np.array_equal(one, other) and 2 * len(within(drawn, one)) < len(drawn):
            raise UnlearnError(
                f"SISA cannot divide the sampler {self.name} among shards: it picks rows by their "
                "places, which name other rows in a shard. Choose the rows with a Subset."
            )

    def epoch(self, indices: Numbers, size: int, drop_last: bool) -> tuple[int, int]:
        batches = self._batches(np.sort(indices), 0)
        return sum(map(len, batches)), len(batches)

    def draws_from(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> bool:
        return bool(self.one_pass(indices, hashes, salt))

    def one_pass(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> list[Numbers]:
        batches = self._batches(np.sort(indices), int(salt) >> 34)
        return [np.resize(batch, max(len(batch), self._least)) for batch in batches]

    def _batches(self, indices: Numbers, seed: int) -> list[Numbers]:
        with isolated(self._sampler), own_reads, self._explained(len(indices)):
            seed_globals(seed)
            sampler = _Division(self._dataset, indices).of(self._sampler)
            seed_generators(owned_generators(sampler), seed)
            for part in (sampler, getattr(sampler, "sampler", None)):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(seed)  # type: ignore[union-attr]
            batches = self._drawn(sampler, len(indices))
            drawn = np.concatenate([NO_NUMBERS, *batches])
            if len(strange := drawn[(drawn < 0) | (drawn >= len(indices))]):
                raise IndexError(f"it drew row {strange[0]}")
        return [indices[batch] for batch in batches]

    def _drawn(self, sampler: Any, rows: int) -> list[Numbers]:
        # One without a length may never end.
        most = rows * _MOST_VISITS_A_ROW if isinstance(sampler, Sized) else rows
        if size := self._size:
            order = np.fromiter(map(int, islice(sampler, most)), np.int64)
            whole = len(order) // size * size
            order = order[:whole] if self._drop_last and whole else order
            return [order[first : first + size] for first in range(0, len(order), size)]
        batches = []
        for batch in filter(len, sampler):
            batches.append(np.fromiter(map(int, batch), np.int64))
            if (most := most - len(batch)) <= 0:
                break
        return batches

    @contextmanager
    def _explained(self, rows: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UnlearnError(
                f"SISA cannot divide the sampler {self.name} among shards: given "
                f"{counted(rows, 'row')}, it failed with {error!r}. If it needs more rows, use "
                f"fewer shards or slices. {_MEND}"
            ) from error


def _rows_in(batches: list[Numbers]) -> Numbers:
    return as_set(np.concatenate([NO_NUMBERS, *batches]))


class _Division:
    """Cuts whatever lines up with the rows of ``dataset`` down to those at ``indices``."""

    def __init__(self, dataset: Any, indices: Numbers) -> None:
        self._rows, self.indices = len(dataset), indices

    def of(self, sampler: Any) -> Any:
        if isinstance(sampler, _LISTS):
            raise TypeError("its batches are fixed")
        parameters = inspect.signature(type(sampler)).parameters.values()
        kept = {
            p.name: getattr(sampler, name)
            for p in parameters
            for name in (f"_{p.name}", p.name)
            if hasattr(sampler, name) and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        if kept and len(kept) == len(parameters):
            # What __init__ works out, such as the buckets, then comes from these rows alone.
            return type(sampler)(**{name: self.cut(name, value) for name, value in kept.items()})
        twin = copy.copy(sampler)
        vars(twin).update({name: self.cut(name, value) for name, value in vars(sampler).items()})
        return twin

    def cut(self, name: str, value: Any) -> Any:
        indices = self.indices
        if isinstance(value, Sampler):
            return self.of(value)
        if type(value) is int and value == self._rows:
            is_count = _NAMES_A_COUNT.search(name) and "batch" not in name
            return len(indices) if is_count else value
        if not self._lines_up(value):
            return value
        is_listed = isinstance(value, _LISTS) and _NAMES_INDICES.search(name)
        if isinstance(value, range) or is_listed:
            counts_up = np.array_equal(np.asarray(value, object), np.arange(self._rows))
            indices = np.arange(len(indices)) if counts_up else indices
        if isinstance(value, Tensor | np.ndarray):
            return value[indices]
        if isinstance(value, list | tuple | range):
            return [value[index] for index in indices.tolist()]
        if hasattr(value, "iloc"):
            return value.iloc[indices].reset_index(drop=True)
        return value.select(indices) if hasattr(value, "column_names") else _Rows(value, self)

    def _lines_up(self, value: Any) -> bool:
        if isinstance(value, str | Mapping | type) or getattr(value, "ndim", 1) == 0:
            return False
        return (
            isinstance(value, Sized) and hasattr(value, "__getitem__") and len(value) == self._rows
        )


class _Rows(Subset[Any]):
    """A sampler may look for the dataset's own columns, such as ``lengths`` or ``targets``."""

    def __init__(self, dataset: Any, division: _Division) -> None:
        super().__init__(dataset, division.indices.tolist())
        self._division, self._columns = division, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        if name not in self._columns:
            value = getattr(self.dataset, name)
            if inspect.ismethod(value):
                raise TypeError(f"the dataset's method {name} answers for all rows")
            is_tensors = name == "tensors"
            self._columns[name] = (
                tuple(self._division.cut(name, column) for column in value)
                if is_tensors
                else self._division.cut(name, value)
            )
        return self._columns[name]
