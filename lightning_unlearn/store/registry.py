"""Small numbers for samples and subjects, and the links between them."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from lightning_unlearn.store.columns import Ids
from lightning_unlearn.store.ids import TOKEN, Kind, Tokens, tokens_of, tokens_of_pages
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.links import Links
from lightning_unlearn.store.memo import remembered
from lightning_unlearn.store.numbers import Numbers, as_set, contains, union, within, without
from lightning_unlearn.store.token_search import by_range, distinct, leading, places_in

UNKNOWN = -1
_FEW_BYTES = 64 << 20


class Registry:
    """Tokens lie in sorted blocks, and a token's number is its place among all of them."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._blocks: dict[str, Tokens] = {}
        self._owned = Links(journal, "subjects.linked", lambda: journal.records.links)
        self._packed = Links(journal, "samples.packed", lambda: journal.records.packs)

    def tokens(self, kind: Kind, ids: Iterable[str]) -> Tokens:
        key = self._journal.key
        if not isinstance(ids, Ids):
            return tokens_of(key, kind, ids)
        return remembered(
            ("tokens", key, kind, ids.fingerprint),
            lambda: tokens_of_pages(key, kind, ids.encoded_pages()),
        )

    def numbers(self, kind: Kind, ids: Iterable[str]) -> Numbers:
        """The number of each canonical id, or ``UNKNOWN``."""
        return self.lookup(kind, self.tokens(kind, ids))

    def identify(self, kind: Kind, ids: Ids) -> tuple[Numbers, Tokens]:
        """The numbers of a whole dataset's ids, and the tokens of those that have none."""
        tokens = cache(lambda: self.tokens(kind, ids))
        # A block's name is the hash of its tokens.
        blocks = tuple(self._journal.records.tokens[kind])
        numbers = remembered(
            ("numbers", self._journal.key, kind, ids.fingerprint, blocks),
            lambda: self.lookup(kind, tokens()),
        )
        is_new = numbers == UNKNOWN
        if not is_new.any():
            return numbers, np.empty(0, TOKEN)
        return numbers, tokens() if is_new.all() else tokens()[is_new]

    def lookup(self, kind: Kind, tokens: Tokens) -> Numbers:
        numbers = np.full(len(tokens), UNKNOWN, np.int64)
        for rows in by_range(tokens) if self._journal.records.tokens[kind] else ():
            # In sorted order, each block meets only the tokens in its range.
            rows = rows[np.argsort(leading(tokens[rows]))]
            ordered, first = tokens[rows], 0
            leads = leading(ordered)
            for blob in self._journal.records.tokens[kind]:
                if blob not in self._blocks and (
                    part := self._journal.ledger.in_part(blob, len(tokens))
                ):
                    near, size = slice(None), part.size // TOKEN.itemsize
                    places, found = part.places(ordered)
                elif size := len(block := self.tokens_in(blob)):
                    lowest, highest = leading(block[[0, -1]])
                    near = slice(leads.searchsorted(lowest), leads.searchsorted(highest, "right"))
                    places, found = places_in(block, ordered[near])
                else:
                    continue
                numbers[rows[near][found]] = first + places[found]
                first += size
        return numbers

    def register(self, kind: Kind, ids: Iterable[str]) -> Numbers:
        """The number of each canonical id, giving one to those that have none."""
        return self.register_tokens(kind, self.tokens(kind, ids))

    def register_tokens(self, kind: Kind, tokens: Tokens) -> Numbers:
        with self._journal.transaction():
            numbers = self.lookup(kind, tokens)
            count = self.count(kind)
            for rows in by_range(tokens):
                if len(rows := rows[numbers[rows] == UNKNOWN]):
                    new, places = distinct(tokens[rows])
                    numbers[rows] = count + places
                    count += len(new)
                    blob = self._journal.ledger.put(new.tobytes())
                    self._journal.append("tokens.added", kind=kind, blob=blob)
        return numbers

    def count(self, kind: Kind) -> int:
        return sum(map(len, self._blocks_of(kind)))

    def tokens_at(self, kind: Kind, numbers: Numbers) -> Tokens:
        numbers = np.asarray(numbers)
        tokens, first = np.empty(len(numbers), TOKEN), 0
        if not len(numbers):
            return tokens
        for block in self._blocks_of(kind):
            here = (first <= numbers) & (numbers < first + len(block))
            tokens[here] = block[numbers[here] - first]
            first += len(block)
        if numbers.min() < 0 or numbers.max() >= first:
            raise IndexError(f"The store has {first} {kind}s, and a number names none of them.")
        return tokens

    def put_tokens(self, tokens: Tokens) -> str:
        return self._journal.ledger.put(np.sort(tokens).tobytes())

    def tokens_in(self, blob: str) -> Tokens:
        if blob not in self._blocks:
            self._blocks[blob] = np.frombuffer(self._journal.ledger.get(blob), TOKEN)
        return self._blocks[blob]

    def link(self, subjects: Numbers, samples: Numbers) -> None:
        """Record that ``samples[i]`` belongs to ``subjects[i]``."""
        self._owned.add(subjects, samples)

    def samples_of(self, subjects: Numbers) -> tuple[Numbers, Numbers]:
        """Each sample of ``subjects``, and the place in ``subjects`` of the one it belongs to."""
        return self._owned.follow(subjects)

    def have_subjects(self, samples: Numbers) -> bool:
        """A packed row has them if each of its ids has."""
        owned = self._owned.targets()
        packed = self._packed.sources()
        whole = self.rows_covered(packed, within(packed, owned))
        return bool((contains(owned, samples) | contains(whole, samples)).all())

    def pack(self, samples: Numbers, rows: Numbers) -> None:
        """Record that the packed row ``rows[i]``, which is a sample too, holds ``samples[i]``."""
        self._packed.add(samples, rows)

    def rows_holding(self, samples: Numbers) -> tuple[Numbers, Numbers]:
        """Each packed row that holds one of ``samples``, and that one's place in ``samples``."""
        return self._packed.follow(samples)

    def rows_covered(self, samples: Numbers, part: Numbers) -> Numbers:
        """The packed rows that hold some of ``samples``, and none of them outside ``part``."""
        every, others = (self.rows_holding(own)[0] for own in (samples, without(samples, part)))
        return without(as_set(every), as_set(others))

    def unpacked(self, numbers: Numbers, samples: Numbers) -> Numbers:
        """``numbers``, with each packed row replaced by those of ``samples`` that it holds."""
        rows, places = self.rows_holding(samples)
        return union([without(numbers, as_set(rows)), samples[places[contains(numbers, rows)]]])

    def free_memory(self) -> None:
        """Give up the tables of a large store, which training does not need."""
        links = (self._owned, self._packed)
        held = sum(block.nbytes for block in self._blocks.values())
        if held + sum(table.nbytes for table in links) > _FEW_BYTES:
            self._blocks = {}
            for table in links:
                table.free_memory()

    def _blocks_of(self, kind: Kind) -> list[Tokens]:
        return [self.tokens_in(blob) for blob in self._journal.records.tokens[kind]]
