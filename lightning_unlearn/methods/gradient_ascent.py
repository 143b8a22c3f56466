"""Gradient ascent."""

from dataclasses import dataclass

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.approximate import LossMethod


@dataclass
class GradientAscent(LossMethod):
    """Raises the loss on the samples to forget, by training on them in reverse.

    It suits erasing a whole class when you have no other data. Nothing repairs the harm that it
    does, so on scattered samples it often misses its goal.
    """

    name = "gradient_ascent"
    needs_retain = False

    def loss(self, context: Context, forget: Batch, retain: Batch) -> Tensor:
        """The loss on the forget batch, negated."""
        return -context.loss(forget)
