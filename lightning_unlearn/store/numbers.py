"""Sets and batches of sample numbers, and their packed forms.

A set is a sorted array without repeats.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]
NO_NUMBERS: Numbers = np.empty(0, np.int64)

_STORED = np.dtype("<u4")
_LIST, _BITMAP = b"L", b"B"


def as_set(numbers: ArrayLike) -> Numbers:
    ordered = np.sort(np.asarray(numbers, np.int64), axis=None)
    return ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)]]


def union(sets: Iterable[Numbers]) -> Numbers:
    filled = [numbers for numbers in sets if len(numbers)]
    return as_set(np.concatenate(filled)) if filled else NO_NUMBERS


def contains(ordered: NDArray[Any], values: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of ``values`` are in the sorted array ``ordered``."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)] == values


def within(values: Numbers, ordered: Numbers) -> Numbers:
    return values[contains(ordered, values)]


def without(values: Numbers, ordered: Numbers) -> Numbers:
    return values[~contains(ordered, values)]


def pack_set(numbers: Numbers) -> bytes:
    """A list or a bitmap, whichever is smaller."""
    if not len(numbers) or numbers[-1] // 8 >= len(numbers) * _STORED.itemsize:
        return _LIST + numbers.astype(_STORED).tobytes()
    bits = np.zeros(numbers[-1] + 1, bool)
    bits[numbers] = True
    return _BITMAP + np.packbits(bits).tobytes()


def unpack_set(packed: bytes) -> Numbers:
    if packed[:1] == _LIST:
        return np.frombuffer(packed, _STORED, offset=1).astype(np.int64)
    return np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8, offset=1)).view(bool))


def pack_batches(batches: Sequence[Numbers]) -> bytes:
    """The number of batches, the size of each, then every batch's samples in order."""
    header = np.array([len(batches), *map(len, batches)], np.int64)
    return np.concatenate([header, *batches]).astype(_STORED).tobytes()


def unpack_batches(packed: bytes) -> list[Numbers]:
    values = np.frombuffer(packed, _STORED).astype(np.int64)
    count = values[0]
    return np.split(values[1 + count :], np.cumsum(values[1:count])) if count else []
