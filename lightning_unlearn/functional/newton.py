"""Solving with the Hessian of a loss, through products with it alone."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import (
    Vector,
    blend,
    gradient,
    inner,
    length,
    mean_gradient,
)


def hessian_product(
    loss: Callable[[Batch], Tensor], parameters: Vector, batches: Sequence[Batch], vector: Vector
) -> Vector:
    """The Hessian of the mean loss over the batches' samples, times ``vector``."""

    def slope(batch: Batch) -> Tensor:
        parts = gradient(loss(batch), parameters, graph=True)
        # A loss that is linear in every parameter has a gradient with no graph.
        anchor = next(iter(parameters.values())).flatten()[0] * 0
        return sum(((part * vector[name]).sum() for name, part in parts.items()), anchor)

    # The fused attention and recurrent kernels cannot be differentiated twice.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        try:
            return mean_gradient(slope, parameters, batches)
        except RuntimeError:
            # Nor can sparse gradients and bags of embeddings. Any other fault recurs below.
            return _by_differences(loss, parameters, batches, vector)


def _by_differences(
    loss: Callable[[Batch], Tensor], parameters: Vector, batches: Sequence[Batch], vector: Vector
) -> Vector:
    """The same product, from the gradients a short way to either side."""
    start = {name: parameter.data for name, parameter in parameters.items()}
    reach = max(torch.finfo(part.dtype).eps for part in start.values()) ** (1 / 3)
    size = reach * (length(start) or 1.0) / (length(vector) or 1.0)

    def gradient_at(share: float) -> Vector:
        for name, parameter in parameters.items():
            parameter.data = (start[name] + share * vector[name]).to(parameter.dtype)
        return mean_gradient(loss, parameters, batches)

    try:
        return blend(0.5 / size, gradient_at(size), -0.5 / size, gradient_at(-size))
    finally:
        for name, parameter in parameters.items():
            parameter.data = start[name]


def conjugate_gradients(
    product: Callable[[Vector], Vector],
    target: Vector,
    damping: float,
    iterations: int,
    tolerance: float,
) -> tuple[Vector, float]:
    """Solve ``(H + damping * I) x = target``. Returns x and the damping that it took.

    Where H curves downwards, as a network's does, the damping is raised and the solve starts over.
    """
    while True:
        solution = {name: torch.zeros_like(part) for name, part in target.items()}
        residual = heading = target
        squared = first = inner(target, target)
        for _ in range(iterations):
            if not tolerance**2 * first < squared < math.inf:
                return solution, damping
            bent, reach = blend(1, product(heading), damping, heading), inner(heading, heading)
            curvature = inner(heading, bent)
            if not curvature > 0:
                break
            solution = blend(1, solution, squared / curvature, heading)
            residual = blend(1, residual, -squared / curvature, bent)
            before, squared = squared, inner(residual, residual)
            heading = blend(1, residual, squared / before, heading)
        else:
            return solution, damping
        if not math.isfinite(curvature):
            return solution, damping
        damping = max(4 * (damping - curvature / reach), 1e-8)
