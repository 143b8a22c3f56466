"""A tensor that holds every member's version, so that a module's ``forward`` runs only once.

``torch.vmap`` does this for any code, but entering it costs more than a small model's whole pass.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_POINTWISE = frozenset(
    {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"}
    | {"hardtanh", "hardswish", "hardsigmoid", "sigmoid", "log_sigmoid", "tanh", "dropout"}
    | {"exp", "log", "sqrt", "square", "abs", "neg", "sin", "cos", "clamp", "pow"}
    | {"add", "sub", "mul", "div", "float", "double", "contiguous", "clone", "detach"}
    | {"__rsub__", "__rdiv__", "__rtruediv__", "__pow__", "gt", "ge", "lt", "le"}
)
_ALONG_A_DIMENSION = frozenset(
    {"softmax", "log_softmax", "normalize", "squeeze", "unsqueeze", "sum", "mean", "argmax"}
    | {"cat", "stack"}
)
_OF_ONE_MEMBER = frozenset({"shape", "size", "dim", "ndim", "dtype", "device", "__len__"})


class NotStackable(BaseException):
    """Ends a stacked pass. No ``except Exception`` in the user's ``forward`` can swallow it."""


class Stacked(Tensor):
    """``members`` has a first dimension more than the tensor that the user's code expects."""

    members: Tensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        rule = _RULES.get(func.__self__.__name__ if name == "__get__" else name)
        if rule is None:
            raise NotStackable
        return rule(func, args, kwargs or {})


def stacked(members: Tensor) -> Stacked:
    tensor = members.as_subclass(Stacked)
    tensor.members = members
    return tensor


def share_of(place: int, value: Any) -> Any:
    return value.members[place] if type(value) is Stacked else value


def _pointwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    if len(args) == 1:
        own = [args[0].members]
    else:
        own = [arg.members if type(arg) is Stacked else arg for arg in args]
        # Broadcasting must not line the members up with another dimension.
        ranks = {arg.members.ndim for arg in args if type(arg) is Stacked}
        if len(ranks) != 1 or any(
            isinstance(arg, Tensor) and type(arg) is not Stacked and arg.ndim >= min(ranks)
            for arg in args
        ):
            raise NotStackable
    for value in kwargs.values():
        if isinstance(value, Tensor):
            raise NotStackable
    return stacked(func(*own, **kwargs))


def _along_a_dimension(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    tensors, *rest = args
    dimension = rest.pop(0) if rest else kwargs.get("dim")
    if type(dimension) is not int or rest:
        raise NotStackable
    is_list = isinstance(tensors, list | tuple)
    own: Any = [each.members for each in tensors] if is_list else tensors.members
    if (own[0] if is_list else own).ndim < 2 and func.__name__ not in ("unsqueeze", "stack"):
        raise NotStackable
    return stacked(func(own, **kwargs | {"dim": dimension + (dimension >= 0)}))


def _squeeze(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    if len(args) == 1 and not kwargs:
        # There are at least two members, so their dimension stays.
        return stacked(args[0].members.squeeze())
    return _along_a_dimension(func, args, kwargs)


def _reshape(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    tensor, *shape = args
    sizes = shape[0] if isinstance(shape[0], list | tuple) else shape
    return stacked(func(tensor.members, (len(tensor.members), *sizes)))


def _flatten(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    def span(tensor: Stacked, start_dim: int = 0, end_dim: int = -1) -> list[int]:
        return [dimension + (dimension >= 0) for dimension in (start_dim, end_dim)]

    return stacked(args[0].members.flatten(*span(*args, **kwargs)))


def _index(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    tensor, index = args
    index = index if isinstance(index, tuple) else (index,)
    if not all(type(each) in (int, slice) or each is None or each is ... for each in index):
        raise NotStackable
    return stacked(tensor.members[(slice(None), *index)])


def _frozen_linear(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stacked:
    if any(type(value) is Stacked for value in (*args[1:], *kwargs.values())):
        raise NotStackable
    return stacked(func(args[0].members, *args[1:], **kwargs))


def _of_one_member(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(args[0].members[0], *args[1:], **kwargs)


_RULES: dict[str, Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]] = {
    **dict.fromkeys(_POINTWISE | {f"{name}_" for name in _POINTWISE}, _pointwise),
    **dict.fromkeys(_ALONG_A_DIMENSION, _along_a_dimension),
    **dict.fromkeys(_OF_ONE_MEMBER, _of_one_member),
    **dict.fromkeys(("view", "reshape"), _reshape),
    "squeeze": _squeeze,
    "flatten": _flatten,
    "__getitem__": _index,
    "linear": _frozen_linear,
}
