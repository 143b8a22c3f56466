"""Nested state as one safetensors file, so that loading it can never run code.

Each tensor lies under its path, and the nesting as JSON in the metadata. A flat ``state_dict``
therefore gives a file that any safetensors reader opens.
"""

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lightning_unlearn._weights.split.tensors import SplitTensor
from lightning_unlearn.errors import UnlearnError

_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_LAYOUTS = {
    str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
}
_DTYPES = {name: kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)}


def to_bytes(tree: Any) -> bytes:
    tensors, nesting = unnested(tree)
    # Without any tensor, safetensors 0.4 writes a header that is not JSON.
    return safetensors.torch.save(tensors or {"none": torch.zeros(1)}, metadata={"tree": nesting})


def from_bytes(data: bytes) -> Any:
    try:
        return nested(header_of(data)["__metadata__"]["tree"], _Loaded(data))
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise UnlearnError(
            f"A stored file is not one that lightning-unlearn wrote ({error!r}). Restore the "
            "store from a backup."
        ) from error


def header_of(data: bytes) -> Any:
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def unnested(tree: Any) -> tuple[dict[str, Any], str]:
    """Its tensors by their paths, and the rest as JSON."""
    packer = _Packer()
    nesting = json.dumps(packer.pack(tree, ""), separators=(",", ":"))
    return packer.tensors, nesting


def nested(nesting: str, read: Callable[[str], Tensor]) -> Any:
    """The reverse of :func:`unnested`."""
    return _unpack(json.loads(nesting), read)


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor | SplitTensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}
        self._alive: list[Tensor] = []
        self._storages: set[int] = set()

    def pack(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
            scalar = isinstance(value, np.generic)
            return {"numpy": [value.dtype.str, value.shape, value.tobytes().hex(), scalar]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor) and str(value.layout) in ("torch.strided", *_LAYOUTS):
            return self._pack_tensor(value, path)
        if isinstance(value, SplitTensor):
            return {"tensor": self._add(value, path)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Mapping):
            tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
            return {tag: [[self.pack(k, path), self._part(v, path, k)] for k, v in value.items()]}
        if isinstance(value, deque):
            return {"deque": [self.pack(list(value), path), value.maxlen]}
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {tag: [self._part(item, path, place) for place, item in enumerate(value)]}  # type: ignore[arg-type,var-annotated]
        raise UnlearnError(
            f"The state at {path!r} is a {type(value).__name__}, which could be stored only by "
            "pickling, and a store never runs code. Have that state_dict() return tensors, "
            "numbers, text, lists and dicts."
        )

    def _pack_tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        """safetensors has neither sparse tensors nor ``complex128``."""
        if tensor.layout != torch.strided:
            entries = tensor.to_sparse().coalesce()
            parts = self.pack([entries.indices(), entries.values()], path)
            return {"sparse": [parts, list(tensor.shape), str(tensor.layout)]}
        if tensor.dtype == torch.complex128:
            return {"complex": self._keep(torch.view_as_real(tensor.resolve_conj()), path)}
        return {"tensor": self._keep(tensor, path)}

    def _part(self, value: Any, path: str, key: Any) -> Any:
        return self.pack(value, f"{path}/{key}" if path else str(key))

    def _keep(self, tensor: Tensor, path: str) -> str:
        # Tied weights are stored once. Addresses tell them apart only while they are alive.
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        self._alive.append(tensor)
        if view not in self._names or not tensor.numel():
            self._names[view] = self._add(self._by_itself(tensor), path)
        return self._names[view]

    def _add(self, tensor: Tensor | SplitTensor, path: str) -> str:
        while path in self.tensors:
            path += "'"
        self.tensors[path] = tensor
        return path

    def _by_itself(self, tensor: Tensor) -> Tensor:
        """safetensors refuses views of one storage. A large state is not copied without need."""
        storage = tensor.untyped_storage().data_ptr() if type(tensor) is Tensor else 0
        is_own = storage and storage not in self._storages and tensor.is_contiguous()
        self._storages.add(storage)
        copy = not is_own or tensor.is_conj() or tensor.is_neg()
        return tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)


class _Loaded:
    """Gives a tensor of its own at each call, and frees the file's copy at the first."""

    def __init__(self, data: bytes) -> None:
        self._tensors = safetensors.torch.load(data)

    def __call__(self, name: str) -> Tensor:
        self._tensors[name] = self._tensors[name].clone()
        return self._tensors[name]


def _unpack(node: Any, read: Callable[[str], Tensor]) -> Any:
    if not isinstance(node, dict):
        return node
    [(tag, body)] = node.items()
    match tag:
        case "tensor":
            return read(body)
        case "complex":
            return torch.view_as_complex(read(body))
        case "sparse":
            parts, shape, layout = body
            indices, values = _unpack(parts, read)
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            return entries.coalesce().to_sparse(layout=_LAYOUTS[layout])
        case "dtype":
            return _DTYPES[body]
        case "float":
            return float(body)
        case "bytes":
            return bytes.fromhex(body)
        case "numpy":
            dtype, shape, content, scalar = body
            array = np.frombuffer(bytes.fromhex(content), dtype).reshape(shape).copy()
            return array[()] if scalar else array
        case "deque":
            return deque(_unpack(body[0], read), body[1])
        case _ if tag in _MAPPINGS:
            return _MAPPINGS[tag]({_unpack(k, read): _unpack(v, read) for k, v in body})
    return _SEQUENCES[tag](_unpack(item, read) for item in body)
