"""What the methods for language models share."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Protocol, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.evaluation.batches import row_digests
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction
from lightning_unlearn.methods.approximate import LossMethod

RetainTerm = Literal["loss", "kl", "auto"]


class AnswerTask(Protocol):
    """What these methods may ask of a task. Each names its part in ``asks_task_for``."""

    def log_likelihood(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's log-probability summed over its answer, and its number of tokens."""

    def answer_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logits at the answers' tokens."""

    def answer_tokens(self, model: nn.Module, batch: Batch) -> Any:
        """An object with each position's ``log_probs``, and the ``mask`` of the answers."""

    def aligned(self, model: nn.Module, batch: Batch) -> tuple[Any, Tensor]:
        """The inputs, and the token that each position should predict, or -100."""

    def activations(
        self, model: nn.Module, batch: Batch, layer: int | None
    ) -> tuple[Tensor, Tensor]:
        """A decoder layer's outputs, and a mask of the answers' positions."""

    def with_answers(self, batch: Batch, answers: Sequence[str]) -> Batch:
        """The same questions with other answers."""


def answer_task(context: Context) -> AnswerTask:
    """The context's task, of which ``LanguageMethod.check`` has made sure."""
    return cast(AnswerTask, context.task)


def preference_loss(margins: Tensor, beta: float) -> Tensor:
    """A loss that fades as each margin grows, and the sooner the larger ``beta`` is."""
    return -2 / beta * F.logsigmoid(beta * margins).mean()


@dataclass
class LanguageMethod(LossMethod):
    """The base of the methods for language models.

    Each step lowers ``gamma * forget_loss + alpha * retain_loss``.

    Attributes:
        gamma: The weight of the loss on the samples to forget.
        alpha: The weight of the loss on the samples to keep. With 0, no retain data is needed.
        retain_term: ``"loss"`` is the task's own loss. ``"kl"`` is the divergence from the starting
            predictions, which does not fit the retained samples further, and so harms other text
            less. With ``"auto"`` a run takes that wherever the task gives logits.
    """

    asks_task_for: ClassVar[tuple[str, ...]] = ()
    ends_at_unlikely_tokens: ClassVar[bool] = False
    """Whether its push is spent once no token is likely, however far away the goal still is."""

    _: KW_ONLY
    gamma: float = 1.0
    alpha: float = 1.0
    retain_term: RetainTerm = "loss"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("gamma", 1e-30)
        self.expect("alpha", 0)
        if self.retain_term not in get_args(RetainTerm):
            raise UnlearnError(
                f"retain_term={self.retain_term!r} is unknown. Use {some(get_args(RetainTerm))}."
            )
        self._references: dict[bytes, Tensor] | None = None

    @property
    def needs_retain(self) -> bool:  # type: ignore[override]
        """Whether the retain loss has any weight."""
        return self.alpha > 0

    @abstractmethod
    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """What a step lowers in order to forget a batch.

        Args:
            context: The model and its data.
            batch: Samples to forget, on the model's device.

        Returns:
            One number with a gradient.
        """

    def retain_loss(self, context: Context, batch: Batch) -> Tensor:
        """What a step lowers in order to keep a batch, as ``retain_term`` says.

        Args:
            context: The model and its data.
            batch: Samples to keep, on the model's device.

        Returns:
            One number with a gradient.
        """
        if self.retain_term != "kl":
            return context.loss(batch)
        with context.original():
            start = self.answer_logits(context, batch).log_softmax(-1)
        now = self.answer_logits(context, batch).log_softmax(-1)
        return F.kl_div(now, start, reduction="batchmean", log_target=True)

    def loss(self, context: Context, forget: Batch, retain: Batch) -> Tensor:
        """The weighted sum of ``forget_loss`` and ``retain_loss``."""
        loss = self.gamma * self.forget_loss(context, forget)
        return loss + self.alpha * self.retain_loss(context, retain) if self.alpha else loss

    def check(self, context: Context) -> None:
        """Also raise if the task lacks what this method asks of it."""
        asked = [*self.asks_task_for, *["answer_logits"] * (self.retain_term == "kl")]
        if missing := [name for name in asked if not hasattr(context.task, name)]:
            raise UnlearnError(
                f"{type(self).__name__} works on an answer's tokens, and the task "
                f"{type(context.task).__name__} has no {missing[0]}(). Pass task=, such as "
                "CausalLMTask(tokenizer) from lightning_unlearn.integrations.huggingface; for "
                "other models, use a method that needs only the loss, such as 'orthograd'."
            )
        super().check(context)

    def shortfall(self, context: Context) -> str:
        """Also say if more steps are unlikely to help."""
        if not self.ends_at_unlikely_tokens:
            return super().shortfall(context)
        return (
            f"{super().shortfall(context)} {type(self).__name__} stops pushing a token that has "
            "become unlikely, so it may never reach a high loss. 'npo' goes further."
        )

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps, on a copy so that no later run meets its references."""
        run = copy.copy(self)
        run._references = {}
        if self.retain_term == "auto" and hasattr(context.task, "answer_logits"):
            run.retain_term = "kl"
        run.prepare(context, monitor)
        return LossMethod.directions(run, context, monitor)

    def prepare(self, context: Context, monitor: Monitor) -> None:
        """Work out what a run needs before its first step. It leaves the weights as they are."""

    def answer_logits(self, context: Context, batch: Batch) -> Tensor:
        """The logits at the answers' tokens, one token after another."""
        return context.call(answer_task(context).answer_logits, batch)

    def token_log_probs(self, context: Context, batch: Batch) -> Tensor:
        """The log-probabilities of the answers' tokens, one token after another."""
        tokens = context.call(answer_task(context).answer_tokens, batch)
        log_probs: Tensor = tokens.log_probs[tokens.mask]
        return log_probs

    def log_likelihood(self, context: Context, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each row's log-probability summed over its answer, and its number of tokens."""
        return context.call(answer_task(context).log_likelihood, batch)

    def starting_log_likelihood(self, context: Context, batch: Batch) -> Tensor:
        """Each answer's log-probability under the starting weights, which is measured once."""
        known = {} if self._references is None else self._references
        rows = row_digests(batch)
        if not known.keys() >= set(rows):
            with context.original():
                known.update(zip(rows, self.log_likelihood(context, batch)[0], strict=True))
        return torch.stack([known[row] for row in rows])

    def log_ratio(self, context: Context, batch: Batch) -> Tensor:
        """Each answer's log-probability, less that at the start."""
        start = self.starting_log_likelihood(context, batch)
        return self.log_likelihood(context, batch)[0] - start
