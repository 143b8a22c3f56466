"""What the methods for language models share."""

import copy
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import row_digests
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.methods.approximate import LossMethod
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.driver.monitor import Monitor
from lightning_unlearn.methods.driver.search import Direction


@dataclass
class LanguageMethod(LossMethod):
    """Lowers ``gamma * forget_loss + alpha * retain_loss``.

    Attributes:
        alpha: With 0, no retain data is needed.
    """

    asks_task_for: ClassVar[tuple[str, ...]] = ()

    _: KW_ONLY
    gamma: float = 1.0
    alpha: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("gamma", 1e-30)
        self.expect("alpha", 0)
        self._references: dict[bytes, Tensor] | None = None

    @property
    def needs_retain(self) -> bool:  # type: ignore[override]
        return self.alpha > 0

    @abstractmethod
    def forget_loss(self, context: Context, batch: Any) -> Tensor: ...

    def retain_loss(self, context: Context, batch: Any) -> Tensor:
        return context.loss(batch)

    def loss(self, context: Context, forget: Any, retain: Any) -> Tensor:
        loss = self.gamma * self.forget_loss(context, forget)
        return loss + self.alpha * self.retain_loss(context, retain) if self.alpha else loss

    def check(self, context: Context) -> None:
        if missing := [name for name in self.asks_task_for if not hasattr(context.task, name)]:
            raise UnlearnError(
                f"{type(self).__name__} works on an answer's tokens, and the task "
                f"{type(context.task).__name__} has no {missing[0]}(). Pass task=, such as "
                "CausalLMTask(tokenizer) from lightning_unlearn.integrations.huggingface; for "
                "other models, use a method that needs only the loss, such as 'orthograd'."
            )
        super().check(context)

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        # A copy, so that no later run meets this one's references.
        run = copy.copy(self)
        run._references = {}
        return LossMethod.directions(run, context, monitor)

    def log_likelihood(self, context: Context, batch: Any) -> tuple[Tensor, Tensor]:
        """Each row's log-probability summed over its answer, and its number of tokens."""
        task: Any = context.task
        total, tokens = context.call(task.log_likelihood, batch)
        return total, tokens

    def log_ratio(self, context: Context, batch: Any) -> Tensor:
        """Each answer's log-probability, less that at the start, which is measured once."""
        known = {} if self._references is None else self._references
        rows = row_digests(batch, count_rows(batch))
        if not known.keys() >= set(rows):
            with context.original():
                known.update(zip(rows, self.log_likelihood(context, batch)[0], strict=True))
        return self.log_likelihood(context, batch)[0] - torch.stack([known[row] for row in rows])
