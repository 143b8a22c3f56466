"""The parts of a fitted module: each stands for the same part of every member."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_unlearn._learners.binding.member_values import (
    MemberWeights,
    average,
    combine_inner,
    following,
    no_single_weights,
    unfollowed,
    values_for,
)
from lightning_unlearn._learners.binding.outputs import Combine, combine_outputs, map_together
from lightning_unlearn._runtime.internals import is_metric, layer_tables
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError

# These change a module in place, and so are for each member.
_FOR_EACH = frozenset(
    {"_apply", "apply", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
    | {"train", "eval", "requires_grad_", "zero_grad", "flatten_parameters"}
)
_OF_ONE_MODEL = ("state_dict", "load_state_dict", "register_", "add_module")


class Parts:
    """Knows where an ensemble's members differ, and what answers for each of their parts."""

    def __init__(self, ensemble: Any) -> None:
        self.ensemble = ensemble
        first, *others = ensemble.members
        self._paths = {part: path for path, part in first.named_modules()}
        self.trained = differing(first, others)
        """The tensors in which the members differ, with every module that holds one."""
        self._stand_ins: dict[str, StandIn] = {}

    def each(self, path: str) -> list[Any]:
        return [member.get_submodule(path) for member in self.ensemble.members]

    def at(self, path: str) -> Any:
        """A part that is the same in all members is the first one's."""
        if path not in self.trained:
            return self.ensemble.members[0].get_submodule(path)
        if path not in self._stand_ins:
            self._stand_ins[path] = StandIn(self, path)
        return self._stand_ins[path]

    def take_over(self, part: nn.Module, path: str) -> None:
        """Turn an untrained layer into a stand-in, for whoever still holds a reference to it."""
        original = type(part), dict(vars(part))
        # In this order, since audit hooks are shown the layer as its class changes.
        _set_class(part, StandIn)
        vars(part).clear()
        StandIn.__init__(part, self, path, original)  # type: ignore[arg-type]
        self._stand_ins[path] = part  # type: ignore[assignment]

    def attribute(self, path: str, name: str) -> Any:
        owners, inner = self.each(path), f"{path}.{name}".lstrip(".")
        values = [getattr(owner, name) for owner in owners]
        # Pruning and weight_norm compute "weight" from "weight_orig", "weight_g" and so on.
        if isinstance(values[0], Tensor) and any(
            key == inner or key.startswith((f"{inner}_", f"{path}.parametrizations.{name}."))
            for key in self.trained
        ):
            return MemberWeights(self.ensemble, inner)
        for table in layer_tables(owners[0]):
            if values[0] is table:
                return {key: self.attribute(path, key) for key in table}
        return self.value(values)

    def value(self, values: Sequence[Any]) -> Any:
        """What answers for something that each member keeps."""
        differs: list[bool] = []

        def answer(*leaves: Any) -> Any:
            first = leaves[0]
            if isinstance(first, nn.Module) and first in self._paths:
                differs.append(True)
                return self.at(self._paths[first])
            if isinstance(first, Tensor | float) and not all(_same(first, x) for x in leaves):
                differs.append(True)
                return self._combined(leaves, average)
            return first

        try:
            answered = map_together(answer, *values)
        except ValueError:
            # Their structures differ, as when one member's configuration was added to.
            return values[0]
        return answered if differs else values[0]

    def call(self, path: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = values_for(self.ensemble)
        if values is None and any(not _is_within(key, path) for key in self.trained):
            raise UnlearnError(
                f"After SISA, {path!r} is only a part of each member, and what it gives fits only "
                "that member's other layers. Call it in a method of the module, which combines the "
                "members at the end, or call the part of each of model.members."
            )
        with unfollowed(values):
            parts = self.each(path)
            given = values.arguments(args, kwargs) if values else [(args, kwargs)] * len(parts)
            outputs = [part(*a, **k) for part, (a, k) in zip(parts, given, strict=True)]
            return self._combined(outputs, partial(combine_inner, self.ensemble))

    def _combined(self, outputs: Sequence[Any], combine: Combine) -> Any:
        values = values_for(self.ensemble)
        return (values.combined if values else combine_outputs)(outputs, combine)


class StandIn:
    """Passes for a part of the module. A call goes to each member, and its weights are refused."""

    _parts: Parts
    _path: str

    def __init__(self, parts: Parts, path: str, original: Any = None) -> None:
        vars(self).update(_parts=parts, _path=path, _original=original)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._first) if "_parts" in vars(self) else StandIn

    @property
    def _first(self) -> Any:
        return self._parts.ensemble.members[0].get_submodule(self._path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._path not in self._parts.trained:
            return self._first(*args, **kwargs)
        return self._parts.call(self._path, args, kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_parts" not in vars(self):
            raise AttributeError(name)
        return self._find(name)

    def __setattr__(self, name: str, value: Any) -> None:
        parts, values = self._parts.each(self._path), values_for(self._parts.ensemble)
        if isinstance(value, nn.Module | nn.Parameter):
            self._refuse()
        given = values.arguments([value], {}) if values else [([value], {})] * len(parts)
        for part, ([own], _) in zip(parts, given, strict=True):
            setattr(part, name, own)

    def __getitem__(self, key: Any) -> Any:
        return self._find("__getitem__")(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._find("__iter__")())

    def __len__(self) -> int:
        return len(self._first)

    def __bool__(self) -> bool:
        return bool(self._first)

    def __repr__(self) -> str:
        return f"<{self._first!r} of each of {len(self._parts.ensemble.members)} members>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_stand_in, (), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _find(self, name: str) -> Any:
        parts, first = self._parts, self._first
        found = getattr(first, name)
        if not (inspect.ismethod(found) and found.__self__ is first):
            return parts.attribute(self._path, name) if self._path in parts.trained else found
        if name in _FOR_EACH:
            return partial(self._for_each, name)
        if self._path not in parts.trained:
            return found
        if name.startswith(_OF_ONE_MODEL):
            return self._refuse
        if name == "generate" and can_generate(first):
            ensemble = parts.ensemble
            return type(ensemble)(parts.each(self._path), ensemble.aggregate).generate
        return partial(_followed, parts.ensemble, MethodType(found.__func__, self))

    def _for_each(self, name: str, *args: Any, **kwargs: Any) -> "StandIn":
        for part in self._parts.each(self._path):
            getattr(part, name)(*args, **kwargs)
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise no_single_weights(self._parts.ensemble, self._path)


def give_back(stand_in: Any) -> None:
    """Undo ``Parts.take_over``."""
    kind, attributes = vars(stand_in)["_original"]
    _set_class(stand_in, kind)
    vars(stand_in).clear()
    vars(stand_in).update(attributes)


def differing(module: nn.Module, others: Sequence[nn.Module]) -> set[str]:
    """The names of the state in which any of ``others`` differs, and of the modules around it."""
    metrics = tuple(f"{path}." for path, part in module.named_modules() if is_metric(part))
    states: list[Mapping[str, Any]] = [other.state_dict() for other in others]
    names = set()
    for key, value in module.state_dict().items():
        if not (key.startswith(metrics) or all(_same(value, state.get(key)) for state in states)):
            steps = key.split(".")
            names |= {".".join(steps[:count]) for count in range(1, len(steps) + 1)}
    return names


def can_generate(module: Any) -> bool:
    """Whether ``generate`` is that of transformers, or that of a PEFT model which leads to it."""
    owner = getattr(getattr(type(module), "generate", None), "__module__", "")
    return owner.partition(".")[0] in ("transformers", "peft")


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or one.layout != torch.strided:
        return digest_of(one) == digest_of(other)
    if (one.device, one.dtype) != (other.device, other.dtype):
        return False
    return one.is_set_to(other) or torch.equal(one, other)


def _is_within(key: str, path: str) -> bool:
    """Whether one of the two is, or holds, the other."""
    return f"{key}.".startswith(f"{path}.") or path.startswith(f"{key}.")


def _followed(ensemble: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with following(ensemble):
        return method(*args, **kwargs)


def _set_class(value: object, kind: type) -> None:
    vars(object)["__class__"].__set__(value, kind)


def _blank_stand_in() -> StandIn:
    return object.__new__(StandIn)
