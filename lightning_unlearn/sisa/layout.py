"""Which shard and slice each row on offer is in, and the length of training that follows."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.packed_rows import document_of
from lightning_unlearn._lightning.schedules import counts_steps
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.sisa.length import FREE_STEPS, Length
from lightning_unlearn.sisa.plan import Sharding, ShardPlan, place
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import Numbers, without

_NOWHERE = -1


def placement(fit_data: FitData, sharding: Sharding) -> tuple[Numbers, Numbers]:
    """The shard and the slice of every row of the catalogue."""
    catalogue, risk = fit_data.catalogue, sharding.erasure_risk
    risks = (
        None
        if risk is None or not len(catalogue.rows)
        else catalogue.rows.column(risk, "erasure_risk")
    )
    # The chunks of a document stay together, so that erasing it costs one shard.
    ids = [*map(document_of, catalogue.ids)] if fit_data.id_columns.may_repeat else catalogue.ids
    return place(sharding, ids, catalogue.subjects, risks)


@dataclass
class Layout:
    """``shard_of`` and ``slice_of`` line up with ``shards.samples``."""

    shards: Shards
    shard_of: Numbers
    slice_of: Numbers

    @classmethod
    def placed(cls, shards: Shards, shard_of: Numbers, slice_of: Numbers) -> "Layout":
        """From a :func:`placement`."""
        return cls(shards, shard_of[shards.positions], slice_of[shards.positions])

    @classmethod
    def recorded(cls, shards: Shards, model: Model) -> "Layout":
        """A row that ``model`` lacks, or has to lose, is nowhere."""
        store, samples = shards.store, shards.samples
        members = [
            (run, without(store.lineage.members(run), shards.erased.tainting(run.id)))
            for runs in stages_by_shard(store, model).values()
            for run in reversed(runs)
        ]
        highest = max(own.max(initial=0) for own in (samples, *(own for _, own in members)))
        # The last entry answers for the samples that have no number yet.
        shard_of, slice_of = np.full((2, highest + 2), _NOWHERE)
        for run, own in members:
            shard_of[own], slice_of[own] = run.shard, run.slice
        return cls(shards, shard_of[samples], slice_of[samples])

    def appended_to(self, model: Model) -> "Layout":
        """The rows of ``model`` stay where they are, and the others come after all of them."""
        shards, sharding = self.shards, self.shards.sharding
        old, runs = Layout.recorded(shards, model), stages_by_shard(shards.store, model)
        shard_of: Numbers | int = self.shard_of
        if shards.contents.one_pass:
            # Sums lose nothing by being kept apart.
            shard_of, last = max(sharding.shards - 1, *runs) + 1, 0
        else:
            last = max(sharding.slices - 1, *(own[-1].slice or 0 for own in runs.values())) + 1
        is_new = old.shard_of == _NOWHERE
        return Layout(
            shards, np.where(is_new, shard_of, old.shard_of), np.where(is_new, last, old.slice_of)
        )

    def keeping_appended(self, model: Model) -> "Layout":
        """For training it all anew: the rows that were appended to ``model`` still come last."""
        if model.recipe["sisa"] != self.shards.sharding.shaping:
            return self
        old = Layout.recorded(self.shards, model)
        stays = old._is_appended()
        return Layout(
            self.shards,
            np.where(stays, old.shard_of, self.shard_of),
            np.where(stays, old.slice_of, self.slice_of),
        )

    def plans(self) -> list[ShardPlan]:
        numbers = np.unique(self.shard_of).tolist()
        groups = ((shard, np.flatnonzero(self.shard_of == shard)) for shard in numbers)
        plans = [self.shards.plan(shard, rows, self.slice_of[rows]) for shard, rows in groups]
        if idle := [plan.shard for plan in plans if not plan.stages]:
            rows = counted(int(np.count_nonzero(self.shard_of == idle[0])), "row")
            raise UnlearnError(
                f"The sampler {self.shards.sampling.name} draws nothing from the {rows} of shard "
                f"{idle[0]}. Use fewer shards, or a Subset without the rows that it never draws."
            )
        return plans

    def length(self, before: Length | None = None) -> Length:
        """That of the rows that were not appended. ``before`` was measured on the same module."""
        is_first = ~self._is_appended() & (self.shard_of != _NOWHERE)
        return _length_of(self.shards, self.shards.indices[is_first], before)

    def _is_appended(self) -> NDArray[np.bool_]:
        sharding = self.shards.sharding
        return (self.shard_of >= sharding.shards) | (self.slice_of >= sharding.slices)


def remaining_length(shards: Shards, model: Model) -> Length:
    """What the fits behind ``model`` would have had with the rows that are on offer now."""
    before = Length.recorded(model.recipe)
    if _has_appended(shards, model):
        return Layout.recorded(shards, model).length(before)
    return _length_of(shards, shards.indices, before)


def _has_appended(shards: Shards, model: Model) -> bool:
    sharding = shards.sharding
    return any(
        (run.shard or 0) >= sharding.shards or (run.slice or 0) >= sharding.slices
        for run in shards.store.lineage.runs(model)
    )


def _length_of(shards: Shards, indices: Numbers, before: Length | None) -> Length:
    if before and not before.is_measured:
        return before
    sharding, flags = shards.sharding, shards.flags
    if shards.contents.one_pass:
        return Length(1)
    visits, batches = shards.sampling.epoch(indices, shards.batch_size, shards.drops_last)
    length = Length.of(
        max_epochs=flags["max_epochs"],
        max_steps=flags["max_steps"],
        slices=sharding.slices,
        steps_an_epoch=math.ceil(max(batches, 1) / flags["accumulate_grad_batches"]),
        share=visits / len(indices) if visits and len(indices) else 1,
    )
    if before and before.plain_steps == length.plain_steps:
        return replace(
            length, schedule_steps=before.schedule_steps, counts_steps=before.counts_steps
        )
    is_fixed = sharding.schedule_steps != FREE_STEPS
    steps = sharding.schedule_steps if is_fixed else length.plain_steps
    with isolated():
        counts = counts_steps(shards.modules.spare(), shards.children.parent, steps)
    if counts is None:
        counts = bool(before and before.counts_steps)
    if not (counts or is_fixed or steps == flags["max_steps"]):
        steps = FREE_STEPS
    return replace(length, schedule_steps=steps, counts_steps=counts)
