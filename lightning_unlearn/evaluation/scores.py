"""What a task says about each sample. Every metric and attack is computed from this."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lightning_unlearn.functional.batches import Batch


@dataclass(frozen=True)
class Performance:
    """A task's own metric.

    Attributes:
        name: Such as ``"accuracy"``. The metrics of an evaluation are named after it.
        higher_is_better: Which way is better.
        fraction: Whether it reads as a percentage, as accuracy and word error rate do.
    """

    name: str
    higher_is_better: bool = True
    fraction: bool = True


ACCURACY = Performance("accuracy")
ABSOLUTE_ERROR = Performance("mae", higher_is_better=False, fraction=False)


@dataclass(frozen=True)
class SampleScores:
    """One model's scores on one batch, a row a sample. Only ``loss`` is required.

    Attributes:
        loss: Each sample's loss.
        performance: Its value of ``metric``: 1 or 0 for accuracy, errors per word for speech.
        metric: What ``performance`` measures.
        weight: Each sample's weight in the set's metric, such as its number of words.
        classes: Each sample's class. Erased samples are compared with unseen ones of their classes.
        attacks: Scores besides the loss that may give away a training sample, by name. Higher
            means "was trained on".
        log_probs: Log-probabilities over the last dimension, for the divergence between models.
        prediction: The first argument for the TorchMetrics in ``evaluate(metrics=)``.
        target: Their second argument.
        likelihood: Whether ``exp(-loss)`` is the probability that the model gives to the target.
    """

    loss: Tensor
    performance: Tensor | None = None
    metric: Performance = ACCURACY
    weight: Tensor | None = None
    classes: Tensor | Sequence[Hashable] | None = None
    attacks: Mapping[str, Tensor] = field(default_factory=dict)
    log_probs: Tensor | None = None
    prediction: Any = None
    target: Any = None
    likelihood: bool = True


@runtime_checkable
class ScoringTask(Protocol):
    """A task that scores samples itself, for outputs that ``evaluate`` cannot read by itself."""

    def score(self, model: Any, batch: Batch) -> SampleScores:
        """Run the model on a batch.

        Args:
            model: One of the models that are compared, in evaluation mode.
            batch: A batch on the model's device.

        Returns:
            The scores of each sample in the batch.
        """
