"""DUCK, distance-based unlearning via centroid kinematics (Cotogni et al., arXiv 2312.02052)."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.features import (
    features_by_class,
    forward_pass,
    nearest_other,
    require_movable_features,
)
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.scorer import Scorer
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod


@dataclass
class DUCK(StepMethod):
    """Turns each erased sample's features towards the centre of the nearest other class.

    It goes on training on the samples to keep. It needs class labels, and a model that ends in a
    linear layer, whose inputs are the features.

    Attributes:
        forget_weight: The weight of the cosine distance to that centre.
        retain_weight: The weight of the cross-entropy on the retain batch.
        temperature: Softens the predictions in that cross-entropy.
        samples: The most retain samples to find the centres from.
        max_steps: When to give up. Features turn slowly, so it gets more steps than others.
    """

    name = "duck"
    needs_classes = True

    forget_weight: float = 1.0
    retain_weight: float = 1.4
    temperature: float = 2.0
    samples: int = 5000
    max_steps: int = field(default=400, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("forget_weight", 1e-30)
        self.expect("retain_weight", 0)
        self.expect("temperature", 1e-3)
        self.expect("samples", 1, whole=True)

    def check_outputs(self, context: Context, scorer: Scorer, batch: Batch) -> None:
        """Raise unless there are features that training can move."""
        require_movable_features(context, scorer, batch, lora=self.lora_rank is not None)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps. The starting model fixes the centres and the targets."""
        scorer, adam = monitor.scorer, Adam()
        classes, features = features_by_class(context, scorer, context.retain.read(self.samples))
        centres = torch.stack([own.mean(0) for own in features])

        def direction(forget: Batch, retain: Batch) -> Vector:
            with context.original():
                first = forward_pass(context, scorer, forget)
            targets = nearest_other(
                cosine_distances(first.features, centres), classes, first.classes
            )
            distances = cosine_distances(forward_pass(context, scorer, forget).features, centres)
            pull = distances.gather(1, targets[:, None]).mean()
            kept = forward_pass(context, scorer, retain)
            hold = F.cross_entropy(kept.log_probs / self.temperature, kept.classes.long())
            return adam(context.gradient(self.forget_weight * pull + self.retain_weight * hold))

        return direction


def cosine_distances(features: Tensor, centres: Tensor) -> Tensor:
    """A row a sample, and a column a centre."""
    return 1 - F.normalize(features) @ F.normalize(centres).T
