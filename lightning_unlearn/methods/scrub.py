"""SCRUB (Kurmanji et al., arXiv 2302.09880)."""

from dataclasses import dataclass
from itertools import cycle

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import StepMethod


@dataclass
class SCRUB(StepMethod):
    """Moves predictions away from the starting model's on erased samples, and holds the others'.

    It suits scattered samples of a classifier when you have all the retained data, and fear an
    attacker who tests whether a sample was trained on. It needs class labels.

    Attributes:
        loss_weight: In a retain step, the weight of the task's loss.
        kl_weight: In a retain step, the weight of the divergence from the starting model.
        temperature: Softens both models' predictions before they are compared.
        retain_steps: How many retain steps come before each forget step.
    """

    name = "scrub"
    needs_classes = True

    loss_weight: float = 0.99
    kl_weight: float = 0.001
    temperature: float = 4.0
    retain_steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("loss_weight", 0)
        self.expect("kl_weight", 0)
        self.expect("temperature", 1e-3)
        self.expect("retain_steps", 1, whole=True)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run: a forget step after every ``retain_steps`` retain steps."""
        # The divergence has no gradient until the weights have moved, so a retain step is first.
        leaving = cycle([False] * self.retain_steps + [True])
        leave, stay = Adam(), Adam()

        def softened(batch: Batch) -> Tensor:
            return (monitor.scorer.log_probs(batch) / self.temperature).log_softmax(-1)

        def divergence(batch: Batch) -> Tensor:
            with context.original():
                teacher = softened(batch)
            by_sample = (teacher.exp() * (teacher - softened(batch))).sum(-1)
            return by_sample.mean() * self.temperature**2

        def direction(forget: Batch, retain: Batch) -> Vector:
            if next(leaving):
                return leave(context.gradient(-divergence(forget)))
            loss = self.loss_weight * context.loss(retain) + self.kl_weight * divergence(retain)
            return stay(context.gradient(loss))

        return direction
