"""What a task says about each sample. Every metric and attack is computed from this."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import Tensor


@dataclass(frozen=True)
class Performance:
    """The name of a task's own metric, and which way is better."""

    name: str
    higher_is_better: bool = True
    fraction: bool = True
    """Whether it reads as a percentage, as accuracy and word error rate do."""


ACCURACY = Performance("accuracy")
ABSOLUTE_ERROR = Performance("mae", higher_is_better=False, fraction=False)


@dataclass(frozen=True)
class SampleScores:
    """One model's scores on one batch, a row a sample. Only ``loss`` is required."""

    loss: Tensor
    performance: Tensor | None = None
    """Each sample's value of ``metric``: 1 or 0 for accuracy, errors per word for speech."""
    metric: Performance = ACCURACY
    weight: Tensor | None = None
    """Each sample's weight in the set's metric, such as its number of words."""
    classes: Tensor | Sequence[Hashable] | None = None
    """Forget samples are compared with unseen samples of the same classes."""
    attacks: Mapping[str, Tensor] = field(default_factory=dict)
    """Membership scores besides the loss, by name. Higher means "was trained on"."""
    log_probs: Tensor | None = None
    """Log-probabilities over the last dimension, for the divergence between models."""
    prediction: Any = None
    """With ``target``, what the TorchMetrics in ``metrics=`` are updated with."""
    target: Any = None
    likelihood: bool = True
    """Whether ``exp(-loss)`` is the probability that the model gives to the target."""


@runtime_checkable
class ScoringTask(Protocol):
    """A task that scores samples itself, in place of the built-in readings of outputs."""

    def score(self, model: Any, batch: Any) -> SampleScores: ...
