"""A recorded SISA model's shards, planned again over the rows that remain."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from lightning_unlearn.functional.tree import from_bytes
from lightning_unlearn.sisa.loading import assemble
from lightning_unlearn.sisa.plan import Sharding, ShardPlan
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Erased, Run
from lightning_unlearn.store.numbers import contains, without
from lightning_unlearn.training.copies import copy_of
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.stored_weights import Start


def recorded_sharding(job: Job) -> Sharding:
    recipe, given = job.record.recipe, job.tracking.sharding
    shaping: dict[str, Any] = {name: int(value) for name, value in recipe["sisa"].items()}
    return Sharding(
        **shaping, aggregate=given.aggregate if given else recipe["aggregate"] or "mean"
    )


def runs_by_shard(job: Job) -> dict[int, list[Run]]:
    return stages_by_shard(job.store, job.record)


def shards_for(
    job: Job,
    erased: Erased,
    start: Start,
    label: str | None,
    sharding: Sharding | None = None,
    modes: dict[str, Any] | None = None,
) -> Shards:
    """The job's module must be unbound. ``label`` None trains without logs or checkpoints."""
    return Shards(
        job.trainer,
        job.module,
        job.tracking.model_factory,
        sharding=sharding or recorded_sharding(job),
        sources=job.sources,
        census=job.census,
        erased=erased,
        start=start,
        modes=modes or job.record.recipe["module"],
        label=label,
    )


def recorded_plan(shards: Shards, runs: list[Run], erased: Erased) -> ShardPlan:
    """The plan of one shard's ``runs``. Places come from the record, not from the subjects."""
    lineage = shards.store.lineage
    kept = without(lineage.members(runs[-1]), erased.tainting(runs[-1].id))
    rows = np.flatnonzero(contains(kept, shards.samples))
    slices = np.zeros(len(rows), np.int64)
    for run in reversed(runs):
        slices[contains(lineage.members(run), shards.samples[rows])] = run.slice or 0
    assert runs[0].shard is not None
    return shards.plan(runs[0].shard, rows, slices)


def train_unrecorded(
    job: Job, erased: Erased, *, seed: int | None = None, start: Start | None = None
) -> nn.Module:
    """Train all shards again without ``erased``, leaving no trace in the store.

    Args:
        seed: For the batches' order and randomness; samples keep their shards and slices.
        start: In place of the recorded starting weights.
    """
    start, sharding = start or Start.of(job.store, job.record), recorded_sharding(job)
    shards = shards_for(
        job, erased, start, None, sharding if seed is None else replace(sharding, seed=seed)
    )
    plans = [recorded_plan(shards, runs, erased) for runs in runs_by_shard(job).values()]
    changes = {}
    with shards.training(sum(p.visits(s) for p in plans for s in p.stages), "Shards"):
        for plan in plans:
            file = None
            for stage in plan.stages:
                file = shards.train_unrecorded(plan, stage, file).file
            if file is not None:
                changes[plan.shard] = from_bytes(file)
    # A probe is solved in place.
    template = copy_of(job.module) if isinstance(job.module, RidgeProbe) else job.module
    return assemble(
        template, start, changes.items(), sharding.aggregate, job.tracking.model_factory
    )
