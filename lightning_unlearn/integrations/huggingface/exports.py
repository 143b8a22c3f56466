"""Saving a result for stock transformers, and keeping track of the files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn._learners.tracker import tracker_of
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn._weights.hashes import State, digest_of
from lightning_unlearn._weights.stored import Start, sight, state_of
from lightning_unlearn._weights.taint import sources_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    ensemble_in,
    is_peft,
    members_of,
    model_in,
)
from lightning_unlearn.methods._approximate.pretrained import (
    has_empty_adapter,
    refuse_quantised,
    weight_files,
)
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.files import explain_write_errors, file_digest
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.roles import START

if TYPE_CHECKING:
    from peft import PeftModel

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


def save_pretrained(
    module: nn.Module,
    folder: str | os.PathLike[str],
    *,
    merge: bool = True,
    processor: Processor | None = None,
    store: str | os.PathLike[str] | Store | None = None,
) -> list[Path]:
    """Save the Hugging Face model in ``module``, so that ``from_pretrained`` can load it.

    An ensemble becomes one folder a member, ``shard-0`` and so on, with its adapter if it has one.

    Args:
        module: A Hugging Face model, a module around one, or an ensemble of those.
        folder: Where to save it.
        merge: Merge a single model's adapter into a copy of its base, so that ``from_pretrained``
            needs no PEFT. False saves the adapter alone.
        processor: Saved beside it. By default, that of the module's task.
        store: Where the files are recorded, so that a later request lists them. By default, that
            of the module's Trainer.

    Returns:
        The folders that were written.

    Raises:
        UnlearnError: If the adapter cannot be merged or saved alone, the folder holds weights that
            would be loaded together with these, or the files cannot be written.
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
        origins = models_behind(opened, model) if opened else []
        with explain_write_errors(home), recorded_save(opened, origins, saved, home):
            saved.save_pretrained(home)
            if processor := processor or getattr(getattr(member, "task", None), "processor", None):
                processor.save_pretrained(home)
        if opened and not is_peft(saved):
            sight_as_loaded(opened, origins, saved)
    return folders


def models_behind(store: Store, model: nn.Module) -> list[Model]:
    """The recorded models whose training shaped these weights."""
    store.journal.refresh()
    numbers = {source.model for source in sources_of(store, state_of(model)).values()}
    return [store.lineage.model(number) for number in sorted(numbers)]


@contextmanager
def recorded_save(
    store: Store | None, origins: list[Model], model: nn.Module, folder: Path
) -> Iterator[None]:
    """Record the weights that the block writes to ``folder``, and no file that it leaves alone."""
    if store is None:
        yield
        return
    before = _versions(model, folder)
    try:
        yield
    finally:
        # A save that failed may have written some of the weights.
        for path, version in _versions(model, folder).items():
            if version != before.get(path):
                for origin in origins:
                    store.artifacts.add(path, origin)


def _versions(model: nn.Module, folder: Path) -> dict[Path, tuple[int, str]]:
    """The time tells a save of the same bytes, and the digest one within a tick of the clock."""
    files = weight_files(folder, adapter=False) + weight_files(folder, adapter=True)
    # PEFT gives an adapter with a name of its own a folder of its own.
    for name in model_in(model).active_adapters if is_peft(model) else ():
        files += weight_files(folder / name, adapter=True)
    return {path: (path.stat().st_mtime_ns, file_digest(path)) for path in files}


def _merged(model: PeftModel) -> nn.Module:
    refuse_quantised(model, "Pass merge=False to save the adapter alone")
    if model.active_peft_config.is_prompt_learning:
        raise UnlearnError("A learned prompt cannot be merged into weights. Pass merge=False.")
    return copy_of(model).merge_and_unload()


def sight_as_loaded(store: Store, origins: Iterable[Model], saved: nn.Module) -> None:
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


def _store_of(module: nn.Module) -> Store | None:
    try:
        trainer = cast(LightningModule, module).trainer
    except (AttributeError, RuntimeError):
        # It is no LightningModule, or no Trainer has had it.
        return None
    tracker = tracker_of(trainer)
    if tracker is None or not (tracker.path(trainer) / LEDGER_NAME).exists():
        return None
    return tracker.open(trainer)
