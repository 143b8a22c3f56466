"""One rank's part of a tensor, and how to get from it to the whole and back."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.distributed
from torch import Tensor


class Division(Protocol):
    def gather(self, local: Tensor, shape: torch.Size) -> Tensor: ...

    def cut(self, whole: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class SplitTensor:
    """Stands for the whole tensor in a state. It is no ``Tensor``, so no code mistakes the two."""

    local: Tensor
    shape: torch.Size
    division: Division

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    def numel(self) -> int:
        return self.shape.numel()

    def to(self, *args: Any, **kwargs: Any) -> "SplitTensor":
        return replace(self, local=self.local.to(*args, **kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SplitTensor":
        return self.to("cpu", copy=True)

    def gather(self) -> Tensor:
        return self.division.gather(self.local, self.shape)

    def fill(self, value: "Tensor | SplitTensor") -> None:
        """In place. Only a whole ``value`` may need the other ranks."""
        part = value.local if isinstance(value, SplitTensor) else self.division.cut(value)
        self.local.copy_(part)


@dataclass(frozen=True)
class OnMesh:
    """A ``DTensor``'s, as FSDP2 and tensor parallelism make them."""

    mesh: Any
    placements: tuple[Any, ...]
    stride: tuple[int, ...]

    def gather(self, local: Tensor, shape: torch.Size) -> Tensor:
        whole: Tensor = self.joined(local, shape).full_tensor()
        return whole

    def cut(self, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, self.mesh, self.placements).to_local()

    def joined(self, local: Tensor, shape: torch.Size) -> Any:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(
            local.to(self.mesh.device_type),
            self.mesh,
            self.placements,
            shape=shape,
            stride=self.stride,
        )


@dataclass(frozen=True)
class FlatRange:
    """FSDP1's: each rank of the group has one range of the flattened tensor, perhaps empty."""

    group: Any
    device: torch.device
    start: int
    length: int

    def gather(self, local: Tensor, shape: torch.Size) -> Tensor:
        whole = torch.zeros(shape.numel(), dtype=local.dtype, device=self.device)
        self.cut(whole).copy_(local)
        # As bytes, since a sum of floats would lose the sign of a zero.
        torch.distributed.all_reduce(whole.view(torch.uint8), group=self.group)
        return whole.view(shape)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1)[self.start : self.start + self.length]


def is_dtensor(value: Any) -> bool:
    """Asking for the class would import it."""
    package = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(package, "DTensor", ()))


def as_split(value: Any) -> Any:
    """A ``DTensor`` as a :class:`SplitTensor` on the same memory, and anything else as it is."""
    if not is_dtensor(value):
        return value
    division = OnMesh(value.device_mesh, tuple(value.placements), value.stride())
    return SplitTensor(value.detach().to_local(), value.shape, division)


def as_dtensor(value: Any) -> Any:
    """The reverse of :func:`as_split`."""
    if isinstance(value, SplitTensor) and isinstance(value.division, OnMesh):
        return value.division.joined(value.local, value.shape)
    return value


def whole(value: Any) -> Any:
    """A split tensor gathered on every rank's CPU, and anything else as it is."""
    value = as_split(value)
    return value.gather().cpu() if isinstance(value, SplitTensor) else value


def split_names(state: Mapping[str, Any]) -> list[str]:
    return [n for n, value in state.items() if isinstance(value, SplitTensor) or is_dtensor(value)]


def unsplit_part(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, SplitTensor)}
