"""AMUN, adversarial machine unlearning (Ebrahimpour-Boroojeny et al., arXiv 2503.00917)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import row_digests, target_of, with_target
from lightning_unlearn.functional.batches import Batch, count_rows, map_tensors, pick_rows
from lightning_unlearn.functional.gradients import Vector, widened
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.scorer import Scorer
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod

_MOST_DOUBLINGS = 12


class Neighbours(NamedTuple):
    """A row a sample. Where none was found, the class is the sample's own."""

    inputs: Tensor
    classes: Tensor
    radii: Tensor


@dataclass
class AMUN(StepMethod):
    """Trains on the nearest input that the model takes for another class, under that class.

    That lowers the confidence in an erased sample while moving the decision boundary little. It
    needs class labels and continuous inputs, such as images. Retained data is optional.

    Attributes:
        radius: How far the search for a neighbour reaches at first, as a share of the range of the
            inputs' values. It doubles until the prediction changes, at most 12 times.
        attack_steps: The steps at each radius. Each is a tenth of the radius long.
        true_labels: Also train on the erased samples themselves, as the paper does. They then stay
            correctly classified, so no goal that counts accuracy is met.
    """

    name = "amun"
    needs_classes = True
    needs_retain = False

    radius: float = 0.04
    attack_steps: int = 10
    true_labels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("radius", 1e-12)
        self.expect("attack_steps", 1, whole=True)

    def check_outputs(self, context: Context, scorer: Scorer, batch: Batch) -> None:
        """Raise unless the prediction has a gradient with respect to a continuous input."""
        inputs = _inputs_of(batch, scorer)
        has_labels = isinstance(target_of(batch, scorer.target_field), Tensor)
        if inputs is None or not has_labels or _slope(scorer, batch, inputs) is None:
            raise UnlearnError(
                "AMUN changes a sample's input by its gradient, and these batches have no "
                "floating-point input that the prediction depends on smoothly. Use another method."
            )

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps. Each sample's neighbour is found when first needed."""
        scorer, adam = monitor.scorer, Adam()
        inputs = (_inputs_of(context.place(batch), scorer) for batch in monitor.forget)
        ends = torch.stack([torch.stack(x.aminmax()) for x in inputs if x is not None])
        bounds = float(ends.min()), float(ends.max())
        found: dict[bytes, tuple[Tensor, Tensor]] = {}
        retained = context.retain.endless() if context.has_retain else None
        # The paper trains on the union of the sets, so each weighs by its size.
        weight = context.retain.size() / context.forget.size() if retained else 0.0

        def direction(forget: Batch, _: Batch) -> Vector:
            digests = row_digests(forget)
            if new := [row for row, digest in enumerate(digests) if digest not in found]:
                with context.original():
                    near = self.neighbours(scorer, pick_rows(forget, new), bounds)
                found.update(
                    zip([digests[row] for row in new], zip(*near[:2], strict=True), strict=True)
                )
            moved, classes = map(
                torch.stack, zip(*(found[digest] for digest in digests), strict=True)
            )
            loss = context.loss(_relabelled(_with_inputs(forget, moved, scorer), classes, scorer))
            if self.true_labels:
                loss = loss + context.loss(forget)
            if retained:
                loss = loss + weight * context.loss(next(retained))
            return adam(context.gradient(loss))

        return direction

    @torch.no_grad()
    def neighbours(self, scorer: Scorer, batch: Batch, bounds: tuple[float, float]) -> Neighbours:
        """For each sample, a nearby input within ``bounds`` that the model gets wrong."""
        given = _inputs_of(batch, scorer)
        assert given is not None
        start, radius = widened(given), self.radius * (bounds[1] - bounds[0])
        moved, radii = start.clone(), torch.zeros(len(start))
        own = torch.as_tensor(scorer.with_graph(batch).classes).cpu().long()
        said, active = own.clone(), torch.arange(len(start))
        for step in range((_MOST_DOUBLINGS + 1) * self.attack_steps):
            measured = _slope(scorer, pick_rows(batch, active.tolist()), moved[active].to(given))
            assert measured is not None
            slope, said[active] = measured
            if not (is_right := said[active] == own[active]).any():
                break
            active, slope = active[is_right], slope[is_right]
            radii[active] = reach = radius * 2 ** (step // self.attack_steps)
            heading = F.normalize(widened(slope).flatten(1), eps=1e-30).view_as(slope)
            shift = (moved[active] + reach / 10 * heading - start[active]).renorm(2, 0, reach)
            moved[active] = (start[active] + shift).clamp(*bounds)
        return Neighbours(moved.to(given), said, radii)


def _inputs_of(batch: Batch, scorer: Scorer) -> Tensor | None:
    """The largest floating-point tensor with a row a sample, the target aside."""
    target, count = target_of(batch, scorer.target_field), count_rows(batch)
    tensors: list[Tensor] = []
    map_tensors(batch, tensors.append)
    fitting = (t for t in tensors if t.is_floating_point() and t.ndim > 1 and len(t) == count)
    return max((t for t in fitting if t is not target), key=torch.numel, default=None)


def _with_inputs(batch: Batch, inputs: Tensor, scorer: Scorer) -> Batch:
    old = _inputs_of(batch, scorer)
    return map_tensors(batch, lambda tensor: inputs if tensor is old else tensor)


def _relabelled(batch: Batch, classes: Tensor, scorer: Scorer) -> Batch:
    target = target_of(batch, scorer.target_field)
    new = classes if target.numel() == len(target) else F.one_hot(classes, target.shape[1])
    return with_target(batch, new.to(target).view_as(target), scorer.target_field)


@torch.enable_grad()
def _slope(scorer: Scorer, batch: Batch, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
    """At these inputs, the way in which each sample's loss rises, and the predicted classes."""
    inputs = inputs.detach().requires_grad_()
    scores = scorer.with_graph(_with_inputs(batch, inputs, scorer))
    # The logarithm keeps each direction, and a memorised sample's gradient from underflowing.
    total = scores.loss.clamp(min=torch.finfo(scores.loss.dtype).tiny).log().sum()
    slope = (
        torch.autograd.grad(total, inputs, allow_unused=True)[0] if total.requires_grad else None
    )
    return None if slope is None else (slope, scorer.log_probs_in(scores).argmax(1).cpu())
