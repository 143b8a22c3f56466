"""What each stage of a shard gives the Trainer: rows and a length, and no batches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lightning_unlearn.sisa.length import Length
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan
from lightning_unlearn.store.numbers import Numbers

if TYPE_CHECKING:
    from transformers import TrainingArguments


@dataclass
class Stint:
    """One call of ``Trainer.train``.

    Attributes:
        rows: Indices into the dataset, in an order that follows from their ids.
        steps: Its ``max_steps``, or -1 to go by ``epochs``.
        schedule: The part of the learning rate's schedule that it covers, from 0 to 1.
    """

    shard: int
    slice: int
    seed: int
    rows: Numbers
    visits: int
    epochs: float
    steps: int
    schedule: tuple[float, float]
    is_last: bool

    @property
    def passes(self) -> list[Numbers]:
        """For the record. The first has every row, so it does not matter who is in the last."""
        size = max(len(self.rows), 1)
        return [self.rows[: self.visits - done] for done in range(0, self.visits, size)]


def length_of(args: TrainingArguments, sharding: Sharding) -> Length:
    """One of a plan's epochs is one stage. Nothing in it depends on the number of rows."""
    return Length(
        sharding.slices, 1 if args.max_steps > 0 else args.num_train_epochs / sharding.slices
    )


def batch_size_of(args: TrainingArguments) -> int:
    return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)


class StintPlan(ShardPlan):
    """Where the epochs are too few for a stage to read all slices so far, it reads only its own."""

    def __init__(
        self,
        sharding: Sharding,
        args: TrainingArguments,
        shard: int,
        indices: Numbers,
        slices: Numbers,
        ids: list[str],
    ) -> None:
        length = length_of(args, sharding)
        batching = Batching(length.epochs, 1, drop_last=False, share=length.share)
        super().__init__(sharding, batching, shard, indices, slices, ids)
        self._epochs_asked, self._batch_size = args.num_train_epochs, batch_size_of(args)
        self._steps = math.ceil(args.max_steps / sharding.shards) if args.max_steps > 0 else 0
        self._reads_all = bool(self._steps) or 2 * args.num_train_epochs >= sharding.slices + 1

    def visits(self, stage: int) -> int:
        """Never less than one pass, since any row that the Trainer is given may be drawn."""
        rows = len(self._places(stage))
        if self._steps:
            return max(self._steps_of(stage) * self._batch_size, rows)
        due = super().visits(stage) if self._reads_all else round(self._epochs_asked * rows)
        return max(due, rows)

    def stint(self, stage: int) -> Stint:
        places = self._places(stage)
        places = places[np.argsort(self._hashes[places])]
        return Stint(
            self.shard,
            stage,
            int(self._salt(stage, "seed")) >> 32,
            self._indices[places],
            self.visits(stage),
            self.visits(stage) / len(places) if self._reads_all else self._epochs_asked,
            self._steps_of(stage) if self._steps else -1,
            (self._progress(stage), self._progress(stage + 1)),
            is_last=stage == self._sharding.slices - 1,
        )

    def _places(self, stage: int) -> Numbers:
        return np.flatnonzero(self._slices <= stage if self._reads_all else self._slices == stage)

    def _progress(self, stages: int) -> float:
        slices = self._sharding.slices
        share = stages / slices
        return share * (stages + 1) / (slices + 1) if self._reads_all else share

    def _steps_of(self, stage: int) -> int:
        before, after = (round(self._steps * self._progress(n)) for n in (stage, stage + 1))
        return max(after - before, 1)
