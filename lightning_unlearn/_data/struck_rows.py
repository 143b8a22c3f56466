"""Loaders whose order we cannot rebuild, so that erased rows are struck from what they yield.

An auditor's data lacks those rows, and so comes in another order. A replay then follows the
recorded batches, which works only if the loader's random draws never moved the module's.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import altered, is_rebuildable, is_stream, with_batches
from lightning_unlearn._data.streams import Gate, StreamProxy
from lightning_unlearn._runtime.randomness import (
    global_state,
    restore_global_state,
    seed_globals,
)
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.numbers import Numbers

EpochBatches = Callable[[], list[Numbers]]
"""Gives the recorded batches of the epoch that is beginning."""


def has_own_order(fit_data: FitData) -> bool:
    """Whether one stream, or one custom sampler, orders the training rows."""
    if len(fit_data.train) != 1 or not isinstance(loader := fit_data.train[0], DataLoader):
        return False
    return loader.batch_sampler is not None and (is_stream(loader) or not is_rebuildable(loader))


def drawing_apart(loader: Any) -> Any:
    """A copy whose sampler or stream has global generators of its own. Workers have anyway."""
    if not is_stream(loader):
        return altered(loader, batch_sampler=_SamplerApart(loader.batch_sampler, _Generators()))
    if loader.num_workers:
        return loader
    stream = _StreamApart(loader.dataset, generators=_Generators(), chunk=loader.batch_size)
    return altered(loader, dataset=stream)


def following_record(
    loader: Any, fit_data: FitData, erased: Erased, batches: EpochBatches, length: int | None
) -> Any:
    """A loader of the recorded batches, from the rows of ``loader``, with the recorded length."""
    if not is_stream(loader):
        samples = fit_data.samples(loader)
        indices = np.zeros(samples.max(initial=0) + 1, np.int64)
        indices[samples[samples >= 0]] = np.flatnonzero(samples >= 0)
        return with_batches(
            loader, _Listed(lambda: (indices[b].tolist() for b in batches()), length)
        )
    gate = fit_data.gate("train", erased)
    assert gate is not None
    registry, generators = fit_data.store.registry, _Generators()

    def collated() -> Iterator[Any]:
        rows = generators.drawing(lambda: loader.dataset, loader.batch_size)
        wanted = (hex_tokens(registry.tokens_at("sample", batch)) for batch in batches())
        return map(loader.collate_fn, _picked(rows, gate, wanted))

    return DataLoader(
        _ListedStream(collated, length),
        batch_size=None,
        collate_fn=lambda batch: batch,
        generator=loader.generator,
    )


def _picked(rows: Iterator[Any], gate: Gate, wanted: Iterable[list[str]]) -> Iterator[list[Any]]:
    """Rows that come too early wait in memory."""
    waiting: dict[str, list[Any]] = {}
    for tokens in wanted:
        batch = []
        for token in tokens:
            while not waiting.get(token):
                if (row := next(rows, rows)) is rows:
                    raise UnlearnError("The stream lacks a row of the recorded batches. Add it.")
                waiting.setdefault(gate.token_of(row), []).append(row)
            batch.append(waiting[token].pop())
        yield batch


class _Generators:
    """A second state of the global generators, seeded from the first when it is first used."""

    def __init__(self) -> None:
        self._state: dict[str, Any] | None = None

    def drawing(self, source: Callable[[], Iterable[Any]], chunk: int) -> Iterator[Any]:
        """Changing states is slow, so ``chunk`` items are taken at a time."""
        items = chain.from_iterable(source() for _ in range(1))
        while taken := self._run(lambda: list(islice(items, chunk))):
            yield from taken

    def _run(self, action: Callable[[], list[Any]]) -> list[Any]:
        outer = global_state()
        if self._state is None:
            seed_globals(int(digest_of(outer["torch"])[:15], 16))
        else:
            restore_global_state(self._state)
        try:
            return action()
        finally:
            self._state = global_state()
            restore_global_state(outer)


class _SamplerApart:
    def __init__(self, batches: Any, generators: _Generators) -> None:
        self._batches, self._generators = batches, generators
        # Where Lightning looks for ``set_epoch``.
        self.sampler = getattr(batches, "sampler", None)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return self._generators.drawing(lambda: self._batches, 1)


class _StreamApart(StreamProxy):
    def __len__(self) -> int:
        return len(self.wrapped)

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = self.generators.drawing(lambda: self.wrapped, self.chunk)
        return rows


class _Listed:
    def __init__(self, items: Callable[[], Iterator[Any]], length: int | None) -> None:
        self._items, self._length = items, length

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The recorded loader had no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._items()


class _ListedStream(_Listed, IterableDataset[Any]):
    pass
