"""Small numbers for samples and subjects, and which samples belong to which subject."""

from collections.abc import Iterable

import numpy as np

from lightning_unlearn.store.ids import TOKEN, Kind, Tokens, tokens_of
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains, union, without

UNKNOWN = -1
_BLOCK = 1 << 20
_SAMPLE_BITS = 32
_SAMPLE_MASK = (1 << _SAMPLE_BITS) - 1


class Registry:
    """Tokens lie in sorted blocks, and a token's number is its place among all of them."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._blocks: dict[str, Tokens] = {}
        self._links: tuple[list[str], Numbers] = ([], NO_NUMBERS)

    def tokens(self, kind: Kind, ids: Iterable[str]) -> Tokens:
        return tokens_of(self._journal.key, kind, ids)

    def numbers(self, kind: Kind, ids: Iterable[str]) -> Numbers:
        """The number of each canonical id, or ``UNKNOWN``."""
        return self.lookup(kind, self.tokens(kind, ids))

    def lookup(self, kind: Kind, tokens: Tokens) -> Numbers:
        numbers = np.full(len(tokens), UNKNOWN, np.int64)
        if not len(tokens):
            return numbers
        # Searching in nearly sorted order keeps each block in the processor's cache.
        order = np.argsort(np.ascontiguousarray(tokens).view(">u8")[::2])
        tokens, first = tokens[order], 0
        for block in self._blocks_of(kind):
            places = np.minimum(np.searchsorted(block, tokens), len(block) - 1)
            found = block[places] == tokens
            numbers[order[found]] = first + places[found]
            first += len(block)
        return numbers

    def register(self, kind: Kind, ids: Iterable[str]) -> Numbers:
        """The number of each canonical id, giving one to those that have none."""
        return self.register_tokens(kind, self.tokens(kind, ids))

    def register_tokens(self, kind: Kind, tokens: Tokens) -> Numbers:
        with self._journal.transaction():
            numbers = self.lookup(kind, tokens)
            is_new = numbers == UNKNOWN
            new, places = np.unique(tokens[is_new], return_inverse=True)
            numbers[is_new] = self.count(kind) + places
            for start in range(0, len(new), _BLOCK):
                blob = self.put_tokens(new[start : start + _BLOCK])
                self._journal.append("tokens.added", kind=kind, blob=blob)
        return numbers

    def count(self, kind: Kind) -> int:
        return sum(map(len, self._blocks_of(kind)))

    def tokens_at(self, kind: Kind, numbers: Numbers) -> Tokens:
        return np.concatenate([np.empty(0, TOKEN), *self._blocks_of(kind)])[numbers]

    def put_tokens(self, tokens: Tokens) -> str:
        return self._journal.ledger.put(np.sort(tokens).tobytes())

    def tokens_in(self, blob: str) -> Tokens:
        if blob not in self._blocks:
            self._blocks[blob] = np.frombuffer(self._journal.ledger.get(blob), TOKEN)
        return self._blocks[blob]

    def link(self, subjects: Numbers, samples: Numbers) -> None:
        """Record that ``samples[i]`` belongs to ``subjects[i]``."""
        with self._journal.transaction():
            new = without(as_set(subjects << _SAMPLE_BITS | samples), self._pairs())
            if len(new):
                blob = self._journal.ledger.put(new.astype("<i8").tobytes())
                self._journal.append("subjects.linked", blob=blob)

    def samples_of(self, subjects: Numbers) -> tuple[Numbers, Numbers]:
        """Each sample of ``subjects``, and the place in ``subjects`` of the one it belongs to."""
        pairs = self._pairs() if len(subjects) else NO_NUMBERS
        starts = np.searchsorted(pairs, subjects << _SAMPLE_BITS)
        counts = np.searchsorted(pairs, (subjects + 1) << _SAMPLE_BITS) - starts
        owners = np.repeat(np.arange(len(subjects)), counts)
        offsets = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return pairs[starts[owners] + offsets] & _SAMPLE_MASK, owners

    def have_subjects(self, samples: Numbers) -> bool:
        return bool(contains(as_set(self._pairs() & _SAMPLE_MASK), samples).all())

    def _blocks_of(self, kind: Kind) -> list[Tokens]:
        return [self.tokens_in(blob) for blob in self._journal.records.tokens[kind]]

    def _pairs(self) -> Numbers:
        blobs = self._journal.records.links
        if self._links[0] != blobs:
            pairs = union(np.frombuffer(self._journal.ledger.get(blob), "<i8") for blob in blobs)
            self._links = (list(blobs), pairs)
        return self._links[1]
