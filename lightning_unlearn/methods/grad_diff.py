"""Gradient difference (Liu et al., arXiv 2203.12817)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class GradDiff(LanguageMethod):
    """Raises the loss on the forget set while it lowers that on the retain set."""

    name = "grad_diff"

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        return -context.loss(batch)
