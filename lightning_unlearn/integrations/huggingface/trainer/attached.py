"""What stands in for one Trainer's methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Learner
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.pre_fit_state import remember_module
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import keeping_modes
from lightning_unlearn.integrations.huggingface.internals import is_logger
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.sisa.adapters import KIND as SHARDED_KIND
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.fit import (
    Recording,
    RequestedTraining,
    TrainerFit,
)
from lightning_unlearn.integrations.huggingface.trainer.handle import TrainerHandle
from lightning_unlearn.integrations.huggingface.trainer.pristine import (
    Pristine,
    shared_objects,
    stateful_objects,
)
from lightning_unlearn.integrations.huggingface.trainer.processes import open_store
from lightning_unlearn.integrations.huggingface.trainer.redo import TrainerRedo
from lightning_unlearn.integrations.huggingface.trainer.replay import TrainerReplay
from lightning_unlearn.integrations.huggingface.trainer.requests import serve
from lightning_unlearn.integrations.huggingface.trainer.saves import Saves
from lightning_unlearn.integrations.huggingface.trainer.source_rows import (
    KIND,
    SourceRows,
    has_prepared_ids,
)
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.methods import Method
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.journal import LEDGER_NAME

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback

    from lightning_unlearn.integrations.huggingface.trainer.callback import HFLineageCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class Attached:
    """The callback's part in one Trainer.

    Attributes:
        fit: What is recording, while the Trainer trains.
    """

    default_method = "retrain"
    replay_class = TrainerReplay

    def __init__(self, callback: HFLineageCallback, trainer: Trainer, tracker: Tracker) -> None:
        self.callback, self.trainer, self.tracker = callback, trainer, tracker
        self.folder = Path(str(tracker.folder))
        self.pristine, self.saves = Pristine(trainer), Saves(self)
        self.fit: Recording | None = None
        self._train, self._has_retrained = trainer.train, False

    def methods(self) -> dict[str, Callable[..., Any]]:
        """No hook comes early enough to change the data, and none follows a save."""
        return {
            "train": self.train,
            "unlearn": self.unlearn,
            "unlearning_replay": self.replay,
            "unlearning_handle": partial(TrainerHandle, self),
            **self.saves.methods(),
        }

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(TrainerFit(open_store(self.trainer, self.folder), self), *args, **kwargs)

    def unlearn(
        self, ids: Any = (), *, method: str | Method | None = None, **options: Any
    ) -> UnlearnResult:
        """Remove samples from ``trainer.model``. See :meth:`lightning_unlearn.UnlearnLoop.run`."""
        self._has_retrained = False
        result = serve(self, ids, method, **options)
        if result.status in ("done", "nothing_to_do") and not options.get("dry_run"):
            # What is left of a retraining never saw the rows, and the user may want it.
            (self.pristine.restore_optimiser if self._has_retrained else self.pristine.restore)()
        self.saves.after_request(result)
        return result

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        if job.record.kind == SHARDED_KIND:
            raise UnlearnError(
                f"{job.record.label!r} was trained in shards. Build the Trainer with its "
                "HFSISACallback, in place of HFLineageCallback."
            )
        if job.record.kind != KIND:
            return Learner().redo(job, afresh=afresh, everything=everything)
        return TrainerRedo(job, self, afresh=afresh, everything=everything)

    def replay(self, *options: Any) -> TrainerReplay:
        """For ``verify``, which gives the rest of a ``Replay``'s fields."""
        train, validation = loaders_of(self.rows_as_for(self.recorded_model()))
        return self.replay_class(
            lightning_trainer(self.trainer, self.tracker),
            AsLightning(model_of(self.trainer)),
            Sources(train, validation or None),
            *options,
            attached=self,
        )

    def existing_store(self) -> Store | None:
        return Store(self.folder) if (self.folder / LEDGER_NAME).exists() else None

    def recorded_model(self) -> Model | None:
        store = self.existing_store()
        return store.lineage.find(self.tracker.name) if store else None

    def rows_as_for(self, model: Model | None) -> SourceRows:
        return SourceRows(self.trainer, as_prepared=has_prepared_ids(model))

    def rows_for_fit(self, store: Store) -> SourceRows:
        """Positions have to mean what they meant for the store's other models."""
        is_positional = self.tracker.id_columns.ids is None
        return self.rows_as_for(
            next(reversed(store.lineage.live()), None) if is_positional else None
        )

    def stand_in(self) -> AsLightning:
        """The model for a request, which knows whether this Trainer has used it."""
        module = AsLightning(model_of(self.trainer))
        if self.tracker.has_fitted or self.tracker.module is not None:
            self.tracker.module = module
            remember_module(module, {}, resumed=False)
        return module

    def outside_state(self) -> OutsideState:
        trainer = self.trainer
        own = stateful_objects(trainer)
        skipped = [other for other in shared_objects(trainer) if all(other is not o for o in own)]
        code = [*own, type(trainer), type(model_of(trainer))]
        no_callbacks: Any = SimpleNamespace(callbacks=[])
        return OutsideState(no_callbacks, AsLightning(model_of(trainer)), (), code, skipped)

    def train_for_request(self, store: Store, requested: RequestedTraining) -> TrainerFit:
        self._run(fit := TrainerFit(store, self, requested))
        self._has_retrained = True
        return fit

    def train_unrecorded(self, begin: Callable[[], None]) -> None:
        """Train without our callback and the loggers. ``begin`` is called as training begins."""
        trainer, handler = self.trainer, self.trainer.callback_handler
        kept = [callback for callback in handler.callbacks if not is_logger(callback)]
        callbacks = [_OnBegin(begin) if c is self.callback else c for c in kept]
        try:
            with (
                keeping_modes(model_of(trainer)),
                patched(trainer, state=trainer.state, **self.saves.unrecorded),
                patched(handler, callbacks=callbacks),
            ):
                self._train()
        finally:
            self.pristine.restore()

    @contextmanager
    def recording(self, fit: Recording) -> Iterator[None]:
        with patched(self, fit=fit), patched(self.callback, _training=self):
            yield

    def _run(self, fit: TrainerFit, *args: Any, **kwargs: Any) -> Any:
        self.pristine.take()
        self.saves.before_training(fit.store)
        pushes = self.trainer.args.push_to_hub
        try:
            with (
                self.saves.keeping_store_private() if pushes else nullcontext(),
                self.recording(fit),
            ):
                return fit.run(partial(self._train, *args, **kwargs))
        finally:
            self.tracker.has_fitted |= fit.has_begun


class _OnBegin(TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._call()
