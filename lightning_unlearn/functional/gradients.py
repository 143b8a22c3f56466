"""Gradients as dictionaries of tensors, keyed by parameter name."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows

Vector = dict[str, Tensor]
"""One point or direction in the space of a model's trainable parameters."""

LossFunction = Callable[[Any, Batch], Tensor]
"""From a model and a batch to the batch's mean loss."""


def trainable(model: nn.Module) -> Vector:
    parameters: Vector = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise UnlearnError(
            f"{type(model).__name__} has no trainable parameters, so no step can change it. "
            "Unfreeze those that were trained: model.requires_grad_(True)."
        )
    return parameters


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least 32 bits, which sums over many values need."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def gradient(loss: Tensor, parameters: Mapping[str, Tensor], *, graph: bool = False) -> Vector:
    """The dense gradient of ``loss``, without touching ``.grad``. Unused parameters get zeros."""
    if loss.numel() != 1 or not loss.requires_grad:
        fault = "does not depend on any trainable parameter"
        raise UnlearnError(
            f"The loss {fault if loss.numel() == 1 else f'has shape {tuple(loss.shape)}'}. "
            "Return the batch's mean loss as one number that is still attached to its graph."
        )
    parts = torch.autograd.grad(
        loss, list(parameters.values()), create_graph=graph, materialize_grads=True
    )
    return {name: widened(part.to_dense()) for name, part in zip(parameters, parts, strict=True)}


def mean_gradient(
    loss: Callable[[Batch], Tensor],
    parameters: Mapping[str, Tensor],
    batches: Iterable[Batch],
    transform: Callable[[Tensor], Tensor] = widened,
) -> Vector:
    """The mean of the batches' (transformed) gradients, each weighted by its number of samples."""
    total: Vector = {}
    samples = 0
    for batch in batches:
        count = count_rows(batch)
        samples += count
        for name, part in gradient(loss(batch), parameters).items():
            total[name] = transform(part) * count + total.get(name, 0)
    return {name: part / samples for name, part in total.items()}


def inner(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return float(sum(torch.dot(part.flatten(), second[n].flatten()) for n, part in first.items()))


def length(vector: Mapping[str, Tensor]) -> float:
    squared = inner(vector, vector)
    if not 1e-24 < squared < math.inf:
        # The squares of a memorised sample's gradient underflow 32 bits.
        squared = sum(float(part.cpu().double().square().sum()) for part in vector.values())
    return math.sqrt(squared)


def blend(a: float, first: Mapping[str, Tensor], b: float, second: Mapping[str, Tensor]) -> Vector:
    """``a * first + b * second``."""
    return {name: (part * a).add_(second[name], alpha=b) for name, part in first.items()}


def unit(vector: Mapping[str, Tensor]) -> Vector:
    """The vector scaled to length 1, or zeros if it is too short to have a direction."""
    size = length(vector)
    return {name: part * (0.0 if size < 1e-30 else 1 / size) for name, part in vector.items()}


def full_precision(vector: Mapping[str, Tensor]) -> torch.autocast:
    """Suspend a caller's mixed precision, which would round a projection to three digits."""
    return torch.autocast(next(iter(vector.values())).device.type, enabled=False)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, then give each module its own mode back."""
    recurrent = {m: m.dropout for m in model.modules() if isinstance(m, nn.RNNBase)}
    with keeping_modes(model) as modes:
        if any(modes.values()):
            model.eval()
        try:
            # cuDNN differentiates a recurrent layer only in training mode.
            for layer in recurrent:
                layer.training, layer.dropout = True, 0.0
            yield
        finally:
            for layer, dropout in recurrent.items():
                layer.dropout = dropout


@contextmanager
def steady_training(model: nn.Module) -> Iterator[None]:
    """Training mode for the modules that join others, while dropout and norms stay as they are."""
    with keeping_modes(model) as modes:
        for module in modes:
            if module is model or next(module.children(), None) is not None:
                module.training = True
        yield


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[dict[nn.Module, bool]]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield modes
    finally:
        for module, mode in modes.items():
            if module.training != mode:
                module.training = mode
