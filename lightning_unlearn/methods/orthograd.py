"""OrthoGrad (Shamsian et al., arXiv 2503.02312)."""

from dataclasses import dataclass

import torch

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector, blend, length, unit
from lightning_unlearn.functional.orthograd import check_tolerance, orthogonal_part
from lightning_unlearn.functional.per_sample import PerSampleGradients
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod


@dataclass
class OrthoGrad(StepMethod):
    """Raises the loss on the samples to forget, in directions that leave the others' losses alone.

    It is the first approximate method to try, for scattered samples or a whole class, and a few
    hundred retained samples are enough for it.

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
        """The rule for one run's steps. It notes its path in the outcome's details."""
        with context.precision():
            tolerance = check_tolerance(context.model)
        per_sample = PerSampleGradients(
            context.model, lambda _, batch: context.loss(batch), tolerance=tolerance
        )

        def direction(forget: Batch, retain: Batch) -> Vector:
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
        """Join the two parts of a step.

        Args:
            descent: The retain batch's gradient.
            orthogonal: What the projection left of an ascent of unit length.

        Returns:
            The direction that the weights move against.
        """
        left = length(orthogonal)
        # When the retain gradients span every direction, only rounding error is left.
        push = 0.0 if left < 1e-4 else (1 - self.alpha) / left
        return blend(self.alpha / max(length(descent), 1.0), descent, -push, orthogonal)
