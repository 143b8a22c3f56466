"""Distillation from the base model under an adapter."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_unlearn.methods.driver.adapters import require_only_adapters
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.driver.goals import Goal
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class Distillation(LanguageMethod):
    """Moves the predictions on the forget set back to those with the adapter switched off.

    It is for data that only trained an adapter. Ascent has no end point, and takes with it what
    the base knew of like questions; this loss is least where the adapter adds nothing.
    """

    name = "distillation"
    asks_task_for = ("answer_logits",)

    goal: Goal = field(default="match_base", kw_only=True)
    alpha: float = field(default=1.5, kw_only=True)

    def check(self, context: Context) -> None:
        require_only_adapters(context.model, type(self).__name__)
        super().check(context)

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        with context.base():
            teacher = self._log_probs(context, batch)
        student = self._log_probs(context, batch)
        # The mean of both divergences: the usual one alone lets a memorised token keep a share.
        return ((student.exp() - teacher.exp()) * (student - teacher)).sum(-1).mean() / 2

    def _log_probs(self, context: Context, batch: Any) -> Tensor:
        task: Any = context.task
        logits: Tensor = context.call(task.answer_logits, batch)
        return logits.log_softmax(-1)
