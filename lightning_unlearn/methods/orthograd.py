"""OrthoGrad (Shamsian et al., arXiv 2503.02312)."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_unlearn.functional.gradients import Vector, blend, length, unit
from lightning_unlearn.functional.orthograd import check_tolerance, orthogonal_part
from lightning_unlearn.functional.per_sample import PerSampleGradients
from lightning_unlearn.methods.approximate import StepMethod
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.driver.monitor import Monitor
from lightning_unlearn.methods.driver.search import Direction


@dataclass
class OrthoGrad(StepMethod):
    """Ascends on the forget batch only in directions that change no retain sample's loss.

    The ascent is scaled to unit length, since a memorised sample has almost no gradient, and the
    retain gradient is clipped at unit length. ``result.details["path"]`` says how the per-sample
    gradients were computed: ``"factored"``, ``"vmap"`` or ``"loop"``.

    Attributes:
        alpha: The weight of descent on the retain batch. The ascent has ``1 - alpha``.
    """

    name = "orthograd"

    alpha: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("alpha", 0, 1)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        with context.precision():
            tolerance = check_tolerance(context.model)
        per_sample = PerSampleGradients(
            context.model, lambda _, batch: context.loss(batch), tolerance=tolerance
        )

        def direction(forget: Any, retain: Any) -> Vector:
            ascent = unit(context.gradient(context.loss(forget)))
            rows, gram = per_sample(retain)
            context.outcome.details["path"] = per_sample.path
            if per_sample.reasons:
                context.outcome.details["paths_given_up"] = per_sample.reasons
            return self.weigh(
                rows.combine(torch.ones(rows.count)), orthogonal_part(rows, gram, ascent)
            )

        return direction

    def weigh(self, descent: Vector, orthogonal: Vector) -> Vector:
        """``orthogonal`` is what the projection left of an ascent of unit length."""
        left = length(orthogonal)
        # When the retain gradients span every direction, only rounding error is left.
        push = 0.0 if left < 1e-4 else (1 - self.alpha) / left
        return blend(self.alpha / max(length(descent), 1.0), descent, -push, orthogonal)
