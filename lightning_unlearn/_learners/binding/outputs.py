"""Walking the members' outputs side by side, keeping their type and structure."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, MutableMapping, Sequence
from enum import Enum
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn._runtime.internals import tree_map
from lightning_unlearn.errors import UnlearnError, some

Combine = Callable[[Sequence[Tensor]], Tensor]


class CannotCombine(UnlearnError):
    def __init__(self, what: str, mend: str = "") -> None:
        mend = mend or (
            "Return tensors of one shape, alone or in tuples, dicts or dataclasses, and build "
            "anything else from them in a method that calls self(x)."
        )
        super().__init__(f"The members' outputs cannot be combined: {what}. {mend}")


def is_being_exported() -> bool:
    """Whether a tracer or a compiler is recording the call, which must then be a plain one."""
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())


def map_together(leaf: Callable[..., Any], *trees: Any) -> Any:
    """Like torch's ``tree_map``, which takes dataclasses and others' mappings for leaves."""
    if isinstance(trees[0], Tensor):
        return leaf(*trees)
    return tree_map(partial(_in_record, leaf), *trees)


def combine_outputs(outputs: Sequence[Any], combine: Combine) -> Any:
    """``combine`` gets the members' tensors at one place, all of one shape."""
    try:
        return map_together(partial(_combine_leaves, combine), *outputs)
    except (ValueError, KeyError) as error:
        layouts = {repr(map_together(lambda _: ..., output)) for output in outputs}
        if len(layouts) == 1:
            raise
        raise CannotCombine("they differ in their lengths or keys") from error


def _in_record(leaf: Callable[..., Any], *values: Any) -> Any:
    first = values[0]
    if isinstance(first, Tensor | type) or any(type(value) is not type(first) for value in values):
        return leaf(*values)
    if isinstance(first, MutableMapping):
        fields, put = [dict(value) for value in values], type(first).__setitem__
    elif dataclasses.is_dataclass(first) or isinstance(first, SimpleNamespace):
        fields, put = [_fields(value) for value in values], object.__setattr__
    else:
        return leaf(*values)
    rebuilt: Any = copy.copy(first)
    for name, value in map_together(leaf, *fields).items():
        put(rebuilt, name, value)
    return rebuilt


def _fields(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return vars(record)
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _combine_leaves(combine: Combine, *values: Any) -> Any:
    first = values[0]
    kinds = set(map(type, values))
    if len(kinds) > 1 and not all(issubclass(kind, Tensor) for kind in kinds):
        names = sorted(kind.__name__ for kind in kinds)
        raise CannotCombine(f"they are of the types {some(names)}")
    if isinstance(first, Tensor):
        # While tracing, sizes are tensors, and comparing them would warn.
        for value in () if torch.jit.is_tracing() else values:
            if value.shape != first.shape:
                raise CannotCombine(f"they have the shapes {[*first.shape]} and {[*value.shape]}")
        return combine(values)
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biuf":
        array = _combine_leaves(combine, *map(torch.tensor, values)).numpy()
        return array if isinstance(first, np.ndarray) else array[()]
    if isinstance(first, np.ndarray) and all(value.shape == first.shape for value in values):
        return np.vectorize(_commonest, otypes=[object])(*values).astype(np.result_type(*values))
    if isinstance(first, float):
        return first if len(set(values)) == 1 else fmean(values)
    if isinstance(first, int | str | bytes | Enum):
        return _commonest(*values)
    if all(value is first or (value == first) is True for value in values):
        return first
    if hasattr(first, "reorder_cache"):
        # A language model's cache serves only the member that filled it.
        return None
    raise CannotCombine(f"they hold a {type(first).__name__}")


def _commonest(*values: Any) -> Any:
    return Counter(values).most_common(1)[0][0]
