"""Recording one call of ``Trainer.train``. Every row on offer counts as trained on."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.row_order import RowOrder
from lightning_unlearn._learners.fit_start import OUTSIDE
from lightning_unlearn._learners.isolation.rows import record_contents
from lightning_unlearn._learners.plain.fit import DRAWN
from lightning_unlearn._learners.random_state import FIT_START, OTHER_RANKS
from lightning_unlearn._runtime.draws import moved
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import global_state, restore_global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.ancestry import read_quantised
from lightning_unlearn._weights.inheritance import REFERENCES, Origin, reference_role
from lightning_unlearn._weights.module_state import keyed
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, save_weights, sight, state_of
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.trainer.data import (
    fit_data_of,
    guarding,
    without_erased,
)
from lightning_unlearn.integrations.huggingface.trainer.own_loaders import check_own_loaders
from lightning_unlearn.integrations.huggingface.trainer.references import (
    MODEL,
    Weights,
    origin_of,
    references_of,
)
from lightning_unlearn.integrations.huggingface.trainer.settings import describe_set_up
from lightning_unlearn.integrations.huggingface.trainer.source_rows import KIND, SourceRows
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, pack_set
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.roles import RANDOM, START, segment_role

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached

FOUND_BATCH_SIZE = "found_batch_size"
"""In a model's ``recipe``: the one that ``auto_find_batch_size`` ended with."""
CARRIED_ON = "carried_on"
"""In a model's ``recipe``: its Trainer had trained before, and still had that optimiser."""
_UNKNOWN_CHECKPOINT = "it was resumed from a checkpoint whose training this store did not record"


class Recording(Protocol):
    """What the callback and the Trainer's saves need of a fit that is running."""

    store: Store
    model: Model

    @property
    def place(self) -> tuple[int | None, int | None]:
        """The shard and the slice that are being trained."""

    def begin(self) -> None: ...

    def note_progress(self) -> None: ...


@dataclass
class RequestedTraining:
    """Makes a fit a request's draft, which the request then publishes.

    Attributes:
        origins: Where the model and each reference start, by the names of ``weights_of``.
        random: The generators at the call of ``train``, and perhaps as training began.
        describe: Gives what the request adds to the new version's ``recipe``.
    """

    request: int
    replaces: Model
    rows: SourceRows
    fit_data: FitData
    origins: dict[str, Origin]
    random: dict[str, Any]
    describe: Callable[[], dict[str, Any]]


class TrainerFit:
    """Every process has one. They meet as training begins and ends, and the first one writes."""

    place = None, None

    def __init__(
        self, store: Store, attached: Attached, redo: RequestedTraining | None = None
    ) -> None:
        trainer, tracker = attached.trainer, attached.tracker
        self._ranks = ranks_of(store)
        self.store, self._attached, self._trainer, self._redo = store, attached, trainer, redo
        self._name = redo.replaces.name if redo else tracker.name
        check_name(self._name)
        self._rows = redo.rows if redo else attached.rows_for_fit(store)
        self._fit_data = (
            redo.fit_data if redo else fit_data_of(store, tracker.id_columns, self._rows)
        )
        if not redo:
            check_own_loaders(trainer)
        self._erased = Admission(quiet=redo is not None)(self._fit_data)
        self._log, self._start = BatchLog(), Start()
        self._carries_on = not redo and tracker.has_fitted and trainer.optimizer is not None
        self._references = references_of(trainer)
        self._planned = redo.origins if redo else {}
        self._origins = {name: self._origin(name, own) for name, own in self._references.items()}
        self._run: RunRecord | None = None
        self.model: Model
        self.weights: str

    @property
    def has_begun(self) -> bool:
        return self._run is not None

    def run(self, train: Callable[[], Any]) -> Any:
        trainer, store, redo = self._trainer, self.store, self._redo
        data = self._rows, self._fit_data, self._erased, self._log
        datasets = without_erased(*data, other_weights=redo is not None)
        self._outside, self._began = self._attached.outside_state(), time.perf_counter()
        if redo:
            # The sampler takes its seed before training begins.
            restore_global_state(redo.random["global"])
        self._random: dict[str, Any] = {"global": global_state(), OTHER_RANKS: []}
        try:
            with patched(trainer, **datasets), guarding(self._fit_data, self._erased):
                output = train()
        except BaseException:
            # The weights in memory may be used again, so they must be recognisable.
            if self._run and self._ranks.is_first:
                with self._ranks.alone(), store.journal.transaction():
                    self.note_progress()
                    self._finish(self._run, None)
            raise
        finally:
            self._outside.after_training()
        if self._run is None:
            raise UnlearnError(
                "HFLineageCallback was taken off the Trainer, so this fit was not recorded. Keep "
                "it among the callbacks, and train again."
            )
        self.weights = self._ranks.lead(partial(self._record_result, self._run))
        if not redo and len(store.lineage.held(self.model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")
        return output

    def begin(self) -> None:
        """Once the model is built, and any checkpoint is loaded."""
        if self._redo and FIT_START in self._redo.random and not self._run:
            restore_global_state(self._redo.random[FIT_START])
        self._random[FIT_START] = global_state()
        if self._trainer.model_init is not None:
            # It seeds the generators again, and a retraining does not call it.
            self._random["global"] = self._random[FIT_START]
        own: dict[str, Any] = self._random | {OTHER_RANKS: []}
        self._random[OTHER_RANKS] = self._ranks.gather(own)[1:]
        if self._run is None:
            self.model, self._run = self._ranks.lead(self._record_start)
        elif START in self.model.files and len(self.model.runs) == 1 and self._ranks.is_first:
            # The Trainer has started again by itself, with a smaller batch size.
            self.store.recording.add_file(self.model, to_bytes(self._random), RANDOM)

    def note_progress(self) -> None:
        """Before a checkpoint is written: a crash must not leave one that cannot be explained."""
        if self._run and self._ranks.is_first:
            with self._ranks.alone(), self.store.journal.transaction():
                self._log.write(self.store, self._run)
                state = state_of(model_of(self._trainer))
                sight(self.store, self.model, state, self._start, final=False)

    def _origin(self, name: str, weights: Weights) -> Origin:
        return origin_of(self.store, name, weights, self._planned.get(name))

    def _record_start(self) -> tuple[Model, RunRecord]:
        store, fit_data, erased = self.store, self._fit_data, self._erased
        members = fit_data.members("train", erased)
        offered = pack_set(NO_NUMBERS if members is None else members)
        with store.journal.transaction():
            self._begin_model()
            self._run = run = store.recording.begin_run(
                self.model,
                members=members,
                val_members=fit_data.members("validate", erased),
                plan=hashlib.sha256(offered).hexdigest(),
            )
            order = to_bytes(RowOrder.of(fit_data, erased).packed())
            store.recording.add_file(self.model, order, segment_role("order", run.id))
            if fit_data.val and self._trainer.args.metric_for_best_model:
                store.recording.mark_steered(run)
        for start in (self._start, *(origin.start for origin in self._origins.values())):
            start.forget_values()
        return self.model, run

    def _begin_model(self) -> None:
        store, redo, trainer = self.store, self._redo, self._trainer
        origin, references = self._origin(MODEL, Weights(model_of(trainer))), self._origins
        parents = {number for own in (origin, *references.values()) for number in own.parents}
        recipe = describe_set_up(self._rows, self._fit_data, self._erased)
        resumed = trainer.state.global_step > 0
        models = [store.lineage.model(number) for number in origin.parents]
        if resumed and (own := [m for m in models if (m.name, m.kind) == (self._name, KIND)]):
            self._continue(own[-1], recipe, parents - {*origin.parents})
            return
        recipe |= {
            "start": origin.start.hash,
            "inherited": origin.inherited,
            REFERENCES: {name: own.inherited for name, own in references.items()},
            OUTSIDE: keyed(store, self._outside.digests),
            CARRIED_ON: self._carries_on,
        }
        self.model = store.recording.begin_model(
            self._name,
            KIND,
            recipe=recipe
            | (redo.describe() if redo else self._attached.tracker.describe_inputs(store)),
            parents=sorted(parents),
            replaces=redo.replaces if redo else None,
            request=redo.request if redo else None,
            gap=_UNKNOWN_CHECKPOINT if resumed and not origin.parents else None,
        )
        self._start = origin.start
        store.recording.add_file(self.model, to_bytes(origin.start.state), START)
        store.recording.add_file(self.model, to_bytes(self._random), RANDOM)
        for name, reference in references.items():
            data = to_bytes(reference.start.state)
            store.recording.add_file(self.model, data, reference_role(name))

    def _continue(self, earlier: Model, recipe: dict[str, Any], parents: set[int]) -> None:
        store = self.store
        holder = store.lineage.latest(earlier)
        same_start = holder.recipe.get("start") == earlier.recipe["start"]
        roles = (role for role in holder.files if role.partition("/")[0] in (START, RANDOM))
        files = {role: holder.files[role] for role in roles if same_start}
        if START not in files:
            raise UnlearnError(
                f"The store no longer has the starting weights of {earlier.label!r}, so its fit "
                "cannot be resumed. Load the checkpoint as a model, and train that."
            )
        self.model = store.recording.begin_model(
            earlier.name,
            KIND,
            recipe=earlier.recipe | recipe,
            parents=[*earlier.parents, *parents - {earlier.id}],
            runs=earlier.runs,
            files=files,
            replaces=earlier if earlier.live else None,
            forgotten=store.journal.set(earlier.forgotten) if earlier.forgotten else None,
            gap=earlier.gap,
        )
        self._start = Start.of(store, self.model)
        read_quantised(self._start, model_of(self._trainer))

    def _record_result(self, run: RunRecord) -> str:
        store, trainer = self.store, self._trainer
        facts: dict[str, Any] = {DRAWN: moved(self._random["global"], global_state())}
        if trainer.args.auto_find_batch_size:
            facts[FOUND_BATCH_SIZE] = trainer.state.train_batch_size
        seconds = time.perf_counter() - self._began
        with store.journal.transaction():
            store.recording.amend_model(self.model, recipe=facts)
            record_contents(self.model, self._fit_data, self._erased, seconds)
            self.weights = save_weights(store, self.model, state_of(model_of(trainer)), self._start)
            self._finish(run, self.weights)
            if not self._redo:
                store.recording.publish(self.model, self.weights)
        store.journal.collect_garbage()
        return self.weights

    def _finish(self, run: RunRecord, weights: str | None) -> None:
        store = self.store
        self._log.write(store, run)
        if len(members := store.lineage.members(run)):
            for epoch in range(max(math.ceil(self._trainer.state.epoch or 0), 1)):
                store.recording.add_visits(run, "train", epoch, [members])
        if len(members := store.lineage.members(run, "validate")):
            store.recording.add_visits(run, "validate", 0, [members])
        store.recording.finish_run(run, weights=weights)
        for name, reference in self._references.items():
            # A reference that follows the model, or an average of it, has seen the rows too.
            state, start = reference.state(), self._origins[name].start
            if changed := start.changed(state):
                sight(store, self.model, changed, Start(), final=False)
