"""SatImp: saturation and importance weights (Yang et al., arXiv 2505.11953)."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, RetainTerm


@dataclass
class SatImp(LanguageMethod):
    """Raises the loss of the tokens that are likely, but not so likely as to be mere grammar.

    A token with the probability ``p`` has the weight ``p ** beta1 * (1 - p) ** beta2``.

    Attributes:
        beta1: How quickly the push fades as a token becomes unlikely.
        beta2: How much the near-certain tokens are spared. With 0 this is ``WGA``.
        alpha: The weight of the retain term. It is small, as the tokens' weights are.
    """

    name = "satimp"
    asks_task_for = ("answer_tokens",)
    ends_at_unlikely_tokens = True

    beta1: float = 5.0
    beta2: float = 1.0
    alpha: float = field(default=0.1, kw_only=True)
    retain_term: RetainTerm = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta1", 0)
        self.expect("beta2", 0)

    def weights(self, log_probs: Tensor) -> Tensor:
        """The weight of each token with these log-probabilities."""
        return (self.beta1 * log_probs).exp() * (-log_probs.expm1()) ** self.beta2

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """The mean of the tokens' weighted log-probabilities."""
        log_probs = self.token_log_probs(context, batch)
        return (self.weights(log_probs.detach()) * log_probs).mean()
