"""Saving a result for stock transformers, and keeping track of the files."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn._learners.tracker import tracker_of
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.huggingface.internals import without_tying_views
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    ensemble_in,
    is_peft,
    members_of,
    model_in,
)
from lightning_unlearn.integrations.huggingface.saved_files import (
    Origins,
    origins_of,
    recorded_save,
    sight_as_loaded,
)
from lightning_unlearn.methods._approximate.pretrained import (
    has_empty_adapter,
    refuse_quantised,
    weight_files,
)
from lightning_unlearn.store import Store
from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.journal import LEDGER_NAME

if TYPE_CHECKING:
    from peft import PeftModel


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
        origins = origins_of(opened, model) if opened else Origins([])
        with explain_write_errors(home), recorded_save(opened, origins, saved, home):
            saved.save_pretrained(home)
            if processor := processor or getattr(getattr(member, "task", None), "processor", None):
                processor.save_pretrained(home)
        if opened and not is_peft(saved):
            sight_as_loaded(opened, origins, saved)
    return folders


def _merged(model: PeftModel) -> nn.Module:
    otherwise = "Pass merge=False to save the adapter alone"
    refuse_quantised(model, otherwise)
    if model.active_peft_config.is_prompt_learning:
        raise UnlearnError("A learned prompt cannot be merged into weights. Pass merge=False.")
    with without_tying_views(model):
        copy = copy_of(model)
    if tied := _untie_adapted(copy):
        config = copy.get_base_model().config
        if config.is_encoder_decoder:
            # Their embeddings are tied whatever the config says, or it changes their logits.
            raise UnlearnError(
                f"The adapter is on {some(tied)}, whose weights are tied to other layers', so "
                f"merging it would change those too. {otherwise}."
            )
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return copy.merge_and_unload()


def _untie_adapted(model: nn.Module) -> list[str]:
    """Give adapted layers weights of their own: merging into a head would move the embeddings.

    Returns:
        The layers that shared theirs.
    """
    weights = dict(model.named_parameters(remove_duplicate=False))
    uses, tied = Counter(weight.data_ptr() for weight in weights.values()), []
    for name, weight in weights.items():
        path, _, leaf = name.rpartition(".")
        layer, _, inner = path.rpartition(".")
        if uses[weight.data_ptr()] > 1 and inner in ("base_layer", "original_module"):
            own = nn.Parameter(weight.detach().clone(), weight.requires_grad)
            setattr(model.get_submodule(path), leaf, own)
            tied.append(layer)
    return tied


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
