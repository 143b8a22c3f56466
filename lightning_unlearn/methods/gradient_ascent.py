"""Gradient ascent."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_unlearn.methods.approximate import LossMethod
from lightning_unlearn.methods.driver.context import Context


@dataclass
class GradientAscent(LossMethod):
    """Raises the loss on the forget set. It needs no retain data, and nothing repairs its harm."""

    name = "gradient_ascent"
    needs_retain = False

    def loss(self, context: Context, forget: Any, retain: Any) -> Tensor:
        return -context.loss(forget)
