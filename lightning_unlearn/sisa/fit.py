"""A first fit in shards, run in place of the user's Trainer's own loop."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.bound_module import as_template
from lightning_unlearn._learners.fit_start import FitStart, describe_set_up
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.internals import (
    ddp_only_synchronises,
    fit_loop_replaced,
    sanity_check_skipped,
    set_max_epochs,
)
from lightning_unlearn._lightning.loader_interceptor import LoaderInterceptor
from lightning_unlearn._runtime.randomness import global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, check_architecture, put_weights
from lightning_unlearn.errors import warn
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.fit_marks import marking
from lightning_unlearn.sisa.plan import KIND, Sharding, ShardPlan, place
from lightning_unlearn.sisa.restarts import Restart, kept_files
from lightning_unlearn.sisa.reuse import CODE, Reuse, describe_code, earlier_fit
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model
from lightning_unlearn.store.roles import MERGED, RANDOM, START


class ShardedFit(Callback):
    """The hooks of one fit. The user's module is only the template, and is never trained."""

    def __init__(self, tracker: Tracker, contents: type[ShardContents]) -> None:
        self._tracker, self._contents = tracker, contents

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        tracker, self._trainer, self._module = self._tracker, trainer, pl_module
        self._store = store = tracker.begin_fit(trainer, pl_module)
        self._ranks, self._sharding = ranks_of(store), tracker.sharding.on(trainer)
        self._random = {"global": global_state(), OTHER_RANKS: []}
        with ExitStack() as exits:
            exits.enter_context(as_template(pl_module))
            # Weight averaging lengthens a fit when it starts, and only its end would undo that.
            exits.callback(set_max_epochs, trainer, trainer.max_epochs)
            self._contents.clear(pl_module)
            self._fit_start = FitStart(store, trainer, pl_module, sharded=True)
            # Nothing is registered until the checks have passed.
            self._interceptor = LoaderInterceptor(
                store, tracker.id_columns, lambda fit_data: store.erasures.all()
            )
            exits.enter_context(self._interceptor.attached(trainer))
            # A template has no gradients to reduce; all ranks only need to start from the same one.
            exits.enter_context(ddp_only_synchronises(trainer, pl_module))
            # A step would leave traces on the template, which a request's template would lack.
            exits.enter_context(sanity_check_skipped(trainer))
            self._exits = exits.pop_all()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ranks.each(self._check)
        self._interceptor.erased = Admission()(self._interceptor.fit_data)
        self._exits.enter_context(fit_loop_replaced(trainer, self._run))

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._exits.close()

    on_exception = teardown

    def _check(self) -> None:
        trainer, module, sharding = self._trainer, self._module, self._sharding
        findings = Findings()
        self._contents.check(sharding, findings)
        check_trainer(trainer, sharding, findings)
        check_module(module, self._tracker.model_factory, findings)
        with findings.collecting():
            fit_data = self._interceptor.read_fit_data(trainer)
            check_loaders(fit_data, findings)
            self._places = placement(fit_data, sharding)
        findings.settle()
        self._earlier = earlier = earlier_fit(self._store, self._tracker.name, sharding.reuse)
        if earlier and sharding.reuse == "unchanged":
            recorded = Start.of(self._store, earlier).state
            check_architecture(module, recorded, earlier.label)
            put_weights(module, recorded)
        self._fit_start.take_start(module)

    def _run(self) -> None:
        store, tracker, fit_start = self._store, self._tracker, self._fit_start
        fit_data, erased, sharding = (
            self._interceptor.fit_data,
            self._interceptor.erased,
            self._sharding,
        )
        contents = self._contents(
            self._module, fit_start.start, sharding.aggregate, tracker.model_factory
        )
        shards = Shards(
            self._trainer,
            contents,
            sharding=sharding,
            sources=tracker.sources,
            fit_data=fit_data,
            erased=erased,
            modes=fit_start.recipe["module"],
            label="",
        )
        recipe = fit_start.recipe | describe_set_up(self._trainer, fit_data, erased, sharded=True)
        recipe |= describe_sharding(sharding, contents)
        recipe[CODE] = describe_code(self._trainer, self._module)
        parents = fit_start.parents | fit_start.late_parents(self._module)
        reuse = Reuse(shards, self._earlier, asked=sharding.reuse == "unchanged")
        plans = plans_by_place(shards, *self._places)
        kept = self._ranks.lead(lambda: [r.kept for r in reuse.restarts(plans, recipe)])
        restarts = [Restart(plan, runs) for plan, runs in zip(plans, kept, strict=True)]
        model = shards.begin(
            restarts, lambda: self._begin(recipe, parents, restarts, reuse.earlier)
        )
        keeps = any(restart.kept for restart in restarts)
        with marking(shards, model, reuse.earlier if keeps else None):
            shards.train(model, restarts, "Shards")
        whole, weights = contents.record(store, model)
        self._ranks.lead(partial(self._publish, model, weights))
        contents.answer_with(whole)

    def _begin(
        self,
        recipe: dict[str, Any],
        parents: set[int],
        restarts: list[Restart],
        earlier: Model | None,
    ) -> Model:
        recording = self._store.recording
        kept = [run for restart in restarts for run in restart.kept]
        model = recording.begin_model(
            self._tracker.name,
            KIND,
            recipe=recipe | self._tracker.describe_inputs(self._store),
            parents=sorted(parents),
            runs=[run.id for run in kept],
            files=kept_files(earlier, kept) if earlier else None,
            # A finished fit may be in service, so it stays traceable as an earlier one.
            replaces=earlier if earlier and earlier.state == "unfinished" else None,
        )
        recording.add_file(model, to_bytes(self._fit_start.start.state), START)
        recording.add_file(model, to_bytes(self._random), RANDOM)
        return model

    def _publish(self, model: Model, weights: str) -> None:
        store = self._store
        store.recording.publish(model, weights)
        store.journal.collect_garbage()
        if len(store.lineage.held(model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")


def describe_sharding(sharding: Sharding, contents: ShardContents) -> dict[str, Any]:
    aggregate = None if callable(sharding.aggregate) else sharding.aggregate
    return {"sisa": plain(sharding.shaping), "aggregate": aggregate, MERGED: contents.one_pass}


def placement(fit_data: FitData, sharding: Sharding) -> tuple[np.ndarray, np.ndarray]:
    """The shard and the slice of every row of the catalogue."""
    catalogue, risk = fit_data.catalogue, sharding.erasure_risk
    risks = (
        None
        if risk is None or not len(catalogue.rows)
        else catalogue.rows.column(risk, "erasure_risk")
    )
    return place(sharding, catalogue.ids, catalogue.subjects, risks)


def plans_by_place(shards: Shards, shard_of: np.ndarray, slice_of: np.ndarray) -> list[ShardPlan]:
    shard_of, slice_of = shard_of[shards.positions], slice_of[shards.positions]
    groups = ((shard, np.flatnonzero(shard_of == shard)) for shard in np.unique(shard_of).tolist())
    return [shards.plan(shard, rows, slice_of[rows]) for shard, rows in groups]
