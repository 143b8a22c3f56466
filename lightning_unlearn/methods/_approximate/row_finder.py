"""Finding samples in a user's loaders, and making loaders of only those."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import altered, batch_size_of, is_stream, offered_indices
from lightning_unlearn._learners.job import Job
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows, pick_rows
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains, union, without
from lightning_unlearn.store.registry import UNKNOWN


@dataclass
class Chosen:
    """A loader, with the known samples in it. ``complete`` if every row is a known one."""

    loader: Any
    samples: Numbers = field(default_factory=lambda: NO_NUMBERS)
    complete: bool = False


class RowFinder:
    """``most_rows`` bounds the search of a stream, which may have no end."""

    def __init__(self, job: Job, fit_data: FitData | None, most_rows: int) -> None:
        self._job, self._fit_data, self._most_rows = job, fit_data, most_rows

    def identify(self, loader: Any) -> Chosen:
        """Rows have ids where they come from a dataset that the callback names."""
        if self._fit_data is None or is_stream(loader):
            return Chosen(loader)
        samples = as_set(self._fit_data.samples(loader)[offered_indices(loader)])
        known = samples[samples != UNKNOWN]
        return Chosen(loader, known, 0 < len(known) == len(samples))

    def without_erased(self, chosen: Chosen, also: Numbers = NO_NUMBERS) -> Chosen:
        fit_data, loader, erased = self._fit_data, chosen.loader, self._job.erased
        if fit_data is None:
            return chosen
        if is_stream(loader):
            is_validation = any(loader is own for own in fit_data.val)
            return Chosen(
                fit_data.without_erased(loader, "validate", erased) if is_validation else loader
            )
        indices = np.unique(offered_indices(loader))
        kept = (fit_data.kept(loader, erased) & ~contains(also, fit_data.samples(loader)))[indices]
        return chosen if kept.all() else self.identify(_only(loader, indices[kept]))

    def choose(self, loader: Any, samples: Numbers) -> Chosen:
        """The loader's rows that are among ``samples``."""
        assert self._fit_data is not None
        if is_stream(loader):
            return Chosen(_Sifted(self, loader, samples), samples, True)
        indices = np.unique(offered_indices(loader))
        return self.identify(
            _only(loader, indices[contains(samples, self._fit_data.samples(loader)[indices])])
        )

    def collect(self, loaders: Sequence[Any], samples: Numbers) -> Chosen:
        """Each of ``samples`` from the first loader that has it. Only that one may be a stream."""
        parts: list[Chosen] = []
        for loader in loaders:
            missing = without(samples, union(part.samples for part in parts))
            if not is_stream(loader):
                parts.append(self.choose(loader, missing))
            elif not parts:
                found = list(self.scan(loader, missing, once=True))
                parts.append(Chosen([batch for batch, _ in found], union(n for _, n in found)))
        parts = [part for part in parts if len(part.samples)]
        batches = parts[0].loader if len(parts) == 1 else [b for part in parts for b in part.loader]
        return Chosen(batches, union(part.samples for part in parts), True)

    def scan(
        self, stream: Iterable[Batch], samples: Numbers, *, once: bool
    ) -> Iterator[tuple[Batch, Numbers]]:
        """The stream's batches, cut down to ``samples``, each with the samples that it has left."""
        assert self._fit_data is not None
        gate, seen = self._fit_data.gate("train", self._job.erased), 0
        assert gate is not None
        for batch in stream:
            numbers = self._job.store.registry.numbers("sample", gate.read(batch).ids)
            if len(numbers) != count_rows(batch):
                raise UnlearnError(
                    f"A batch has {count_rows(batch)} rows but {len(numbers)} ids, so a sample "
                    "cannot be taken out of it. Pass forget= and retain=, with a sample a row."
                )
            if len(rows := np.flatnonzero(contains(samples, numbers))):
                yield pick_rows(batch, rows.tolist()), as_set(numbers[rows])
                samples = without(samples, as_set(numbers)) if once else samples
            seen += len(numbers)
            if seen >= self._most_rows or not len(samples):
                return


@dataclass
class _Sifted:
    finder: RowFinder
    stream: Iterable[Batch]
    samples: Numbers

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.finder.scan(self.stream, self.samples, once=False))


def _only(loader: DataLoader[Any], indices: Numbers) -> DataLoader[Any]:
    """A copy that reads each of these indices once, whatever its sampler did."""
    rows = indices.tolist()
    if loader.batch_sampler is None:
        return altered(loader, sampler=rows)
    size = batch_size_of(loader) or len(next(iter(loader.batch_sampler)))
    batches = BatchSampler(rows, size, drop_last=False)
    return altered(loader, sampler=rows, batch_sampler=batches, batch_size=size, drop_last=False)
