"""SCRUB (Kurmanji et al., arXiv 2302.09880)."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

from torch import Tensor

from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods.approximate import StepMethod
from lightning_unlearn.methods.driver.adam import Adam
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.driver.monitor import Monitor
from lightning_unlearn.methods.driver.search import Direction


@dataclass
class SCRUB(StepMethod):
    """Alternates between staying with the original on retain data and leaving it on forget data.

    Attributes:
        loss_weight, kl_weight: In a retain step, the weights of the task's loss and of the
            divergence from the original.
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
        # The divergence has no gradient until the weights have moved, so a retain step is first.
        leaving = cycle([False] * self.retain_steps + [True])
        leave, stay = Adam(), Adam()

        def softened(batch: Any) -> Tensor:
            return (monitor.scorer.log_probs(batch) / self.temperature).log_softmax(-1)

        def divergence(batch: Any) -> Tensor:
            with context.original():
                teacher = softened(batch)
            return (teacher.exp() * (teacher - softened(batch))).sum(
                -1
            ).mean() * self.temperature**2

        def direction(forget: Any, retain: Any) -> Vector:
            if next(leaving):
                return leave(context.gradient(-divergence(forget)))
            loss = self.loss_weight * context.loss(retain) + self.kl_weight * divergence(retain)
            return stay(context.gradient(loss))

        return direction
