"""Language models: decoder-only ones, and those with an encoder."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import prepared
from lightning_unlearn.evaluation.side_effects import in_eval_mode
from lightning_unlearn.integrations.huggingface.batches import (
    IGNORED,
    Batch,
    Row,
    collate,
    encoded,
    pad_token_of,
)
from lightning_unlearn.integrations.huggingface.models import Processor
from lightning_unlearn.integrations.huggingface.prompts import Encoded, Prompts, as_inputs
from lightning_unlearn.integrations.huggingface.tasks.tokens import TokenTask

if TYPE_CHECKING:
    pass

_UNLIMITED = 10**9


class TextTask(TokenTask):
    """A model that answers a prompt with text."""

    _side = "right"
    """Where prompts are padded. A decoder-only model must write on from their last token."""

    def __init__(
        self,
        tokenizer: Processor | None = None,
        *,
        template: str | None = None,
        max_length: int | None = None,
    ) -> None:
        super().__init__(tokenizer)
        if max_length is not None and not (isinstance(max_length, int) and max_length > 1):
            raise UnlearnError(f"max_length={max_length!r} fits no answer. Pass 2 or more tokens.")
        self.template, self.max_length = template, max_length

    @abstractmethod
    def encode_prompt(self, prompt: str) -> Encoded: ...

    @abstractmethod
    def encode_answer(self, prompt: str, answer: str) -> Encoded: ...

    def encode(
        self, rows: Iterable[Row], *, prompt: str = "question", answer: str = "answer"
    ) -> Any:
        """Tokenise each row's prompt and answer. Only the answer has a loss.

        Args:
            rows: A list of dicts, or one split of a data set.
            prompt: The column of prompts.
            answer: The column of answers.

        Returns:
            The rows, with their ids and other columns. A ``datasets`` object stays one.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """
        pad_token_of(self.tokenizer)

        def encode_row(row: Row) -> Encoded:
            return self.encode_answer(text_in(row, prompt), text_in(row, answer))

        return encoded(rows, encode_row, [prompt, answer])

    @torch.no_grad()
    def answer(
        self, model: nn.Module, prompts: Sequence[str], *, batch_size: int = 32, **options: Any
    ) -> list[str]:
        """Answer prompts.

        Args:
            model: A language model, a module around one, or an ensemble of those.
            prompts: The questions, without any template around them.
            batch_size: How many are answered at once.
            **options: For ``generate``. By default decoding is greedy, for up to 64 tokens.

        Returns:
            The answer to each prompt.

        Raises:
            UnlearnError: If the task has no tokenizer with a pad token.
        """
        rows = [self.encode_prompt(p) for p in ([prompts] if isinstance(prompts, str) else prompts)]
        pad, answers = pad_token_of(self.tokenizer), []
        options = {"max_new_tokens": 64, "do_sample": False, "pad_token_id": pad} | options
        with in_eval_mode([model]):
            for start in range(0, len(rows), batch_size):
                inputs = prepared(model, collate(rows[start : start + batch_size], pad, self._side))
                tokens = self.generate(model, **inputs, **options)
                tokens = (
                    tokens[:, inputs["input_ids"].shape[1] :] if self._side == "left" else tokens
                )
                answers += self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [text.strip() for text in answers]

    def _prompts(self, template: str | None, system: str | None = None) -> Prompts:
        limit = self.max_length or self.tokenizer.model_max_length
        return Prompts(self.tokenizer, template, system, limit if limit < _UNLIMITED else None)


class CausalLMTask(TextTask):
    """A decoder-only language model. Batches are those of transformers; ``labels`` are optional.

    Args:
        tokenizer: The model's tokenizer. Batches that are already encoded need none.
        template: Text around ``{prompt}``. By default the tokenizer's chat template, or without
            one ``"Question: {prompt}\\nAnswer:"``.
        system: A system message for rows that have none.
        max_length: Longer rows lose their end. By default, the tokenizer's limit.

    Raises:
        UnlearnError: If ``max_length`` is below 2.
    """

    _side = "left"

    def __init__(
        self,
        tokenizer: Processor | None = None,
        *,
        template: str | None = None,
        system: str | None = None,
        max_length: int | None = None,
    ) -> None:
        super().__init__(tokenizer, template=template, max_length=max_length)
        self.system = system

    def encode_prompt(self, prompt: str) -> Encoded:
        return self._layout.prompt(prompt)

    def encode_answer(self, prompt: str, answer: str) -> Encoded:
        return self._layout.answered(prompt, answer)

    def encode(
        self,
        rows: Iterable[Row],
        *,
        prompt: str = "question",
        answer: str = "answer",
        messages: str | None = None,
        text: str | None = None,
    ) -> Any:
        """Tokenise each row's prompt and answer, its chat messages, or its plain text.

        Only answers, or the assistant's turns, have a loss; plain text has one throughout.

        Args:
            rows: A list of dicts, or one split of a data set.
            prompt: The column of prompts.
            answer: The column of answers.
            messages: A column of conversations, each a list of dicts with ``role`` and ``content``.
                It takes the place of ``prompt`` and ``answer``.
            text: A column of plain text, which also takes their place.

        Returns:
            The rows, with their ids and other columns. A ``datasets`` object stays one.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """
        pad_token_of(self.tokenizer)
        layout = self._layout
        if messages is not None and text is not None:
            raise UnlearnError("Got both messages= and text=. Name the one column to learn from.")
        if messages is not None:
            return encoded(rows, lambda row: layout.conversation(row[messages]), [messages])
        if text is not None:
            return encoded(rows, lambda row: layout.document(text_in(row, text)), [text])
        return super().encode(rows, prompt=prompt, answer=answer)

    def with_answers(self, batch: Batch, answers: Sequence[str]) -> dict[str, Any]:
        """Replaces each row's last answer, and keeps the special tokens that closed it."""
        tokenizer, ids = self.tokenizer, batch["input_ids"]
        special = set(tokenizer.all_special_ids)
        present = _present(batch)
        rows, labels = [], []
        for row, own, kept, answer in zip(ids, _labels(batch), present, answers, strict=True):
            row, labelled = row[kept].tolist(), (own[kept] != IGNORED).tolist()
            end = len(labelled) - labelled[::-1].index(True)
            start = max(end - len(list(takewhile(bool, reversed(labelled[:end])))), 1)
            closing = list(takewhile(special.__contains__, reversed(row[start:end])))[::-1]
            space = " " * str(tokenizer.decode(row[start:end])).startswith(" ")
            new = tokenizer(space + answer, add_special_tokens=False)["input_ids"] + closing
            rows.append(row[:start] + new)
            labels.append([IGNORED] * start + new)
        return {
            "input_ids": self._tensor_of(rows, pad_token_of(tokenizer), ids),
            "attention_mask": self._tensor_of([[1] * len(row) for row in rows], 0, ids),
            "labels": self._tensor_of(labels, IGNORED, ids),
        }

    @property
    def _layout(self) -> Prompts:
        plain = None if self.tokenizer.chat_template else "Question: {prompt}\nAnswer:"
        return self._prompts(plain if self.template is None else self.template, self.system)

    def aligned(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Any], Tensor]:
        return dict(batch), F.pad(_labels(batch)[:, 1:], (0, 1), value=IGNORED)


class Seq2SeqTask(TextTask):
    """A language model with an encoder, such as T5 or BART.

    Args:
        tokenizer: The model's tokenizer. Batches that are already encoded need none.
        template: Text around ``{prompt}``, such as ``"summarize: {prompt}"``.
        max_length: Longer prompts and answers lose their end. By default, the tokenizer's limit.

    Raises:
        UnlearnError: If ``max_length`` is below 2.
    """

    def encode_prompt(self, prompt: str) -> Encoded:
        text = self._prompts(self.template or "{prompt}").filled(prompt)
        return as_inputs(self._tokens(text=text))

    def encode_answer(self, prompt: str, answer: str) -> Encoded:
        return self.encode_prompt(prompt) | {"labels": self._tokens(text_target=answer)}

    def with_answers(self, batch: Batch, answers: Sequence[str]) -> dict[str, Any]:
        labels = [self._tokens(text_target=answer) for answer in answers]
        kept = {name: value for name, value in batch.items() if not name.startswith("decoder_")}
        return kept | {"labels": self._tensor_of(labels, IGNORED, batch["labels"])}

    def _tokens(self, **text: str) -> list[int]:
        limit = self._prompts(None).max_length
        tokens = self.tokenizer(**text, truncation=limit is not None, max_length=limit)
        return list(tokens["input_ids"])


def text_in(row: Row, column: str) -> str:
    value = row[column]
    if not isinstance(value, str) or not value.strip():
        held = "is blank" if isinstance(value, str) else f"holds a {type(value).__name__}"
        raise UnlearnError(f"Its column {column!r} {held}. Put text there, or drop the row.")
    return value


def _present(batch: Batch) -> Tensor:
    mask: Tensor = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return mask.bool()


def _labels(batch: Batch) -> Tensor:
    """The batch's own, or else every token that follows another."""
    if "labels" in batch:
        labels: Tensor = batch["labels"]
        return labels
    if "input_ids" not in batch:
        raise UnlearnError(
            "A batch is no dict with 'input_ids'. Build the loader with the task's loader(), or "
            "tokenise the rows first."
        )
    present = _present(batch)
    return batch["input_ids"].masked_fill(~(present & F.pad(present[:, :-1], (1, 0))), IGNORED)
