"""Fingerprints of tensors that survive rounding: a few sums, with random signs, of one corner.

Distances between sketches estimate those between the tensors. A sketch has at most 64 numbers, and
at most one for every eight values, so the tensor cannot be recovered from it.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn._weights.lora import BASE, adapted_layers, products_for
from lightning_unlearn._weights.split.tensors import whole
from lightning_unlearn._weights.state_files import from_bytes, to_bytes

CORNER = 128
_FEWEST_SUMS, _MOST_SUMS, _VALUES_A_SUM = 8, 64, 8


@dataclass(frozen=True)
class Change:
    """The sketches of one tensor, with its adapters merged, before a training and after it.

    Where the effect of an adapter is not ``known``, ``after`` is ``before`` in 16 bits.
    """

    name: str
    shape: tuple[int, ...]
    before: np.ndarray
    after: np.ndarray
    known: bool = True


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose numbers are the weights themselves."""
    is_dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_dense and value.is_floating_point() and value.itemsize > 1 and not value.is_meta


def corner_of(tensor: Tensor) -> Tensor:
    """Its sides are powers of two, so that a few added tokens or classes leave it as it was."""
    rows = tensor.detach()[: _side(len(tensor))].flatten(1) if tensor.ndim > 1 else tensor[None]
    return rows.detach()[:, : _side(rows.shape[1])].to("cpu", torch.float32, copy=True)


def corners_of(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """All that sketching needs of a state. An adapter's factors are small, and stay whole."""
    gathered = ((name, whole(value)) for name, value in state.items())
    return {
        name: value.detach().to("cpu", copy=True) if ".lora_" in name else corner_of(value)
        for name, value in gathered
        if is_plain(value) and value.ndim and value.numel()
    }


def sketch_of(corner: Tensor) -> np.ndarray | None:
    """None for one that is too small to be told from others."""
    values = corner.numpy().astype(np.float64).ravel()
    sums = min(len(values) // _VALUES_A_SUM, _MOST_SUMS)
    if sums < _FEWEST_SUMS or not np.isfinite(values).all():
        return None
    # The scales of normalisation layers are all near 1, in every model.
    values -= values.mean()
    return (values * _signs()[: len(values)]).reshape(-1, sums).sum(0).astype(np.float32)


def changes_of(
    start: Mapping[str, Tensor],
    state: Mapping[str, Any],
    changed: Collection[str],
    adapters: Mapping[str, Any],
) -> list[Change]:
    """``start`` holds the corners of the starting weights."""
    layers = adapted_layers(start, changed)
    bases = [name for name in start if BASE in name and name.partition(BASE)[0] in layers]
    changes = []
    for name in dict.fromkeys([*filter(start.__contains__, changed), *bases]):
        old = corner_of(start[name])
        # A quantised base is frozen, and only the start has its values.
        new = corner_of(state[name]) if name in changed and is_plain(state[name]) else old
        merged = _merged(old, name, start, adapters), _merged(new, name, state, adapters)
        known = merged[0] is not None and merged[1] is not None
        old, new = cast(tuple[Tensor, Tensor], merged) if known else (old, old.bfloat16().float())
        before, after = sketch_of(old), sketch_of(new)
        if before is None or after is None or old.shape != new.shape:
            continue
        if not (known and old.equal(new)):
            changes.append(Change(name, tuple(old.shape), before, after, known))
    return changes


def pack_changes(changes: list[Change]) -> bytes:
    sums = np.concatenate([np.stack([own.before, own.after]) for own in changes], axis=1)
    tensors = [[own.name, own.shape, len(own.before), own.known] for own in changes]
    return to_bytes({"tensors": tensors, "sums": torch.from_numpy(sums)})


def unpack_changes(data: bytes) -> list[Change]:
    packed = from_bytes(data)
    ends = np.cumsum([size for _, _, size, _ in packed["tensors"]])
    parts = np.split(packed["sums"].numpy(), ends[:-1], axis=1)
    return [
        Change(name, shape, sums[0], sums[1], known)
        for (name, shape, _, known), sums in zip(packed["tensors"], parts, strict=True)
    ]


def _merged(
    corner: Tensor, name: str, state: Mapping[str, Any], adapters: Mapping[str, Any]
) -> Tensor | None:
    if (products := products_for(name, state, adapters)) is None:
        return None
    added = [corner_of(product.value(size=CORNER)) for product in products]
    return sum(added, corner) if all(own.shape == corner.shape for own in added) else None


def _side(length: int) -> int:
    return min(1 << max(length.bit_length() - 1, 0), CORNER)


@cache
def _signs() -> np.ndarray:
    """Stores depend on these, so they come from a hash and not from a library's generator."""
    data = hashlib.shake_128(b"lightning-unlearn sketch").digest(CORNER**2 // 8)
    return np.unpackbits(np.frombuffer(data, np.uint8)) * 2.0 - 1.0
