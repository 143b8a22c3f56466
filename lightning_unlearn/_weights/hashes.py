"""Hashes of weights."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor, nn

from lightning_unlearn._weights.split.modules import is_split, split_state
from lightning_unlearn._weights.split.tensors import as_split, split_names, whole

State = dict[str, Any]
"""A ``state_dict``: tensors, and whatever a module keeps as extra state."""
# A large graph's adjacency matrix would not fit in memory.
_MOST_MADE_DENSE = 2**28


def weights_hash(module: nn.Module | Mapping[str, Any]) -> str:
    """SHA-256 of the names, dtypes, shapes and values in a module's ``state_dict``.

    It does not depend on the device, the memory layout or the order of the names. Nor does it
    depend on how FSDP has split the weights among ranks, but then every rank must call it.
    """
    state = state_dict_of(module) if isinstance(module, nn.Module) else module
    return combine_digests(digests_of(state))


def state_dict_of(module: nn.Module) -> State:
    return split_state(module) if is_split(module) else module.state_dict()


def digests_of(state: Mapping[str, Any]) -> dict[str, str]:
    if names := split_names(state):
        return _digests_across_ranks(state, names)
    return {name: digest_of(value) for name, value in state.items()}


def _digests_across_ranks(state: Mapping[str, Any], split: list[str]) -> dict[str, str]:
    """The ranks hash side by side, one whole tensor each. Of the rest, the first's counts."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    own = {name: digest_of(state[name]) for name in state.keys() - set(split)}
    for first in range(0, len(split), size):
        kept = {}
        for place, name in enumerate(split[first : first + size]):
            gathered = as_split(state[name]).gather()
            if place == rank:
                kept[name] = gathered
        own |= digests_of(kept)
    everyones: list[Any] = [None] * size
    torch.distributed.all_gather_object(everyones, own)
    merged = {name: digest for theirs in reversed(everyones) for name, digest in theirs.items()}
    return {name: merged[name] for name in state}


def combine_digests(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()


def digest_of(value: Any) -> str:
    """SHA-256 of one tensor's dtype, shape and bytes, or of a plain value that holds tensors."""
    value = whole(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        header, body = f"{value.dtype.str}{value.shape}", value.tobytes()
    elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        header, body = f"{value.dtype}{tuple(value.shape)}", bytes_of(value)
    elif isinstance(value, Mapping):
        parts = {repr(key): digest_of(item) for key, item in value.items()}
        header, body = "mapping", combine_digests(parts).encode()
    elif isinstance(value, list | tuple):
        header, body = "sequence", "".join(map(digest_of, value)).encode()
    else:
        header, body = "value", repr(value).encode()
    digest = hashlib.sha256(header.encode() + b"\0")
    digest.update(body)
    return digest.hexdigest()


def bytes_of(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided and tensor.numel() > _MOST_MADE_DENSE:
        entries = tensor.to_sparse().coalesce()
        return np.concatenate([bytes_of(entries.indices()), bytes_of(entries.values())])
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()
