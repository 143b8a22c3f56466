"""Representation misdirection (Li et al., arXiv 2403.03218)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class RMU(LanguageMethod):
    """Steers one layer's activations to a random vector on the forget set, and holds the others'.

    Only the weights up to that layer change, and the later layers never run in a step.

    Attributes:
        layer: The decoder layer, from 0. By default the middle one.
        steering: The length of the vector.
    """

    name = "rmu"
    asks_task_for = ("activations",)

    layer: int | None = None
    steering: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("layer", 0, whole=True, optional=True)
        self.expect("steering", 0)

    def check(self, context: Context) -> None:
        super().check(context)
        with torch.no_grad():
            self._activations(context, next(iter(context.forget)))

    def control(self, width: int) -> Tensor:
        """The vector, which the seed fixes."""
        drawn = torch.rand(width, generator=torch.Generator().manual_seed(self.seed))
        return self.steering * drawn / drawn.norm()

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        values, mask = self._activations(context, batch)
        return _squared_error(values, self.control(values.shape[-1]).to(values), mask)

    def retain_loss(self, context: Context, batch: Any) -> Tensor:
        with context.original():
            reference, _ = self._activations(context, batch)
        values, mask = self._activations(context, batch)
        return _squared_error(values, reference, mask)

    def _activations(self, context: Context, batch: Any) -> tuple[Tensor, Tensor]:
        task: Any = context.task
        values, mask = context.call(partial(task.activations, layer=self.layer), batch)
        return widened(values), mask


def _squared_error(values: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """The mean over the rows of the mean over each one's answer."""
    errors = (values - targets).square().mean(-1).where(mask, 0)
    return (errors.sum(1) / mask.sum(1)).mean()
