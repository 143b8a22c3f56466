"""The ledger's larger blobs. Each page has a checksum, so that a few can be read alone."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.store.files import write_atomically
from lightning_unlearn.store.ledger import damaged
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.store.remote.bucket import Bucket, at_once

_PAGE = 2048
_CHECKSUM = 4
_FIRST_BYTES, _LAST_BYTES = 17, 16
"""Enough for the first and last of some tokens, or for a set's kind and its first number."""
_MOST_SEARCHES = 64
_PAGES_A_SEARCH = 4
_INTERPOLATIONS = 8


def described(data: bytes) -> list[int | str]:
    """What the log says of a blob."""
    return [len(data), data[:_FIRST_BYTES].hex(), data[-_LAST_BYTES:].hex()]


class Blob:
    """The key ``blobs/<digest>``, and its copy in the cache. Reading its ends costs no call."""

    def __init__(
        self, bucket: Bucket, folder: Path, digest: str, size: int, first: str, last: str
    ) -> None:
        self._bucket, self._folder, self._digest, self.size = bucket, folder, digest, size
        self._first, self._last, self._key = (
            bytes.fromhex(first),
            bytes.fromhex(last),
            f"blobs/{digest}",
        )
        self._pages: dict[int, bytes] = {}

    def upload(self, data: bytes) -> None:
        pages = (data[start : start + _PAGE] for start in range(0, len(data), _PAGE))
        stored = b"".join(page + self._checksum(n, page) for n, page in enumerate(pages))
        self._bucket.write(self._key, stored)
        write_atomically(self._folder / self._key, data)

    def whole(self, *, from_cache: bool) -> bytes:
        path = self._folder / self._key
        with suppress(OSError):
            if from_cache and hashlib.sha256(data := path.read_bytes()).hexdigest() == self._digest:
                return data
        data = b"".join(self._checked(0, self._bucket.read_sized(self._key, self.size)))
        if hashlib.sha256(data).hexdigest() != self._digest:
            raise self._damaged()
        write_atomically(path, data)
        return data

    def is_cheaper_in_part(self, searches: int) -> bool:
        """Whether that many searches, and those before, move much less than the whole."""
        pages = len(self._pages) + _PAGES_A_SEARCH * searches
        is_few = searches <= _MOST_SEARCHES and pages * _PAGE < self.size
        return is_few and not (self._folder / self._key).exists()

    def read(self, start: int, stop: int) -> bytes:
        if stop <= max(start, len(self._first)):
            return self._first[start:stop]
        if start >= (tail := self.size - len(self._last)):
            return self._last[start - tail : stop - tail]
        numbers = range(start // _PAGE, -(-stop // _PAGE))
        if not all(number in self._pages for number in numbers):
            ends = (number * (_PAGE + _CHECKSUM) for number in (numbers.start, numbers.stop))
            pages = self._checked(numbers.start, self._bucket.read(self._key, *ends))
            if sum(map(len, pages)) != min(numbers.stop * _PAGE, self.size) - numbers.start * _PAGE:
                raise self._damaged()
            self._pages.update(zip(numbers, pages, strict=True))
        skipped = numbers.start * _PAGE
        return b"".join(self._pages[number] for number in numbers)[start - skipped : stop - skipped]

    def bytes_at(self, places: Numbers) -> NDArray[np.uint8]:
        found = at_once(lambda place: self.read(place, place + 1), places.tolist())
        return np.frombuffer(b"".join(found), np.uint8)

    def places(self, values: NDArray[Any], offset: int = 0) -> tuple[Numbers, NDArray[np.bool_]]:
        """Where each value belongs among the blob's sorted items, and whether it is there.

        The items are tokens, or integers that are not negative. They have the dtype of ``values``,
        and begin at byte ``offset``.
        """
        width, packed = values.itemsize, values.tobytes()
        order: Literal["big", "little"] = "big" if values.dtype.kind == "S" else "little"

        def item(place: int) -> int:
            start = offset + place * width
            return int.from_bytes(self.read(start, start + width), order)

        wanted = (
            int.from_bytes(packed[n : n + width], order) for n in range(0, len(packed), width)
        )
        found = at_once(partial(_search, item, (self.size - offset) // width), wanted)
        places, is_there = np.array(found, np.int64).reshape(-1, 2).T
        return places, is_there.astype(bool)

    def _checked(self, first: int, stored: bytes | None) -> list[bytes]:
        if stored is None:
            raise damaged(self._bucket.url, f"{self._key} is missing")
        pages = []
        for number, start in enumerate(range(0, len(stored), _PAGE + _CHECKSUM), first):
            piece = stored[start : start + _PAGE + _CHECKSUM]
            pages.append(piece[:-_CHECKSUM])
            if piece[-_CHECKSUM:] != self._checksum(number, pages[-1]):
                raise self._damaged()
        return pages

    def _checksum(self, number: int, page: bytes) -> bytes:
        return zlib.crc32(page, int(self._digest[:8], 16) ^ number).to_bytes(_CHECKSUM)

    def _damaged(self) -> Exception:
        return damaged(self._bucket.url, f"blob {self._digest[:12]} was edited: it fails its check")


def _search(item: Callable[[int], int], count: int, value: int) -> tuple[int, bool]:
    """Hashes are spread evenly, so interpolating finds one's page in two or three reads."""
    low, high, steps = 0, count - 1, 0
    if value <= item(low):
        return low, value == item(low)
    if value > item(high):
        return count, False
    while high - low > 1:
        guess = low + (value - item(low)) * (high - low) // (item(high) - item(low))
        # Halving now and then bounds the steps where the items are not even.
        if (steps := steps + 1) > _INTERPOLATIONS and steps % 2:
            guess = (low + high) // 2
        guess = min(max(guess, low + 1), high - 1)
        low, high = (guess, high) if item(guess) < value else (low, guess)
    return high, item(high) == value
