"""Recording one plain fit, whether the user's own or a request's retraining."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.bound_module import bound_ensemble
from lightning_unlearn._learners.fit_start import OUTSIDE, UNCHECKED, FitStart, describe_set_up
from lightning_unlearn._learners.isolation.rows import record_contents
from lightning_unlearn._learners.plain.fit_random import FitRandom
from lightning_unlearn._learners.plain.requested_fit import RequestedFit
from lightning_unlearn._learners.plain.segments import STRUCK
from lightning_unlearn._learners.plain.version import KIND as KIND
from lightning_unlearn._learners.plain.version import FitVersion
from lightning_unlearn._learners.random_state import BUILT, FIT_START
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import Training
from lightning_unlearn._lightning.clock import CLOCK_STOP, clock_stop
from lightning_unlearn._lightning.internals import before_optimizers, resume_from
from lightning_unlearn._lightning.loader_interceptor import LoaderInterceptor
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.pre_fit_state import (
    remember_module,
    snapshot_module,
)
from lightning_unlearn._lightning.run_recorder import RecordingCallback, RunRecorder
from lightning_unlearn._lightning.split_fits import record_later
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import keyed
from lightning_unlearn._weights.stored import (
    Start,
    prepared_weights,
    sight,
    state_of,
)
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, union
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.roles import RANDOM, START, segment_role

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
        self._random, self._ranks = FitRandom(store), ranks_of(store)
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
        self._version = FitVersion(
            trainer, pl_module, tracker, self._fit_start, self._interceptor, retraining
        )
        self._exits.callback(self._fit_start.end_watch)
        self._module_before = {} if splits_weights(trainer) else snapshot_module(trainer, pl_module)
        self._exits.enter_context(before_optimizers(trainer, partial(self._on_built, trainer)))
        self._exits.enter_context(self._interceptor.attached(trainer))
        self._reads = self._exits.enter_context(self._interceptor.watching_reads(trainer))
        self._began = time.perf_counter()

    def _on_built(self, trainer: Trainer) -> None:
        self._random.note_globals(BUILT)
        if splits_weights(trainer):
            # A retraining takes the module as it is now, and does not build or split it again.
            self._module_before = snapshot_module(trainer, trainer.lightning_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_link = self._retraining is not None and self._retraining.draft is not None
        self._fit_start.take_start(pl_module, is_guarded=not is_link)
        self._random.note_globals(FIT_START)
        self._outside = OutsideState(trainer, pl_module, ())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interceptor = self._interceptor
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
        run, self._resumed = self._version.begin(trainer, recipe, self._random)
        self.model = self._version.model
        if not self._resumed:
            self._start = self._fit_start.start
        elif START in self.model.files:
            self._start = Start.of(self.store, self.model)
        self._fit_start.start.forget_values()
        self._start.forget_values()
        self.recorder = RunRecorder(self.store, run, interceptor.log, self._reads)
        self._fit_start.watch.training = Training(self.model, self._start, self._write)
        super().on_train_start(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Later than ``on_fit_end``, where a module may still load its best weights.
        if recorder := self.recorder:
            self._write()
            save = prepared_weights(self.model, state_of(pl_module), self._start)
            self.weights = self._ranks.lead(partial(self._finish, recorder.run, trainer, save))
        self._close(pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """The weights in memory may be used again, so their record is completed."""
        try:
            if (recorder := self.recorder) and not recorder.run.finished:
                record = partial(_sight_module, self.store, self.model, self._start)
                if splits_weights(trainer):
                    record_later(pl_module, record)
                else:
                    record(pl_module)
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

    def _finish(self, run: RunRecord, trainer: Trainer, save: Callable[[Store], str]) -> str:
        store, interceptor = self.store, self._interceptor
        drawn = self._random.drawn_from()
        seconds = time.perf_counter() - self._began
        with store.journal.transaction():
            store.recording.amend_model(
                self.model, recipe={DRAWN: drawn, CLOCK_STOP: clock_stop(trainer)}
            )
            record_contents(self.model, interceptor.fit_data, interceptor.erased, seconds)
            weights = save(store)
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
        self._random.note_loader(use, loader)

    def _write(self) -> None:
        assert self.recorder is not None
        self.recorder.write()
        is_noted = self._interceptor.fit_data.validation_is_checked or self.model.recipe.get(
            UNCHECKED
        )
        if not is_noted and self._ranks.is_first:
            self.store.recording.amend_model(self.model, recipe={UNCHECKED: True})
        role = segment_role("random", self.recorder.run.id) if self._resumed else RANDOM
        self._random.save(self._random.unsaved(), self.model, role)


def _sight_module(store: Store, model: Model, start: Start, module: Any) -> None:
    sight(store, model, state_of(module), start, final=False)
