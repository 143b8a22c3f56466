"""A first fit in shards, run in place of the user's Trainer's own loop."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from lightning_unlearn.errors import warn
from lightning_unlearn.functional.tree import to_bytes
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.requests.sweep import MERGED, START
from lightning_unlearn.sisa.binding import bind, bound_ensemble, unbind
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.loading import answer_with
from lightning_unlearn.sisa.plan import Sharding, ShardPlan, place
from lightning_unlearn.sisa.publishing import combine_and_record
from lightning_unlearn.sisa.restarts import Restart, kept_files
from lightning_unlearn.sisa.reuse import CODE, Reuse, describe_code, earlier_fit
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.admission import Admission
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.feed import Feed
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.opening import Opening, describe_set_up
from lightning_unlearn.training.packages import from_package_of
from lightning_unlearn.training.patching import do_nothing, patched
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.starting_state import warn_of_statistics
from lightning_unlearn.training.stored_weights import Start, check_architecture, put_weights
from lightning_unlearn.training.tracking import Tracking


class ShardedFit:
    """Made in ``setup``. The user's module is only the template, and is never trained."""

    def __init__(self, store: Store, tracking: Tracking, trainer: Any, module: Any) -> None:
        self._store, self._tracking, self._trainer, self._module = store, tracking, trainer, module
        self._ranks, self._sharding = ranks_of(store), tracking.sharding.on(trainer)
        self._max_epochs = trainer.max_epochs
        self._ensemble_before = bound_ensemble(module)
        unbind(module)
        if isinstance(module, RidgeProbe):
            module.unsolve()
        self._exits = ExitStack()
        self._opening = Opening(store, trainer, module, sharded=True)
        # Nothing is registered until the checks have passed.
        self._feed = Feed(store, tracking.naming, lambda census: store.erasures.all())
        self._exits.enter_context(self._feed.attached(trainer))
        # A template has no gradients to reduce; all ranks only need to start from the same one.
        synchronise = from_package_of(trainer, "overrides.distributed._sync_module_states")
        as_one = partial(synchronise, module)
        self._exits.enter_context(patched(trainer.strategy, configure_ddp=as_one))
        # A step would leave traces on the template, which a request's template would lack.
        self._exits.enter_context(patched(trainer, _run_sanity_check=do_nothing))

    def on_fit_start(self) -> None:
        self._ranks.each(self._check)
        self._feed.erased = Admission()(self._feed.census)
        self._exits.enter_context(patched(self._trainer.fit_loop, run=self._run))

    def close(self) -> None:
        self._exits.close()
        # Weight averaging lengthens a fit when it starts, and only its end would undo that.
        self._trainer.fit_loop.max_epochs = self._max_epochs
        if self._ensemble_before is not None and bound_ensemble(self._module) is None:
            bind(self._module, self._ensemble_before)

    def _check(self) -> None:
        trainer, module, sharding, findings = (
            self._trainer,
            self._module,
            self._sharding,
            Findings(),
        )
        check_trainer(trainer, module, sharding, findings)
        check_module(module, self._tracking.model_factory, findings)
        with findings.collecting():
            census = self._feed.take_census(trainer)
            check_loaders(census, findings)
            self._places = placement(census, sharding)
        warn_of_statistics(module, findings)
        findings.settle()
        self._earlier = earlier = earlier_fit(self._store, self._tracking.name, sharding.reuse)
        if earlier and sharding.reuse == "unchanged":
            recorded = Start.of(self._store, earlier).state
            check_architecture(module, recorded, earlier.label)
            put_weights(module, recorded)
        self._opening.take_start(module)

    def _run(self) -> None:
        store, tracking, opening = self._store, self._tracking, self._opening
        census, erased, sharding = self._feed.census, self._feed.erased, self._sharding
        shards = Shards(
            self._trainer,
            self._module,
            tracking.model_factory,
            sharding=sharding,
            sources=tracking.sources,
            census=census,
            erased=erased,
            start=opening.start,
            modes=opening.recipe["module"],
            label="",
        )
        recipe = opening.recipe | describe_set_up(self._trainer, census, erased, sharded=True)
        recipe |= describe_sharding(sharding, self._module)
        recipe[CODE] = describe_code(self._trainer, self._module)
        parents = opening.parents | opening.late_parents(self._module)
        reuse = Reuse(shards, self._earlier, asked=sharding.reuse == "unchanged")
        plans = plans_by_place(shards, *self._places)
        kept = self._ranks.lead(lambda: [r.kept for r in reuse.restarts(plans, recipe)])
        restarts = [Restart(plan, runs) for plan, runs in zip(plans, kept, strict=True)]
        model = shards.begin(
            restarts, lambda: self._begin(recipe, parents, restarts, reuse.earlier)
        )
        shards.train(model, restarts, "Shards")
        whole, weights = combine_and_record(
            store, model, self._module, opening.start, sharding.aggregate, tracking.model_factory
        )
        self._ranks.lead(partial(self._publish, model, weights))
        answer_with(self._module, whole)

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
            self._tracking.name,
            "sisa",
            recipe=recipe,
            parents=sorted(parents),
            runs=[run.id for run in kept],
            files=kept_files(earlier, kept) if earlier else None,
            # A finished fit may be in service, so it stays traceable as an earlier one.
            replaces=earlier if earlier and earlier.state == "unfinished" else None,
        )
        recording.add_file(model, to_bytes(self._opening.start.state), START)
        return model

    def _publish(self, model: Model, weights: str) -> None:
        store = self._store
        store.recording.publish(model, weights)
        store.journal.collect_garbage()
        if len(store.lineage.held(model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")


def describe_sharding(sharding: Sharding, module: Any) -> dict[str, Any]:
    aggregate = None if callable(sharding.aggregate) else sharding.aggregate
    merged = isinstance(module, RidgeProbe)
    return {"sisa": plain(sharding.shaping), "aggregate": aggregate, MERGED: merged}


def placement(census: Census, sharding: Sharding) -> tuple[np.ndarray, np.ndarray]:
    """The shard and the slice of every row of the catalogue."""
    catalogue, risk = census.catalogue, sharding.erasure_risk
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
