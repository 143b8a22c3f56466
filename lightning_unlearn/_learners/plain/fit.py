"""Recording one plain fit, whether the user's own or a request's retraining."""

import hashlib
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.row_order import RowOrder
from lightning_unlearn._learners.bound_module import bound_ensemble
from lightning_unlearn._learners.fit_start import OUTSIDE, UNCHECKED, FitStart, describe_set_up
from lightning_unlearn._learners.isolation.compared_redo import ASSUMED
from lightning_unlearn._learners.isolation.rows import record_contents
from lightning_unlearn._learners.plain.requested_fit import RequestedFit
from lightning_unlearn._learners.plain.segments import STRUCK, Segment, files_of
from lightning_unlearn._learners.random_state import FIT_START, OTHER_RANKS
from lightning_unlearn._learners.recipe_inputs import INPUT_ORDER
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import Training
from lightning_unlearn._lightning.clock import CLOCK_STOP, clock_stop
from lightning_unlearn._lightning.handover import (
    Handover,
    chooser_of,
    trainer_state,
    training_state,
)
from lightning_unlearn._lightning.internals import moment_of, resume_from
from lightning_unlearn._lightning.loader_interceptor import LoaderInterceptor
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.packages import callbacks_of
from lightning_unlearn._lightning.pre_fit_state import (
    OwnCallback,
    remember_module,
    snapshot_module,
    users_callbacks,
    was_trained_here,
)
from lightning_unlearn._lightning.run_recorder import RecordingCallback, RunRecorder
from lightning_unlearn._runtime.draws import moved
from lightning_unlearn._runtime.randomness import global_state, owned_generators, states_of
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import keyed
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import (
    Start,
    save_weights,
    sight,
    state_of,
)
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, pack_set, union
from lightning_unlearn.store.records import INPUTS, Use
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
DRAWN = "drawn"
"""In a model's ``recipe``: the global generators that its fit drew from."""


class RecordedFit(RecordingCallback):
    """The hooks of one fit. A request's has its ``store`` open already."""

    def __init__(
        self, tracker: Tracker, store: Store | None = None, retraining: RequestedFit | None = None
    ) -> None:
        self._tracker, self._given_store, self._retraining = tracker, store, retraining
        self._exits = ExitStack()
        self._start = Start()
        self._resumed = False
        self.model: Model
        self.weights: str | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        tracker, retraining = self._tracker, self._retraining
        if bound_ensemble(pl_module) is not None:
            raise UnlearnError(
                f"This {type(pl_module).__name__} answers with a SISA ensemble, which a plain fit "
                "cannot train. Fit a newly built module, or use SISACallback."
            )
        self.store = store = self._given_store or tracker.begin_fit(trainer, pl_module)
        self._random: dict[str, Any] = {"global": global_state(), "train": [], "validate": []}
        self._unsaved_random, self._ranks = True, ranks_of(store)
        self._admission = Admission(quiet=retraining is not None)
        self._interceptor = LoaderInterceptor(
            store,
            tracker.id_columns,
            self._admit,
            self._on_loader,
            retraining.arranged if retraining else None,
            retraining.striking.alter if retraining and retraining.striking else None,
        )
        self._fit_start = FitStart(store, trainer, pl_module)
        self.watch = self._fit_start.watch
        if retraining and retraining.checkpoint is not None:
            resume_from(trainer, retraining.checkpoint)
        self._same_module = was_trained_here(pl_module)
        goes_on = trainer.current_epoch and not retraining
        self._carried_on = trainer_state(trainer, pl_module) if goes_on else None
        self._exits.callback(self._fit_start.end_watch)
        self._module_before = snapshot_module(trainer, pl_module)
        self._exits.enter_context(self._interceptor.attached(trainer))
        self._reads = self._exits.enter_context(self._interceptor.watching_reads(trainer))
        self._began = time.perf_counter()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_link = self._retraining is not None and self._retraining.draft is not None
        self._fit_start.take_start(pl_module, is_guarded=not is_link)
        if moved(self._random["global"], now := global_state()):
            self._random[FIT_START] = now
        self._outside = OutsideState(trainer, pl_module, ())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interceptor, ranks = self._interceptor, self._ranks
        owner = self._retraining.trainer if self._retraining else trainer
        recipe = describe_set_up(owner, interceptor.fit_data, interceptor.erased, sharded=False)
        if self._retraining and self._retraining.keeps_settings:
            recipe |= {
                name: self._retraining.segment.settings[name] for name in ("trainer", "loaders")
            }
        if self._retraining:
            striking, length = self._retraining.striking, sized_len(trainer.train_dataloader)
            struck = striking and asdict(replace(striking, length=length))
            recipe["loaders"] = recipe["loaders"] | {STRUCK: struck}
        recipe[OUTSIDE] = keyed(self.store, self._outside.digests)
        draft = self._retraining and self._retraining.draft
        late = set().union(
            *ranks.gather(set() if draft else self._fit_start.late_parents(pl_module))
        )
        resumed = ranks.lead(partial(self._resumed_model, trainer))
        self._resumed = (resumed or draft) is not None
        random = self._unsaved_states()

        def begin() -> tuple[Model, RunRecord]:
            with self.store.journal.transaction():
                if draft:
                    self.model = draft
                    self.store.recording.amend_model(draft, recipe=recipe)
                elif resumed:
                    self._continue(resumed, recipe, late)
                else:
                    self._begin(trainer, recipe, late)
                    self._save_random(random, RANDOM)
                run = self._begin_run()
                if self._resumed:
                    self._save_random(random, segment_role("random", run.id))
                self._save_segment(trainer, run, recipe)
                return self.model, run

        self.model, run = ranks.lead(begin)
        if self._resumed and START in self.model.files:
            self._start = Start.of(self.store, self.model)
        self._carried_on = self.watch.checkpoint = None
        self._fit_start.start.forget_values()
        self._start.forget_values()
        self.recorder = RunRecorder(self.store, run, interceptor.log, self._reads)
        self._fit_start.watch.training = Training(self.model, self._start, self._write)
        super().on_train_start(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Later than ``on_fit_end``, where a module may still load its best weights.
        if recorder := self.recorder:
            self._write()
            self.weights = self._ranks.lead(partial(self._finish, recorder.run, pl_module))
        self._close(pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """The weights in memory may be used again, so their record is completed."""
        try:
            if (recorder := self.recorder) and not recorder.run.finished:
                sight(self.store, self.model, state_of(pl_module), self._start, final=False)
                # Other ranks may be gone, with their batches. Then all rows on offer are suspects.
                if not self._ranks.together:
                    self._write()
                    if recorder.steps <= recorder.log.train_batches:
                        self.store.recording.finish_run(recorder.run)
        finally:
            self._close(pl_module)

    def _close(self, module: LightningModule) -> None:
        self._exits.close()
        if self.recorder:
            self._outside.after_training()
            remember_module(module, self._module_before, resumed=self._resumed)
        self.recorder = None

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

    def _save_segment(self, trainer: Trainer, run: RunRecord, recipe: dict[str, Any]) -> None:
        settings = {name: recipe[name] for name in ("trainer", "loaders")}
        segment = Segment(run, settings | {"module": self._fit_start.recipe["module"]})
        if again := self._retraining:
            segment.handover, state = again.segment.handover, again.state
        else:
            state = self._take_handover(trainer, segment) if self._resumed else None
        order = RowOrder.of(self._interceptor.fit_data, self._interceptor.erased)
        segment.save(self.store, self.model, order, state)

    def _take_handover(self, trainer: Trainer, segment: Segment) -> dict[str, Any] | None:
        before, loaded = self.store.lineage.runs(self.model)[-2], self.watch.checkpoint
        segment.handover = Handover(
            moment=moment_of(loaded) if loaded else "trainer",
            epoch=loaded["epoch"] if loaded else trainer.current_epoch,
            step=trainer.global_step,
            at_end=self._fit_start.start.hash == before.weights,
            interrupted=before.weights is None and before.plan is not None,
            same_module=self._same_module,
        )
        if loaded and not segment.handover.interrupted:
            segment.handover.chosen_by = chooser_of(loaded, self.watch.loaded_path)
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
        self._start = fit_start.start
        self.store.recording.add_file(self.model, to_bytes(self._start.state), START)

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

    def _finish(self, run: RunRecord, module: Any) -> str:
        store, interceptor = self.store, self._interceptor
        drawn = moved(self._random["global"], global_state())
        seconds = time.perf_counter() - self._began
        with store.journal.transaction():
            store.recording.amend_model(
                self.model, recipe={DRAWN: drawn, CLOCK_STOP: clock_stop(module.trainer)}
            )
            record_contents(self.model, interceptor.fit_data, interceptor.erased, seconds)
            weights = save_weights(store, self.model, state_of(module), self._start)
            store.recording.finish_run(run, weights=weights)
            if not self._retraining:
                store.recording.publish(self.model, weights)
        store.journal.collect_garbage()
        if not self._retraining and len(store.lineage.held(self.model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")
        return weights

    def _admit(self, fit_data: FitData) -> Erased:
        erased = self._admission(fit_data)
        if self.recorder and self._ranks.is_first:
            # The loaders were rebuilt, or validation starts late.
            lineage, run = self.store.lineage, self.recorder.run
            train, val = fit_data.members("train", erased), fit_data.members("validate", erased)
            self.store.recording.amend_run(
                run,
                members=None
                if train is None or run.members is None
                else union([lineage.members(run), train]),
                val_members=union(
                    [lineage.members(run, "validate"), NO_NUMBERS if val is None else val]
                ),
            )
        return erased

    def _on_loader(self, use: Use, loader: Any) -> None:
        if self._retraining:
            self._retraining.on_loader(use, loader)
        states = states_of(owned_generators(loader))
        self._random[use].append(states)
        self._unsaved_random |= bool(states)

    def _unsaved_states(self) -> dict[str, Any] | None:
        """Every rank's random state, if any of them has more to record."""
        unsaved, self._unsaved_random = self._ranks.gather(self._unsaved_random), False
        if not any(unsaved):
            return None
        first, *others = self._ranks.gather(self._random)
        return first | {OTHER_RANKS: others}

    def _save_random(self, states: dict[str, Any] | None, role: str) -> None:
        if states:
            self._ranks.record(self.store.recording.add_file, self.model, to_bytes(states), role)

    def _write(self) -> None:
        assert self.recorder is not None
        self.recorder.write()
        is_noted = self._interceptor.fit_data.validation_is_checked or self.model.recipe.get(
            UNCHECKED
        )
        if not is_noted and self._ranks.is_first:
            self.store.recording.amend_model(self.model, recipe={UNCHECKED: True})
        role = segment_role("random", self.recorder.run.id) if self._resumed else RANDOM
        self._save_random(self._unsaved_states(), role)


def place_among_callbacks(trainer: Trainer) -> int:
    """How many of the user's callbacks run before ours, and may draw random numbers first."""
    theirs = {id(callback) for callback in users_callbacks(trainer)}
    last = max(i for i, c in enumerate(callbacks_of(trainer)) if isinstance(c, OwnCallback))
    return sum(id(callback) in theirs for callback in callbacks_of(trainer)[:last])
