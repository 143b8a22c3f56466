"""Making one LoRA adapter of several."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.integrations.huggingface.models import library


def merged(model: nn.Module, start: State, adapters: Sequence[State]) -> State:
    """The adapter of the same rank that is nearest to the mean of what they add to each layer.

    The mean of the factors would be a worse one, since it multiplies one shard's by another's.
    Tensors that are no such factors are averaged. ``model`` only says which are.
    """
    names = dict.fromkeys(name for adapter in adapters for name in adapter)
    whole = [start | adapter for adapter in adapters]
    each = {name: [own[name] for own in whole] for name in names}
    state = {}
    for down, up in _factor_pairs(model) if len(adapters) > 1 else ():
        if down in each and up in each:
            state[down], state[up] = _nearest_product(each[down], each[up])
    for name in each.keys() - state.keys():
        state[name] = torch.stack(each[name]).double().mean(0)
    return {name: state[name].to(start[name].dtype).reshape(start[name].shape) for name in names}


def _nearest_product(downs: list[Tensor], ups: list[Tensor]) -> tuple[Tensor, Tensor]:
    """By a truncated SVD, of a matrix no larger than the sum of the ranks."""
    rank = len(downs[0])
    down = torch.cat([factor.flatten(1).float() for factor in downs])
    up = torch.cat([factor.flatten(1).float() for factor in ups], 1) / len(ups)
    if not (down.isfinite().all() and up.isfinite().all()):
        # A shard has diverged, which must show in the model as it would without shards.
        return downs[0] * torch.nan, ups[0] * torch.nan
    basis, triangle = torch.linalg.qr(down.T)
    core = torch.linalg.qr(up, mode="r").R @ triangle.T
    directions = torch.linalg.svd(core).Vh[:rank] @ basis.T
    directions = nn.functional.pad(directions, (0, 0, 0, rank - len(directions)))
    return directions, up @ (down @ directions.T)


def _factor_pairs(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Stacked experts and grouped or block-diagonal layers are no plain product, and have none."""
    for prefix, layer in model.named_modules():
        if not isinstance(layer, library("peft.tuners.lora").LoraLayer):
            continue
        for name in layer.lora_embedding_A:
            yield f"{prefix}.lora_embedding_A.{name}", f"{prefix}.lora_embedding_B.{name}"
        for name, down in layer.lora_A.items():
            is_plain = all(
                type(own) in (nn.Linear, nn.Conv1d, nn.Conv2d) and getattr(own, "groups", 1) == 1
                for own in (down, layer.lora_B[name])
            )
            if is_plain and len(down.weight) == layer.r[name]:
                yield f"{prefix}.lora_A.{name}.weight", f"{prefix}.lora_B.{name}.weight"
