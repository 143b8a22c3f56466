"""One Newton step that takes the forget set's influence out (Guo et al., arXiv 1911.03030)."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.gradients import Vector, blend, inner, length, mean_gradient, unit
from lightning_unlearn.functional.newton import conjugate_gradients, hessian_product
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.goals import MatchUnseen, Standing, resolve_goal
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor
from lightning_unlearn.methods._approximate.search import PreciseWeights, widen
from lightning_unlearn.methods.approximate import GuidedMethod

_OFF_THE_OPTIMUM = (
    "the step did not end at the optimum of the retain set, so the model was not at its own. Give "
    "the optimiser's weight_decay and all retained samples, or pass val_dataloaders= to judge by"
)


@dataclass
class InfluenceUpdate(GuidedMethod):
    """Estimates from the loss's curvature where the weights would be without the samples.

    It suits ridge and other least-squares models; on deep networks it is slow, and often misses.

    It adds ``(H + damping * I)⁻¹ Σ ∇loss(forget)``, with H the Hessian of the summed retain loss.
    For a quadratic loss at its optimum, as in ridge regression, that is the retrained optimum. It
    is then solved in full, and needs no held-out data. For other losses H is taken from a sample,
    and the step is scaled until the goal is met.

    Attributes:
        damping: By default none for a quadratic loss, else a hundredth of the curvature along the
            forget gradient. It is raised wherever H curves downwards.
        weight_decay: The optimiser's, if it applied one. A penalty in the loss needs no mention.
        samples: For a loss that is not quadratic, the most retain samples in H.
        iterations: For such a loss, the most steps of conjugate gradients.
    """

    name = "influence"

    damping: float | None = None
    weight_decay: float = 0.0
    samples: int = 1000
    iterations: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("damping", 0, optional=True)
        self.expect("weight_decay", 0)
        self.expect("samples", 1, whole=True)
        self.expect("iterations", 1, whole=True)

    def is_certain(self, context: Context) -> bool:
        """Whether the loss is quadratic, so that the step gives the retrained weights."""
        return isinstance(resolve_goal(self.goal), MatchUnseen) and _is_quadratic(context)

    def search(self, context: Context, monitor: Monitor) -> Assessment:
        """Take the step, and return the check of the result."""
        weights = PreciseWeights(context.parameters)
        start, pull = weights.copy(), self._summed_gradient(context, monitor.forget)
        step = self._newton_step(context, pull)
        context.outcome.details["steps"] = 1
        if self.is_certain(context):
            weights.set(start, step, 1.0)
            left = self._summed_gradient(context, list(context.retain.read()))
            if length(left) < length(pull) / 4:
                context.outcome.notes.append("The step ended at the optimum of the retain set.")
                return replace(monitor.check(1), standing=Standing(0.0))
            if monitor.goal is None:
                return replace(monitor.check(1), fault=_OFF_THE_OPTIMUM)
        scale, last = widen(context, monitor, partial(weights.set, start, step), 1.0, 2.0**20)
        context.outcome.details["scale"] = scale
        return last

    def _summed_gradient(self, context: Context, batches: list[Batch]) -> Vector:
        mean = mean_gradient(context.loss, context.parameters, map(context.place, batches))
        count = sum(map(count_rows, batches))
        return blend(
            count, mean, count * self.weight_decay, PreciseWeights(context.parameters).values
        )

    def _newton_step(self, context: Context, pull: Vector) -> Vector:
        quadratic, parameters = _is_quadratic(context), context.parameters
        batches = list(map(context.place, context.retain.read(None if quadratic else self.samples)))
        count = context.retain.size()

        def product(vector: Vector) -> Vector:
            mean = hessian_product(context.loss, parameters, batches, vector)
            return blend(count, mean, count * self.weight_decay, vector)

        heading, damping = unit(pull), self.damping
        if damping is None:
            damping = 0.0 if quadratic else 0.01 * abs(inner(heading, product(heading)))
        effort = (1000, 1e-7) if quadratic else (self.iterations, 0.01)
        solution, damping = conjugate_gradients(product, heading, damping, *effort)
        context.outcome.details["damping"] = damping
        size = length(pull)
        return {name: part * size for name, part in solution.items()}


def _is_quadratic(context: Context) -> bool:
    """Whether the gradient is linear in the weights, along one random line."""
    batch, parameters = context.place(next(context.retain.read(1))), context.parameters
    line = {p: torch.randn_like(p) * (1 + p.detach().abs()) for p in parameters.values()}

    def slope(share: float) -> Vector:
        with context.wearing({p: p.detach() + share * change for p, change in line.items()}):
            return context.gradient(context.loss(batch))

    here, near, far = slope(0), slope(1), slope(2)
    bend = blend(1, blend(1, here, 1, far), -2, near)
    return length(bend) < 1e-4 * length(blend(1, far, -1, here))
