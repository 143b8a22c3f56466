"""NegGrad+ (Kurmanji et al., arXiv 2302.09880)."""

import copy
from dataclasses import dataclass

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import LossMethod

_MOST_WEIGHT = 1e12


@dataclass
class NegGradPlus(LossMethod):
    """Raises the loss on the samples to forget while it goes on training on the samples to keep.

    It suits any model with a loss, when you have retained data or data like it. Each step lowers
    ``beta * loss(retain) - (1 - beta) * loss(forget)``.

    A well-learned sample has almost no gradient, so the retain term would drown it. Where
    ``goal="match_unseen"`` gives each sample a loss to reach, a forget loss below the held-out loss
    is therefore weighted up to it. ``optimizer="sgd"`` keeps the plain gradient.

    Attributes:
        beta: The weight of the retain loss, from 0 to 1.
    """

    name = "neggrad_plus"
    _least_loss = 0.0

    beta: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 0, 1)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps, on a copy so that no later run meets this one's losses."""
        run = copy.copy(self)
        if self.optimizer == "adam" and monitor.matches_losses:
            run._least_loss = monitor.first.metrics["held_out_loss"]
        return LossMethod.directions(run, context, monitor)

    def loss(self, context: Context, forget: Batch, retain: Batch) -> Tensor:
        """The weighted retain loss, less the weighted forget loss."""
        kept, forgotten = context.loss(retain), context.loss(forget)
        if 0 < (size := float(forgotten.detach())) < self._least_loss:
            forgotten = forgotten * min(self._least_loss / size, _MOST_WEIGHT)
        return self.beta * kept - (1 - self.beta) * forgotten
