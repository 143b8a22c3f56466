"""The only place that touches the private parts of torch, TorchMetrics and NumPy.

``tests/runtime/test_internals.py`` names the part that an upgrade has changed.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map as tree_map
from torch.utils.data import DataLoader

from lightning_unlearn._runtime.patches import patched

MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that torch keeps on every module."""
LENT = "_lent_attributes"
"""Where a module that answers as an ensemble lists the attributes that we have put on it."""
INITIALISERS = ("reset_parameters", "_reset_parameters")
"""The methods by which torch's layers draw their starting weights."""
BACK_REFERENCES = ("_iterator", "_trainer")
"""The attributes that lead from a loader or a module to whatever is running it."""


def uncompiled(module: Any) -> Any:
    """The module inside what ``torch.compile`` returned. Anything else is returned as it is."""
    return getattr(module, "_orig_mod", module)


def compiled_parts(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The backend and options of each part that was compiled, by the part's name."""
    if not compiler_is_loaded():
        return {}
    return {
        name: _compiler_of(value)
        for name, part in module.named_modules()
        for value in vars(part).values()
        if isinstance(value, FunctionType)
        and hasattr(value, "_torchdynamo_orig_callable")
        and not hasattr(value, "_torchdynamo_disable")
    }


def _compiler_of(function: FunctionType) -> dict[str, Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    backend = cells["callback"].cell_contents if "callback" in cells else None
    # torch 2.6 links these wrappers by the second name.
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        while hasattr(backend, link):
            backend = getattr(backend, link)
    options = getattr(backend, "config", None) or getattr(backend, "kwargs", {})
    return {
        "backend": getattr(backend, "compiler_name", None),
        "dynamic": getattr(backend, "dynamic", None),
        # The others can be paths, which a receipt must not name.
        **{name: value for name, value in options.items() if isinstance(value, int | float)},
    }


def compiler_is_loaded() -> bool:
    """Whether anything can have been compiled. Asking the compiler would import it."""
    return "torch._dynamo" in sys.modules


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_loss(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.loss._Loss)


def submodule(module: object, name: str) -> nn.Module | None:
    """The direct child of that name, without asking a ``__getattr__`` of the user's."""
    children: dict[str, nn.Module] = getattr(module, "_modules", {})
    return children.get(name)


def buffer_table(owner: object) -> dict[str, Any]:
    """The dictionary in which a module keeps its own buffers; an empty one for other objects."""
    return getattr(owner, "_buffers", {})


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that its ``state_dict`` leaves out."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def share_layers(module: nn.Module, source: nn.Module) -> None:
    """Give ``module`` the very children, parameters and buffers of ``source``."""
    tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
    vars(module).update({name: vars(source)[name] for name in tables})


def layer_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dictionaries in which a module keeps its children, its parameters and its buffers."""
    return module._modules, module._parameters, module._buffers


def call_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dictionaries of the hooks that run before and after a module's ``forward``."""
    return module._forward_pre_hooks, module._forward_hooks


def with_children(module: nn.Module, children: dict[str, Any]) -> Any:
    """A shallow copy with other children, which need only be callable."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | children, _modules=module._modules | children)
    return twin


def set_layers_aside(module: nn.Module) -> dict[str, Any]:
    """Leave a module without layers or hooks, and return the attributes that held them."""
    empty = {name: value for name, value in vars(nn.Module()).items() if name != "training"}
    before = {name: vars(module).get(name, value) for name, value in empty.items()}
    vars(module).update(empty)
    return before


def state_notes(state: Any) -> dict[str, Any]:
    """What a ``state_dict`` says about its outermost module, besides the tensors."""
    notes: dict[str, Any] = getattr(state, "_metadata", {}).get("", {})
    return notes


def with_state_notes(state: dict[str, Any], notes: dict[str, Any]) -> dict[str, Any]:
    noted: Any = OrderedDict(state)
    noted._metadata = {**getattr(state, "_metadata", {}), "": state_notes(state) | notes}
    return noted


def mode_lifted(mode: TorchFunctionMode) -> AbstractContextManager[Any]:
    """Spare torch's functions the detour through ``mode``, if it is the innermost."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else nullcontext()


def remove_hooks(module: nn.Module, hooks: Collection[Callable[..., Any]]) -> None:
    """Remove these forward pre-hooks and ``state_dict`` hooks, whose handles a copy lacks."""
    for part in module.modules():
        for table in (part._forward_pre_hooks, part._state_dict_hooks):
            for key in [key for key, hook in table.items() if hook in hooks]:
                del table[key]


class ResizableBuffers(nn.Module):
    """A module whose buffers take the shapes of the state that it loads."""

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        for name, own in list(self.named_buffers()):
            if prefix + name in state:
                setattr(self, name, own.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(*args, **kwargs)


def unstarted_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A shallow copy without the original's persistent workers or its ``iterate_with``."""
    twin = copy.copy(loader)
    vars(twin).pop("_get_iterator", None)
    vars(twin)["_iterator"] = None
    if "_initial_iter_for_state_dict" in vars(twin):
        # With this, torchdata's loader would expect to find an iterator.
        vars(twin)["_initial_iter_for_state_dict"] = False
    return twin


def new_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """torch's own iterator, whatever a subclass does in ``__iter__``."""
    return loader._get_iterator()


def iterate_with(loader: DataLoader[Any], factory: Callable[[], Iterator[Any]]) -> None:
    """Have ``DataLoader.__iter__`` take this loader's iterators from ``factory``."""
    vars(loader)["_get_iterator"] = factory


def is_metric(module: nn.Module) -> bool:
    """Whether it is a TorchMetrics metric. Asking for the class would import that library."""
    return hasattr(module, "_defaults")


def metric_counters(metric: nn.Module) -> dict[str, Any]:
    """The attributes, besides its state, that a metric changes when it is updated."""
    return {n: getattr(metric, n) for n in ("_update_count", "_computed", "_forward_cache")}


def has_mps_generator() -> bool:
    """Whether Apple's GPU can be used. A forked worker must not touch it."""
    return _has_mps() and not torch.mps._is_in_bad_fork()


@cache
def _has_mps() -> bool:
    return torch.backends.mps.is_available()


def numpy_global_generator() -> np.random.RandomState:
    return np.random.mtrand._rand


def before_torch_saves(listener: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Call ``listener`` with the target of each ``torch.save``, which opens it outside Python."""
    open_writer = torch.serialization._open_zipfile_writer

    def tell_and_open(target: Any) -> Any:
        listener(target)
        return open_writer(target)

    return patched(torch.serialization, _open_zipfile_writer=tell_and_open)
