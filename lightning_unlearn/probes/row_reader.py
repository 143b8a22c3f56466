"""Reading a loader's rows one by one, so that none depends on its neighbours or on chance."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import batch_size_of, read_by_workers
from lightning_unlearn._lightning.placement import Placement
from lightning_unlearn._runtime.randomness import (
    owned_generators,
    seed_generators,
    seed_globals,
    states_of,
)
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.functional.batches import pick_rows
from lightning_unlearn.probes.probe import Probe, pair_in
from lightning_unlearn.store.numbers import Numbers

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_MOST_STACKED = 256
# Each tensor that a worker sends takes a file descriptor.
_MOST_SINGLE = 8


class RowReader:
    """Each row is collated alone, and read under a seed that follows from its id.

    Attributes:
        block: How many rows are read at a time.
    """

    def __init__(
        self, trainer: Trainer, probe: Probe, fit_data: FitData, loader: DataLoader[Any]
    ) -> None:
        datamodule = vars(trainer).get("datamodule")
        self._has_hooks = any(
            is_overridden(hook, owner) for hook in _TRANSFER_HOOKS for owner in (probe, datamodule)
        )
        self._placement = Placement(trainer, probe, datamodule)
        self._loader, self._seeds = loader, _seeds_by_index(fit_data, loader)
        size = batch_size_of(loader) or 1
        # torch's own collation only stacks, so it can take many rows without mixing them.
        self._stacks = loader.collate_fn is default_collate and size > 1 and not self._has_hooks
        self.block = min(size, _MOST_STACKED) if self._stacks else _MOST_SINGLE

    def read(self, blocks: list[Numbers]) -> Iterator[list[tuple[Any, Tensor]]]:
        """For each block of indices, the inputs and targets of its rows as batches of one."""
        loader = self._loader
        collated: Any = _Blocks(
            loader.dataset, loader.collate_fn, blocks, self._seeds, self._stacks
        )
        workers = read_by_workers(collated, loader)
        for indices, batches in zip(blocks, workers, strict=True):
            if self._stacks:
                yield _split(*pair_in(batches[0]))
            else:
                yield [pair_in(self._hooked(*row)) for row in zip(indices, batches, strict=True)]

    def _hooked(self, index: int, batch: Any) -> Any:
        if not self._has_hooks:
            return batch
        seed_globals(int(self._seeds[index]) + 1)
        return move_data_to_device(self._placement.place(batch), torch.device("cpu"))


@dataclass
class _Blocks:
    """A dataset whose items are the collated rows of one block."""

    dataset: Any
    collate: Any
    blocks: list[Numbers]
    seeds: Numbers
    stacks: bool
    draws: bool = False

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, number: int) -> list[Any]:
        indices = self.blocks[number].tolist()
        generators = owned_generators(self.dataset, self.collate)
        if self.stacks and not self.draws:
            # Seeding costs more than reading a small row, and most datasets draw nothing.
            before = _mark(generators)
            items = [self.dataset[index] for index in indices]
            if _mark(generators) == before:
                return [self.collate(items)]
            self.draws = True
        items = []
        for index in indices:
            seed_globals(seed := int(self.seeds[index]))
            seed_generators(generators, seed)
            item = self.dataset[index]
            items.append(item if self.stacks else self.collate([item]))
        return [self.collate(items)] if self.stacks else items


def _mark(generators: list[Any]) -> tuple[Any, str]:
    others = [torch.get_rng_state(), np.random.get_state(), states_of(generators)]
    return random.getstate(), digest_of(others)


def _split(inputs: Any, targets: Tensor) -> list[tuple[Any, Tensor]]:
    if isinstance(inputs, Tensor):
        return list(zip(inputs.split(1), targets.split(1), strict=True))
    return [pair_in(pick_rows((inputs, targets), [row])) for row in range(len(targets))]


def _seeds_by_index(fit_data: FitData, loader: DataLoader[Any]) -> Numbers:
    seeds = np.arange(len(loader.dataset))  # type: ignore[arg-type]
    for catalogue in fit_data.catalogues:
        texts = (text.encode(errors="surrogatepass") for text in catalogue.ids)
        by_row = np.fromiter(map(zlib.crc32, texts), np.int64)
        positions = catalogue.rows.positions(loader.dataset)
        seeds[positions >= 0] = by_row[positions[positions >= 0]]
    return seeds
