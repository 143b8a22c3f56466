"""Adam's direction, without its step size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_unlearn.functional.gradients import Vector, length, unit

_MEMORY = 0.99


class Adam:
    """Turns each gradient of a run into a direction of unit length.

    Unlike ``torch.optim.Adam`` it has no fixed epsilon, which would swamp the tiny gradients of
    memorised samples. A hundredth of the typical gradient stands in for it.

    Args:
        pool: From a parameter's name and its gradients' spread to the spread to divide by.
    """

    def __init__(
        self,
        momentum: float = 0.8,
        pool: Callable[[str, Tensor], Tensor] = lambda name, spread: spread,
    ) -> None:
        self._momentum, self._pool = momentum, pool
        self._means: Vector = {}
        self._spreads: Vector = {}

    def __call__(self, gradient: Vector) -> Vector:
        means, spreads = self._means, self._spreads
        for name, part in gradient.items():
            if name not in means:
                means[name], spreads[name] = torch.zeros_like(part), torch.zeros_like(part)
            means[name].mul_(self._momentum).add_(part)
            # The root of a sum of squares, without squares that could underflow.
            spreads[name].mul_(math.sqrt(_MEMORY)).hypot_(part)
        floor = max(
            0.01 * length(spreads) / math.sqrt(sum(map(torch.numel, means.values()))), 1e-37
        )
        return unit({n: mean / (self._pool(n, spreads[n]) + floor) for n, mean in means.items()})
