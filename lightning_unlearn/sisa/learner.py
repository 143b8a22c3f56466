"""The learner of ``SISACallback``: one isolated model a shard, with a checkpoint a slice."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from lightning.pytorch import Callback, LightningModule
from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import (
    Builder,
    Chain,
    Learner,
    LoadOptions,
    nothing_left,
)
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.state_files import from_bytes
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    put_weights,
    read_weights,
    shards_of,
    weights_file,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.best_checkpoint import save_as_best
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.sisa.ensemble_use import EnsembleUse
from lightning_unlearn.sisa.fit import ShardedFit
from lightning_unlearn.sisa.plan import KIND
from lightning_unlearn.sisa.recorded import (
    recorded_plan,
    recorded_sharding,
    require_recorded_sampler,
    shards_for,
)
from lightning_unlearn.sisa.redo import ShardRedo
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.single import SINGLE, Single, require_single
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.roles import member_role
from lightning_unlearn.store.urls import is_url


class ShardLearner(Learner):
    kind = KIND
    default_method = "sisa"
    plans_batches = True
    checkpoints_hold_model = False
    contents: ClassVar[type[ShardContents]] = ShardContents

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        return tracker.sharding is not None

    def fit_hooks(self, tracker: Tracker) -> Callback:
        return ShardedFit(tracker, self.contents)

    def evaluation_hooks(self, tracker: Tracker) -> Callback:
        return EnsembleUse(tracker)

    def load(
        self, store: Store, model: Model, module: nn.Module, options: LoadOptions
    ) -> nn.Module:
        if isinstance(module, ShardEnsemble):
            raise UnlearnError(
                "model is a ShardEnsemble. Pass a newly built module of the trained class."
            )
        if options.single and shards_of(model):
            return _load_single(store, model, module, options)
        left_out = _tainted_shards(store, model) if options.without_tainted else ()
        if not (shards_of(model) or left_out) or model.weights is None:
            return super().load(store, model, module, LoadOptions())
        if (aggregate := options.aggregate or model.recipe["aggregate"]) is None:
            raise UnlearnError(
                f"{model.label!r} was aggregated by a function, which a store cannot hold. "
                "Pass it as aggregate=."
            )
        contents = self.contents(module, Start.of(store, model), aggregate, options.model_factory)
        check_architecture(module, contents.start.state, model.label)
        return contents.answer_with(contents.assemble(contents.stored(store, model, left_out)))

    def members(self, model: Model) -> list[int | None]:
        return [*shards_of(model)]

    def save_members(
        self, job: Job, draft: Model, states: Mapping[int | None, State], start: Start
    ) -> str:
        with job.store.journal.transaction():
            for shard, state in states.items():
                assert shard is not None
                job.store.recording.add_file(draft, weights_file(state, start), member_role(shard))
        contents = self.contents(job.module, start, "mean", job.tracker.model_factory)
        whole, weights = contents.record(job.store, draft)
        if single := Single.recorded(draft):
            single.after_treatment(job.store, draft, whole, start)
        return weights

    def after_request(self, job: Job, model: Model) -> Path | str | None:
        path = save_as_best(job.trainer, job.module, f"request-{model.request}", {})
        return path if is_url(path) else Path(path) if path else None

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        return ShardRedo(job, self.contents, afresh=afresh, everything=everything)

    @contextmanager
    def chains(self, job: Job, wanted: Collection[int]) -> Iterator[Iterable[Chain]]:
        store = job.store
        require_recorded_sampler(job)
        shards = shards_for(job, self.contents, job.erased, Start.of(store, job.record), None)
        by_shard = stages_by_shard(store, job.record).values()
        with shards.training(sum(store.records.runs[n].samples_trained for n in wanted), "Replay"):
            yield (
                chain_of(shards, runs) for runs in by_shard if any(run.id in wanted for run in runs)
            )

    def replay_derived(self, job: Job) -> str | None:
        store, model = job.store, job.record
        if (single := Single.recorded(model)) is None:
            return None
        shards = shards_for(job, self.contents, job.erased, Start.of(store, model), None)
        with shards.training(0, "Single model"):
            whole = shards.contents.assemble(shards.contents.stored(store, model))
            made = weights_hash(single.state(shards, whole, model))
        is_same = made == weights_hash(read_weights(store, model, shards.start, SINGLE))
        return None if is_same else f"The single model of {model.label!r}"

    def train_reference(
        self, job: Job, left_out: Erased, seed: int, start: Start, build: Builder | None
    ) -> nn.Module:
        """Samples keep their shards and slices."""
        sharding = replace(recorded_sharding(job), seed=seed)
        shards = shards_for(job, self.contents, left_out, start, None, sharding)
        by_shard = stages_by_shard(job.store, job.record).values()
        plans = [recorded_plan(shards, runs) for runs in by_shard]
        parts = {}
        with shards.training(sum(p.visits(s) for p in plans for s in p.stages), "Shards"):
            for plan in plans:
                file = None
                for stage in plan.stages:
                    file = shards.train_unrecorded(plan, stage, file).file
                if file is not None:
                    parts[plan.shard] = from_bytes(file)
        return shards.contents.apart().assemble(parts.items())


def _load_single(store: Store, model: Model, module: nn.Module, options: LoadOptions) -> nn.Module:
    if options.without_tainted:
        raise nothing_left(model)
    require_single(model)
    state = read_weights(store, model, Start.of(store, model), SINGLE)
    check_architecture(module, state, model.label)
    put_weights(module, state)
    return module


def chain_of(shards: Shards, runs: list[RunRecord]) -> Chain:
    plan = recorded_plan(shards, runs)
    if plan.stages != [run.slice for run in runs]:
        raise UnlearnError(f"The stages of shard {plan.shard} are not those that its rows give.")
    return [
        (run, partial(shards.train_unrecorded, plan, stage))
        for run, stage in zip(runs, plan.stages, strict=True)
    ]


def _tainted_shards(store: Store, model: Model) -> set[int]:
    lineage, erased = store.lineage, store.erasures.all()
    runs = lineage.runs(model)
    tainted = {run.shard for run in runs if len(lineage.held_by_run(run, erased))}
    inherited = len(lineage.inherited(model, erased, "approximate"))
    if inherited or None in tainted or tainted >= {run.shard for run in runs}:
        raise nothing_left(model)
    return {shard for shard in tainted if shard is not None}
