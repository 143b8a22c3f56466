"""The ways to combine the members' outputs, stacked along a first dimension.

TorchScript compiles these functions, so they keep to its part of Python.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_unlearn._learners.binding.outputs import CannotCombine
from lightning_unlearn.errors import UnlearnError, some

Aggregate = Literal["mean", "probs", "vote"] | Callable[[Tensor], Tensor]


def check_aggregate(aggregate: Any) -> None:
    if not callable(aggregate) and aggregate not in list(AGGREGATES):
        raise UnlearnError(
            f"aggregate={aggregate!r} is unknown. Use {some(AGGREGATES)} or a function."
        )


def aggregated(stacked: Tensor, aggregate: Aggregate, is_exported: bool = False) -> Tensor:
    if callable(aggregate):
        return aggregate(stacked)
    if not (stacked.is_floating_point() or stacked.is_complex()):
        return majority(stacked) if is_exported else stacked.mode(0).values
    needs_classes = aggregate != "mean" and stacked.ndim > 1 and not is_exported
    if needs_classes and stacked.shape[_class_dimension(stacked)] < 2:
        raise no_classes(stacked.shape[1:], aggregate)
    return AGGREGATES[aggregate](stacked)


def no_classes(shape: Any, aggregate: Aggregate) -> CannotCombine:
    return CannotCombine(
        f"those of shape {tuple(shape)} have no class dimension for aggregate={aggregate!r}",
        "Use aggregate='mean' or a function.",
    )


def majority(stacked: Tensor) -> Tensor:
    """``stacked.mode(0)``, for which ONNX has no operator. A tie goes to the least value."""
    values = stacked.long()
    counts = (values.unsqueeze(0) == values.unsqueeze(1)).long().sum(0)
    leading = torch.where(counts == counts.max(0)[0], values, values.max(0)[0])
    return leading.min(0)[0].to(stacked.dtype)


def _class_dimension(stacked: Tensor) -> int:
    # Classes come last, except in images: members, batch, classes, height, width.
    return 2 if stacked.dim() >= 5 else stacked.dim() - 1


def _mean(stacked: Tensor) -> Tensor:
    return stacked.mean(0)


def _probs(stacked: Tensor) -> Tensor:
    if stacked.dim() == 1:
        # A single number, such as a loss beside the logits.
        return stacked.mean(0)
    summed = stacked.log_softmax(_class_dimension(stacked)).logsumexp(0)
    return summed - math.log(int(stacked.size(0)))


def _vote(stacked: Tensor) -> Tensor:
    if stacked.dim() == 1:
        return stacked.mean(0)
    dimension = _class_dimension(stacked)
    winners = stacked.argmax(dimension, keepdim=True)
    return torch.zeros_like(stacked).scatter(dimension, winners, 1.0).mean(0)


AGGREGATES: dict[str, Callable[[Tensor], Tensor]] = {"mean": _mean, "probs": _probs, "vote": _vote}
