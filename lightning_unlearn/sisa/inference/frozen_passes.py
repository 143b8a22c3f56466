"""Running a frozen part, such as a backbone, once for all members that give it the same input."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._learners.binding.outputs import map_together
from lightning_unlearn._runtime.internals import layer_tables, with_children

# Past its first adapter no two members agree, and remembering every layer would only cost memory.
_MOST_REMEMBERED = 32
_PLAIN = (bool, int, float, str, type(None))


@dataclass
class _Passes:
    """Those of the first member, by the frozen part: its inputs, and its output."""

    is_first: bool = True
    count: int = 0
    made: dict[nn.Module, list[tuple[Any, Any]]] = field(default_factory=dict)


_passes: ContextVar[_Passes] = ContextVar("passes")


class SharedPasses:
    """Each member runs its own code, in a shallow copy whose frozen parts are those of all."""

    def __init__(self, members: Sequence[nn.Module], frozen: Collection[str]) -> None:
        self.copies: list[nn.Module] = []
        self._shared = {path: self._remembering(members[0].get_submodule(path)) for path in frozen}
        self._members = [self._around(member, "") for member in members]

    @classmethod
    def of(cls, members: Sequence[nn.Module], unlike: Collection[str]) -> "SharedPasses | None":
        """``unlike`` are the paths at which the members differ in more than their weights."""
        frozen = [] if "" in unlike else _frozen_in(members, "", unlike)
        return cls(members, frozen) if frozen else None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        token, outputs = _passes.set(passes := _Passes()), []
        try:
            for member in self._members:
                outputs.append(member(*args, **kwargs))
                passes.is_first = False
        finally:
            _passes.reset(token)
        return outputs

    def _around(self, module: nn.Module, path: str) -> nn.Module:
        if path in self._shared:
            return self._shared[path]
        if path and not any(frozen.startswith(f"{path}.") for frozen in self._shared):
            return module
        children = {
            name: self._around(child, f"{path}.{name}".lstrip("."))
            for name, child in module.named_children()
        }
        self.copies.append(copy := with_children(module, children))
        return copy

    def _remembering(self, part: nn.Module) -> nn.Module:
        """Its children remember too, for a module that calls them, as in ``forward_features``."""
        children = {n: self._remembering(c) for n, c in part.named_children() if _has_weights(c)}
        copy: nn.Module = with_children(part, children)
        vars(copy)["forward"] = partial(_once, part)
        self.copies.append(copy)
        return copy


def _frozen_in(members: Sequence[nn.Module], path: str, unlike: Collection[str]) -> list[str]:
    """The outermost parts whose parameters are the very same objects in all members."""
    found = []
    for name, child in members[0].get_submodule(path).named_children():
        inner = f"{path}.{name}".lstrip(".")
        if inner in unlike or not _has_weights(child):
            continue
        is_alike = not any(other.startswith(f"{inner}.") for other in unlike)
        if is_alike and all(is_shared(child, m.get_submodule(inner)) for m in members[1:]):
            found.append(inner)
        else:
            found += _frozen_in(members, inner, unlike)
    return found


def is_shared(part: nn.Module, other: nn.Module, recurse: bool = True) -> bool:
    if list(map(id, part.parameters(recurse))) != list(map(id, other.parameters(recurse))):
        return False
    buffers = [list(each.buffers(recurse)) for each in (part, other)]
    return len(buffers[0]) == len(buffers[1]) and all(map(_is_equal, *buffers))


def _has_weights(part: nn.Module) -> bool:
    return any(layer_tables(inner)[1] for inner in part.modules())


def _once(part: nn.Module, *args: Any, **kwargs: Any) -> Any:
    passes, inputs = _passes.get(), (args, kwargs)
    if not passes.is_first:
        for seen, output in passes.made.get(part, ()):
            if _are_equal(seen, inputs):
                return _cloned(output)
        return part(*args, **kwargs)
    output = part(*args, **kwargs)
    if passes.count < _MOST_REMEMBERED and is_plain((inputs, output)):
        passes.count += 1
        # The layers after it may change the output in place.
        passes.made.setdefault(part, []).append((inputs, _cloned(output)))
    return output


def is_plain(tree: Any) -> bool:
    """Any other object, such as a cache, may hold tensors or be changed by a call."""
    leaves: list[Any] = []
    map_together(leaves.append, tree)
    return all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves)


def _cloned(tree: Any) -> Any:
    return map_together(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def _are_equal(one: Any, other: Any) -> bool:
    verdicts: list[bool] = []
    try:
        map_together(lambda *pair: verdicts.append(_is_equal(*pair)), one, other)
    except (ValueError, KeyError):
        return False
    return all(verdicts)


def _is_equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if not isinstance(one, Tensor):
        return bool(one == other)
    # A gradient has to reach the member that the tensor came from.
    is_comparable = one.layout == torch.strided and not (one.requires_grad or other.requires_grad)
    is_comparable &= (one.dtype, one.device) == (other.dtype, other.device)
    return is_comparable and torch.equal(one, other)
