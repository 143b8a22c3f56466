"""Changes of basis that give a transformer other weights and the same function.

Each tensor is changed along one axis by an orthogonal map. So the same maps, transposed, take a
client's update back to the server's basis, and keep its length.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_unlearn.mpu.architectures import ARCHITECTURES
from lightning_unlearn.mpu.secret import Secret

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Permutation:
    order: Tensor

    def __call__(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.index_select(axis, self.order)

    def inverse(self) -> "Permutation":
        return Permutation(self.order.argsort())


@dataclass(frozen=True)
class Rotation:
    """One matrix for each key-value head. Consecutive query heads share that of their group."""

    matrices: Tensor

    def __call__(self, tensor: Tensor, axis: int) -> Tensor:
        groups, size, _ = self.matrices.shape
        rows = tensor.movedim(axis, 0)
        heads = rows.reshape(groups, len(rows) // (groups * size), size, -1)
        turned = self.matrices.to(tensor.dtype).unsqueeze(1) @ heads
        return turned.reshape(rows.shape).movedim(0, axis)

    def inverse(self) -> "Rotation":
        return Rotation(self.matrices.mT)


Change = tuple[str, int, Permutation | Rotation]
"""A tensor's name, its axis, and the map for that axis."""


class Reparameterisation:
    """One copy's basis. It is drawn from the secret layer by layer, whenever it is needed."""

    def __init__(self, model: "PreTrainedModel", secret: Secret, copy: int) -> None:
        self._model, self._secret = model, secret.part("basis", copy)

    def apply(self, tensors: Mapping[str, Tensor]) -> None:
        """In place, on tensors that have the names of the model's parameters."""
        for name, axis, change in self.changes():
            if name in tensors:
                tensors[name].detach().copy_(change(tensors[name].detach(), axis))

    def undo(self, tensors: Mapping[str, Tensor]) -> None:
        for name, axis, change in self.changes():
            if name in tensors:
                tensors[name].detach().copy_(change.inverse()(tensors[name].detach(), axis))

    def changes(self) -> Iterator[Change]:
        """Those of biases are listed whether or not the model has them."""
        config = self._model.config
        layer_changes = self._gpt2_layer if config.model_type == "gpt2" else self._llama_layer
        for layer in range(config.num_hidden_layers):
            yield from layer_changes(layer, self._secret.part(layer))

    def _llama_layer(self, layer: int, secret: Secret) -> Iterator[Change]:
        prefix = f"model.layers.{layer}"
        block: Any = self._model.get_submodule(prefix)
        groups, size = self._model.config.num_key_value_heads, block.self_attn.head_dim
        scores = Rotation(self._query_key(secret.part("scores"), groups, size))
        values = Rotation(_orthogonal(secret.part("values"), groups, size))
        channels = Permutation(secret.part("channels").permutation(len(block.mlp.up_proj.weight)))
        outputs: dict[str, Permutation | Rotation] = {
            "self_attn.q_proj": scores,
            "self_attn.k_proj": scores,
            "self_attn.v_proj": values,
            "mlp.gate_proj": channels,
            "mlp.up_proj": channels,
        }
        for name, change in outputs.items():
            yield f"{prefix}.{name}.weight", 0, change
            yield f"{prefix}.{name}.bias", 0, change
        yield f"{prefix}.self_attn.o_proj.weight", 1, values
        yield f"{prefix}.mlp.down_proj.weight", 1, channels

    def _gpt2_layer(self, layer: int, secret: Secret) -> Iterator[Change]:
        """Its weights are transposed, and one layer makes the queries, keys and values."""
        prefix = f"transformer.h.{layer}"
        block: Any = self._model.get_submodule(prefix)
        heads, size = block.attn.num_heads, block.attn.head_dim
        scores = self._query_key(secret.part("scores"), heads, size)
        values = _orthogonal(secret.part("values"), heads, size)
        channels = Permutation(secret.part("channels").permutation(len(block.mlp.c_fc.bias)))
        outputs: dict[str, Permutation | Rotation] = {
            "attn.c_attn": Rotation(torch.cat([scores, scores, values])),
            "mlp.c_fc": channels,
        }
        for name, change in outputs.items():
            yield f"{prefix}.{name}.weight", 1, change
            yield f"{prefix}.{name}.bias", 0, change
        yield f"{prefix}.attn.c_proj.weight", 0, Rotation(values)
        yield f"{prefix}.mlp.c_proj.weight", 0, channels

    def _query_key(self, secret: Secret, groups: int, size: int) -> Tensor:
        freedom = ARCHITECTURES[self._model.config.model_type].query_key
        if freedom == "any rotation":
            return _orthogonal(secret, groups, size)
        # RoPE turns each pair (i, i + size / 2), and only turns of the same pairs commute with it.
        draws = secret.uniform(groups, size // 2).double()
        if freedom == "pair signs":
            return torch.diag_embed(draws.sign().repeat(1, 2))
        cos, sin = (torch.diag_embed(part(math.pi * draws)) for part in (torch.cos, torch.sin))
        return torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)


def _orthogonal(secret: Secret, count: int, size: int) -> Tensor:
    """Uniformly drawn. Fixing the signs also makes the result the same with every LAPACK."""
    q, r = torch.linalg.qr(secret.normal(count, size, size).double())
    return q * r.diagonal(dim1=1, dim2=2).sign().unsqueeze(1)
