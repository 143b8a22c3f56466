"""The method of "Who's Harry Potter?" (Eldan and Russinovich, arXiv 2310.02238)."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import length
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import PreciseWeights
from lightning_unlearn.methods.language import LanguageMethod, RetainTerm

# Of a reinforcing step, as a share of the weights' length, and its growth with each pass.
_FIRST_STEP, _GROWTH = 1e-3, 1.3


@dataclass
class HarryPotter(LanguageMethod):
    """Teaches a language model the tokens that it would choose if it knew the text less well.

    It first trains further on the text. A token whose logit rose then counts as particular to the
    text, and is marked down. The paper's dictionary of names and their stand-ins is left out.

    Attributes:
        strength: How many times its rise is taken off a token's logit.
        replaced: Reinforcing stops once this share of a batch's tokens gets another label.
        reinforce_epochs: The most passes over the text for that.
    """

    name = "harry_potter"
    asks_task_for = ("answer_logits",)

    strength: float = 5.0
    replaced: float = 0.8
    reinforce_epochs: int = 15
    retain_term: RetainTerm = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("strength", 0)
        self.expect("replaced", 0, 1)
        self.expect("reinforce_epochs", 1, whole=True)

    def generic_logits(self, original: Tensor, reinforced: Tensor) -> Tensor:
        """The starting logits, lowered wherever more training has raised them."""
        return original - self.strength * (reinforced - original).relu()

    def prepare(self, context: Context, monitor: Monitor) -> None:
        """Train further on the text, keep those weights, and go back to the start."""
        weights, adam = PreciseWeights(context.parameters), Adam()
        start, batches = weights.copy(), list(map(context.place, monitor.forget))
        size = _FIRST_STEP * length(start)
        with torch.no_grad():
            first_choices = self.answer_logits(context, batches[0]).argmax(-1)
        for epoch in range(self.reinforce_epochs):
            for batch in batches:
                direction = adam(context.gradient(context.loss(batch)))
                weights.set(weights.values, direction, -size * _GROWTH**epoch)
            self._reinforced = {p: p.detach().clone() for p in context.parameters.values()}
            replaced = float((self._labels(context, batches[0]) != first_choices).float().mean())
            if replaced >= self.replaced:
                break
        weights.set(start)
        context.outcome.details["tokens_replaced"] = replaced

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """The cross-entropy to the generic tokens."""
        labels = self._labels(context, batch)
        return F.cross_entropy(self.answer_logits(context, batch), labels)

    def _labels(self, context: Context, batch: Batch) -> Tensor:
        with context.original():
            original = self.answer_logits(context, batch)
        with torch.no_grad(), context.wearing(self._reinforced):
            return self.generic_logits(original, self.answer_logits(context, batch)).argmax(-1)
