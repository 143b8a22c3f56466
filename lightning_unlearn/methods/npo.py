"""Negative preference optimisation (Zhang et al., arXiv 2404.05868)."""

from dataclasses import dataclass

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, preference_loss


@dataclass
class NPO(LanguageMethod):
    """Makes a language model's answers less likely, and eases off as each one fades.

    It suits most requests to a language model, since it does less harm than raising the loss
    without limit.

    Attributes:
        beta: How soon it eases off. Towards 0 this is plain gradient ascent.
    """

    name = "npo"
    asks_task_for = ("log_likelihood",)

    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """Falls as each answer becomes less likely than it was at the start."""
        return preference_loss(-self.log_ratio(context, batch), self.beta)
