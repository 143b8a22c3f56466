"""The learner of a ``RidgeProbe`` in shards: each keeps sums, and one head is solved from all."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, put_weights, read_file, save_weights, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.probes.ridge import RidgeProbe
from lightning_unlearn.probes.ridge import _Head as _Head  # The first release's pickles name it.
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.learner import ShardLearner
from lightning_unlearn.sisa.plan import Sharding
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.roles import is_solved, stage_role


class ShardSums(ShardContents):
    one_pass = True

    @staticmethod
    def check(sharding: Sharding, findings: Findings) -> None:
        if sharding.single:
            findings.refuse("A RidgeProbe in shards is a single model already. Leave single= out.")
        if sharding.slices > 1 or sharding.processes > 1:
            findings.refuse(
                "A RidgeProbe sums each shard in one pass and one process, so it cannot honour "
                f"slices={sharding.slices}, data_parallel={sharding.data_parallel}. Leave them "
                "out, and use more shards instead."
            )

    @staticmethod
    def clear(template: Any) -> None:
        template.unsolve()

    def shared_parameters(self) -> Collection[str]:
        return {name for name, p in self.template.named_parameters() if not p.requires_grad}

    def for_stage(self, module: Any) -> Any:
        return module.as_one_shard()

    def stage_options(self, *, is_last: bool) -> dict[str, Any]:
        leave_out = classes("callbacks.EarlyStopping", "callbacks.Checkpoint")
        return {"max_epochs": 1, "min_epochs": 1, "limit_val_batches": 0, "leave_out": leave_out}

    def stage_result(self, module: Any, checkpoint: dict[str, Any] | None) -> tuple[bytes, str]:
        return to_bytes(sums := module.sums()), weights_hash(sums)

    def stored(
        self, store: Store, model: Model, left_out: Collection[int] = ()
    ) -> Iterable[tuple[int, Any]]:
        for shard, runs in stages_by_shard(store, model).items():
            if shard not in left_out:
                yield shard, read_file(store, model, stage_role(runs[-1].id))

    def apart(self) -> ShardContents:
        return replace(self, template=copy_of(self.template))

    def assemble(self, parts: Iterable[tuple[int, Any]]) -> nn.Module:
        probe: RidgeProbe = self.template
        put_weights(probe, self.start.state)
        probe.solve(sums for _, sums in parts)
        return probe

    def answer_with(self, whole: nn.Module) -> nn.Module:
        return whole

    def record(self, store: Store, model: Model, previous: Any = None) -> tuple[nn.Module, str]:
        ranks = ranks_of(store)
        probe = ranks.each(lambda: self.assemble(self.stored(store, model)))
        return probe, ranks.lead(lambda: save_weights(store, model, state_of(probe), self.start))


class RidgeLearner(ShardLearner):
    contents = ShardSums

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        return super().trains(tracker, module) and isinstance(module, RidgeProbe)

    def recorded(self, model: Model) -> bool:
        return super().recorded(model) and is_solved(model)

    def members(self, model: Model) -> list[int | None]:
        return []

    def solve(self, job: Job, start: Start, result_of: Callable[[RunRecord], Any]) -> str:
        if not isinstance(job.module, RidgeProbe):
            raise UnlearnError(
                f"{job.record.label!r} is recorded as solved from sums, and is no RidgeProbe."
            )
        by_shard = stages_by_shard(job.store, job.record)
        parts = ((shard, result_of(runs[-1])) for shard, runs in by_shard.items())
        return weights_hash(ShardSums(job.module, start, "mean", None).assemble(parts))
