"""Representation misdirection (Li et al., arXiv 2403.03218)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, answer_task


@dataclass
class RMU(LanguageMethod):
    """Scrambles one layer's output on the samples to forget, and keeps it on all others.

    It suits removing a whole topic from a language model, more than single facts. Only the weights
    up to that layer change, and the later layers never run in a step.

    Attributes:
        layer: The decoder layer, from 0. By default the middle one.
        steering: The length of the random vector that the layer's output is moved to.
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
        """Also raise if the model has no such layer."""
        super().check(context)
        with torch.no_grad():
            self._activations(context, next(iter(context.forget)))

    def control(self, width: int) -> Tensor:
        """The random vector for a layer of this width. The seed fixes it."""
        drawn = torch.rand(width, generator=torch.Generator().manual_seed(self.seed))
        return self.steering * drawn / drawn.norm()

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """How far the layer's output is from the random vector."""
        values, mask = self._activations(context, batch)
        return _squared_error(values, self.control(values.shape[-1]).to(values), mask)

    def retain_loss(self, context: Context, batch: Batch) -> Tensor:
        """How far the layer's output is from what it was at the start."""
        with context.original():
            reference, _ = self._activations(context, batch)
        values, mask = self._activations(context, batch)
        return _squared_error(values, reference, mask)

    def _activations(self, context: Context, batch: Batch) -> tuple[Tensor, Tensor]:
        activations = partial(answer_task(context).activations, layer=self.layer)
        values, mask = context.call(activations, batch)
        return widened(values), mask


def _squared_error(values: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """The mean over the rows of the mean over each one's answer."""
    errors = (values - targets).square().mean(-1).where(mask, 0)
    return (errors.sum(1) / mask.sum(1)).mean()
