"""SalUn, saliency unlearning (Fan et al., arXiv 2310.12508)."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import target_of, with_target
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector, mean_gradient
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod


@dataclass
class SalUn(StepMethod):
    """Trains on wrong labels for the samples to forget, and on the true ones for those to keep.

    Only the weights that matter most to the former may change. It suits a classifier for which you
    have retained data, and needs class labels.

    Attributes:
        share: The share of the weights that may change: those with the largest forget gradient.
        beta: The weight of the retain loss. The relabelled forget loss has ``1 - beta``.
    """

    name = "salun"
    needs_classes = True

    share: float = 0.5
    beta: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("share", 1e-9, 1)
        self.expect("beta", 0, 1)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps, after choosing the weights that may change."""
        with torch.no_grad():
            classes = monitor.scorer.log_probs(context.place(monitor.forget[0])).shape[-1]
        forgets = map(context.place, monitor.forget)
        masks = _largest(mean_gradient(context.loss, context.parameters, forgets), self.share)
        adam = Adam()

        def direction(forget: Batch, retain: Batch) -> Vector:
            wrong = context.loss(_relabelled(forget, classes, monitor.scorer.target_field))
            loss = self.beta * context.loss(retain) + (1 - self.beta) * wrong
            return adam({name: part * masks[name] for name, part in context.gradient(loss).items()})

        return direction


def _largest(vector: Vector, share: float) -> Vector:
    sizes = torch.cat([part.abs().flatten().cpu() for part in vector.values()])
    least = sizes.kthvalue(min(int(len(sizes) * (1 - share)) + 1, len(sizes))).values
    return {name: part.abs() >= float(least) for name, part in vector.items()}


def _relabelled(batch: Batch, classes: int, field: Hashable) -> Batch:
    """The batch with each label replaced by another class, at random."""
    target = target_of(batch, field)
    if not isinstance(target, Tensor):
        raise UnlearnError(
            "SalUn found no class labels to replace. They must be the batch's second item, or its "
            "field 'labels', 'label', 'targets', 'target' or 'y'. Else use another method."
        )
    shifts = torch.randint(1, classes, (len(target), 1)).to(target.device)
    if target.numel() == len(target):
        wrong = (target + shifts.view_as(target)).remainder(classes).to(target.dtype)
    else:
        wrong = target.gather(1, (torch.arange(classes).to(shifts) + shifts) % classes)
    return with_target(batch, wrong, field)
