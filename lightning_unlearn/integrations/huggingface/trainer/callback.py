"""The callback for ``transformers.Trainer``."""

import copy
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import keeping_modes
from lightning_unlearn.integrations.huggingface.exports import (
    models_behind,
    recorded_save,
    sight_as_loaded,
)
from lightning_unlearn.integrations.huggingface.internals import calling_trainer, is_logger
from lightning_unlearn.integrations.huggingface.models import is_peft, library
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.fit import RequestedTraining, TrainerFit
from lightning_unlearn.integrations.huggingface.trainer.replay import TrainerReplay
from lightning_unlearn.integrations.huggingface.trainer.requests import serve
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Store
from lightning_unlearn.store.files import scratch_folder
from lightning_unlearn.store.journal import LEDGER_NAME

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class HFLineageCallback(TrainerCallback):
    """Records what a ``transformers.Trainer`` trains on, and adds ``trainer.unlearn``.

    It leaves erased rows out of every fit, refuses weights that were exposed to them, and keeps
    track of the files that the Trainer saves. Pass it as ``Trainer(callbacks=[...])``.

    Args:
        store: The store's folder. By default, ``<output_dir>/unlearn``.
        name: The model's name in the store.
        ids: The training rows' ids, in any form that ``LineageCallback`` takes, such as a column.
        subjects: The people or other owners that the training rows belong to.
        val_ids: The ids of the rows in ``eval_dataset``.
        val_subjects: Their subjects.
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
        self._tracker = Tracker(store, name, IdColumns(ids, subjects, val_ids, val_subjects))
        self._fit: TrainerFit | None = None
        self._last_save = Path()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release pickled it as "_tracking".
        self._tracker = vars(self).pop("_tracking", None) or self._tracker

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Its dataset alone still has the ids.
        if (trainer := calling_trainer()) is None:
            raise UnlearnError(
                "HFLineageCallback found no Trainer. Pass it as Trainer(callbacks=[...])."
            )
        if "unlearn" in vars(trainer):
            raise UnlearnError("This Trainer has two of HFLineageCallback. Keep one.")
        folder = self._tracker.folder or Path(args.output_dir) / "unlearn"
        tracker = dataclasses.replace(self._tracker, folder=folder)
        attached = _Attached(self, trainer, tracker)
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
        file = self._last_save / "optimizer.pt"
        # With save_only_model, the file would be an earlier fit's.
        if self._fit and not args.save_only_model and file.is_file():
            self._fit.store.artifacts.add(file, self._fit.model)


class _Attached:
    """What stands in for one Trainer's methods."""

    def __init__(self, callback: HFLineageCallback, trainer: Any, tracker: Tracker) -> None:
        self._callback, self._trainer, self._tracker = callback, trainer, tracker
        self._train, self._save_model = trainer.train, trainer.save_model
        self._folder = Path(str(tracker.folder))
        self._optimisers = trainer.optimizer, trainer.lr_scheduler
        learners = (*self._optimisers, trainer.accelerator.scaler)
        self._states = [(own, copy.deepcopy(own.state_dict())) for own in learners if own]
        stateful = library("transformers.trainer_callback").ExportableState
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = [(c, dict(vars(c))) for c in callbacks if isinstance(c, stateful)]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        fit = TrainerFit(Store(self._folder, create=True), self._tracker, self._trainer)
        return self._run(fit, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        fit, model = self._callback._fit, self._trainer.model
        folder = self._callback._last_save = Path(output_dir or self._trainer.args.output_dir)
        if fit:
            fit.note_progress()
            store, origins = fit.store, [fit.model]
        elif (self._folder / LEDGER_NAME).exists():
            store = Store(self._folder)
            origins = models_behind(store, model)
        else:
            self._save_model(output_dir, *args, **kwargs)
            return
        with recorded_save(store, origins, model, folder):
            self._save_model(output_dir, *args, **kwargs)
        if not (fit or is_peft(model)):
            sight_as_loaded(store, origins, model)

    def unlearn(self, ids: Any = (), *, method: Any = None, **options: Any) -> UnlearnResult:
        """Remove samples from ``trainer.model``. See :meth:`lightning_unlearn.UnlearnLoop.run`."""
        result = serve(self._trainer, self._tracker, self._refit, ids, method, **options)
        if result.status in ("done", "nothing_to_do") and not options.get("dry_run"):
            self._forget_training()
        return result

    def replay(self, *options: Any) -> TrainerReplay:
        """For ``verify``, which gives the rest of a ``Replay``'s fields."""
        trainer = self._trainer
        train, validation = loaders_of(trainer)
        return TrainerReplay(
            lightning_trainer(trainer, self._tracker),
            AsLightning(trainer.model),
            Sources(train, validation or None),
            *options,
            original=trainer,
            train=self._train_unrecorded,
        )

    def _train_unrecorded(self, begin: Callable[[], None]) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        kept = [callback for callback in handler.callbacks if not is_logger(callback)]
        callbacks = [_OnBegin(begin) if c is self._callback else c for c in kept]
        self._forget_training()
        try:
            with (
                keeping_modes(trainer.model),
                scratch_folder() as folder,
                patched(trainer.args, output_dir=str(folder), push_to_hub=False),
                patched(trainer, model_init=None, save_model=self._save_model, state=trainer.state),
                patched(handler, callbacks=callbacks),
            ):
                self._train()
        finally:
            self._forget_training()

    def _refit(self, store: Store, redo: RequestedTraining) -> TrainerFit:
        self._forget_training()
        fit = TrainerFit(store, self._tracker, self._trainer, redo)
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
