"""Tasks whose loss is over the tokens of an answer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.scores import Performance, SampleScores
from lightning_unlearn.evaluation.text import min_k
from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.integrations.huggingface.batches import IGNORED, Batch, padded
from lightning_unlearn.integrations.huggingface.logits import activations, logits_at
from lightning_unlearn.integrations.huggingface.models import (
    ensemble_in,
    model_in,
    transformer_in,
)
from lightning_unlearn.integrations.huggingface.tasks.base import HFTask, labels_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOKEN_ACCURACY = Performance("token_accuracy")


@dataclass(frozen=True)
class AnswerTokens:
    """Of shape (rows, positions), and zero where ``mask`` is false.

    Attributes:
        greedy: Whether the answer's token was the likeliest. None where gradients are taken.
    """

    log_probs: Tensor
    mask: Tensor
    greedy: Tensor | None

    @property
    def nll(self) -> Tensor:
        """Each row's negative log-likelihood a token."""
        return -self.log_probs.sum(1) / self.mask.sum(1)


class TokenTask(HFTask):
    """By default for an encoder and a decoder, whose ``labels`` are the decoder's targets."""

    def answer_tokens(self, model: nn.Module, batch: Batch) -> AnswerTokens:
        inputs, targets = self.aligned(model, batch)
        mask = targets != IGNORED
        if not mask.any(1).all():
            raise UnlearnError(
                "A row has no labelled token: its answer is empty, or was lost entirely to "
                "truncation. Raise max_length, or drop the row."
            )
        logits, targets = widened(logits_at(model, inputs, mask)), targets[mask]
        log_probs = -F.cross_entropy(logits, targets, reduction="none")
        greedy = None
        if not logits.requires_grad:
            greedy = mask.masked_scatter(mask, logits.argmax(-1) == targets)
        spread = log_probs.new_zeros(mask.shape).masked_scatter(mask, log_probs)
        return AnswerTokens(spread, mask, greedy)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute the loss that training minimises.

        Args:
            model: A Hugging Face model, a module around one, or an ensemble of those.
            batch: A batch from ``loader``, or one in transformers' own format.

        Returns:
            The mean over the batch's answer tokens, as in transformers.

        Raises:
            UnlearnError: If the batch lacks the model's inputs or usable labels.
        """
        total, count = self.log_likelihood(model, batch)
        return -total.sum() / count.sum()

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return super().predict(model, self.aligned(model, batch)[0])

    def score(self, model: nn.Module, batch: Batch) -> SampleScores:
        tokens = self.answer_tokens(model, batch)
        counts = tokens.mask.sum(1)
        return SampleScores(
            tokens.nll,
            None if tokens.greedy is None else tokens.greedy.sum(1) / counts,
            TOKEN_ACCURACY,
            attacks={"min_k": -min_k(tokens.log_probs.detach(), tokens.mask)},
        )

    def log_likelihood(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's log-probability summed over its answer, and its number of tokens."""
        tokens = self.answer_tokens(model, batch)
        return tokens.log_probs.sum(1), tokens.mask.sum(1)

    def answer_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Those that predict the answers' tokens, one token after another."""
        inputs, targets = self.aligned(model, batch)
        return widened(logits_at(model, inputs, targets != IGNORED))

    def activations(
        self, model: nn.Module, batch: Batch, layer: int | None
    ) -> tuple[Tensor, Tensor]:
        """A decoder layer's output, and the mask of the positions that predict the answer."""
        inputs, targets = self.aligned(model, batch)
        return activations(model, inputs, layer)[:, -targets.shape[1] :], targets != IGNORED

    @abstractmethod
    def with_answers(self, batch: Batch, answers: Sequence[str]) -> dict[str, Any]:
        """The batch with the same prompts and these answers."""

    def generate(self, model: nn.Module, **inputs: Any) -> Any:
        """Generate tokens with a model or an ensemble.

        Args:
            model: A Hugging Face model, a module around one, or an ensemble of those.
            **inputs: Passed to transformers' ``generate``.

        Returns:
            What transformers' ``generate`` returns: by default, the tokens.

        Raises:
            UnlearnError: If an ensemble is given one model's cache or encoder outputs.
        """
        return (ensemble_in(model) or model_in(model)).generate(**inputs)

    def aligned(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Any], Tensor]:
        """The inputs, and for each position of the logits the token that it should predict."""
        labels, inputs = labels_in(batch), dict(batch)
        if "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = _shifted(transformer_in(model), labels)
        return inputs, labels

    @staticmethod
    def _tensor_of(rows: Sequence[Sequence[int]], fill: int, like: Tensor) -> Tensor:
        return padded([torch.tensor(row) for row in rows], fill).to(like.device)


def _shifted(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        shifted: Tensor = shift(labels=labels)
        return shifted
    shifted = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id)
