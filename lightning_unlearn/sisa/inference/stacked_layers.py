"""Small members as one model, each of whose trained layers computes for all members at once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from gc import get_referents
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn._lightning.snapshot import is_data
from lightning_unlearn._runtime.internals import (
    MODULE_BOOKKEEPING,
    is_metric,
    layer_tables,
    with_children,
)
from lightning_unlearn.sisa.inference.frozen_passes import is_shared
from lightning_unlearn.sisa.inference.stacked import NotStackable, Stacked, stacked

Step = Callable[[Tensor], Tensor]
"""From one stacked tensor to the next."""

_MOST_WEIGHTS = 2**21
_MOST_SEARCHED = 100_000
_ALIGNMENT = 64
_POINTWISE = (
    *(nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Hardswish, nn.Sigmoid, nn.Tanh),
)
_IDLE = (nn.Dropout, nn.Identity)


class StackedMembers:
    """The members' weights move into the stacked tensors, so that no copy can go stale.

    Attributes:
        forward: Takes what a member takes, and returns its output with ``Stacked`` tensors.
        tensors: Those of the members that have moved.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        self.copies: list[nn.Module] = []
        self._stacks: dict[int, Tensor] = {}
        self._count = len(members)
        with torch.inference_mode(False), torch.no_grad():
            whole = self._joined(members)
        self.forward: Callable[..., Any] = getattr(whole, "forward", whole)

    @staticmethod
    def suits(members: Sequence[nn.Module]) -> bool:
        """Whether every layer in which they differ has a stacked form, and those are small."""
        weights = 0
        for first, *others in zip(*(member.modules() for member in members), strict=False):
            _, parameters, buffers = layer_tables(first)
            own = [
                tensor for tensor in (*parameters.values(), *buffers.values()) if tensor is not None
            ]
            if own and not all(is_shared(first, other, recurse=False) for other in others):
                if type(first) not in _STEPS:
                    return False
                weights += sum(tensor.numel() for tensor in own)
        return 0 < weights <= _MOST_WEIGHTS and not _has_short_cuts(members[0])

    def _joined(self, parts: Sequence[nn.Module]) -> Any:
        first = parts[0]
        if all(is_shared(first, other) for other in parts[1:]):
            return first
        if type(first) in _STEPS:
            return _Layers([_STEPS[type(first)](first, partial(self._stack, parts))], self._count)
        children = {
            name: self._joined([layer_tables(part)[0][name] for part in parts])
            for name, child in layer_tables(first)[0].items()
            if child is not None
        }
        self.copies.append(copy := with_children(first, children))
        if type(first) is nn.Sequential:
            vars(copy)["forward"] = partial(_in_sequence, self._merged(list(children.values())))
        return copy

    def _merged(self, layers: list[Any]) -> list[Any]:
        """Neighbours hand each other plain tensors, which is quicker."""
        merged: list[Any] = []
        for layer in layers:
            steps = _steps_of(layer)
            if merged and type(merged[-1]) is _Layers and steps is not None:
                merged[-1] = _Layers([*merged[-1].steps, *steps], self._count)
            else:
                merged.append(layer)
        return merged

    def _stack(self, parts: Sequence[nn.Module], name: str) -> Any:
        tensors = [getattr(part, name) for part in parts]
        if (first := tensors[0]) is None:
            return None
        if len({(type(t), t.shape, t.dtype, t.device) for t in tensors}) > 1 or any(
            type(t) not in (Tensor, nn.Parameter) or t.is_inference() for t in tensors
        ):
            raise NotStackable
        if id(first) not in self._stacks:
            self._stacks[id(first)] = _moved_together(tensors)
            self.tensors += tensors
        return self._stacks[id(first)]


class _Layers:
    def __init__(self, steps: list[Step], count: int) -> None:
        self.steps, self._count = steps, count

    def __call__(self, given: Tensor) -> Stacked:
        x = given.members if type(given) is Stacked else given.expand(self._count, *given.shape)
        for step in self.steps:
            x = step(x)
        return stacked(x)


def _has_short_cuts(member: nn.Module) -> bool:
    """Whether a closure, a list or another attribute may lead to this one member's layers."""
    own = set(map(id, (*member.modules(), *member.parameters(), *member.buffers())))
    # A metric's own methods refer to it.
    parts = [part for part in member.modules() if not is_metric(part)]
    attributes = (item for part in parts for item in vars(part).items())
    waiting = [value for name, value in attributes if name not in MODULE_BOOKKEEPING]
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_SEARCHED:
        if id(value := waiting.pop()) in own:
            return True
        if id(value) not in seen and not (isinstance(value, type | ModuleType) or is_data(value)):
            seen.add(id(value))
            is_function = isinstance(value, FunctionType)
            waiting += (
                [value.__closure__, value.__defaults__] if is_function else get_referents(value)
            )
    return bool(waiting)


def _in_sequence(layers: list[Any], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _steps_of(layer: Any) -> list[Step] | None:
    if type(layer) is _Layers:
        return layer.steps
    if type(layer) is nn.ReLU:
        return [torch.relu]
    return [] if type(layer) in _IDLE else [layer.forward] if type(layer) in _POINTWISE else None


def _moved_together(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if all(tensor is first for tensor in tensors):
        return first.detach().expand(len(tensors), *first.shape)
    # Aligned as a new tensor is, since a product's last bits can depend on that.
    width = math.ceil(first.numel() / _ALIGNMENT) * _ALIGNMENT
    stack = first.new_zeros(len(tensors), width)[:, : first.numel()].view(-1, *first.shape)
    for tensor, place in zip(tensors, stack, strict=True):
        # Unlike a view, this has a storage of its own, so saving a member saves no other one.
        tensor.data = torch.from_dlpack(place.copy_(tensor))
    return stack


def _linear(layer: nn.Linear, stack: Callable[[str], Any]) -> Step:
    weight, bias = stack("weight").transpose(1, 2), stack("bias")
    product = torch.bmm if bias is None else partial(torch.baddbmm, bias.unsqueeze(1))

    def step(x: Tensor) -> Tensor:
        if x.ndim == 3:
            return product(x, weight)
        return product(x.reshape(len(x), -1, x.shape[-1]), weight).view(*x.shape[:-1], -1)

    return step


def _batch_norm(layer: nn.BatchNorm1d, stack: Callable[[str], Any]) -> Step:
    if not (layer.affine and layer.track_running_stats):
        raise NotStackable
    names = ("weight", "bias", "running_mean", "running_var")
    weight, bias, mean, variance = (stack(name).unsqueeze(1) for name in names)

    def step(x: Tensor) -> Tensor:
        if x.ndim != 3 or x.shape[2] != layer.num_features or x.dtype != weight.dtype:
            raise NotStackable
        return torch.addcmul(bias, x - mean, (variance + layer.eps).rsqrt_().mul_(weight))

    return step


def _layer_norm(layer: nn.LayerNorm, stack: Callable[[str], Any]) -> Step:
    weight, bias, shape = stack("weight"), stack("bias"), layer.normalized_shape

    def step(x: Tensor) -> Tensor:
        if bias is None or x.ndim <= len(shape):
            raise NotStackable
        spread = (len(x), *[1] * (x.ndim - 1 - len(shape)), *shape)
        normal = F.layer_norm(x, shape, eps=layer.eps)
        return torch.addcmul(bias.view(spread), normal, weight.view(spread))

    return step


_STEPS: dict[type, Callable[[Any, Callable[[str], Any]], Step]] = {
    nn.Linear: _linear,
    nn.BatchNorm1d: _batch_norm,
    nn.LayerNorm: _layer_norm,
}
