"""Negative preference optimisation (Zhang et al., arXiv 2404.05868)."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class NPO(LanguageMethod):
    """Gradient ascent that fades for each answer as it becomes less likely than it was.

    Attributes:
        beta: How soon it fades. Towards 0 this is plain ascent.
    """

    name = "npo"
    asks_task_for = ("log_likelihood",)

    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        return -2 / self.beta * F.logsigmoid(-self.beta * self.log_ratio(context, batch)).mean()
