"""PEFT adapters: attaching some that are merged afterwards, and switching a model's own off."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError, require, some
from lightning_unlearn.functional.gradients import trainable

_WRAPPED = ("base_layer", "original_module")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""LoRA's other initialisations, such as PiSSA, move a part of the base into the adapter."""


def adaptable_layers(model: nn.Module, targets: Sequence[str] | None) -> list[str]:
    """The layers that get an adapter: those named, else every one whose weight is trainable."""
    require("peft", extra="hf", purpose="lora_rank")
    if any(hasattr(module, "lora_A") for module in model.modules()):
        raise UnlearnError(
            f"{type(model).__name__} already has LoRA adapters, so lora_rank cannot add more. "
            "Leave it out to change those adapters, or merge them first with merge_and_unload()."
        )
    # Merging into a shared weight would also change its other use, which had no adapter.
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = {
        name: module
        for name, module in model.named_modules()
        if name and _is_adaptable(module) and uses[module.weight] == 1
    }
    if targets is None:
        names = [name for name, layer in layers.items() if layer.weight.requires_grad] or [*layers]
    else:
        found = {t: [n for n in layers if n == t or n.endswith(f".{t}")] for t in targets}
        if missing := [target for target, matches in found.items() if not matches]:
            raise UnlearnError(
                f"lora_targets {some(missing)} match no layer that can take an adapter. "
                f"Use the ends of names such as {some(list(layers))}."
            )
        names = [name for matches in found.values() for name in matches]
    if not names:
        raise UnlearnError(
            f"{type(model).__name__} has no linear or convolution layer with a floating-point "
            "weight of its own, so an adapter could not be merged. Leave lora_rank out."
        )
    return names


@contextmanager
def merged_adapters(model: nn.Module, rank: int, targets: Sequence[str] | None) -> Iterator[None]:
    """Attach adapters, and merge them on leaving: one that stayed could be switched off."""
    peft = require("peft", extra="hf", purpose="lora_rank")
    layers = {name: model.get_submodule(name) for name in adaptable_layers(model, targets)}
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, layers))
    )
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # The fused Transformer layer reads its weights directly, past any adapter.
        torch.backends.mha.set_fastpath_enabled(False)
        with patched(model, peft_config={}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out|Already found a `peft_config`")
            peft.inject_adapter_in_model(config, model)
        yield
        for name in layers:
            model.get_submodule(name).merge()  # type: ignore[operator]
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for name, layer in layers.items():
            model.set_submodule(name, layer)


def names_in_adapters(model: nn.Module) -> set[str]:
    """Of the tensors that have no effect once the adapters are switched off."""
    return {
        f"{path}.{name}"
        for path, part in _switches(model).items()
        for name in (*part.state_dict(), *dict(part.named_parameters()))
        if {*name.split(".")}.isdisjoint(_WRAPPED)
    }


def require_only_adapters(model: nn.Module, asker: str) -> None:
    """Raise unless switching the adapters off gives the model from before their training."""
    own = names_in_adapters(model)
    configs = [c for part in model.modules() for c in vars(part).get("peft_config", {}).values()]
    starts = [getattr(config, "init_lora_weights", True) for config in configs]
    if not own:
        cause = "has no such adapter"
    elif others := [name for name in trainable(model) if name not in own]:
        cause = f"trains {some(others)} besides"
    elif moved := [start for start in starts if start not in _KEEP_THE_BASE]:
        cause = f"had its base changed by init_lora_weights={moved[0]!r}"
    else:
        return
    raise UnlearnError(
        f"{asker} takes the model with its PEFT adapter switched off for one that never saw the "
        f"data, and this {type(model).__name__} {cause}. Use a method such as 'npo', with "
        "goal='match_unseen' or 'suppress'."
    )


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    switches = [part for part in _switches(model).values() if not part.disable_adapters]
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        for part in switches:
            part.enable_adapters(False)
        yield
    finally:
        for part in switches:
            part.enable_adapters(True)
        # PEFT makes every active adapter trainable again, even one that the user froze.
        for parameter, flag in flags.items():
            parameter.requires_grad = flag


def _switches(model: nn.Module) -> dict[str, Any]:
    peft = require("peft", extra="hf", purpose="Switching an adapter off")
    kinds = (peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper)
    return {path: part for path, part in model.named_modules() if isinstance(part, kinds)}


def _is_adaptable(module: nn.Module) -> bool:
    # Exact types: a subclass may be quantised, or be used without its forward.
    convolution = type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    if convolution and (module.groups != 1 or module.padding_mode != "zeros"):
        return False
    if convolution and set(module.dilation) != {1}:  # type: ignore[arg-type]
        return False
    known = convolution or type(module) is nn.Linear or type(module).__name__ == "Conv1D"
    return known and type(module.weight) is nn.Parameter and module.weight.is_floating_point()
