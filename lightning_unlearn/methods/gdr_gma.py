"""GDR-GMA, direction-rectified and magnitude-adjusted gradients (Lin et al., ACM MM 2024)."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from scipy.special import expit
from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod

_PAPERS_EPSILON = 0.02
_SAMPLES_FOR_EPSILON = 1000


@dataclass
class GDRGMA(StepMethod):
    """Raises the forget loss while the retain loss is low, and lowers the retain loss otherwise.

    Where the two gradients conflict in a tensor, each loses its part along the other. It suits a
    classifier for which you have retained data, and needs class labels.

    Attributes:
        epsilon: The retain loss at which both gradients weigh the same. By default, the paper's
            0.02 above the retain loss at the start.
        gamma: How sharply the weight changes there.
    """

    name = "gdr_gma"
    needs_classes = True

    epsilon: float | None = None
    gamma: float = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("epsilon", 0, optional=True)
        self.expect("gamma", 0)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps, which remembers a pass of the last tensor's ascents."""
        epsilon = _first_loss(context) + _PAPERS_EPSILON if self.epsilon is None else self.epsilon
        adam, last = Adam(), next(reversed(context.parameters))
        past: deque[Tensor] = deque(maxlen=len(monitor.forget))

        def direction(forget: Batch, retain: Batch) -> Vector:
            loss = context.loss(retain)
            keep, leave = context.gradient(loss), context.gradient(-context.loss(forget))
            newest = leave[last]
            for name in keep:
                keep[name], leave[name] = rectified(keep[name], leave[name])
            if len(past) == past.maxlen:
                leave[last] = without_conflicts(leave[last], past)
            past.append(newest)
            share = forget_weight(float(loss.detach()), epsilon, self.gamma)
            return adam({name: keep[name].lerp(leave[name], share) for name in keep})

        return direction


def rectified(retain: Tensor, forget: Tensor) -> tuple[Tensor, Tensor]:
    """Each without its part along the other, if they point apart."""
    if not _product(retain, forget) < 0:
        return retain, forget
    return _off(retain, forget), _off(forget, retain)


def without_conflicts(forget: Tensor, past: Iterable[Tensor]) -> Tensor:
    opposed = [earlier for earlier in past if _product(earlier, forget) < 0]
    return _off(forget, torch.stack(opposed).mean(0)) if opposed else forget


def forget_weight(retain_loss: float, epsilon: float, gamma: float) -> float:
    return float(expit(gamma * (epsilon - retain_loss)))


def _off(vector: Tensor, other: Tensor) -> Tensor:
    # The squares of a memorised sample's gradient underflow 32 bits.
    other = other / other.abs().max()
    return vector - other * (_product(vector, other) / _product(other, other))


def _product(one: Tensor, other: Tensor) -> float:
    return float(torch.dot(one.flatten(), other.flatten()))


@torch.no_grad()
def _first_loss(context: Context) -> float:
    batches = map(context.place, context.retain.read(_SAMPLES_FOR_EPSILON))
    return float(torch.stack([context.loss(batch) for batch in batches]).mean())
