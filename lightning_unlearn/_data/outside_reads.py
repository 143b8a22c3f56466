"""Noticing when a hook reads the training data by itself, outside the training loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any

import numpy as np
from torch import Tensor

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import capturing, own_reads
from lightning_unlearn._data.loaders import Mask, is_stream
from lightning_unlearn._data.rows import parts_of
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import Numbers, union
from lightning_unlearn.store.registry import UNKNOWN


class OutsideReads:
    """Records such reads, and keeps erased rows out of them.

    A hook that iterates one of the user's loaders gets it without the erased rows. One that indexes
    a dataset cannot be given another row, so asking for an erased one raises. Python looks these
    methods up on the class, so that is where they are watched.
    """

    def __init__(self) -> None:
        self._watched: dict[int, Any] = {}
        self._patched: set[type] = set()
        self._exits = ExitStack()
        self._read: dict[int, Mask] = {}
        self._batches: list[Numbers] = []
        self._known: tuple[FitData, Erased] | None = None
        self._barred: dict[int, Mask] = {}
        self._copies: dict[int, Any] = {}

    @contextmanager
    def watching(self, loaders: list[Any]) -> Iterator[None]:
        try:
            self._watch(loaders)
            yield
        finally:
            self._exits.close()
            self._patched.clear()

    def follow(self, fit_data: FitData, erased: Erased) -> None:
        """From now on rows have ids. Call it while watching, for each new ``fit_data``."""
        self._known, self._barred, self._copies = (fit_data, erased), {}, {}
        self._watch([*fit_data.train, *fit_data.val])
        for key, read in self._read.items():
            self._refuse_erased(self._watched[key], read)

    def take(self) -> Numbers:
        """The samples that were read since the last call."""
        found = self._batches
        for key, read in self._read.items():
            for catalogue, span in self._places(self._watched[key]):
                found.append(catalogue.numbers[span][read])
        self._read, self._batches = {}, []
        samples = union(found)
        return samples[samples != UNKNOWN]

    def _watch(self, loaders: list[Any]) -> None:
        for loader in (loader for loader in loaders if not is_stream(loader)):
            self._patch(loader, __iter__=self._iterate)
            for part in parts_of(loader.dataset):
                if not isinstance(part, Tensor | np.ndarray):
                    self._patch(part, __getitem__=self._index, __getitems__=self._index)

    def _patch(self, owner: Any, **handlers: Callable[..., Any]) -> None:
        self._watched[id(owner)], kind = owner, type(owner)
        if kind in self._patched:
            return
        self._patched.add(kind)
        for name in (name for name in handlers if callable(getattr(kind, name, None))):
            own = vars(kind).get(name)
            undo = partial(setattr, kind, name, own) if own else partial(delattr, kind, name)
            # A built-in class, such as list, cannot be watched.
            with suppress(TypeError):
                setattr(kind, name, _watched(getattr(kind, name), handlers[name], self._watched))
                self._exits.callback(undo)

    def _iterate(self, original: Callable[..., Any], loader: Any) -> Any:
        if self._known is None:
            return original(loader)
        fit_data, erased = self._known
        if id(loader) not in self._copies:
            samples = fit_data.samples(loader)
            self._copies[id(loader)] = capturing(
                fit_data.without_erased(loader, "train", erased),
                lambda indices: self._batches.append(samples[indices]),
            )
        return original(self._copies[id(loader)])

    def _index(self, original: Callable[..., Any], part: Any, index: Any) -> Any:
        if id(part) not in self._read:
            self._read[id(part)] = np.zeros(len(part), bool)
        positions = _positions(index, len(part))
        self._refuse_erased(part, positions)
        self._read[id(part)][positions] = True
        return original(part, index)

    def _places(self, part: Any) -> list[tuple[Any, slice]]:
        catalogues = self._known[0].catalogues if self._known else []
        return [(c, span) for c in catalogues if (span := c.rows.span(part)) is not None]

    def _refuse_erased(self, part: Any, positions: Any) -> None:
        for catalogue, span in self._places(part):
            assert self._known is not None
            if id(part) not in self._barred:
                self._barred[id(part)] = catalogue.barred(self._known[1])[span]
            barred = self._barred[id(part)][positions]
            if barred.any():
                rows = np.arange(span.start, span.stop)[positions][barred]
                raise UnlearnError(
                    f"A hook reads the erased rows {some(catalogue.ids.at(rows))} straight from "
                    f"the {type(part).__name__}, outside the training loop, so they would be back "
                    "in the model. Pass a module and data that are built without them, or use a "
                    "recipe. Or have the hook iterate a loader, which leaves erased rows out."
                )


def _watched(
    original: Callable[..., Any], handler: Callable[..., Any], watched: dict[int, Any]
) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if own_reads.depth or kwargs or id(self) not in watched:
            return original(self, *args, **kwargs)
        return handler(original, self, *args)

    return method


def _positions(index: Any, length: int) -> Any:
    """Any index that names no rows, such as a column's name, counts as all of them."""
    if isinstance(index, slice):
        return index
    with suppress(TypeError, ValueError, RuntimeError):
        array = np.asarray(index).reshape(-1)
        if array.dtype.kind in "iu":
            return array[(-length <= array) & (array < length)]
        if array.dtype.kind == "b" and len(array) == length:
            return array
    return slice(None)
