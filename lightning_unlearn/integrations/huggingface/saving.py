"""Saving a result for stock transformers, and keeping track of the files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import digests_of
from lightning_unlearn.integrations.huggingface.models import (
    ensemble_in,
    is_peft,
    members_of,
    model_in,
)
from lightning_unlearn.methods.serving.pretrained import (
    has_empty_adapter,
    refuse_quantised,
    weight_files,
)
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.training.copies import copy_of
from lightning_unlearn.training.guard import sources_of
from lightning_unlearn.training.stored_weights import Start, sight, state_of
from lightning_unlearn.training.tracking import tracking_of


def save_pretrained(
    module: Any,
    folder: str | os.PathLike[str],
    *,
    merge: bool = True,
    processor: Any = None,
    store: str | os.PathLike[str] | Store | None = None,
) -> list[Path]:
    """Save the Hugging Face model in ``module``, and return the folders that were written.

    An ensemble becomes one folder a member, ``shard-0`` and so on, with its adapter if it has one.

    Args:
        merge: Merge a single model's adapter into a copy of its base, so that ``from_pretrained``
            needs no PEFT. False saves the adapter alone.
        processor: Saved beside it. By default, that of the module's task.
        store: Where the files are recorded, so that a later request lists them. By default, that
            of the module's Trainer.
    """
    folder, ensemble = Path(folder), ensemble_in(module)
    if folder.is_file():
        raise UnlearnError(f"{folder} is a file. Pass a folder to save the model in.")
    opened = _store_of(module) if store is None else Store(store)
    folders = [folder] if ensemble is None else [folder / f"shard-{n}" for n in ensemble.shards]
    for member, home in zip(members_of(module), folders, strict=True):
        model = saved = model_in(member)
        # A request that merged the adapter has left it empty, and changed the base.
        emptied = has_empty_adapter(model)
        if emptied and not merge:
            raise UnlearnError(
                "The adapter is empty: it is untrained, or a request merged it into the base. "
                "Saved alone, it would give the old base's answers. Leave merge=False out."
            )
        if merge and is_peft(model) and (ensemble is None or emptied):
            saved = _merged(model)
        saved.save_pretrained(home)
        if processor := processor or getattr(getattr(member, "task", None), "processor", None):
            processor.save_pretrained(home)
        if opened is not None:
            origins = models_behind(opened, model)
            record_files(opened, origins, weight_files(home, adapter=is_peft(saved)))
            if saved is not model:
                _sight_merged(opened, origins, model, saved)
    return folders


def models_behind(store: Store, model: Any) -> list[Model]:
    """The recorded models whose training shaped these weights."""
    store.journal.refresh()
    numbers = {source.model for source in sources_of(store, state_of(model)).values()}
    return [store.lineage.model(number) for number in sorted(numbers)]


def record_files(store: Store, models: Iterable[Model], paths: Iterable[Path]) -> None:
    paths = list(paths)
    for model in models:
        for path in paths:
            store.artifacts.add(path, model)


def _merged(model: Any) -> Any:
    refuse_quantised(model, "Pass merge=False to save the adapter alone")
    if model.active_peft_config.is_prompt_learning:
        raise UnlearnError("A learned prompt cannot be merged into weights. Pass merge=False.")
    return copy_of(model).merge_and_unload()


def _sight_merged(store: Store, origins: list[Model], model: Any, merged: Any) -> None:
    """Merging makes new tensors, which must be recognised if a later fit starts from them."""
    state, known = state_of(merged), set(digests_of(state_of(model)).values())
    digests = digests_of(state)
    unchanged = Start()
    unchanged.digests = {name: digest for name, digest in digests.items() if digest in known}
    for origin in origins:
        sight(store, origin, state, unchanged, digests, final=False)


def _store_of(module: Any) -> Store | None:
    trainer = getattr(module, "_trainer", None)
    tracking = tracking_of(trainer) if trainer else None
    if tracking is None or not (tracking.path(trainer) / LEDGER_NAME).exists():
        return None
    return tracking.open(trainer)
