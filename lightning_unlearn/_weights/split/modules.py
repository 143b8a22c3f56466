"""Reading and writing the weights of a module that is split, without gathering any."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._weights.split import internals
from lightning_unlearn._weights.split.tensors import SplitTensor, as_split, is_dtensor
from lightning_unlearn.errors import UnlearnError


def is_split(module: nn.Module) -> bool:
    return any(is_dtensor(p) or internals.is_flattened(p) for p in module.parameters()) or any(
        internals.own_class(part) is not type(part) for part in module.modules()
    )


def outermost(module: nn.Module) -> nn.Module:
    """The FSDP1 wrapper around a LightningModule, or else the module."""
    # A module that no Trainer has run has neither.
    with suppress(AttributeError, RuntimeError):
        model: Any = module.trainer.strategy.model  # type: ignore[union-attr]
        if internals.is_wrapper(model) and model.module is module:
            vars(module)[internals.ROOT] = model
    root: nn.Module = vars(module).get(internals.ROOT, module)
    return root


def own_tensors(module: nn.Module) -> list[Any]:
    """The very objects in its ``state_dict``."""
    with internals.gathering_nothing(_wrappers(module)):
        return list(module.state_dict(keep_vars=True).values())


def split_state(module: nn.Module) -> dict[str, Any]:
    """The ``state_dict`` under the names that it has in one process, with split tensors."""
    state = _in_place(module)
    # Buffers are rounded as FSDP1's first pass does it, which would otherwise look like training.
    precisions = {
        internals.unwrapped_name(f"{prefix}.{name}").lstrip("."): (wrapper.mixed_precision, full)
        for prefix, wrapper in outermost(module).named_modules()
        if internals.is_wrapper(wrapper)
        for name, full in internals.full_precisions(wrapper).items()
    }
    for name, (mixed, full) in precisions.items():
        if name in state and full.is_floating_point:
            state[name] = state[name].to(mixed.buffer_dtype or full).to(full)
    return state


@torch.no_grad()
def put_split_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """The module keeps its dtypes, which FSDP has built on."""
    wrappers, extra = _wrappers(outermost(module)), {}
    for wrapper in wrappers:
        internals.drop_gathered_weights(wrapper)
        internals.raise_buffers_until_next_pass(wrapper)
    for name, own in _in_place(module).items():
        if name in state and isinstance(own, SplitTensor):
            own.fill(state[name])
        elif name in state and name.endswith("_extra_state"):
            extra[name.rpartition(".")[0]] = state[name]
        elif name in state and isinstance(own, Tensor):
            own.copy_(state[name])
    for prefix, part in module.named_modules():
        if (name := internals.unwrapped_name(prefix)) in extra and not _wraps(part):
            part.set_extra_state(extra[name])


def _in_place(module: nn.Module) -> dict[str, Any]:
    wrappers = _wrappers(outermost(module))
    with internals.gathering_nothing(wrappers):
        found = module.state_dict()
    if not wrappers and not any(map(internals.is_flattened, module.parameters())):
        return {name: as_split(value) for name, value in found.items()}
    state = {
        internals.unwrapped_name(name): value
        for name, value in found.items()
        if not name.endswith(internals.FLAT_PARAMETER)
    }
    parts = {(owner, leaf): part for w in wrappers for owner, leaf, part in internals.flat_parts(w)}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for leaf, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            name = internals.unwrapped_name(f"{prefix}.{leaf}").lstrip(".")
            if name in state and internals.is_flattened(parameter):
                if (owner, leaf) not in parts:
                    raise UnlearnError(
                        f"FSDP has split {name!r} among the ranks, from outside this "
                        f"{type(module).__name__}. Pass the whole LightningModule, or "
                        "trainer.strategy.model."
                    )
                state[name] = parts[owner, leaf]
    return state


def _wrappers(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if internals.is_wrapper(part)]


def _wraps(module: nn.Module) -> bool:
    return any(not internals.unwrapped_name(name) for name, _ in module.named_children())
