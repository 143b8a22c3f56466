"""What the store is told as a plain fit begins: its version, its run and its segment."""

import hashlib
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._data.row_order import RowOrder
from lightning_unlearn._learners.fit_start import OUTSIDE, FitStart
from lightning_unlearn._learners.isolation.compared_redo import ASSUMED
from lightning_unlearn._learners.plain.fit_random import FitRandom
from lightning_unlearn._learners.plain.requested_fit import RequestedFit
from lightning_unlearn._learners.plain.segments import Segment, files_of
from lightning_unlearn._learners.recipe_inputs import INPUT_ORDER
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.handover import (
    Handover,
    chooser_of,
    trainer_state,
    training_state,
)
from lightning_unlearn._lightning.internals import moment_of
from lightning_unlearn._lightning.loader_interceptor import LoaderInterceptor
from lightning_unlearn._lightning.packages import callbacks_of, splits_weights
from lightning_unlearn._lightning.pre_fit_state import (
    OwnCallback,
    users_callbacks,
    was_trained_here,
)
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.stored import (
    prepared_file,
)
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.numbers import NO_NUMBERS, pack_set
from lightning_unlearn.store.records import INPUTS
from lightning_unlearn.store.roles import RANDOM, START, segment_role

KIND = "fit"
_FROM_THE_FIRST_FIT = (
    "start",
    "inherited",
    "module",
    "place",
    INPUTS,
    INPUT_ORDER,
    OUTSIDE,
    ASSUMED,
)


class FitVersion:
    """Made in ``setup``, where a Trainer or a module still shows that it has fitted before."""

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        tracker: Tracker,
        fit_start: FitStart,
        interceptor: LoaderInterceptor,
        retraining: RequestedFit | None,
    ) -> None:
        self.store, self._tracker, self._retraining = fit_start.store, tracker, retraining
        self._fit_start, self._interceptor = fit_start, interceptor
        self._same_module = was_trained_here(module)
        goes_on = trainer.current_epoch and not (retraining or splits_weights(trainer))
        self._carried_on = trainer_state(trainer, module) if goes_on else None
        self.model: Model

    def begin(
        self, trainer: Trainer, recipe: dict[str, Any], random: FitRandom
    ) -> tuple[RunRecord, bool]:
        """On every rank. Also returns whether the fit carries an earlier one on."""
        ranks, fit_start = ranks_of(self.store), self._fit_start
        draft = self._retraining and self._retraining.draft
        own_late = set() if draft else fit_start.late_parents(trainer.lightning_module)
        late = set().union(*ranks.gather(own_late))
        resumed = ranks.lead(partial(self._resumed_model, trainer))
        is_resumed = (resumed or draft) is not None
        start_file = prepared_file({} if is_resumed else fit_start.start.state)
        states = random.unsaved()

        def write() -> tuple[Model, RunRecord]:
            with self.store.journal.transaction():
                if draft:
                    self.model = draft
                    self.store.recording.amend_model(draft, recipe=recipe)
                elif resumed:
                    self._continue(resumed, recipe, late)
                else:
                    self._begin(trainer, recipe, late)
                    self.store.recording.add_file(self.model, start_file(), START)
                    random.save(states, self.model, RANDOM)
                run = self._begin_run()
                if is_resumed:
                    random.save(states, self.model, segment_role("random", run.id))
                self._save_segment(trainer, run, recipe, is_resumed)
                return self.model, run

        self.model, run = ranks.lead(write)
        self._carried_on = fit_start.watch.checkpoint = None
        return run, is_resumed

    def _resumed_model(self, trainer: Trainer) -> Model | None:
        """The model that this fit carries on, from a checkpoint or in a Trainer used before."""
        fit_start = self._fit_start
        if self._retraining or not (fit_start.watch.loaded or trainer.current_epoch):
            return None
        numbers = (
            [fit_start.watch.loaded_model] if fit_start.watch.loaded_model else fit_start.parents
        )
        models = [self.store.lineage.model(number) for number in sorted(numbers)]
        own = [m for m in models if m.name == self._tracker.name and m.kind == KIND]
        return own[-1] if own else None

    def _continue(self, earlier: Model, recipe: dict[str, Any], late: set[int]) -> None:
        store = self.store
        holder = store.lineage.latest(earlier)
        same_start = holder.recipe.get("start") == earlier.recipe["start"]
        files = {r: holder.files[r] for r in (START, RANDOM) if same_start and r in holder.files}
        self.model = store.recording.begin_model(
            earlier.name,
            KIND,
            recipe=recipe | {k: v for k, v in earlier.recipe.items() if k in _FROM_THE_FIRST_FIT},
            parents=[*earlier.parents, *late],
            runs=earlier.runs,
            files=files | files_of(holder, earlier.runs),
            replaces=earlier if earlier.live else None,
            forgotten=store.journal.set(earlier.forgotten) if earlier.forgotten else None,
            gap=earlier.gap,
        )

    def _save_segment(
        self, trainer: Trainer, run: RunRecord, recipe: dict[str, Any], is_resumed: bool
    ) -> None:
        settings = {name: recipe[name] for name in ("trainer", "loaders")}
        segment = Segment(run, settings | {"module": self._fit_start.recipe["module"]})
        if again := self._retraining:
            segment.handover, state = again.segment.handover, again.state
        else:
            state = self._take_handover(trainer, segment) if is_resumed else None
        if splits_weights(trainer):
            # No rank has all of it, so a request trains the chain from its start.
            state = None
        order = RowOrder.of(self._interceptor.fit_data, self._interceptor.erased)
        segment.save(self.store, self.model, order, state)

    def _take_handover(self, trainer: Trainer, segment: Segment) -> dict[str, Any] | None:
        before, loaded = self.store.lineage.runs(self.model)[-2], self._fit_start.watch.checkpoint
        segment.handover = Handover(
            moment=moment_of(loaded) if loaded else "trainer",
            epoch=loaded["epoch"] if loaded else trainer.current_epoch,
            step=trainer.global_step,
            at_end=self._fit_start.start.hash == before.weights,
            interrupted=before.weights is None and before.plan is not None,
            same_module=self._same_module,
        )
        if loaded and not segment.handover.interrupted:
            segment.handover.chosen_by = chooser_of(loaded, self._fit_start.watch.loaded_path)
        return training_state(loaded, trainer) if loaded else self._carried_on

    def _begin(self, trainer: Trainer, recipe: dict[str, Any], late: set[int]) -> None:
        fit_start, retraining = self._fit_start, self._retraining
        recipe |= fit_start.recipe | {"place": place_among_callbacks(trainer)}
        parents, gap = fit_start.parents | late, None
        if retraining:
            recipe["inherited"] = recipe["inherited"] | retraining.origin.inherited
            parents |= set(retraining.origin.parents)
            recipe |= retraining.describe_version(retraining.request)
        else:
            recipe |= self._tracker.describe_inputs(self.store)
        if fit_start.watch.loaded and not fit_start.watch.loaded_model:
            gap = "it was resumed from a checkpoint whose training this store did not record"
        elif fit_start.watch.loaded:
            recipe["resumed_from_another"] = True
        self.model = self.store.recording.begin_model(
            retraining.replaces.name if retraining else self._tracker.name,
            KIND,
            recipe=recipe,
            parents=sorted(parents),
            replaces=retraining.replaces if retraining else None,
            request=retraining.request if retraining else None,
            gap=gap,
        )

    def _begin_run(self) -> RunRecord:
        fit_data, erased = self._interceptor.fit_data, self._interceptor.erased
        members = fit_data.members("train", erased)
        # Shuffles follow from the samples on offer and the random state, so those are the plan.
        plan = pack_set(NO_NUMBERS if members is None else members)
        plan += self.model.files.get(RANDOM, "").encode()
        return self.store.recording.begin_run(
            self.model,
            members=members,
            val_members=fit_data.members("validate", erased),
            plan=hashlib.sha256(plan).hexdigest(),
        )


def place_among_callbacks(trainer: Trainer) -> int:
    """How many of the user's callbacks run before ours, and may draw random numbers first."""
    theirs = {id(callback) for callback in users_callbacks(trainer)}
    last = max(i for i, c in enumerate(callbacks_of(trainer)) if isinstance(c, OwnCallback))
    return sum(id(callback) in theirs for callback in callbacks_of(trainer)[:last])
