"""Weighted gradient ascent (Wang et al., arXiv 2502.19301)."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, RetainTerm


@dataclass
class WGA(LanguageMethod):
    """Raises the loss of each token in proportion to how likely that token still is.

    A token that is forgotten stops pushing, so the ascent cannot pile up on a few of them.

    Attributes:
        beta: The power of the probability that weighs a token. With 0 this is ``GradDiff``.
    """

    name = "wga"
    asks_task_for = ("answer_tokens",)
    ends_at_unlikely_tokens = True

    beta: float = 1.0
    retain_term: RetainTerm = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 0)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """The mean of the tokens' weighted log-probabilities."""
        log_probs = self.token_log_probs(context, batch)
        return ((self.beta * log_probs.detach()).exp() * log_probs).mean()
