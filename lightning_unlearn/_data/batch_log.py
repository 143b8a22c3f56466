"""Batches that were used, held in memory until they are written to the store."""

from collections import defaultdict
from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from lightning_unlearn._data.streams import NamedRows
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.store import RunRecord, Store
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN

_FULL = 1_000_000
_Entry = tuple[Use, int, Numbers | NamedRows]


class BatchLog:
    """Adding is all that happens at each step; indices become samples only when written.

    Ranks that train together each keep a log, and their batches of one step are recorded as one.
    """

    def __init__(self) -> None:
        self.epoch = 0
        self.train_batches = 0
        self._visits = 0
        self._entries: list[tuple[Use, int, Numbers | None, Any]] = []

    @property
    def is_full(self) -> bool:
        return self._visits >= _FULL

    def add_indices(self, use: Use, samples: Numbers, indices: Numbers) -> None:
        self._add(use, samples, indices, len(indices))

    def add_rows(self, use: Use, rows: NamedRows) -> None:
        self._add(use, None, rows, len(rows.ids))

    def training_batches(self, store: Store) -> list[Numbers]:
        """The unwritten training batches, as samples. Writes nothing."""
        return _joined(
            [
                [
                    store.registry.numbers("sample", b.ids) if isinstance(b, NamedRows) else b
                    for use, _, b in log
                    if use == "train"
                ]
                for log in self._logs(store)
            ]
        )

    def write(self, store: Store, run: RunRecord) -> None:
        """Forgets the batches, so no transaction that may still fail must surround it."""
        ranks_of(store).record(_write, store, run, self._logs(store))
        self._entries, self._visits = [], 0

    def _logs(self, store: Store) -> list[list[_Entry]]:
        return ranks_of(store).gather(
            [
                (use, epoch, batch if samples is None else samples[batch])
                for use, epoch, samples, batch in self._entries
            ]
        )

    def _add(self, use: Use, samples: Numbers | None, batch: Any, size: int) -> None:
        self._entries.append((use, self.epoch, samples, batch))
        self._visits += size
        self.train_batches += use == "train"


def _write(store: Store, run: RunRecord, logs: list[list[_Entry]]) -> None:
    with store.journal.transaction():
        named = [batch for log in logs for *_, batch in log if isinstance(batch, NamedRows)]
        streamed = iter(_register(store, named))
        by_epoch: dict[tuple[Use, int], list[list[Numbers]]] = defaultdict(
            lambda: [[] for _ in logs]
        )
        for rank, log in enumerate(logs):
            for key, group in groupby(log, key=lambda entry: entry[:2]):
                by_epoch[key][rank] += [
                    next(streamed) if isinstance(batch, NamedRows) else batch for *_, batch in group
                ]
        for (use, epoch), by_rank in by_epoch.items():
            batches = _joined(by_rank)
            if use == "validate":
                known = (batch[batch != UNKNOWN] for batch in batches)
                batches = [batch for batch in known if len(batch)]
            if batches:
                store.recording.add_visits(run, use, epoch, batches)


def _joined(by_rank: list[list[Numbers]]) -> list[Numbers]:
    if len(by_rank) == 1:
        return by_rank[0]
    steps = zip_longest(*by_rank)
    return [np.concatenate([part for part in step if part is not None]) for step in steps]


def _register(store: Store, batches: list[NamedRows]) -> list[Numbers]:
    if not batches:
        return []
    registry = store.registry
    numbers = registry.register("sample", [text for rows in batches for text in rows.ids])
    each = np.split(numbers, np.cumsum([len(rows.ids) for rows in batches])[:-1])
    if names := [name for rows in batches for name in rows.subjects]:
        owned = [samples for samples, rows in zip(each, batches, strict=True) if rows.subjects]
        registry.link(registry.register("subject", names), np.concatenate(owned))
    return each
