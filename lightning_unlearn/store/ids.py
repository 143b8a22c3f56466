"""Ids as users give them, and the keyed tokens that stand for them in a store."""

import hashlib
import operator
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import UnlearnError, some

TOKEN_BYTES = 16
TOKEN = np.dtype(f"S{TOKEN_BYTES}")

Kind = Literal["sample", "subject", "path", "content"]
Tokens = NDArray[np.bytes_]

_PAGE = 2048
_HASHES_AT_ONCE = 256


def canonical_id(value: Any, what: str = "ids") -> str:
    """The text that ``value`` compares as: 7, "7" and a tensor's 7 are one id."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, str):
        if not value.strip():
            raise UnlearnError(f"{what} holds a blank value, {value!r}. Give each one a name.")
        return unicodedata.normalize("NFC", value)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(operator.index(value))
    if isinstance(value, float):
        raise UnlearnError(
            f"{what} holds the float {value!r}. Ids are integers or strings, since a float may "
            "have lost digits. Convert with int() or str(), or read the column as text."
        )
    raise UnlearnError(
        f"{what} holds {value!r}, a {type(value).__name__}. Ids are integers or strings: "
        "convert it with int() or str()."
    )


def canonical_ids(values: Any, what: str = "ids") -> list[str]:
    """Canonical text for any collection of ids, or for one bare id."""
    if values is None:
        return []
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        values = [values]
    values = list(values)
    if _are_canonical(values):
        return values
    return [str(value) if type(value) is int else canonical_id(value, what) for value in values]


def distinct_ids(values: Any, what: str = "ids") -> list[str]:
    """Canonical ids in their order, each once."""
    return list(dict.fromkeys(canonical_ids(values, what)))


def require_unique(ids: Sequence[str], what: str = "ids") -> None:
    if len(set(ids)) != len(ids):
        repeated = [text for text, count in Counter(ids).items() if count > 1]
        raise UnlearnError(
            f"{what} has duplicates: {some(repeated)}. Each row needs an id of its own; to group "
            "the rows of one person, pass that column as subjects=."
        )


def pages_of(values: Iterable[Any]) -> Iterator[list[Any]]:
    """Python values, so few at a time that a large array is never a list as a whole."""
    if isinstance(values, np.ndarray):
        for start in range(0, len(values), _PAGE):
            yield values[start : start + _PAGE].tolist()
    else:
        remaining = iter(values)
        while page := list(islice(remaining, _PAGE)):
            yield page


def encoded(texts: list[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeEncodeError:
        # A file's name that is not valid Unicode.
        return [text.encode("utf-8", "surrogatepass") for text in texts]


def hash_each(start: hashlib.blake2b, pages: Iterable[list[bytes]]) -> bytearray:
    """The digests of ``start`` continued with each message, one after another."""
    packed, blake2b = bytearray(), hashlib.blake2b
    for page in pages:
        for first in range(0, len(page), _HASHES_AT_ONCE):
            # With map, no Python code runs for each message.
            messages = page[first : first + _HASHES_AT_ONCE]
            states = list(map(blake2b.copy, repeat(start, len(messages))))
            deque(map(blake2b.update, states, messages), maxlen=0)
            packed += b"".join(map(blake2b.digest, states))
    return packed


def tokens_of(key: bytes, kind: Kind, ids: Iterable[str]) -> Tokens:
    """Keyed BLAKE2b of each canonical id's UTF-8, personalised with ``kind``."""
    return tokens_of_pages(key, kind, map(encoded, pages_of(ids)))


def tokens_of_pages(key: bytes, kind: Kind, pages: Iterable[list[bytes]]) -> Tokens:
    start = hashlib.blake2b(key=key, person=kind.encode(), digest_size=TOKEN_BYTES)
    return np.frombuffer(hash_each(start, pages), TOKEN)


def hex_tokens(tokens: Tokens) -> list[str]:
    # Indexing a NumPy bytes array drops trailing zero bytes, so slice the buffer.
    text, width = tokens.tobytes().hex(), 2 * TOKEN_BYTES
    return [text[start : start + width] for start in range(0, len(text), width)]


def _are_canonical(values: list[Any]) -> bool:
    # Nothing composes with a line break, so the whole is normal only if each part is.
    return (
        set(map(type, values)) == {str}
        and all(map(str.strip, values))
        and unicodedata.is_normalized("NFC", "\n".join(values))
    )
