"""A probe's first fit, run in place of the user's Trainer's own loop."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._learners.fit_start import FitStart
from lightning_unlearn._learners.plain.fit import KIND
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.internals import (
    ddp_only_synchronises,
    fit_loop_replaced,
    sanity_check_skipped,
    set_max_epochs,
)
from lightning_unlearn._lightning.loader_interceptor import LoaderInterceptor
from lightning_unlearn._lightning.pre_fit_state import remember_module
from lightning_unlearn._runtime.draws import seed_of
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._runtime.randomness import global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.probes.encoded_data import EncodedData, encoded_alike, save_start
from lightning_unlearn.probes.head_fit import PROBE, HeadFit, ProbeVersion, fit_on_first_rank
from lightning_unlearn.store import Model
from lightning_unlearn.store.feature_files import delete_features
from lightning_unlearn.store.numbers import as_set, union, within, without
from lightning_unlearn.store.roles import RANDOM


class ProbeFit(Callback):
    """The hooks of one fit."""

    def __init__(self, tracker: Tracker, head_fit: type[HeadFit]) -> None:
        self._tracker, self._head_fit = tracker, head_fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._store = store = self._tracker.begin_fit(trainer, pl_module)
        self._head, self._ranks = self._head_fit(trainer, pl_module), ranks_of(store)
        self._random: dict[str, Any] = {"global": global_state(), OTHER_RANKS: []}
        with ExitStack() as exits:
            # Weight averaging lengthens a fit when it starts, and only its end would undo that.
            exits.callback(set_max_epochs, trainer, trainer.max_epochs)
            with self._head.rolled_back(always=True):
                self._head.clear()
                self._fit_start = FitStart(store, trainer, pl_module)
            exits.callback(self._fit_start.end_watch)
            # Nothing is registered until the checks have passed.
            self._interceptor = LoaderInterceptor(
                store, self._tracker.id_columns, lambda fit_data: store.erasures.all()
            )
            exits.enter_context(self._interceptor.attached(trainer))
            exits.enter_context(ddp_only_synchronises(trainer, pl_module))
            exits.enter_context(sanity_check_skipped(trainer))
            exits.enter_context(fit_loop_replaced(trainer, self._run))
            # These are the head's, and its own Trainer calls them.
            idle = {"on_fit_start": do_nothing, "on_fit_end": do_nothing}
            exits.enter_context(patched(pl_module, configure_optimizers=_no_optimizers, **idle))
            self._exits = exits.pop_all()

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._exits.close()

    on_exception = teardown

    def _run(self) -> None:
        store, head, ranks = self._store, self._head, self._ranks
        with head.rolled_back():
            data = ranks.each(self._checked_data)
            data.erased = Admission()(data.fit_data)
            start = self._fit_start.start
            recipe = self._fit_start.recipe | data.describe(start, seed_of(self._random["global"]))
            model = ranks.lead(partial(self._begin, recipe))
            earlier = encoded_alike(store, model)
            data.store_features(store, model, earlier)
            version = ProbeVersion(store, model, start, data.rows(), "")
            version.earlier = next((m for m in reversed(earlier) if m.weights), None)
            version.data = data.fit_data, data.erased
            ranks.lead(partial(_drop_newly_erased, version))
            weights, _ = fit_on_first_rank(head, version)
            ranks.lead(partial(self._publish, model, weights))
        remember_module(head.probe, {}, resumed=False)
        head.after_fit(data.fit_data, data.erased)

    def _checked_data(self) -> EncodedData:
        head = self._head
        if self._fit_start.watch.loaded and not head.is_solved:
            raise UnlearnError(
                "A probe's fit cannot resume from ckpt_path. Repeat it without: the features that "
                "were stored are reused, and only the head trains again."
            )
        fit_data = self._interceptor.read_fit_data(head.trainer)
        data = EncodedData(head, fit_data, self._interceptor.erased)
        data.require_usable()
        head.clear()
        self._fit_start.take_start(head.probe)
        return data

    def _begin(self, recipe: dict[str, Any]) -> Model:
        store, name = self._store, self._tracker.name
        own = [m for m in store.lineage.live() if m.name == name and PROBE in m.recipe]
        # Once it has trained, an unfinished fit may have left checkpoints and stays traceable.
        interrupted = [m for m in own if m.state == "unfinished" and not m.runs]
        with store.journal.transaction():
            model = store.recording.begin_model(
                name,
                KIND,
                recipe=recipe | self._tracker.describe_inputs(store),
                parents=sorted(self._fit_start.parents),
                replaces=interrupted[-1] if interrupted else None,
            )
            save_start(store, model, self._fit_start.start)
            store.recording.add_file(model, to_bytes(self._random), RANDOM)
        return model

    def _publish(self, model: Model, weights: str) -> None:
        store = self._store
        store.recording.publish(model, weights)
        store.journal.collect_garbage()
        if len(store.lineage.held(model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")


def _no_optimizers() -> list[Any]:
    return []


def _drop_newly_erased(version: ProbeVersion) -> None:
    """Encoding can take hours, and requests may have come meanwhile."""
    store, rows = version.store, version.rows
    store.journal.refresh()
    gone = within(store.erasures.all().barred, union(map(as_set, rows.values())))
    delete_features(store, version.model, gone, strict=True)
    version.rows = {name: without(own, gone) for name, own in rows.items()}
