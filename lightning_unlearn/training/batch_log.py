"""Batches that were used, held in memory until they are written to the store."""

from itertools import groupby
from typing import Any

import numpy as np

from lightning_unlearn.store import Run, Store
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.training.streams import NamedRows

_FULL = 1_000_000


class BatchLog:
    """Adding is all that happens at each step; indices become samples only when written."""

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
        return [
            store.registry.numbers("sample", batch.ids) if samples is None else samples[batch]
            for use, _, samples, batch in self._entries
            if use == "train"
        ]

    def write(self, store: Store, run: Run) -> None:
        with store.journal.transaction():
            streamed = iter(_register(store, [e[3] for e in self._entries if e[2] is None]))
            resolved = [
                (use, epoch, next(streamed) if samples is None else samples[batch])
                for use, epoch, samples, batch in self._entries
            ]
            for (use, epoch), group in groupby(resolved, key=lambda entry: entry[:2]):
                batches = [batch for _, _, batch in group]
                if use == "validate":
                    named = (batch[batch != UNKNOWN] for batch in batches)
                    batches = [batch for batch in named if len(batch)]
                if batches:
                    store.recording.add_visits(run, use, epoch, batches)
        self._entries, self._visits = [], 0

    def _add(self, use: Use, samples: Numbers | None, batch: Any, size: int) -> None:
        self._entries.append((use, self.epoch, samples, batch))
        self._visits += size
        self.train_batches += use == "train"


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
