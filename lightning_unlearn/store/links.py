"""Which samples each subject owns, and which packed rows hold each sample."""

from collections.abc import Callable

import numpy as np

from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, union, without

_LINKS_A_BLOB = 1 << 20
_TARGET_BITS = 32
_TARGET_MASK = (1 << _TARGET_BITS) - 1


class Links:
    """Pairs of numbers, kept in the journal entries of one ``kind``, whose ``blobs`` hold them."""

    def __init__(self, journal: Journal, kind: str, blobs: Callable[[], list[str]]) -> None:
        self._journal, self._kind, self._blobs = journal, kind, blobs
        self.free_memory()

    @property
    def nbytes(self) -> int:
        return self._loaded[1].nbytes

    def add(self, sources: Numbers, targets: Numbers) -> None:
        with self._journal.transaction():
            new = without(as_set(sources << _TARGET_BITS | targets), self._pairs())
            for start in range(0, len(new), _LINKS_A_BLOB):
                data = new[start : start + _LINKS_A_BLOB].astype("<i8").tobytes()
                self._journal.append(self._kind, blob=self._journal.ledger.put(data))

    def follow(self, sources: Numbers) -> tuple[Numbers, Numbers]:
        """Each target of ``sources``, and the place in ``sources`` that leads to it."""
        if not (len(sources) and len(pairs := self._pairs_of(sources))):
            return NO_NUMBERS, NO_NUMBERS
        starts = np.searchsorted(pairs, sources << _TARGET_BITS)
        counts = np.searchsorted(pairs, (sources + 1) << _TARGET_BITS) - starts
        places = np.repeat(np.arange(len(sources)), counts)
        offsets = np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
        return pairs[starts[places] + offsets] & _TARGET_MASK, places

    def sources(self) -> Numbers:
        return as_set(self._pairs() >> _TARGET_BITS)

    def targets(self) -> Numbers:
        return as_set(self._pairs() & _TARGET_MASK)

    def free_memory(self) -> None:
        self._loaded: tuple[list[str], Numbers] = ([], NO_NUMBERS)

    def _pairs_of(self, sources: Numbers) -> Numbers:
        """Sorted pairs, with all of theirs. For a few, a large remote blob is not fetched."""
        ledger, blobs = self._journal.ledger, self._blobs()
        if self._loaded[0] == blobs:
            return self._loaded[1]
        known = sources[sources >= 0]
        bounds = (np.concatenate([known, known + 1]) << _TARGET_BITS).astype("<i8")
        parts = [ledger.in_part(blob, len(bounds)) for blob in blobs]
        if not any(parts):
            return self._pairs()
        pieces = [ledger.get(blob) for blob, part in zip(blobs, parts, strict=True) if not part]
        for part in filter(None, parts):
            starts, stops = (8 * part.places(bounds)[0]).reshape(2, -1).tolist()
            pieces += map(part.read, starts, stops)
        return as_set(np.frombuffer(b"".join(pieces), "<i8"))

    def _pairs(self) -> Numbers:
        blobs = self._blobs()
        if self._loaded[0] != blobs:
            pairs = union(np.frombuffer(self._journal.ledger.get(blob), "<i8") for blob in blobs)
            self._loaded = (list(blobs), pairs)
        return self._loaded[1]
