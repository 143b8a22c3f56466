"""Selective synaptic dampening (Foster et al., arXiv 2308.07707)."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector, mean_gradient
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor
from lightning_unlearn.methods._approximate.search import PreciseWeights, widen
from lightning_unlearn.methods.approximate import GuidedMethod

_PAPERS_ALPHA = 10.0


@dataclass
class SSD(GuidedMethod):
    """Shrinks the weights that matter far more to the samples to forget than to those to keep.

    It makes one move and does no training, so it suits a quick first try at a whole class; on
    scattered samples it often misses its goal.

    A weight's importance is its mean squared batch gradient. Where the ratio of the two sets'
    importances is above ``alpha``, the weight is scaled by ``min(dampening / ratio, 1)``.

    Attributes:
        alpha: The ratio above which a weight shrinks. By default it is lowered until the goal is
            met. Without a goal it is the paper's 10.
        dampening: The lower it is, the more those weights shrink.
        samples: The most retain samples to measure importance on.
    """

    name = "ssd"

    alpha: float | None = None
    dampening: float = 1.0
    samples: int = 10_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("alpha", 0, optional=True)
        self.expect("dampening", 0)
        self.expect("samples", 1, whole=True)

    def search(self, context: Context, monitor: Monitor) -> Assessment:
        """Shrink the weights, and return the check of the result."""
        ratios = _importance(context, monitor.forget)
        retain = _importance(context, context.retain.read(self.samples))
        floor = 1e-12 * max(float(part.max()) for part in retain.values()) + 1e-300
        ratios = {name: part / (retain[name] + floor) for name, part in ratios.items()}
        largest = max(1.0, *(float(ratio.max()) for ratio in ratios.values()))
        weights, details = PreciseWeights(context.parameters), context.outcome.details
        start = weights.copy()

        def dampen(alpha: float) -> None:
            damped = {}
            for name, ratio in ratios.items():
                scale = torch.where(ratio > alpha, (self.dampening / ratio).clamp(max=1), 1)
                damped[name] = start[name] * scale.to(start[name])
            weights.set(damped)
            details.update(steps=1, alpha=alpha)

        if self.alpha is None and monitor.goal is not None:
            return widen(context, monitor, lambda s: dampen(largest ** (1 - s)), 0.125, 1.0)[1]
        dampen(_PAPERS_ALPHA if self.alpha is None else self.alpha)
        return monitor.check(1)


def _importance(context: Context, batches: Iterable[Batch]) -> Vector:
    """In float64 on the CPU: the squares of a memorised sample's gradient underflow 32 bits."""
    placed = map(context.place, batches)
    return mean_gradient(context.loss, context.parameters, placed, lambda g: g.cpu().double() ** 2)
