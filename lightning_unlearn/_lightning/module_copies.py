"""Isolated copies of a user's module, one for each stage and each member."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from lightning_unlearn._lightning.snapshot import is_data
from lightning_unlearn._runtime.internals import is_metric
from lightning_unlearn.errors import UnlearnError, some

_MEND = "Pass model_factory=, a function that builds the module anew."


def copy_of(template: nn.Module, *, sharing: Collection[str] = ()) -> Any:
    """A deep copy that shares the module's datasets, and the parameters named in ``sharing``."""
    shared: list[Any] = [p for name, p in template.named_parameters() if name in sharing]
    attributes = [value for part in template.modules() for value in vars(part).values()]
    copies = {id(value): value for value in (*shared, *filter(is_data, attributes))}
    # Pruning and weight_norm keep such a tensor, and compute it again at each step.
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    copies |= {id(value): value.detach().clone() for value in computed}
    try:
        return copy.deepcopy(template, copies)
    except Exception as error:
        raise UnlearnError(
            f"{type(template).__name__} cannot be copied ({error}). {_MEND}"
        ) from error


def built_by(factory: Callable[[], Any], template: nn.Module) -> Any:
    module = factory()
    own = {id(parameter) for parameter in template.parameters() if parameter.requires_grad}
    if not isinstance(module, nn.Module) or any(id(p) in own for p in module.parameters()):
        raise UnlearnError(
            f"model_factory returned a {type(module).__name__} that is no module or shares "
            "trainable parameters with the given one. It must build a new module at each call."
        )
    return module


def require_copyable(template: nn.Module) -> None:
    """A function that closes over the module would train the original, without a sound."""
    copy_of(template)
    own = {id(value) for value in (*template.modules(), *template.parameters())}
    bound = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in template.named_modules()
        if not is_metric(part)  # TorchMetrics rebinds its own when copied.
        for name, value in vars(part).items()
        if any(id(captured) in own for captured in _captured(value))
    ]
    if bound:
        raise UnlearnError(
            f"{type(template).__name__} cannot be copied: the functions in "
            f"{some(bound)} refer to the original module. {_MEND}"
        )


def require_untouched(template: nn.Module) -> None:
    if touched := [name for name, p in template.named_parameters() if p.grad is not None]:
        template.zero_grad()
        raise UnlearnError(
            f"Training a copy of {type(template).__name__} sent gradients to the original's "
            f"{some(touched)}, so the shards would not be isolated. {_MEND}"
        )


def _captured(value: Any) -> Iterator[Any]:
    """What a function refers to that copying would leave in place."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if callable(item):
                yield from _captured(item)
    elif isinstance(value, partial):
        yield from _captured(value.func)
    elif isinstance(value, FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                yield getattr(cell.cell_contents, "__self__", cell.cell_contents)
