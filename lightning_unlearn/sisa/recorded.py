"""A recorded SISA model's shards, planned again over the rows that remain."""

from typing import Any

import numpy as np

from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._learners.job import Job
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.length import Length
from lightning_unlearn.sisa.own_sampler import sampling_of
from lightning_unlearn.sisa.plan import Sharding, ShardPlan
from lightning_unlearn.sisa.sampling import SAMPLER
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.single import Single
from lightning_unlearn.store import Erased, RunRecord
from lightning_unlearn.store.numbers import contains, without


def recorded_sharding(job: Job) -> Sharding:
    recipe, given = job.record.recipe, job.tracker.sharding
    shaping: dict[str, Any] = {name: int(value) for name, value in recipe["sisa"].items()}
    return Sharding(
        **shaping,
        aggregate=given.aggregate if given else recipe["aggregate"] or "mean",
        single=(given and given.single) or Single.recorded(job.record),
    )


def require_recorded_sampler(job: Job) -> None:
    loaders, then = job.fit_data.train, job.record.recipe.get(SAMPLER)
    if len(loaders) != 1 or is_stream(loaders[0]) or loaders[0].batch_sampler is None:
        return
    if (now := sampling_of(loaders[0]).name) != then:
        raise UnlearnError(
            f"The loader differs from the recorded run: its sampler is {now or 'a shuffle'} but "
            f"was {then or 'a shuffle'}. Use the recorded settings."
        )


def shards_for(
    job: Job,
    contents: type[ShardContents],
    erased: Erased,
    start: Start,
    label: str | None,
    sharding: Sharding | None = None,
    modes: dict[str, Any] | None = None,
) -> Shards:
    """The job's module must be unbound. ``label`` None trains without logs or checkpoints."""
    sharding = sharding or recorded_sharding(job)
    shards = Shards(
        job.trainer,
        contents(job.module, start, sharding.aggregate, job.tracker.model_factory),
        sharding=sharding,
        sources=job.sources,
        fit_data=job.fit_data,
        erased=erased,
        modes=modes or job.record.recipe["module"],
        label=label,
    )
    shards.length = Length.recorded(job.record.recipe)
    return shards


def recorded_plan(shards: Shards, runs: list[RunRecord]) -> ShardPlan:
    """The plan of one shard's ``runs``. Places come from the record, not from the subjects."""
    lineage = shards.store.lineage
    kept = without(lineage.members(runs[-1]), shards.erased.tainting(runs[-1].id))
    rows = np.flatnonzero(contains(kept, shards.samples))
    slices = np.zeros(len(rows), np.int64)
    for run in reversed(runs):
        slices[contains(lineage.members(run), shards.samples[rows])] = run.slice or 0
    assert runs[0].shard is not None
    return shards.plan(runs[0].shard, rows, slices)
