"""Running a module's method once, while each member's layers get that member's own values.

In ``self.head(self.encoder(x).relu())`` a member's head must see the features of its own encoder,
and the loss must see the combined logits. So each tensor that the method handles is the combined
one, and the members' versions are kept beside it until the method returns.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_unlearn._learners.binding.outputs import (
    CannotCombine,
    Combine,
    combine_outputs,
    map_together,
)
from lightning_unlearn._runtime.internals import mode_lifted
from lightning_unlearn.errors import UnlearnError, warn

_PRODUCTS = frozenset(
    {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "addmm"}
    | {"einsum", "embedding", "cdist", "cosine_similarity"}
    | {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
)
_FACTS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "element_size", "__len__", "dtype"}
    | {"device", "is_cuda", "is_meta", "is_floating_point", "layout", "requires_grad", "is_leaf"}
)
_UPDATES = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits")
_following: ContextVar[tuple["MemberValues", ...]] = ContextVar("following", default=())


class MemberWeights(Tensor):
    """Stands for a parameter or buffer of which each member has its own.

    It has a shape and a device anywhere, and values only inside a method of the module.
    """

    ensemble: Any
    path: str

    def __new__(cls, ensemble: Any, path: str) -> "MemberWeights":
        weights = torch.empty(0).as_subclass(cls)
        vars(weights).update(ensemble=ensemble, path=path)
        return weights

    def __init__(self, ensemble: Any, path: str) -> None:
        pass

    def __reduce_ex__(self, protocol: Any) -> Any:
        return MemberWeights, (self.ensemble, self.path)

    def __deepcopy__(self, memo: Any) -> "MemberWeights":
        return MemberWeights(copy.deepcopy(self.ensemble, memo), self.path)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.path} of each of {len(self.ensemble.members)} members>"

    def each(self) -> list[Tensor]:
        owner, _, name = self.path.rpartition(".")
        return [getattr(member.get_submodule(owner), name) for member in self.ensemble.members]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        weights = next(t for t in _tensors_in(args, kwargs or {}) if isinstance(t, cls))
        if _name_of(func) in _FACTS:
            return func(weights.each()[0], *args[1:], **kwargs or {})
        is_write = _name_of(func) in ("copy_", "fill_", "zero_") and args[0] is weights
        if is_write and not isinstance(weights.each()[0], torch.nn.Parameter):
            # A callback that calibrates a buffer has done so in each shard's own fit already.
            warn(
                f"Writing to {weights.path!r} after SISA changes nothing, since each member has "
                "its own. To change those, write to each of model.members."
            )
            return weights
        raise no_single_weights(weights.ensemble, weights.path)


def no_single_weights(ensemble: Any, path: str) -> UnlearnError:
    return UnlearnError(
        f"After SISA, {path!r} has no single set of weights: each of the {len(ensemble.members)} "
        "members in model.members has its own. Save or export the whole module, take one member's, "
        "or fit with SISACallback(single=...) for one model."
    )


@dataclass
class _Versions:
    """``tensors`` is None if an operation failed on the members' own."""

    tensors: Sequence[Tensor] | None
    are_weights: bool = False


class MemberValues(TorchFunctionMode):
    """Repeats each operation on the members' versions of its operands.

    Whole numbers that are computed from them, such as an ``argmax``, are the ensemble's decisions,
    and all members go on with the same ones.
    """

    def __init__(self, ensemble: Any) -> None:
        super().__init__()
        self.ensemble, self._places = ensemble, range(len(ensemble.members))
        self._versions = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        tensors = [] if name in _FACTS else list(_tensors_in(args, kwargs))
        if not (known := [versions for t in tensors if (versions := self._versions_of(t))]):
            return func(*args, **kwargs)
        is_product, weights = name in _PRODUCTS, [versions.are_weights for versions in known]
        are_weights = all(weights) and not is_product
        target = kwargs.get("out", args[0] if args and _updates(name, kwargs) else None)
        is_frozen_layer = is_product and any(isinstance(t, nn.Parameter) for t in tensors)
        if target is None and (any(weights) or is_frozen_layer):
            outputs = self._each(func, args, kwargs)
            return self.combined(outputs, average if are_weights else None, are_weights)
        if isinstance(target, Tensor) and _is_real(target) and not self._versions_of(target):
            self._versions[target] = _Versions([target.clone() for _ in self._places])
        if any(weights):
            averaged, options = map_together(self._averaged, (args, kwargs))
            result = func(*averaged, **options)
        else:
            result = func(*args, **kwargs)
        made = [*_tensors_in([result if target is None else target], {})]
        # A loss is the ensemble's, and no member needs one of its own.
        if any(map(_is_real, made)) and not name.endswith(_LOSSES):
            self._repeat(partial(self._each, func, args, kwargs), made, target is None)
        return result

    def knows(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the members have versions of their own of any argument."""
        found: list[Any] = []
        map_together(lambda value: found.append(self._versions_of(value)), (args, kwargs))
        return any(found)

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Each member's ``args`` and ``kwargs``."""
        return [map_together(partial(self._own, place), (args, kwargs)) for place in self._places]

    def combined(
        self, outputs: Sequence[Any], combine: Combine | None = None, are_weights: bool = False
    ) -> Any:
        def remember(tensors: Sequence[Tensor]) -> Tensor:
            whole = (combine or partial(combine_inner, self.ensemble))(tensors)
            self._versions[whole] = _Versions(tensors, are_weights)
            return whole

        return combine_outputs(outputs, remember)

    def _each(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return [func(*own, **options) for own, options in self.arguments(args, kwargs)]

    def _repeat(self, run: Callable[[], list[Any]], made: list[Tensor], are_new: bool) -> None:
        try:
            outputs = [[*_tensors_in([output], {})] for output in run()]
            for tensor, *own in zip(made, *outputs, strict=True) if are_new else ():
                self._versions[tensor] = _Versions(own)
        except Exception:
            # That matters only if the result goes into a trained layer.
            for tensor in made:
                self._versions[tensor] = _Versions(None)

    def _versions_of(self, value: Any) -> _Versions | None:
        if isinstance(value, MemberWeights) and value.ensemble is self.ensemble:
            return _Versions(value.each(), are_weights=True)
        return self._versions.get(value) if isinstance(value, Tensor) else None

    def _own(self, place: int, value: Any) -> Any:
        if (versions := self._versions_of(value)) is None:
            return value
        if versions.tensors is None:
            raise CannotCombine(
                "an operation between two trained layers failed on a member's own values",
                "Move those layers, and what lies between them, into forward.",
            )
        return versions.tensors[place]

    def _averaged(self, value: Any) -> Any:
        return average(value.each()) if isinstance(value, MemberWeights) else value


def values_for(ensemble: Any) -> MemberValues | None:
    """Those of the method that is running, if one is."""
    for values in _following.get():
        if values.ensemble is ensemble:
            return values
    return None


@contextmanager
def following(ensemble: Any) -> Iterator[None]:
    """For the length of a method. One that is called by another carries on with its values."""
    if values_for(ensemble):
        yield
        return
    with MemberValues(ensemble) as values:
        token = _following.set((*_following.get(), values))
        try:
            yield
        finally:
            _following.reset(token)


def unfollowed(values: MemberValues | None) -> AbstractContextManager[Any]:
    return mode_lifted(values) if values else nullcontext()


def combine_inner(ensemble: Any, tensors: Sequence[Tensor]) -> Tensor:
    """What a layer gives need not be scores of classes, and is then averaged."""
    try:
        combined: Tensor = ensemble.combine(tensors)
    except CannotCombine:
        return average(tensors)
    return combined


def average(tensors: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack(list(tensors))
    return stacked.mean(0) if _is_real(stacked) else stacked.mode(0).values


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _updates(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _UPDATES or bool(kwargs.get("inplace"))


def _tensors_in(args: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value, {})
