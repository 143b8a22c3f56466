"""SimNPO (Fan et al., arXiv 2410.07163)."""

from dataclasses import dataclass, field

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, preference_loss


@dataclass
class SimNPO(LanguageMethod):
    """Makes a language model's answers less likely, and eases off as their loss per token grows.

    It suits answers of very different lengths, and unlike ``NPO`` it never runs the starting model.

    Attributes:
        beta: How quickly it eases off.
        delta: The loss per token at which the push has halved.
        gamma: The weight of the loss on the samples to forget.
    """

    name = "simnpo"
    asks_task_for = ("log_likelihood",)

    beta: float = 4.5
    delta: float = 0.0
    gamma: float = field(default=0.125, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)
        self.expect("delta", 0)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """Falls as each answer's loss per token grows."""
        total, tokens = self.log_likelihood(context, batch)
        return preference_loss(-total / tokens - self.delta, self.beta)
