"""Sorting and searching tokens by their first eight bytes, as integers: NumPy is slow on bytes.

Tokens that share those bytes are rare, and are then compared in full.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.store.ids import TOKEN_BYTES, Tokens
from lightning_unlearn.store.numbers import Numbers

_AT_ONCE = 1 << 20


def leading(tokens: Tokens) -> NDArray[np.uint64]:
    """Integers that sort as the tokens' first eight bytes do."""
    return _halves(tokens)[:, 0].astype(np.uint64)


def by_range(tokens: Tokens) -> Iterator[Numbers]:
    """The tokens' places, about a million at a time, in rising ranges of their first byte."""
    parts = min(-(-len(tokens) // _AT_ONCE), 256)
    first = np.ascontiguousarray(tokens).view(np.uint8)[::TOKEN_BYTES].copy()
    for part in range(parts):
        lowest, highest = 256 * part // parts, 256 * (part + 1) // parts - 1
        places = np.flatnonzero((lowest <= first) & (first <= highest))
        if len(places):
            yield places


def places_in(block: Tokens, tokens: Tokens) -> tuple[Numbers, NDArray[np.bool_]]:
    """Each token's place in the sorted ``block``, which is not empty, and whether it is there."""
    leads = leading(block) if len(tokens) * 64 >= len(block) else None
    if leads is not None and (leads[1:] > leads[:-1]).all():
        places = np.searchsorted(leads, leading(tokens))
    else:
        places = np.searchsorted(block, tokens)
    same = _halves(block.take(places, mode="clip")) == _halves(tokens)
    return places, same[:, 0] & same[:, 1]


def among(block: Tokens, tokens: Tokens) -> NDArray[np.bool_]:
    """Which of ``tokens`` are in the sorted ``block``."""
    found = np.zeros(len(tokens), bool)
    for start in range(0, len(tokens) if len(block) else 0, _AT_ONCE):
        found[start : start + _AT_ONCE] = places_in(block, tokens[start : start + _AT_ONCE])[1]
    return found


def distinct(tokens: Tokens) -> tuple[Tokens, Numbers]:
    """The tokens in order, each once, and the place there of each given one."""
    order = np.argsort(leading(tokens))
    ordered = tokens[order]
    differs = _halves(ordered[1:]) != _halves(ordered[:-1])
    if (differs[:, 1] & ~differs[:, 0]).any():
        return np.unique(tokens, return_inverse=True)
    is_first = np.concatenate([[True], differs[:, 0]])[: len(tokens)]
    places = np.empty(len(tokens), np.int64)
    places[order] = np.cumsum(is_first)
    places -= 1
    return ordered if is_first.all() else ordered[is_first], places


def may_repeat(tokens: Tokens) -> bool:
    leads = leading(tokens)
    leads.sort()
    return bool((leads[1:] == leads[:-1]).any())


def _halves(tokens: Tokens) -> NDArray[np.uint64]:
    return np.ascontiguousarray(tokens).view(">u8").reshape(-1, 2)
