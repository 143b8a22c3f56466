"""A first fit in shards, run in place of the user's Trainer's own loop."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._learners.bound_module import as_template
from lightning_unlearn._learners.fit_start import FitStart, describe_set_up
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.internals import (
    checkpoint_diverted,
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
from lightning_unlearn.sisa.best_checkpoint import ensemble_scores, save_as_best
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.fit_marks import marking
from lightning_unlearn.sisa.layout import Layout, placement
from lightning_unlearn.sisa.length import LENGTH, Length
from lightning_unlearn.sisa.output_check import check_outputs
from lightning_unlearn.sisa.plan import KIND
from lightning_unlearn.sisa.restarts import Restart, kept_files
from lightning_unlearn.sisa.resume import Resumption
from lightning_unlearn.sisa.reuse import CODE, Reuse, describe_code, earlier_fit
from lightning_unlearn.sisa.sampling import SAMPLER
from lightning_unlearn.sisa.saved_ensembles import warn_if_loaded
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.single import describe_single
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import MERGED, RANDOM, START


class ShardedFit(Callback):
    """The hooks of one fit. The user's module is only the template, and is never trained."""

    def __init__(self, tracker: Tracker, contents: type[ShardContents]) -> None:
        self._tracker, self._contents = tracker, contents
        self._resumption: Resumption | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        tracker, self._trainer, self._module = self._tracker, trainer, pl_module
        self._store = store = tracker.begin_fit(trainer, pl_module)
        self._ranks, self._sharding = ranks_of(store), tracker.sharding.on(trainer)
        self._random = {"global": global_state(), OTHER_RANKS: []}
        with ExitStack() as exits:
            self._set_aside = exits.enter_context(as_template(pl_module))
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
            exits.enter_context(checkpoint_diverted(trainer, self._note_checkpoint))
            self._exits = exits.pop_all()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ranks.each(self._check)
        self._interceptor.erased = Admission()(self._interceptor.fit_data)
        self._exits.enter_context(fit_loop_replaced(trainer, self._run))

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._exits.close()

    on_exception = teardown

    def _note_checkpoint(self, path: Any, checkpoint: dict[str, Any]) -> None:
        self._resumption = Resumption.of(self._store, path, checkpoint)

    @property
    def _asked_by(self) -> str | None:
        """The argument that tells this fit to build on the last one."""
        reuse = self._sharding.reuse
        if self._resumption:
            return "ckpt_path"
        return f"reuse={reuse!r}" if reuse in ("unchanged", "append") else None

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
        if not (findings.refusals or self._contents.one_pass):
            check_outputs(module, self._tracker.model_factory, sharding, fit_data, findings)
        findings.settle()
        name, reuse = self._tracker.name, "unchanged" if self._resumption else sharding.reuse
        self._earlier = earlier = earlier_fit(self._store, name, reuse)
        if self._resumption:
            self._resumption.require_from(self._store, name, earlier)
        if earlier and self._asked_by:
            recorded = Start.of(self._store, earlier).state
            check_architecture(module, recorded, earlier.label)
            put_weights(module, recorded)
        else:
            warn_if_loaded(self._set_aside)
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
        recipe |= describe_sharding(shards)
        recipe[CODE] = describe_code(self._trainer, self._module)
        parents = fit_start.parents | fit_start.late_parents(self._module)
        restarts, earlier = self._plan(shards, recipe)
        recipe[LENGTH] = asdict(shards.length)
        begin = partial(
            begin_fit, shards, tracker, KIND, recipe=recipe, parents=parents, random=self._random
        )
        model = shards.begin(restarts, partial(begin, restarts=restarts, earlier=earlier))
        keeps = any(restart.kept for restart in restarts)
        with marking(shards, model, earlier if keeps else None):
            shards.train(model, restarts, "Shards")
        whole, weights = contents.record(store, model)
        if sharding.single:
            sharding.single.add_to(model, shards, whole)
        self._ranks.lead(partial(publish_fit, store, model, weights))
        scores = {} if contents.one_pass else ensemble_scores(shards, whole)
        contents.answer_with(whole)
        save_as_best(self._trainer, self._module, "", scores)

    def _plan(self, shards: Shards, recipe: dict[str, Any]) -> tuple[list[Restart], Model | None]:
        """What to train, and the fit that it builds on."""
        layout, earlier, lead = (
            Layout.placed(shards, *self._places),
            self._earlier,
            self._ranks.lead,
        )
        reuse = earlier and Reuse(shards, earlier, self._asked_by)
        if not (earlier and reuse and lead(partial(reuse.matches, recipe))):
            shards.length = layout.length()
            return [Restart(plan) for plan in layout.plans()], None
        if appends := self._sharding.reuse == "append":
            reuse.require_old_rows()
            layout = layout.appended_to(earlier)
        shards.length = layout.length(Length.recorded(earlier.recipe))
        plans = layout.plans()
        kept = lead(lambda: [restart.kept for restart in reuse.restarts(plans)])
        restarts = [Restart(plan, runs) for plan, runs in zip(plans, kept, strict=True)]
        if appends and self._ranks.is_first:
            reuse.warn_of_redone(restarts)
        return restarts, earlier


def begin_fit(
    shards: Shards,
    tracker: Tracker,
    kind: str,
    *,
    recipe: dict[str, Any],
    parents: set[int],
    random: dict[str, Any],
    restarts: list[Restart],
    earlier: Model | None,
) -> Model:
    recording = shards.store.recording
    kept = [run for restart in restarts for run in restart.kept]
    model = recording.begin_model(
        tracker.name,
        kind,
        recipe=recipe | tracker.describe_inputs(shards.store),
        parents=sorted(parents),
        runs=[run.id for run in kept],
        files=kept_files(earlier, kept) if earlier else None,
        # A finished fit may be in service, so it stays traceable as an earlier one.
        replaces=earlier if earlier and earlier.state == "unfinished" else None,
    )
    recording.add_file(model, to_bytes(shards.start.state), START)
    recording.add_file(model, to_bytes(random), RANDOM)
    return model


def publish_fit(store: Store, model: Model, weights: str) -> None:
    store.recording.publish(model, weights)
    store.journal.collect_garbage()
    if len(store.lineage.held(model, store.erasures.all())):
        warn("Samples were erased while this fit used them. Repeat those requests.")


def describe_sharding(shards: Shards) -> dict[str, Any]:
    sharding = shards.sharding
    return {
        "sisa": plain(sharding.shaping),
        "aggregate": None if callable(sharding.aggregate) else sharding.aggregate,
        MERGED: shards.contents.one_pass,
        SAMPLER: shards.sampling.name,
        **describe_single(sharding.single),
    }
