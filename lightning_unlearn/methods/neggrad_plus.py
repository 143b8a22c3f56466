"""NegGrad+ (Kurmanji et al., arXiv 2302.09880)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_unlearn.methods.approximate import LossMethod
from lightning_unlearn.methods.driver.context import Context


@dataclass
class NegGradPlus(LossMethod):
    """Lowers ``beta * loss(retain) - (1 - beta) * loss(forget)``."""

    name = "neggrad_plus"

    beta: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 0, 1)

    def loss(self, context: Context, forget: Any, retain: Any) -> Tensor:
        return self.beta * context.loss(retain) - (1 - self.beta) * context.loss(forget)
