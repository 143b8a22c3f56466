"""Gradient difference (Liu et al., arXiv 2203.12817)."""

from dataclasses import dataclass

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class GradDiff(LanguageMethod):
    """Raises the loss on the samples to forget while it lowers that on the samples to keep.

    It is the usual baseline for language models, and suits any task since it needs only the loss.
    """

    name = "grad_diff"

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """The task's loss, negated."""
        return -context.loss(batch)
