"""Watching the checkpoints that a Trainer saves and loads."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.saved_files import SavedFiles, files_in
from lightning_unlearn._lightning.split_fits import record_interrupted
from lightning_unlearn._lightning.uploads import record_loggers, upload_watches
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._weights.split.internals import is_sharded_tensor
from lightning_unlearn._weights.split.tensors import split_names
from lightning_unlearn._weights.stored import Start, copied, put_weights, sight, state_of
from lightning_unlearn._weights.taint import (
    STAMP,
    STATE_KEYS,
    models_in,
    refuse_tainted,
    stamped_model,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.urls import is_url, without_credentials


@dataclass
class Training:
    """The run whose checkpoints are being saved. ``before_save`` brings its record up to date."""

    model: Model
    start: Start
    before_save: Callable[[], None]
    only_run: RunRecord | None = None


class CheckpointWatch:
    """Stays on the strategy after a fit, since ``trainer.save_checkpoint`` calls no hook."""

    def __init__(self, store: Store, trainer: Trainer) -> None:
        self.store = store
        self._strategy: Any = trainer.strategy
        self._is_split = splits_weights(trainer)
        self._loggers = list(trainer.loggers)
        self.after_late_load: Callable[[], None] = do_nothing
        """A splitting strategy loads a checkpoint only after ``on_fit_start``."""
        self._training: Training | None = None
        self.loaded = self.is_fitting = False
        self.loaded_model: int | None = None
        self.loaded_path = ""
        self.checkpoint: dict[str, Any] | None = None
        """The loaded one, until the fit has recorded it."""
        self.saved: dict[str, str | None] = {}
        """The paths that were saved, with the weights' hash if that was during training."""
        self.check_loaded: Callable[[str, dict[str, Any]], None] = do_nothing
        """Gets the path and the contents of a clean checkpoint, which it may still refuse."""
        self._files = SavedFiles(store, trainer.strategy)

    @classmethod
    def on(cls, trainer: Trainer, store: Store, *, sharded: bool = False) -> "CheckpointWatch":
        """``sharded`` where the model is an ensemble, which is read from the store."""
        watch = cls(store, trainer)
        internals.choose_checkpoint_with(trainer, partial(_if_named, trainer) if sharded else None)
        internals.route_checkpoints(trainer, watch.save, watch.load, watch.remove)
        for uploads in upload_watches(trainer.loggers):
            vars(uploads).update(store=store, wait_for=watch._files.wait_for)
        return watch

    @property
    def training(self) -> Training | None:
        return self._training

    @training.setter
    def training(self, training: Training | None) -> None:
        self._training = training
        if training:
            record_loggers(self.store, training.model, self._loggers)

    def load(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Refuses before the module is touched, which ``on_load_checkpoint`` could not."""
        if not self._is_split:
            return self._load(path, *args, **kwargs)
        # Such a strategy reads straight into the module, so a refusal has to undo that.
        module = self._strategy.lightning_module
        before = copied(state_of(module))
        try:
            checkpoint = self._load(path, *args, **kwargs)
        except UnlearnError:
            put_weights(module, before)
            for optimizer in self._strategy.optimizers:
                optimizer.state.clear()
            raise
        del before
        self.after_late_load()
        return checkpoint

    def _load(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        store, strategy = self.store, self._strategy
        store.journal.refresh()
        shown = without_credentials(str(path))
        try:
            checkpoint: dict[str, Any] = type(strategy).load_checkpoint(
                strategy, path, *args, **kwargs
            )
        except (FileNotFoundError, ValueError) as error:
            # A purge leaves the folder of a sharded checkpoint empty.
            is_empty = self._is_split and not (os.path.isfile(path) or files_in(str(path)))
            is_gone = is_empty or isinstance(error, FileNotFoundError)
            if not (is_gone and any(a.purged for a in store.records.artifacts.values())):
                raise
            raise UnlearnError(
                f"The checkpoint {shown} is gone; it may have been purged for holding erased "
                "samples. Use the unlearned weights: load(store, model)."
            ) from error
        if str(path) in self.saved and self.saved[str(path)] is None and self.is_fitting:
            # A finder of the learning rate or the batch size puts back what it had just saved.
            return checkpoint
        loaded = {"state_dict": state_of(strategy.lightning_module)} if self._is_split else {}
        models = models_in(store, checkpoint | loaded)
        refuse_tainted(store, models, f"The checkpoint {shown}")
        self.check_loaded(shown, checkpoint)
        self.loaded, self.checkpoint = True, checkpoint if self.is_fitting else None
        self.loaded_path = str(path)
        self.loaded_model = stamped_model(store, checkpoint) or max(models, default=None)
        return checkpoint

    def save(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        store, strategy, training = self.store, self._strategy, self.training
        states = {key: checkpoint[key] for key in STATE_KEYS if key in checkpoint}
        if in_parts := _is_in_parts(states.get("state_dict", {})):
            states = {"state_dict": state_of(strategy.lightning_module)}
        if training:
            models, run = [training.model], training.only_run
            # The record comes first: a crash must not leave a checkpoint that it cannot explain.
            training.before_save()
            for key, state in states.items() if strategy.is_global_zero or in_parts else ():
                weights = sight(store, training.model, state, training.start, final=False)
                if key == "state_dict":
                    self.saved[str(filepath)] = weights
        else:
            self.saved[str(filepath)] = None
            record_interrupted(strategy.lightning_module)
            store.journal.refresh()
            numbers = sorted(models_in(store, checkpoint | states))
            models, run = [store.lineage.model(number) for number in numbers], None
        if models:
            checkpoint[STAMP] = {"store": store.records.identity["id"], "model": models[-1].id}
        path, is_writer = str(filepath), strategy.is_global_zero and bool(models)
        before = files_in(path) if is_writer else {}
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, *args, **kwargs)
        if self._is_split and is_url(path) and os.path.exists(Path(path)):
            # These strategies take a URL for a local path.
            path = str(Path(path))
        if is_writer:
            self._files.add(path, [(model.id, run.id if run else None) for model in models], before)
        if not training:
            # No hook would follow, so a write in the background is waited for.
            self.record_files()

    def remove(self, filepath: Any) -> None:
        # A request cannot look at a URL, or at this disk if it is served on another machine.
        is_unseen = (is_url(filepath) or self.store.journal.url) and self._strategy.is_global_zero
        if is_unseen:
            self.record_files()
        type(self._strategy).remove_checkpoint(self._strategy, filepath)
        if is_unseen:
            self._files.forget_if_gone(str(filepath))

    def record_files(self) -> None:
        """Call it after a fit, to wait for the files that are written in the background."""
        self._files.record_written()


def _is_in_parts(state: dict[str, Any]) -> bool:
    return bool(split_names(state)) or any(map(is_sharded_tensor, state.values()))


def _if_named(trainer: Trainer, stage: Any, path: Any, **details: Any) -> Any:
    """Without ``ckpt_path``, the store has what is current, and no file is looked for."""
    if stage == "fit":
        # A fit resumes from the store, with or without a file.
        return None if path in ("last", "best", "hpc") else path
    return path and internals.usual_checkpoint(trainer, stage, path, **details)
