"""Replaying a receipt of a Trainer's shards: each stage again, and then their merging."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Chain, Learner
from lightning_unlearn._lightning.settings import differences
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.audit.replayed_runs import replay_runs, threads_of
from lightning_unlearn.integrations.huggingface.sisa.adapters import KIND
from lightning_unlearn.integrations.huggingface.sisa.merging import merged
from lightning_unlearn.integrations.huggingface.sisa.shards import TrainerShards
from lightning_unlearn.integrations.huggingface.trainer.replay import (
    TrainerReplay,
    recorded_references,
)
from lightning_unlearn.integrations.huggingface.trainer.settings import (
    as_recorded,
    describe_environment,
)
from lightning_unlearn.sisa.learner import chain_of
from lightning_unlearn.sisa.recorded import recorded_sharding
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.store import Model, RunRecord

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.sisa.attached import ShardedAttached

_behind: Remembered[ShardedAttached] = Remembered()
"""By the Lightning Trainer that stands in for it, which is all that a learner is given."""


@dataclass
class AdapterReplay(TrainerReplay):
    def __post_init__(self) -> None:
        attached: Any = self.attached
        _behind.set(self.trainer, attached)

    def replays(self, model: Model) -> bool:
        return model.kind == KIND

    def train_again(self, job: Job, runs: list[RunRecord], drawn: set[int]) -> None:
        replay_runs(job, drawn)


class AdapterLearner(Learner):
    """It has no ``kind``, which would offer its models to a Lightning Trainer."""

    def recorded(self, model: Model) -> bool:
        return model.kind == KIND

    @contextmanager
    def chains(self, job: Job, wanted: Collection[int]) -> Iterator[Iterable[Chain]]:
        shards = TrainerShards(
            _attached(job),
            Start.of(job.store, job.record),
            recorded_references(job),
            sharding=recorded_sharding(job),
            fit_data=job.fit_data,
            erased=job.erased,
            label=None,
        )
        by_shard, runs = stages_by_shard(job.store, job.record), job.store.records.runs
        with shards.training(sum(runs[number].samples_trained for number in wanted), "Replay"):
            yield [
                chain_of(shards, by_shard[n]) for n in sorted({runs[n].shard or 0 for n in wanted})
            ]

    def solve(self, job: Job, start: Start, result_of: Callable[[RunRecord], Any]) -> str:
        adapters = [result_of(runs[-1]) for runs in stages_by_shard(job.store, job.record).values()]
        return weights_hash(start.state | merged(job.module, start.state, adapters))

    def changed_surroundings(self, job: Job, version: Model) -> str:
        recorded = version.recipe["environment"]
        with threads_of(version):
            now = describe_environment(_attached(job).trainer)
        return differences(recorded, as_recorded(now, recorded))


def _attached(job: Job) -> ShardedAttached:
    attached = _behind.get(job.trainer)
    assert attached is not None
    return attached
