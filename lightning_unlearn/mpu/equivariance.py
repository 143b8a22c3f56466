"""Making a method take the same steps in every copy's basis, so that they can be averaged."""

import copy
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.adapters import adaptable_layers
from lightning_unlearn.methods.approximate import LossMethod, StepMethod
from lightning_unlearn.mpu.architectures import ARCHITECTURES
from lightning_unlearn.mpu.reparameterisation import Reparameterisation, Rotation
from lightning_unlearn.mpu.secret import Secret

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Heads = dict[str, tuple[int, int]]
"""For each tensor that is rotated: the axis along which its heads lie, and their size."""


def equivariant(method: StepMethod, model: "PreTrainedModel") -> StepMethod:
    """A copy of ``method`` whose steps turn with the weights. Plain gradients do so already."""
    method = copy.copy(method)
    if isinstance(method, LossMethod):
        pool = partial(_pooled, _heads_of(model))
        vars(method)["new_adam"] = partial(Adam, pool=pool)
    if method.lora_rank:
        # An adapter's random start means the same in every copy only where its input does.
        readers = ARCHITECTURES[model.config.model_type].readers
        method.lora_targets = method.lora_targets or list(readers)
        layers = adaptable_layers(model, method.lora_targets)
        if turned := [name for name in layers if not name.endswith((*readers, "lm_head"))]:
            raise UnlearnError(
                f"lora_targets match {some(turned)}, whose inputs have another basis in each copy, "
                f"so the noise would not cancel. Choose among {some(readers)}."
            )
    return method


def _heads_of(model: "PreTrainedModel") -> Heads:
    heads: Heads = {}
    # Which axes are rotated is the same for every secret.
    for name, axis, change in Reparameterisation(model, Secret(b""), 0).changes():
        if isinstance(change, Rotation):
            size = change.matrices.shape[-1]
            heads[name] = axis, size
            heads[f"{name.rpartition('.')[0]}.lora_B.default.weight"] = 0, size
    return heads


def _pooled(heads: Heads, name: str, spread: Tensor) -> Tensor:
    """Adam scales each weight by itself. No rotation changes one scale for a whole head."""
    if name not in heads:
        return spread
    axis, size = heads[name]
    split = spread.unflatten(axis, (-1, size))
    # In 64 bits, since the squares of a memorised sample's gradients underflow in 32.
    mean = split.double().square().mean(axis + 1, keepdim=True).sqrt()
    return mean.to(spread.dtype).expand_as(split).flatten(axis, axis + 1)
