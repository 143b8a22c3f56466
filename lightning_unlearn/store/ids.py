"""Ids as users give them, and the keyed tokens that stand for them in a store."""

import hashlib
import operator
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import UnlearnError, some

TOKEN_BYTES = 16
TOKEN = np.dtype(f"S{TOKEN_BYTES}")

Kind = Literal["sample", "subject", "path", "content"]
Tokens = NDArray[np.bytes_]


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


def tokens_of(key: bytes, kind: Kind, ids: Iterable[str]) -> Tokens:
    """Keyed BLAKE2b of each canonical id's UTF-8, personalised with ``kind``."""
    fresh = hashlib.blake2b(key=key, person=kind.encode(), digest_size=TOKEN_BYTES).copy
    packed = bytearray()
    for text in ids:
        digest = fresh()
        digest.update(text.encode("utf-8", "surrogatepass"))
        packed += digest.digest()
    return np.frombuffer(packed, TOKEN)


def hex_tokens(tokens: Tokens) -> list[str]:
    # Indexing a NumPy bytes array drops trailing zero bytes, so slice the buffer.
    text, width = tokens.tobytes().hex(), 2 * TOKEN_BYTES
    return [text[start : start + width] for start in range(0, len(text), width)]
