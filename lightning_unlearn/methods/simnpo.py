"""SimNPO (Fan et al., arXiv 2410.07163)."""

from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class SimNPO(LanguageMethod):
    """NPO without a reference: the ascent fades with each answer's loss a token.

    Attributes:
        beta: How quickly it fades.
        delta: The loss a token at which it has halved.
    """

    name = "simnpo"
    asks_task_for = ("log_likelihood",)

    beta: float = 4.5
    delta: float = 0.0
    gamma: float = field(default=0.125, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)
        self.expect("delta", 0)

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        total, tokens = self.log_likelihood(context, batch)
        return -2 / self.beta * F.logsigmoid(self.beta * (-total / tokens - self.delta)).mean()
