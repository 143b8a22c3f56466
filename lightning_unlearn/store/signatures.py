"""Canonical JSON (RFC 8785) with an Ed25519 signature."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from lightning_unlearn.store.keys import signer_of

_LARGEST_EXACT = 2**53 - 1


class Sealer:
    """Signs documents. A value that many of them share, as one object, is written out only once."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key, self._signer = key, signer_of(key.public_key())
        self._written: dict[int, tuple[Any, bytes, str]] = {}

    def seal(self, fields: Mapping[str, Any]) -> bytes:
        """A document of these fields, its ``signer``, and a ``signature`` of all the rest.

        Its ``checksums`` prove nothing. They let a failed check say which field was changed.
        """
        members, checksums = {}, {}
        for name, value in {**fields, "signer": self._signer}.items():
            if id(value) not in self._written:
                text = canonical(value)
                # Keeping the value keeps its id from being used again.
                self._written[id(value)] = value, text, _checksum(text)
            _, members[name], checksum = self._written[id(value)]
            checksums[name] = b'"%s"' % checksum.encode()
        members["checksums"] = _object_of(checksums)
        signature = self._key.sign(_object_of(members))
        return _object_of(members | {"signature": canonical(signature.hex())})


def seal(fields: Mapping[str, Any], key: Ed25519PrivateKey) -> bytes:
    """One signed document, as :meth:`Sealer.seal` makes it."""
    return Sealer(key).seal(fields)


def _object_of(members: Mapping[str, bytes]) -> bytes:
    """A canonical object from canonical values. Our fields' names are ASCII, so they sort alike."""
    return b"{%s}" % b",".join(b"%s:%s" % (_name(key), members[key]) for key in sorted(members))


@lru_cache(maxsize=256)
def _name(name: str) -> bytes:
    return canonical(name)


def is_signed(document: Mapping[str, Any]) -> bool:
    """Whether the document is unchanged since its own ``signer`` signed it."""
    fields = dict(document)
    try:
        signature = bytes.fromhex(fields.pop("signature"))
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(fields["signer"][len("ed25519:") :]))
        key.verify(signature, rfc8785.dumps(fields))
    except (InvalidSignature, KeyError, TypeError, ValueError, RecursionError):
        return False
    return fields["signer"] == signer_of(key)


def changed_fields(document: Mapping[str, Any]) -> list[str]:
    """The fields that were changed, added or removed, as far as the checksums tell."""
    recorded = document.get("checksums")
    if not isinstance(recorded, dict):
        return ["checksums"]
    names = (document.keys() | recorded.keys()) - {"checksums", "signature"}
    return sorted(
        name
        for name in names
        if name not in document or _checksum(canonical(document[name])) != recorded.get(name)
    )


def canonical(value: Any) -> bytes:
    return rfc8785.dumps(_portable(value))


def _checksum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:8]


def parse(text: str | bytes) -> Any:
    """JSON that every reader understands alike. Raises ``ValueError`` for any other."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_not_json)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        # A person would read the first, and a program would check the last.
        if name in members:
            raise ValueError(f"the field {name!r} stands twice")
        members[name] = value
    return members


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _portable(value: Any) -> Any:
    """Turn what canonical JSON cannot hold into text: NaN, infinities and very large numbers."""
    if isinstance(value, Mapping):
        return {str(name): _portable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int | float) and (abs(value) > _LARGEST_EXACT or math.isnan(value)):
        return str(value)
    return value
