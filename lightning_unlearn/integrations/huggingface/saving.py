"""Saving a result for stock transformers, and keeping track of the files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import State, digest_of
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
from lightning_unlearn.requests.sweep import START
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.training.copies import copy_of
from lightning_unlearn.training.guard import sources_of
from lightning_unlearn.training.stored_weights import Start, sight, state_of
from lightning_unlearn.training.tracking import tracking_of

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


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
        _refuse_mixing(home, adapter=is_peft(saved))
        saved.save_pretrained(home)
        if processor := processor or getattr(getattr(member, "task", None), "processor", None):
            processor.save_pretrained(home)
        if opened is not None:
            origins = models_behind(opened, model)
            record_files(opened, origins, weight_files(home, adapter=is_peft(saved)))
            if not is_peft(saved):
                sight_as_loaded(opened, origins, saved)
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


def sight_as_loaded(store: Store, origins: Iterable[Model], saved: Any) -> None:
    """Merging, and loading in another precision, make new tensors that a fit must recognise."""
    state = state_of(saved)
    for origin in origins:
        holder = store.lineage.latest(origin)
        if "start" in holder.recipe and START not in holder.files:
            continue
        start = Start.of(store, holder).state
        for dtype in _PRECISIONS:
            digests, untrained = _digests_in(state, dtype), set(_digests_in(start, dtype).values())
            # What is known already keeps its record, which says whether it is final.
            known = store.sightings.sources(digests)
            unchanged = Start()
            unchanged.digests = {
                name: own for name, own in digests.items() if own in untrained or name in known
            }
            sight(store, origin, state, unchanged, digests, final=False)


def _digests_in(state: State, dtype: torch.dtype) -> dict[str, str]:
    floats = (
        n for n, value in state.items() if torch.is_tensor(value) and value.is_floating_point()
    )
    return {name: digest_of(state[name].to(dtype)) for name in floats}


def _refuse_mixing(folder: Path, *, adapter: bool) -> None:
    """``from_pretrained`` would combine what is there with what is saved."""
    if weight_files(folder, adapter=not adapter):
        raise UnlearnError(
            f"{folder} holds {'a whole model' if adapter else 'an adapter'}, which would be loaded "
            "together with these weights and could bring erased data back. Name another folder."
        )


def _store_of(module: Any) -> Store | None:
    trainer = getattr(module, "_trainer", None)
    tracking = tracking_of(trainer) if trainer else None
    if tracking is None or not (tracking.path(trainer) / LEDGER_NAME).exists():
        return None
    return tracking.open(trainer)
