"""The callback for ``transformers.Trainer``."""

import copy
import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import keeping_modes
from lightning_unlearn.integrations.huggingface.models import is_peft, library
from lightning_unlearn.integrations.huggingface.saving import (
    models_behind,
    record_files,
    sight_as_loaded,
)
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.fit import Redo, TrainerFit, reports
from lightning_unlearn.integrations.huggingface.trainer.replay import TrainerReplay
from lightning_unlearn.integrations.huggingface.trainer.requests import serve
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.methods.serving.pretrained import weight_files
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.training.census import Naming
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.patching import patched
from lightning_unlearn.training.tracking import Tracking

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class HFLineageCallback(TrainerCallback):
    """Records what a ``transformers.Trainer`` trains on, and adds ``trainer.unlearn``.

    It leaves erased rows out of every fit, refuses weights that were exposed to them, and keeps
    track of the files that the Trainer saves. The arguments are those of ``LineageCallback``;
    ``store`` is by default ``<output_dir>/unlearn``.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        name: str = "model",
        ids: Any = None,
        subjects: Any = None,
        val_ids: Any = None,
        val_subjects: Any = None,
    ) -> None:
        self._tracking = Tracking(store, name, Naming(ids, subjects, val_ids, val_subjects))
        self._fit: TrainerFit | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if "unlearn" in vars(trainer):
            raise UnlearnError("This Trainer has two of HFLineageCallback. Keep one.")
        folder = self._tracking.folder or Path(args.output_dir) / "unlearn"
        tracking = dataclasses.replace(self._tracking, folder=folder)
        attached = _Attached(self, trainer, tracking)
        # No hook comes early enough to change the data, and none follows save_model.
        vars(trainer).update(
            train=attached.train,
            save_model=attached.save_model,
            unlearn=attached.unlearn,
            unlearning_replay=attached.replay,
        )

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._fit is None:
            raise UnlearnError(
                "HFLineageCallback was added after the Trainer was built, too late to leave erased "
                "rows out. Pass it as Trainer(callbacks=[...])."
            )
        self._fit.begin()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """An optimiser's moments are sums of the samples' gradients."""
        file = Path(args.output_dir) / f"checkpoint-{state.global_step}" / "optimizer.pt"
        if self._fit and file.is_file():
            record_files(self._fit.store, [self._fit.model], [file])


class _Attached:
    """What stands in for one Trainer's methods."""

    def __init__(self, callback: HFLineageCallback, trainer: Any, tracking: Tracking) -> None:
        self._callback, self._trainer, self._tracking = callback, trainer, tracking
        self._train, self._save_model = trainer.train, trainer.save_model
        self._folder = Path(str(tracking.folder))
        self._optimisers = trainer.optimizer, trainer.lr_scheduler
        learners = (*self._optimisers, trainer.accelerator.scaler)
        self._states = [(own, copy.deepcopy(own.state_dict())) for own in learners if own]
        stateful = library("transformers.trainer_callback").ExportableState
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = [(c, dict(vars(c))) for c in callbacks if isinstance(c, stateful)]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        fit = TrainerFit(Store(self._folder, create=True), self._tracking, self._trainer)
        return self._run(fit, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        fit, model = self._callback._fit, self._trainer.model
        if fit:
            fit.note_progress()
        self._save_model(output_dir, *args, **kwargs)
        if (self._folder / LEDGER_NAME).exists():
            store = fit.store if fit else Store(self._folder)
            folder = Path(output_dir or self._trainer.args.output_dir)
            origins = [fit.model] if fit else models_behind(store, model)
            record_files(store, origins, weight_files(folder, adapter=is_peft(model)))
            if not (fit or is_peft(model)):
                sight_as_loaded(store, origins, model)

    def unlearn(self, ids: Any = (), *, method: Any = None, **options: Any) -> UnlearnResult:
        """Remove samples from ``trainer.model``. See :meth:`lightning_unlearn.UnlearnLoop.run`."""
        result = serve(self._trainer, self._tracking, self._refit, ids, method, **options)
        if result.status in ("done", "nothing_to_do") and not options.get("dry_run"):
            self._forget_training()
        return result

    def replay(self, *options: Any) -> TrainerReplay:
        """For ``verify``, which gives the rest of a ``Replay``'s fields."""
        trainer = self._trainer
        train, validation = loaders_of(trainer)
        return TrainerReplay(
            lightning_trainer(trainer, self._tracking),
            AsLightning(trainer.model),
            Sources(train, validation or None),
            *options,
            original=trainer,
            train=self._train_unrecorded,
        )

    def _train_unrecorded(self, begin: Callable[[], None]) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        kept = [callback for callback in handler.callbacks if not reports(callback)]
        callbacks = [_OnBegin(begin) if c is self._callback else c for c in kept]
        self._forget_training()
        try:
            with (
                keeping_modes(trainer.model),
                tempfile.TemporaryDirectory() as folder,
                patched(trainer.args, output_dir=folder, push_to_hub=False),
                patched(trainer, model_init=None, save_model=self._save_model, state=trainer.state),
                patched(handler, callbacks=callbacks),
            ):
                self._train()
        finally:
            self._forget_training()

    def _refit(self, store: Store, redo: Redo) -> TrainerFit:
        self._forget_training()
        fit = TrainerFit(store, self._tracking, self._trainer, redo)
        self._run(fit)
        return fit

    def _run(self, fit: TrainerFit, *args: Any, **kwargs: Any) -> Any:
        self._callback._fit = fit
        try:
            return fit.run(partial(self._train, *args, **kwargs))
        finally:
            self._callback._fit = None

    def _forget_training(self) -> None:
        """An optimiser that was used would bring the erased samples into the next fit."""
        self._trainer.optimizer, self._trainer.lr_scheduler = self._optimisers
        for learner, state in self._states:
            learner.load_state_dict(copy.deepcopy(state))
        for callback, attributes in self._callbacks:
            vars(callback).update(attributes)


class _OnBegin(TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._call()


def _calling_trainer() -> Any:
    """A hook is given everything but the Trainer, whose dataset alone still has the ids."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(owner := frame.f_locals.get("self"), library("transformers").Trainer):
            return owner
    raise UnlearnError("HFLineageCallback found no Trainer. Pass it as Trainer(callbacks=[...]).")
