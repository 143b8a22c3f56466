"""A split state as one ordinary file of the store, written and read a tensor at a time."""

import json
import mmap
import tempfile
from collections.abc import Mapping
from typing import IO, Any

import safetensors.torch
import torch.distributed

from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn._weights.hashes import bytes_of
from lightning_unlearn._weights.split.tensors import SplitTensor
from lightning_unlearn._weights.state_files import header_of, nested, unnested
from lightning_unlearn.store import Store
from lightning_unlearn.store.files import explain_write_errors

_mapping_stores: Remembered[bool] = Remembered()


def gathered_file(state: Mapping[str, Any]) -> Any:
    """On the first rank, bytes that ``from_bytes`` reads, mapped from a file without a name."""
    tensors, nesting = unnested(state)
    # The widest come first, so that each is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    is_first, failure = torch.distributed.get_rank() == 0, None
    with tempfile.TemporaryFile(buffering=0) as file:
        if is_first:
            failure = _write(file, _header(ordered, nesting))
        for tensor in ordered.values():
            gathered = tensor.gather() if isinstance(tensor, SplitTensor) else tensor
            if is_first and not failure:
                failure = _write(file, bytes_of(gathered))
        # The other ranks were waiting in each gather, so a full disk is told only now.
        told = [failure]
        torch.distributed.broadcast_object_list(told)
        if told[0]:
            with explain_write_errors(tempfile.gettempdir()):
                raise told[0]
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if is_first else b""


def _write(file: IO[bytes], data: Any) -> OSError | None:
    rest = memoryview(data)
    try:
        while len(rest):
            rest = rest[file.write(rest) :]
    except OSError as error:
        return error
    return None


def _header(tensors: Mapping[str, Any], nesting: str) -> bytes:
    """The safetensors library writes only what is in memory all at once."""
    header: dict[str, Any] = {"__metadata__": {"tree": nesting}}
    end = 0
    for name, tensor in tensors.items():
        sample = safetensors.torch.save({name: torch.zeros(1, dtype=tensor.dtype)})
        start, end = end, end + tensor.numel() * tensor.dtype.itemsize
        place = {"shape": list(tensor.shape), "data_offsets": [start, end]}
        header[name] = header_of(sample)[name] | place
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def map_files_of(store: Store) -> None:
    """From now on its tensors are read from the disk as they are used."""
    _mapping_stores.set(store, True)


def maps_files(store: Store) -> bool:
    return bool(_mapping_stores.get(store))


def mapped_state(store: Store, digest: str) -> Any:
    objects = store.journal.objects
    if not objects.intact(digest):
        # It says what is wrong.
        objects.get(digest)
    with safetensors.safe_open(objects.path(digest), "pt") as file:
        return nested(file.metadata()["tree"], file.get_tensor)
