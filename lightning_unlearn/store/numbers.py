"""Sets and batches of sample numbers, and their packed forms.

A set is a sorted array without repeats.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from lightning_unlearn.store.remote.blobs import Blob

Numbers = NDArray[np.int64]
NO_NUMBERS: Numbers = np.empty(0, np.int64)

_STORED = np.dtype("<u4")
_LIST, _BITMAP = b"L", b"B"
_MERGE_FROM = 1 << 20


def as_set(numbers: ArrayLike) -> Numbers:
    ordered = np.sort(np.asarray(numbers, np.int64), axis=None)
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(ordered)]
    return ordered if is_first.all() else ordered[is_first]


def union(sets: Iterable[Numbers]) -> Numbers:
    """Merges as it goes, so that many epochs' batches need no more memory than two."""
    merged, waiting, count = NO_NUMBERS, [], 0
    for numbers in sets:
        waiting += [numbers] if len(numbers) else []
        count += len(numbers)
        if count > max(len(merged), _MERGE_FROM):
            merged, waiting, count = _merged(merged, waiting), [], 0
    return _merged(merged, waiting) if count else merged


def contains(ordered: NDArray[Any], values: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of ``values`` are in the sorted array ``ordered``."""
    if not (len(ordered) and len(values)):
        return np.zeros(len(values), bool)
    if ordered.dtype == values.dtype == np.int64 and _suits_a_table(ordered, len(values)):
        # One false entry at each end answers for all values beyond it.
        before = ordered[0] - 1
        table = np.zeros(ordered[-1] - before + 2, bool)
        table[ordered - before] = True
        return table.take(values - before, mode="clip")
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values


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


def contains_in_part(packed: "Blob", values: Numbers) -> NDArray[np.bool_]:
    """Which of ``values`` are in a packed set, of which only a few pages are read."""
    if packed.read(0, 1) == _LIST:
        return packed.places(values.astype(_STORED), offset=1)[1] & (values >= 0)
    places = 1 + values // 8
    inside = (values >= 0) & (places < packed.size)
    found = np.zeros(len(values), bool)
    found[inside] = packed.bytes_at(places[inside]) >> (7 - values[inside] % 8) & 1
    return found


def pack_batches(batches: Sequence[Numbers]) -> bytes:
    """The number of batches, the size of each, then every batch's samples in order."""
    header = np.array([len(batches), *map(len, batches)], np.int64)
    return np.concatenate([header, *batches]).astype(_STORED).tobytes()


def unpack_batches(packed: bytes) -> list[Numbers]:
    values = np.frombuffer(packed, _STORED).astype(np.int64)
    count = values[0]
    return np.split(values[1 + count :], np.cumsum(values[1:count])) if count else []


def unpack_visits(packed: bytes) -> Numbers:
    """The samples of all the batches, one after another."""
    values = np.frombuffer(packed, _STORED)
    return values[1 + int(values[0]) :].astype(np.int64)


def _merged(merged: Numbers, waiting: list[Numbers]) -> Numbers:
    new = without(np.concatenate(waiting), merged)
    return as_set(np.concatenate([merged, new])) if len(new) else merged


def _suits_a_table(ordered: Numbers, searches: int) -> bool:
    """Whether a flag for each number in its span costs less than a binary search for each value."""
    return len(ordered) <= 16 * searches and int(ordered[-1]) - int(ordered[0]) <= 32 * searches
