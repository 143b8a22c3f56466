"""The forget, retain and held-out sets as streams of batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import Samples, as_batches
from lightning_unlearn.functional.batches import Batch, count_rows


class SampleSet:
    """A loader's samples. Iterating gives each once, shuffled, on the model's device.

    A plain ``DataLoader`` is read through its dataset, so that ``drop_last`` loses nothing, a
    sorted set is sampled fairly, and the loader's own generator is left alone.

    Attributes:
        loader: The batches as they were given.
        sift: Applied to each batch that is read. It may drop rows, or return None to drop all.
    """

    def __init__(
        self,
        name: str,
        data: Samples,
        place: Callable[[Batch], Batch],
        batch_size: int | None = None,
    ) -> None:
        self.name, self.loader, self._place = name, as_batches(name, data), place
        if isinstance(self.loader, Iterator):
            # It can be read only once, and may have no end.
            self.loader = list(islice(self.loader, None if name == "forget" else 1000))
        self.sift: Callable[[Batch], Batch] = lambda batch: batch
        self._rows = _rows_of(self.loader)
        self._batch_size = batch_size or getattr(self.loader, "batch_size", None) or 1

    def __iter__(self) -> Iterator[Batch]:
        return map(self._place, self.read())

    def endless(self) -> Iterator[Batch]:
        """Pass after pass, each in a new order."""
        if self._rows:
            plan = (rows for _ in count() for rows in self._plan())
            return map(self._place, self._fetch(plan))
        return (batch for _ in count() for batch in self)

    def read(self, limit: int | None = None) -> Iterator[Batch]:
        """Batches as the loader makes them, with about ``limit`` samples in all."""
        seen = 0
        for batch in self._fetch(None if self._rows is None else self._plan()):
            seen += count_rows(batch)
            yield batch
            if limit is not None and seen >= limit:
                return
        if not seen:
            raise UnlearnError(
                f"The {self.name} set is empty. Pass a loader that yields at least one sample, "
                "and that can be read more than once."
            )

    def size(self) -> int:
        return sum(map(count_rows, self.read())) if self._rows is None else len(self._rows)

    def _plan(self) -> Iterator[list[int]]:
        """Batches of even size: a step on a last batch of one would count as much as any."""
        rows = self._rows or []
        order = torch.randperm(len(rows))
        parts = order.tensor_split(math.ceil(len(order) / self._batch_size)) if rows else ()
        return ([rows[place] for place in part.tolist()] for part in parts)

    def _fetch(self, plan: Iterable[list[int]] | None) -> Iterator[Batch]:
        loader: Any = self.loader
        if plan is not None:
            names = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
            options = {name: getattr(loader, name) for name in names}
            loader = DataLoader(loader.dataset, batch_sampler=plan, **options)
        for batch in loader:
            if count_rows(batch) and (kept := self.sift(batch)) is not None:
                yield kept


def _rows_of(loader: Iterable[Batch]) -> list[int] | None:
    """The dataset's rows that a loader draws from, or None if it must be read as it is."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return None
    if isinstance(loader.sampler, SequentialSampler | RandomSampler):
        return list(range(len(loader.sampler.data_source)))
    if isinstance(loader.sampler, WeightedRandomSampler):
        return loader.sampler.weights.nonzero().flatten().tolist()
    return sorted({int(row) for row in loader.sampler})
