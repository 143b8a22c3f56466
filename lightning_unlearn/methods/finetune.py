"""Fine-tuning on the retain set."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_unlearn.methods.approximate import LossMethod
from lightning_unlearn.methods.driver.context import Context


@dataclass
class FineTune(LossMethod):
    """Trains on the retain set alone, with steps that grow until the forget set fades."""

    name = "finetune"

    def loss(self, context: Context, forget: Any, retain: Any) -> Tensor:
        return context.loss(retain)
