"""From the clients' updates to one update in the server's basis."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import Vector, widened
from lightning_unlearn.mpu.copies import working_dtype
from lightning_unlearn.mpu.messages import MessagePart
from lightning_unlearn.mpu.noise import harmonic_weights
from lightning_unlearn.mpu.reparameterisation import Reparameterisation
from lightning_unlearn.mpu.secret import Secret

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def norm(tensors: Mapping[str, Tensor]) -> float:
    return math.hypot(*(float(widened(tensor.detach()).norm()) for tensor in tensors.values()))


def combine(
    model: "PreTrainedModel",
    parts: Sequence[MessagePart],
    secret: Secret,
    max_update_norm: float | None,
) -> Vector:
    """Holds one update and one running sum, however many there are."""
    weights = dict(model.named_parameters())
    size, dtype = norm(weights), working_dtype(model)
    total = {name: torch.zeros(weight.shape, dtype=dtype) for name, weight in weights.items()}
    update = {name: torch.empty_like(tensor) for name, tensor in total.items()}
    moved = []
    for part, share in zip(parts, harmonic_weights(secret, len(parts)), strict=True):
        for name, tensor in part.tensors(total):
            update[name].copy_(tensor)
        relative = norm(update) / size
        if max_update_norm is not None and not relative <= max_update_norm:
            raise UnlearnError(
                f"The update in {part.folder} is refused: its norm is {relative:.3g} of the "
                f"weights', beyond max_update_norm={max_update_norm:g}. Have the client take "
                "smaller steps, or raise the bound."
            )
        part.check_files()
        moved.append(relative > 0)
        Reparameterisation(model, secret, part.copy - 1).undo(update)
        for name, tensor in update.items():
            total[name].add_(tensor, alpha=share)
    if any(moved) and not all(moved):
        raise parts[moved.index(False)].refusal("it is zero, while another copy's is not")
    return total
