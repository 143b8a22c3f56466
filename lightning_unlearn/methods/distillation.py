"""Distillation from the base model under an adapter."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.adapters import require_only_adapters
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.goals import Goal
from lightning_unlearn.methods.language import LanguageMethod


@dataclass
class Distillation(LanguageMethod):
    """Moves a language model's predictions on the erased samples back to those of its base model.

    It suits data that only ever trained a PEFT adapter, such as LoRA. Methods that raise the loss
    have no end point, and also remove what the base knew of like questions; this one ends where
    the adapter adds nothing.

    Attributes:
        goal: When to stop. By default, when the samples are nearly as new as they are to the base.
        alpha: The weight of the loss on the samples to keep.
    """

    name = "distillation"
    asks_task_for = ("answer_logits",)

    goal: Goal = field(default="match_base", kw_only=True)
    alpha: float = field(default=1.5, kw_only=True)

    def check(self, context: Context) -> None:
        """Also raise unless only adapters are trainable."""
        require_only_adapters(context.model, type(self).__name__)
        super().check(context)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """How far the predictions are from those with the adapter switched off."""
        with context.base():
            teacher = self._log_probs(context, batch)
        student = self._log_probs(context, batch)
        # The mean of both divergences: the usual one alone lets a memorised token keep a share.
        return ((student.exp() - teacher.exp()) * (student - teacher)).sum(-1).mean() / 2

    def _log_probs(self, context: Context, batch: Batch) -> Tensor:
        return self.answer_logits(context, batch).log_softmax(-1)
