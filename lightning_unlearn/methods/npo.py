"""Negative preference optimisation (Zhang et al., arXiv 2404.05868)."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import (
    LanguageMethod,
    RetainTerm,
    answer_task,
    preference_loss,
)


@dataclass
class NPO(LanguageMethod):
    """Makes a language model's answers less likely, and eases off as each one fades.

    It suits most requests to a language model, since it does less harm than raising the loss
    without limit.

    Attributes:
        beta: How soon it eases off. Towards 0 this is plain gradient ascent.
        balanced: Share an answer's push among its tokens by how likely each still is. The paper,
            which is ``False``, pushes all alike: the least likely ones then get the largest
            gradient, and run away while the rest of the answer stays. The loss is the same.
    """

    name = "npo"
    asks_task_for = ("log_likelihood",)

    beta: float = 0.1
    balanced: bool = field(default=True, kw_only=True)
    retain_term: RetainTerm = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """Falls as each answer becomes less likely than it was at the start."""
        if not (self.balanced and hasattr(context.task, "answer_tokens")):
            return preference_loss(-self.log_ratio(context, batch), self.beta)
        start = self.starting_log_likelihood(context, batch)
        tokens = context.call(answer_task(context).answer_tokens, batch)
        values = tokens.log_probs.detach()
        shares = values.masked_fill(~tokens.mask, -math.inf).softmax(1)
        weights = shares * tokens.mask.sum(1, keepdim=True)
        pushed = values + weights * (tokens.log_probs - values)
        return preference_loss(start - pushed.sum(1), self.beta)
