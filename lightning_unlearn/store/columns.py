"""A dataset's ids and subjects, packed: ten million Python strings would take 700 MB."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, SupportsIndex, overload

import numpy as np

from lightning_unlearn.store.ids import canonical_ids, encoded, pages_of
from lightning_unlearn.store.numbers import Numbers

# No UTF-8 holds this byte.
_END = b"\xff"


class Ids(Sequence[str]):
    """Canonical ids. A copy, so later changes to the user's sequence cannot reach it."""

    def __init__(self, values: Iterable[Any], what: str = "ids") -> None:
        self._integers = _as_integers(values)
        self._text = b""
        if self._integers is None:
            pages = (encoded(canonical_ids(page, what)) for page in pages_of(values))
            self._text = b"".join(_END.join(page) + _END for page in pages)
        self._count = self._text.count(_END) if self._integers is None else len(self._integers)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, position: slice) -> list[str]: ...

    def __getitem__(self, position: SupportsIndex | slice) -> str | list[str]:
        chosen = range(self._count)[position]
        if isinstance(chosen, range):
            return self.at(np.arange(chosen.start, chosen.stop, chosen.step))
        if self._integers is not None:
            return str(self._integers[chosen])
        return _decoded(self._text[self._starts[chosen] : self._starts[chosen + 1] - 1])

    def __iter__(self) -> Iterator[str]:
        if self._integers is not None:
            return map(str, chain.from_iterable(pages_of(self._integers)))
        return map(_decoded, chain.from_iterable(self.encoded_pages()))

    def at(self, positions: Numbers) -> list[str]:
        """The ids of many rows, quicker than one at a time."""
        if isinstance(self._integers, range):
            integers = self._integers
            return [str(integers[position]) for position in positions.tolist()]
        if self._integers is not None:
            return list(map(str, self._integers[positions].tolist()))
        starts, ends = self._starts[positions].tolist(), self._starts[positions + 1].tolist()
        texts = (self._text[start : end - 1] for start, end in zip(starts, ends, strict=True))
        return [text.decode("utf-8", "surrogatepass") for text in texts]

    def encoded_pages(self) -> Iterator[list[bytes]]:
        """The UTF-8 of each id, some thousands at a time."""
        if self._integers is not None:
            for page in pages_of(self._integers):
                yield (b"%d " * len(page) % tuple(page)).split()
        start = 0
        while start < len(self._text):
            end = self._text.find(_END, min(start + (1 << 16), len(self._text) - 1))
            yield self._text[start:end].split(_END)
            start = end + 1

    @cached_property
    def fingerprint(self) -> tuple[str, object]:
        """Equal only for the same ids in the same order."""
        if isinstance(self._integers, range):
            return "range", self._integers
        if self._integers is None:
            return "text", hashlib.sha256(self._text).digest()
        return self._integers.dtype.str, hashlib.sha256(self._integers.data).digest()

    @cached_property
    def _starts(self) -> Numbers:
        ends = np.flatnonzero(np.frombuffer(self._text, np.uint8) == _END[0])
        return np.concatenate([[0], ends + 1])


class Subjects(Sequence[list[str]]):
    """Each row's subjects. ``names`` holds them all, one row's after another's."""

    def __init__(self, values: Any, what: str = "subjects") -> None:
        self._count, self._starts = len(values), None
        if _holds_integers(values) or all(map(_one_each, pages_of(values))):
            self.names = Ids(values, what)
            return
        counts = [0]

        def each_name() -> Iterator[str]:
            for value in chain.from_iterable(pages_of(values)):
                names = dict.fromkeys(canonical_ids(value, what))
                counts.append(len(names))
                yield from names

        self.names = Ids(each_name(), what)
        self._starts = np.cumsum(counts)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: SupportsIndex) -> list[str]: ...

    @overload
    def __getitem__(self, position: slice) -> list[list[str]]: ...

    def __getitem__(self, position: SupportsIndex | slice) -> list[str] | list[list[str]]:
        chosen = range(self._count)[position]
        if isinstance(chosen, range):
            return [self[row] for row in chosen]
        if self._starts is None:
            return [self.names[chosen]]
        return self.names[self._starts[chosen] : self._starts[chosen + 1]]

    def __iter__(self) -> Iterator[list[str]]:
        names = iter(self.names)
        if self._starts is None:
            return ([name] for name in names)
        bounds = pairwise(chain.from_iterable(pages_of(self._starts)))
        return (list(islice(names, end - start)) for start, end in bounds)

    @property
    def rows(self) -> Numbers:
        """The row of each of ``names``."""
        rows = np.arange(self._count)
        return rows if self._starts is None else np.repeat(rows, np.diff(self._starts))


def _holds_integers(values: Any) -> bool:
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iu"


def _as_integers(values: Any) -> range | np.ndarray | None:
    if isinstance(values, range):
        return values
    if _holds_integers(values):
        return _narrowed(values)
    is_filled = isinstance(values, list | tuple) and len(values)
    if is_filled and type(values[0]) is int and set(map(type, values)) == {int}:
        try:
            return _narrowed(np.fromiter(values, np.int64, len(values)))
        except OverflowError:
            return None
    return None


def _narrowed(integers: np.ndarray) -> np.ndarray:
    """A copy, of half the size where that holds them."""
    fits = len(integers) and 0 <= int(integers.min()) <= int(integers.max()) < 2**32
    return np.array(integers, np.uint32 if fits else integers.dtype)


def _one_each(page: list[Any]) -> bool:
    return all(issubclass(kind, str | int | np.integer) for kind in set(map(type, page)))


def _decoded(text: bytes) -> str:
    return text.decode("utf-8", "surrogatepass")
