"""SCAR, selective distillation for class and architecture-agnostic unlearning.

By Bonato et al., arXiv 2404.12922.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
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

_LEAST_FEATURE = 1e-6
_MOST_NUMBERS = 2**28


@dataclass
class SCAR(StepMethod):
    """Moves each erased sample's features into the distribution of the nearest other class.

    On the retain batches it only copies the starting model's predictions, so they may be outside
    data; their labels serve once, for each class's mean and covariance. It needs class labels, and
    a model that ends in a linear layer, whose inputs are the features.

    Attributes:
        forget_weight: The weight of the Mahalanobis distance to that class.
        retain_weight: The weight of the divergence from the starting model on the retain batch.
        temperature: Softens the starting model's predictions.
        power: Features are raised to it, which makes them more nearly Gaussian.
        shrinkage: How far each covariance is drawn towards its mean entries.
        samples: The most retain samples to measure the classes on.
    """

    name = "scar"
    needs_classes = True

    forget_weight: float = 1.0
    retain_weight: float = 5.0
    temperature: float = 1.0
    power: float = 0.5
    shrinkage: float = 3.0
    samples: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("forget_weight", 1e-30)
        self.expect("retain_weight", 0)
        self.expect("temperature", 1e-3)
        self.expect("power", 1e-3, 1)
        self.expect("shrinkage", 0)
        self.expect("samples", 1, whole=True)

    def check_outputs(self, context: Context, scorer: Scorer, batch: Batch) -> None:
        """Raise unless there are features that training can move, and their covariances fit."""
        seen = require_movable_features(context, scorer, batch, lora=self.lora_rank is not None)
        classes, width = seen.log_probs.shape[1], seen.features.shape[1]
        if classes * width**2 > _MOST_NUMBERS:
            raise UnlearnError(
                f"SCAR would hold {classes:,} covariances of {width:,} features, which take "
                f"{classes * width**2 * 4 / 1e9:.1f} GB. Use 'duck', which keeps only the means."
            )

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps. The starting model fixes the classes and the targets."""
        scorer, adam = monitor.scorer, Adam()
        classes, features = features_by_class(context, scorer, context.retain.read(self.samples))
        features = list(map(self._powered, features))
        means = torch.stack([own.mean(0) for own in features])
        inverses = torch.stack([inverse_correlation(own, self.shrinkage) for own in features])
        removed = monitor.removed.to(classes)

        def distances(batch: Batch) -> tuple[Tensor, Tensor]:
            seen = forward_pass(context, scorer, batch)
            return mahalanobis(self._powered(seen.features), means, inverses), seen.classes

        def direction(forget: Batch, retain: Batch) -> Vector:
            with context.original():
                first, own = distances(forget)
                teacher = forward_pass(context, scorer, retain).log_probs
            pull = (
                distances(forget)[0].gather(1, nearest_other(first, classes, own)[:, None]).mean()
            )
            student = forward_pass(context, scorer, retain).log_probs
            hold = divergence(teacher / self.temperature, student, removed)
            return adam(context.gradient(self.forget_weight * pull + self.retain_weight * hold))

        return direction

    def _powered(self, features: Tensor) -> Tensor:
        return features.clamp(min=_LEAST_FEATURE) ** self.power


def inverse_correlation(features: Tensor, shrinkage: float) -> Tensor:
    """Shrinking keeps it finite for a class with fewer samples than features."""
    width = features.shape[1]
    matrix = features.cpu().double().T.cov(correction=0).reshape(width, width)
    diagonal = torch.eye(width, dtype=torch.bool)
    for _ in range(2):
        matrix = matrix + shrinkage * torch.where(
            diagonal, matrix[diagonal].mean(), matrix[~diagonal].mean()
        )
    spreads = matrix.diagonal().sqrt().clamp(min=1e-30)
    correlation = torch.where(diagonal, 1, matrix / spreads / spreads[:, None])
    return torch.linalg.pinv(correlation, hermitian=True).to(features)


def mahalanobis(features: Tensor, means: Tensor, inverses: Tensor) -> Tensor:
    """Squared, between directions. A row a sample, and a column a class."""
    gaps = F.normalize(features) - F.normalize(means)[:, None]
    return (gaps @ inverses * gaps).sum(-1).T


def divergence(teacher: Tensor, student: Tensor, removed: Tensor) -> Tensor:
    """From logits to log-probabilities, teaching nothing of a class that is being erased."""
    teaches = ~torch.isin(teacher.argmax(1), removed)
    wanted = teacher.index_fill(1, removed.long(), float(teacher.min())).log_softmax(1)
    by_sample = (wanted.exp() * (wanted - student)).sum(1)
    return (by_sample * teaches).sum() / teaches.sum().clamp(min=1)
