"""UNDIAL: self-distillation with adjusted logits (Dong et al., arXiv 2402.10052)."""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, RetainTerm, answer_task

_NO_LABEL = -100


@dataclass
class UNDIAL(LanguageMethod):
    """Teaches a language model its own predictions, with each erased token made less likely.

    It has a fixed target, so unlike the methods that raise a loss it cannot run away. The paper
    uses no retain data, which is ``alpha=0``.

    Attributes:
        beta: By how much the logit of each erased token is lowered. A memorised token can lead
            by more than the usual 10.
    """

    name = "undial"
    asks_task_for = ("answer_logits", "aligned")
    ends_at_unlikely_tokens = True

    beta: float = 20.0
    retain_term: RetainTerm = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 0)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """The cross-entropy to the starting predictions, with the true tokens lowered."""
        labels = answer_task(context).aligned(context.model, batch)[1]
        labels = labels[labels != _NO_LABEL, None]
        with context.original():
            teacher = self.answer_logits(context, batch)
            teacher = teacher.scatter(1, labels, teacher.gather(1, labels) - self.beta)
        return F.cross_entropy(self.answer_logits(context, batch), teacher.softmax(-1))
