"""Retraining the shards that held erased samples, each from its last clean stage."""

from typing import Any

from torch import nn

from lightning_unlearn.functional.tree import to_bytes
from lightning_unlearn.methods.base import Method
from lightning_unlearn.methods.exact.common import ExactWork
from lightning_unlearn.requests.sweep import START
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.fitting import describe_sharding, placement, plans_by_place
from lightning_unlearn.sisa.loading import answer_with
from lightning_unlearn.sisa.publishing import combine_and_record
from lightning_unlearn.sisa.recorded import (
    recorded_plan,
    recorded_sharding,
    runs_by_shard,
    shards_for,
)
from lightning_unlearn.sisa.restarts import Restart, clean_stages, kept_files
from lightning_unlearn.store import Model, Run
from lightning_unlearn.store.numbers import within
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.opening import describe_set_up
from lightning_unlearn.training.preflight import check_against_record
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.settings import describe_environment, differences
from lightning_unlearn.training.starting_state import describe_module


class ShardWork(ExactWork):
    _whole: nn.Module | None = None

    def __init__(self, job: Job, method: Method, *, afresh: bool, every_shard: bool) -> None:
        super().__init__(job, method, afresh=afresh)
        self._every_shard = every_shard
        self._given = job.tracking.sharding and job.tracking.sharding.on(job.trainer)
        self._sharding = (afresh and self._given) or recorded_sharding(job)
        self._restarts: list[Restart] = []
        self._kept: list[Run] = []

    def check(self) -> None:
        job, findings = self.job, self.job.findings
        self.choose_start()
        check_trainer(job.trainer, job.module, self._sharding, findings)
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
        service.samples_retrained = sum(restart.visits for restart in self._restarts)
        service.samples_full = sum(run.samples_trained for run in job.trained_runs)

    def train(self) -> Model:
        job, restarts = self.job, self._restarts
        if self.afresh:
            # New rows have numbers only now.
            ranks_of(job.store).in_turn(job.census.register)
            self._plan()
            restarts = self._restarts
        shards, factory = self._shards, job.tracking.model_factory
        shards.children.label = f"request-{self.request}"
        draft = shards.begin(restarts, self._begin)
        shards.train(draft, restarts, "Retraining")
        self._whole, self.service.weights_after = combine_and_record(
            job.store,
            draft,
            job.module,
            self.start,
            self._sharding.aggregate,
            factory,
            job.ensemble,
        )
        self.service.samples_retrained = sum(
            run.samples_trained for restart in restarts for run in restart.runs
        )
        return draft

    def adopt(self, model: Model) -> nn.Module:
        if self._whole is None:
            return super().adopt(model)
        return answer_with(self.job.module, self._whole)

    def _check_sharding(self) -> None:
        job, given = self.job, self._given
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
            self._restarts = [Restart(plan) for plan in plans]
            return
        for runs in runs_by_shard(job).values():
            usable = [] if self._every_shard or self.start_changed else runs
            kept = clean_stages(job.store, job.record, usable, job.erased, job.findings)
            self._kept += kept
            if len(kept) < len(runs):
                self._restarts.append(Restart(recorded_plan(shards, runs, job.erased), kept))

    def _begin(self) -> Model:
        job, old = self.job, self.job.record
        files = kept_files(old, self._kept)
        if not self.start_changed:
            files[START] = old.files[START]
        recipe: dict[str, Any] = old.recipe | describe_sharding(self._sharding, job.module)
        recipe |= {"start": self.start.hash, "inherited": self.inherited}
        recipe["environment"] = describe_environment(job.trainer)
        if job.tracking.sharding is None:
            recipe["aggregate"] = old.recipe["aggregate"]
        if not self._kept:
            recipe |= describe_set_up(job.trainer, job.census, job.erased, sharded=True)
        if self.afresh:
            recipe["module"] = describe_module(job.store, job.module)
        draft = job.store.recording.begin_model(
            old.name,
            "sisa",
            recipe=recipe,
            parents=self.parents,
            runs=[run.id for run in self._kept],
            files=files,
            replaces=old,
            request=self.request,
        )
        if self.start_changed:
            job.store.recording.add_file(draft, to_bytes(self.start.state), START)
        return draft
