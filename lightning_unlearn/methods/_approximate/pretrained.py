"""What a request owes a model that came from ``from_pretrained``, or that has a PEFT adapter."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._weights.stored import read_file
from lightning_unlearn.errors import UnlearnError, require, some
from lightning_unlearn.functional.gradients import evaluating
from lightning_unlearn.methods._approximate.adapters import names_in_adapters
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.requests import Service
from lightning_unlearn.store import Leftover
from lightning_unlearn.store.roles import WEIGHTS

_RESULT_OF_ADAPTER = ("lora_B", "lora_embedding_B")
_WEIGHTS_ENDING = r"(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin)"
"""Shards are numbered, and a variant such as ``.fp16`` stands before or after the number."""
_ROUNDING = 0.1
"""The share of the forget loss's rise that merging may lose."""


def note_pretrained_base(job: Job) -> None:
    if job.model is None or "start" not in job.model.recipe:
        return
    module = job.given_module
    # A folder's whole path may name a person.
    names = [Path(name).name if Path(name).exists() else name for name in _sources(module)]
    if names or _adapter_kinds(module):
        job.findings.note(
            f"The base model's own training data{f' (that of {some(names)})' * bool(names)} is "
            "outside the guarantee, which covers only training that this store recorded."
        )


def base_may_hold(job: Job) -> bool:
    """Whether the data may have reached the model before any training that was recorded."""
    lineage = job.store.lineage
    if job.model is None or lineage.gap(job.model):
        return True
    unnamed = job.forget is not None and not len(job.own.samples)
    return unnamed or bool(len(lineage.inherited(job.model, job.own)))


def source_files(job: Job, service: Service) -> list[Leftover]:
    """The weights that the model was loaded from. Others may use them, so no purge deletes them."""
    if service.guarantee == "exact" or not base_may_hold(job):
        return []
    folders = filter(None, map(_folder_of, _sources(job.given_module)))
    files = [path for folder in folders for path in weight_files(folder, adapter=False)]
    if job.model and job.model.request and service.weights_after == service.weights_before:
        # On a repeat, a newer file is the saved result.
        served = datetime.fromisoformat(job.model.began).timestamp()
        files = [path for path in files if path.stat().st_mtime < served]
    recorded = {left.path for left in job.store.artifacts.leftovers(job.own, [service.name])}
    return [Leftover(path, None) for path in files if path not in recorded]


def check_adapters(job: Job, *, adds_lora: bool) -> None:
    kinds = _kinds_to_merge(job)
    if kinds or adds_lora:
        refuse_quantised(job.module, "Use an exact method")
    if kinds - {"LORA"}:
        raise UnlearnError(
            f"The model has an adapter of kind {some(sorted(kinds - {'LORA'}))}, and its base may "
            "hold the data, so switching the adapter off would undo the erasure. Merge or unload "
            "it first, and pass lora_rank= to the method."
        )


def require_clean_base(job: Job) -> None:
    """Raise if the store shows that training got past the adapter."""
    if job.model is None or not _adapter_kinds(job.module):
        return
    reached = _changed_since_start(job)
    if len(job.store.lineage.inherited(job.model, job.own)):
        reached |= job.model.recipe.get("inherited", {}).keys()
    if outside := sorted(reached - names_in_adapters(job.module)):
        raise UnlearnError(
            "goal='match_base' needs a base that never saw the samples, and training or a merge "
            f"has reached {some(outside)} in {job.model.label!r}. Use goal='match_unseen', or an "
            "exact method."
        )


def merge_adapters(job: Job, context: Context) -> None:
    """Move the model's own LoRA adapter into a base that may hold the data, and empty it.

    An adapter that alone was trained on the data stays: switching it off shows a clean base.
    """
    outcome = context.outcome
    if not (outcome.met and _kinds_to_merge(job)):
        return
    peft = require("peft", extra="hf", purpose="Merging an adapter")
    batches = list(context.forget)
    unmerged = _loss(context, batches)
    with torch.no_grad():
        for part in job.module.modules():
            if isinstance(part, peft.tuners.lora.LoraLayer):
                part.merge()
                part.merged_adapters.clear()
            elif isinstance(part, peft.utils.ModulesToSaveWrapper):
                for name in part.active_adapters:
                    part.original_module.load_state_dict(part.modules_to_save[name].state_dict())
        for weight in _adapter_results(job.module):
            weight.zero_()
    rise = outcome.after.get("forget_loss", 0.0) - outcome.before.get("forget_loss", 0.0)
    if abs(_loss(context, batches) - unmerged) <= _ROUNDING * abs(rise) + 1e-3:
        outcome.notes.append("The adapter was merged into the base, which may have held the data.")
    else:
        outcome.met = False
        outcome.notes.append(
            "Rolled back: merging the adapter changed the result. Load the model in float32, and "
            "keep adapters off tied weights."
        )


def has_empty_adapter(model: nn.Module) -> bool:
    weights = _adapter_results(model)
    return bool(weights) and not any(weight.any() for weight in weights)


def weight_files(folder: Path, *, adapter: bool) -> list[Path]:
    """The files that ``from_pretrained`` could load as an adapter, or as a whole model.

    A name does not say whose weights a file holds, so it is no ground for deleting one.
    """
    name = ("adapter_model" if adapter else "(pytorch_)?model") + _WEIGHTS_ENDING
    return sorted(p for p in folder.glob("*") if re.fullmatch(name, p.name) and p.is_file())


def refuse_quantised(model: nn.Module, otherwise: str) -> None:
    for part in _parts(model):
        config = vars(part).get("config")
        if vars(part).get("is_quantized") or getattr(config, "quantization_config", None):
            raise UnlearnError(
                f"{type(part).__name__} is quantised, so an adapter cannot be merged into it "
                f"without being rounded away. {otherwise}, or load the model unquantised."
            )


def _kinds_to_merge(job: Job) -> set[str]:
    if not (kinds := _adapter_kinds(job.module)) or base_may_hold(job):
        return kinds
    # An earlier merge, or training, may have left the data in weights that no step now reaches.
    frozen = {name for name, p in job.module.named_parameters() if not p.requires_grad}
    reached = frozen & _changed_since_start(job)
    return kinds if reached - names_in_adapters(job.module) else set()


def _changed_since_start(job: Job) -> set[str]:
    model = job.record
    roles = [role for role in model.files if role.startswith(WEIGHTS) and "start" in model.recipe]
    # These files hold only what differs from the start.
    return {name for role in roles for name in read_file(job.store, model, role)}


def _parts(module: nn.Module | None) -> list[nn.Module]:
    module = getattr(module, "stands_for", module)
    return list(module.modules()) if isinstance(module, nn.Module) else []


def _sources(module: nn.Module | None) -> list[str]:
    names = (vars(part).get("name_or_path") for part in _parts(module))
    return list(dict.fromkeys(name for name in names if name and isinstance(name, str)))


def _adapter_kinds(module: nn.Module | None) -> set[str]:
    configs = (getattr(part, "peft_config", None) or {} for part in _parts(module))
    return {config.peft_type.value for own in configs for config in own.values()}


def _adapter_results(model: nn.Module) -> list[nn.Parameter]:
    named = model.named_parameters()
    return [p for name, p in named if not {*name.split(".")}.isdisjoint(_RESULT_OF_ADAPTER)]


def _folder_of(source: str) -> Path | None:
    if Path(source).is_dir():
        return Path(source).resolve()
    with suppress(ValueError):
        hub = require("huggingface_hub", extra="hf", purpose="Finding a downloaded model")
        if isinstance(config := hub.try_to_load_from_cache(source, "config.json"), str):
            return Path(config).parent
    return None


@torch.no_grad()
def _loss(context: Context, batches: list[Any]) -> float:
    with evaluating(context.model):
        return sum(float(context.loss(batch)) for batch in batches) / len(batches)
