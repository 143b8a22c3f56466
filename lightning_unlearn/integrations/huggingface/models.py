"""Finding the Hugging Face model inside a module, an ensemble or a PEFT wrapper."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import nn

from lightning_unlearn._learners.bound_module import bound_ensemble
from lightning_unlearn.errors import UnlearnError, require, some
from lightning_unlearn.sisa.ensemble import ShardEnsemble

if TYPE_CHECKING:
    from transformers import (
        BaseImageProcessor,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
        Trainer,
    )

Processor: TypeAlias = "PreTrainedTokenizerBase | BaseImageProcessor | ProcessorMixin"


def library(name: str) -> ModuleType:
    return require(name, extra="hf", purpose="The Hugging Face integration")


def ensemble_in(module: nn.Module) -> ShardEnsemble | None:
    found = module if isinstance(module, ShardEnsemble) else bound_ensemble(module)
    return found if isinstance(found, ShardEnsemble) else None


def members_of(module: nn.Module) -> list[nn.Module]:
    """The modules that answer for this one: its ensemble's members, or itself."""
    ensemble = ensemble_in(module)
    return [module] if ensemble is None else list(ensemble.members)


def model_in(module: nn.Module) -> Any:
    """The one transformers or PEFT model in ``module``; of an ensemble, the first member's.

    Its methods depend on its head and its wrapper, so no one class describes it.
    """
    found = dict(_outermost(members_of(module)[0], "")) if isinstance(module, nn.Module) else {}
    if len(found) > 1:
        # A teacher or a reference model beside the trained one is frozen.
        trained = {n: m for n, m in found.items() if any(p.requires_grad for p in m.parameters())}
        found = trained or found
    if len(found) != 1:
        holds = f"several, {some(found)}" if found else "none"
        raise UnlearnError(
            f"Expected one Hugging Face model, and this {type(module).__name__} holds {holds}. "
            "Pass the model itself, or a module with exactly one that is not frozen."
        )
    return next(iter(found.values()))


def model_of(trainer: Trainer) -> nn.Module:
    """Its annotation allows None, which a Trainer has only while it is being built."""
    assert trainer.model is not None
    return trainer.model


def is_peft(model: nn.Module) -> bool:
    return isinstance(model, library("peft").PeftModel)


def without_peft(module: nn.Module) -> PreTrainedModel:
    """The transformers model beneath a PEFT wrapper. Its layers keep their adapters."""
    model: Any = module
    return model.get_base_model() if is_peft(model) else model


def transformer_in(module: nn.Module) -> PreTrainedModel:
    return without_peft(model_in(module))


def inputs_for(model: nn.Module, batch: object) -> dict[str, Any]:
    """The fields that the model's ``forward`` names, less the labels. Ids and text stay out."""
    kind: type = type(without_peft(model))
    if not isinstance(batch, Mapping):
        raise UnlearnError(
            f"A batch is a {type(batch).__name__}, and {kind.__name__} takes named inputs. "
            "Collate into a dict, as the task's loader() does."
        )
    inputs = {name: batch[name] for name in batch if name in _arguments(kind) and name != "labels"}
    main = without_peft(model).main_input_name
    if not inputs.keys() & {main, "inputs_embeds"}:
        raise UnlearnError(
            f"A batch lacks {main!r}, which {kind.__name__} needs; it has {some(list(batch), 8)}. "
            "Build the loader with the task's loader(), or encode the rows first."
        )
    return inputs | ({"use_cache": False} if "use_cache" in _arguments(kind) else {})


@cache
def _arguments(kind: type[nn.Module]) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def _outermost(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    module = getattr(module, "stands_for", module)
    if isinstance(module, library("transformers").PreTrainedModel) or is_peft(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{path}.{name}".lstrip("."))
