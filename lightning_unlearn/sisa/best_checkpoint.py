"""The file that a ``ModelCheckpoint`` names as its best: the whole ensemble, and not a shard."""

import os
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_unlearn._learners.bound_module import bind, bound_ensemble
from lightning_unlearn._lightning.children import without_setup
from lightning_unlearn._lightning.internals import (
    checkpoint_folder,
    save_for_callback,
    spares_old_files,
)
from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._lightning.pre_fit_state import callback_snapshot
from lightning_unlearn._lightning.request_loggers import usual_loggers
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.sisa.shards import Shards

_NAME = "ensemble"


def ensemble_scores(shards: Shards, ensemble: Any) -> dict[str, Tensor]:
    """What validating the ensemble logs, if a callback monitors anything.

    It runs on a copy, since a step would leave traces on the template.
    """
    parent, fit_data = shards.children.parent, shards.fit_data
    if not (fit_data.val and any(callback.monitor for callback in _savers(parent))):
        return {}
    loaders = apply_to_collection(
        getattr(fit_data.val_collection, "iterables", fit_data.val_collection),
        DataLoader,
        lambda loader: fit_data.without_erased(loader, "validate", shards.erased),
    )
    with ExitStack() as stack:
        for context in (isolated(), quiet(), ranks_of(shards.store).alone()):
            stack.enter_context(context)
        bind(module := shards.modules.spare(), ensemble)
        stack.enter_context(without_setup(module))
        child = shards.aside().build([], leave_out=(object,))
        if datamodule := shards.sources.datamodule:
            # It is given for its batch hooks.
            stack.enter_context(patched(datamodule, trainer=child, val_dataloader=lambda: loaders))
            stack.enter_context(without_setup(datamodule))
        try:
            given = None if datamodule else loaders
            child.validate(module, given, datamodule=datamodule, verbose=False)
        except Exception as error:
            warn(f"The ensemble has no best_model_score, since validating it failed: {error}")
            return {}
    return dict(child.callback_metrics)


def save_as_best(trainer: Trainer, module: Any, label: str, scores: dict[str, Tensor]) -> str:
    """Call it on every rank, once the module answers with the published ensemble.

    ``label`` names a subfolder, so that a request writes over no file of the user's. Returns
    the first callback's file, if there is one.
    """
    if bound_ensemble(module) is None:
        return ""
    trainer.callback_metrics.update(scores)
    metrics = scores | {"epoch": torch.tensor(max((trainer.max_epochs or 0) - 1, 0))}
    for callback in _savers(trainer):
        given = callback_snapshot(trainer, callback).values["dirpath"]
        with usual_loggers(trainer):
            folder = checkpoint_folder(trainer, callback, given)
        folder = trainer.strategy.broadcast(os.path.join(folder, label) if label else folder)
        callback.dirpath, score = folder, scores.get(callback.monitor)
        # Lightning would write 0 for a metric that the ensemble has no value of.
        has_values = score is not None or "{" not in (callback.filename or "")
        names = ((has_values and callback.filename) or _NAME, callback.CHECKPOINT_NAME_LAST)
        spares = bool(label) or spares_old_files(callback)
        best, last = (
            _path_for(trainer, callback, name, metrics, spares) if is_wanted else ""
            for name, is_wanted in zip(
                names, (callback.save_top_k, callback.save_last), strict=True
            )
        )
        # Before saving, since a checkpoint holds the callback's state.
        _point_at(callback, best, last, score)
        try:
            for path in filter(None, (best, last)):
                save_for_callback(trainer, callback, path)
        except UnlearnError as error:
            _point_at(callback, "", "", None)
            warn(f"The ensemble is in the store, but no checkpoint of it was saved. {error}")
    return next((callback.best_model_path for callback in _savers(trainer)), "")


def _point_at(callback: Any, best: str, last: str, score: Tensor | None) -> None:
    callback.best_model_path, callback.last_model_path = best, last
    callback.best_model_score = callback.current_score = score
    callback.best_k_models = {best: score} if best and score is not None else {}
    callback.kth_best_model_path = best if callback.best_k_models else ""


def _path_for(
    trainer: Trainer, callback: Any, name: str, metrics: dict[str, Tensor], spares: bool
) -> str:
    path, version = callback.format_checkpoint_name(dict(metrics), name), callback.STARTING_VERSION
    while spares and callback.file_exists(path, trainer):
        path, version = (
            callback.format_checkpoint_name(dict(metrics), name, ver=version),
            version + 1,
        )
    return str(path)


def _savers(trainer: Trainer) -> list[Any]:
    kinds = classes("callbacks.ModelCheckpoint")
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, kinds)]
