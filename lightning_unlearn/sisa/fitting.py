"""A first fit in shards, run in place of the user's Trainer's own loop."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from lightning_unlearn.errors import warn
from lightning_unlearn.functional.tree import to_bytes
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.requests.sweep import START
from lightning_unlearn.sisa.binding import bind, bound_ensemble, unbind
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.loading import ensemble_of
from lightning_unlearn.sisa.plan import Sharding, ShardPlan, place
from lightning_unlearn.sisa.publishing import sight_ensemble
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.admission import Admission
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.feed import Feed
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.opening import Opening, describe_set_up
from lightning_unlearn.training.patching import patched
from lightning_unlearn.training.starting_state import warn_of_statistics
from lightning_unlearn.training.tracking import Tracking


class ShardedFit:
    """Made in ``setup``. The user's module is only the template, and is never trained."""

    def __init__(self, store: Store, tracking: Tracking, trainer: Any, module: Any) -> None:
        self._store, self._tracking, self._trainer, self._module = store, tracking, trainer, module
        self._max_epochs = trainer.max_epochs
        self._earlier = bound_ensemble(module)
        unbind(module)
        self._exits = ExitStack()
        self._opening = Opening(store, trainer, module, sharded=True)
        # Nothing is registered until the checks have passed.
        self._feed = Feed(store, tracking.naming, lambda census: store.erasures.all())
        self._exits.enter_context(self._feed.attached(trainer))

    def on_fit_start(self) -> None:
        trainer, findings = self._trainer, Findings()
        check_trainer(trainer, self._tracking.sharding, findings)
        check_module(self._module, self._tracking.model_factory, findings)
        with findings.collecting():
            census = self._feed.take_census(trainer)
            check_loaders(census, findings)
            self._places = placement(census, self._tracking.sharding)
        warn_of_statistics(self._module, findings)
        findings.settle()
        self._opening.take_start(self._module)
        self._feed.erased = Admission()(census)
        self._exits.enter_context(patched(trainer.fit_loop, run=self._run))

    def close(self) -> None:
        self._exits.close()
        # Weight averaging lengthens a fit when it starts, and only its end would undo that.
        self._trainer.fit_loop.max_epochs = self._max_epochs
        if self._earlier is not None and bound_ensemble(self._module) is None:
            bind(self._module, self._earlier)

    def _run(self) -> None:
        store, tracking, opening = self._store, self._tracking, self._opening
        census, erased = self._feed.census, self._feed.erased
        shards = Shards(
            self._trainer,
            self._module,
            tracking.model_factory,
            sharding=tracking.sharding,
            sources=tracking.sources,
            census=census,
            erased=erased,
            start=opening.start,
            modes=opening.recipe["module"],
            label="",
        )
        plans = plans_by_place(shards, *self._places)
        recipe = opening.recipe | describe_set_up(self._trainer, census, erased, sharded=True)
        parents = opening.parents | opening.late_parents(self._module)
        with store.journal.transaction():
            model = store.recording.begin_model(
                tracking.name,
                "sisa",
                recipe=recipe | describe_sharding(tracking.sharding),
                parents=sorted(parents),
            )
            store.recording.add_file(model, to_bytes(opening.start.state), START)
            runs = [shards.commit(model, plan, plan.stages) for plan in plans]
        with shards.training(sum(plan.visits(s) for plan in plans for s in plan.stages), "Shards"):
            for plan, own in zip(plans, runs, strict=True):
                shards.train(model, plan, own, None)
        self._publish(model)

    def _publish(self, model: Model) -> None:
        store, tracking, start = self._store, self._tracking, self._opening.start
        ensemble = ensemble_of(
            store, model, self._module, start, tracking.sharding.aggregate, tracking.model_factory
        )
        with store.journal.transaction():
            store.recording.publish(model, sight_ensemble(store, model, ensemble, start))
        bind(self._module, ensemble)
        if len(store.lineage.held(model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")


def describe_sharding(sharding: Sharding) -> dict[str, Any]:
    aggregate = None if callable(sharding.aggregate) else sharding.aggregate
    return {"sisa": plain(sharding.shaping), "aggregate": aggregate}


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
