"""Fine-tuning on the retain set."""

from dataclasses import dataclass

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.approximate import LossMethod


@dataclass
class FineTune(LossMethod):
    """Goes on training on the samples to keep, with steps that grow until the others fade.

    It serves as a baseline to compare other methods with, since it often misses its goal.
    """

    name = "finetune"

    def loss(self, context: Context, forget: Batch, retain: Batch) -> Tensor:
        """The loss on the retain batch alone."""
        return context.loss(retain)
