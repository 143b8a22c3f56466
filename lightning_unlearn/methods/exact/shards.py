"""Retraining the shards that held erased samples, each from its last clean stage."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.tree import from_bytes, to_bytes
from lightning_unlearn.functional.weights import State
from lightning_unlearn.methods.base import Method
from lightning_unlearn.methods.exact.common import ExactWork
from lightning_unlearn.requests.sweep import START, member_role, stage_role
from lightning_unlearn.sisa.binding import bind
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.sisa.fitting import describe_sharding, placement, plans_by_place
from lightning_unlearn.sisa.loading import assemble
from lightning_unlearn.sisa.plan import ShardPlan
from lightning_unlearn.sisa.publishing import sight_ensemble
from lightning_unlearn.sisa.recorded import (
    recorded_plan,
    recorded_sharding,
    runs_by_shard,
    shards_for,
)
from lightning_unlearn.store import Model, Run
from lightning_unlearn.store.numbers import within
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.opening import describe_set_up
from lightning_unlearn.training.preflight import check_against_record
from lightning_unlearn.training.settings import describe_environment, differences
from lightning_unlearn.training.starting_state import describe_module


@dataclass
class _Restart:
    plan: ShardPlan
    kept: list[Run]
    previous: bytes | None

    @property
    def stages(self) -> list[int]:
        last = self.kept[-1].slice if self.kept else None
        return [stage for stage in self.plan.stages if last is None or stage > last]


class ShardWork(ExactWork):
    _ensemble: ShardEnsemble | None = None

    def __init__(self, job: Job, method: Method, *, afresh: bool, every_shard: bool) -> None:
        super().__init__(job, method, afresh=afresh)
        self._every_shard = every_shard
        self._sharding = (afresh and job.tracking.sharding) or recorded_sharding(job)
        self._restarts: list[_Restart] = []
        self._untouched: dict[int, list[Run]] = {}
        self._members: dict[int, State] = {}

    def check(self) -> None:
        job, findings = self.job, self.job.findings
        self.choose_start()
        check_trainer(job.trainer, self._sharding, findings)
        check_module(job.module, job.tracking.model_factory, findings)
        with findings.collecting():
            check_loaders(job.census, findings)
        if not self.afresh:
            self._check_sharding()
            last_stages = [runs[-1] for runs in runs_by_shard(job).values()]
            check_against_record(job, last_stages, self.start)
        if not findings.refusals:
            self._plan()
        self.settle()
        service = self.service
        service.shards = [restart.plan.shard for restart in self._restarts]
        service.samples_retrained = sum(r.plan.visits(s) for r in self._restarts for s in r.stages)
        service.samples_full = sum(run.samples_trained for run in job.trained_runs)

    def train(self) -> Model:
        job, store = self.job, self.job.store
        if self.afresh:
            # New rows have numbers only now.
            job.census.register()
            self._plan()
        shards = self._shards
        shards.children.label = f"request-{self.request}"
        with store.journal.transaction():
            draft = self._begin()
            runs = [shards.commit(draft, r.plan, r.stages) for r in self._restarts]
        with shards.training(self.service.samples_retrained, "Retraining"):
            for restart, own in zip(self._restarts, runs, strict=True):
                if last := shards.train(draft, restart.plan, own, restart.previous):
                    self._members[restart.plan.shard] = from_bytes(last)
        members = dict(sorted(self._members.items()))
        self._ensemble = assemble(
            job.module, self.start, members, self._sharding.aggregate, job.tracking.model_factory
        )
        self.service.weights_after = sight_ensemble(store, draft, self._ensemble, self.start)
        self.service.samples_retrained = sum(run.samples_trained for own in runs for run in own)
        return draft

    def adopt(self, model: Model) -> nn.Module:
        if self._ensemble is None:
            return super().adopt(model)
        bind(self.job.module, self._ensemble)
        return self._ensemble

    def _check_sharding(self) -> None:
        job, given = self.job, self.job.tracking.sharding
        if given and (changes := differences(self._sharding.shaping, given.shaping)):
            job.findings.refuse(
                f"SISACallback differs from the recorded run: {changes}. Use the recorded settings."
            )
        lineage = job.store.lineage
        steering = (run for run in job.trained_runs if run.steered)
        if not self._every_shard and any(
            len(within(job.erased.tainting(run.id), lineage.used(run, "validate")))
            for run in steering
        ):
            job.findings.refuse(
                "An erased sample was in the validation set, which steered the training of every "
                "shard (through early stopping or a plateau schedule). Use method='retrain' to "
                "train all shards again."
            )

    def _plan(self) -> None:
        job = self.job
        modes = describe_module(job.store, job.module) if self.afresh else None
        self._shards = shards = shards_for(job, job.erased, self.start, "", self._sharding, modes)
        if self.afresh:
            plans = plans_by_place(shards, *placement(job.census, self._sharding))
            self._restarts = [_Restart(plan, [], None) for plan in plans]
            return
        for shard, runs in runs_by_shard(job).items():
            kept, file = self._last_clean(runs)
            if file is not None and len(kept) == len(runs):
                self._untouched[shard], self._members[shard] = runs, from_bytes(file)
            else:
                self._restarts.append(_Restart(recorded_plan(shards, runs, job.erased), kept, file))

    def _last_clean(self, runs: list[Run]) -> tuple[list[Run], bytes | None]:
        """The stages that can stay, and the file of the last of them."""
        job, kept = self.job, []
        for run in () if self._every_shard or self.start_changed else runs:
            if not run.finished or len(job.store.lineage.held_by_run(run, job.erased)):
                break
            kept.append(run)
        while kept:
            try:
                if digest := job.record.files.get(stage_role(kept[-1].id)):
                    return kept, job.store.journal.objects.get(digest)
            except UnlearnError:
                job.findings.warn(
                    f"The checkpoint of shard {kept[-1].shard}, slice {kept[-1].slice} is damaged "
                    "or missing, so that shard restarts from an earlier stage."
                )
            kept.pop()
        return [], None

    def _begin(self) -> Model:
        job, old = self.job, self.job.record
        kept = [
            run
            for runs in (*self._untouched.values(), *(r.kept for r in self._restarts))
            for run in runs
        ]
        files = {role: old.files[role] for run in kept if (role := stage_role(run.id)) in old.files}
        for shard, runs in self._untouched.items():
            files[member_role(shard)] = files[stage_role(runs[-1].id)]
        if not self.start_changed:
            files[START] = old.files[START]
        recipe: dict[str, Any] = old.recipe | describe_sharding(self._sharding)
        recipe |= {"start": self.start.hash, "inherited": self.inherited}
        recipe["environment"] = describe_environment(job.trainer)
        if job.tracking.sharding is None:
            recipe["aggregate"] = old.recipe["aggregate"]
        if not kept:
            recipe |= describe_set_up(job.trainer, job.census, job.erased, sharded=True)
        if self.afresh:
            recipe["module"] = describe_module(job.store, job.module)
        draft = job.store.recording.begin_model(
            old.name,
            "sisa",
            recipe=recipe,
            parents=self.parents,
            runs=[run.id for run in kept],
            files=files,
            replaces=old,
            request=self.request,
        )
        if self.start_changed:
            job.store.recording.add_file(draft, to_bytes(self.start.state), START)
        return draft
