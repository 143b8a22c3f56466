"""Language models: decoder-only ones, and those with an encoder."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import prepared
from lightning_unlearn.evaluation.isolation import in_eval_mode
from lightning_unlearn.integrations.huggingface.encoding import (
    IGNORED,
    Row,
    collate,
    encoded,
    pad_token_of,
)
from lightning_unlearn.integrations.huggingface.prompts import Encoded, Prompts
from lightning_unlearn.integrations.huggingface.tasks.tokens import TokenTask

_UNLIMITED = 10**9


class TextTask(TokenTask):
    """A model that answers a prompt with text."""

    _side = "right"
    """Where prompts are padded. A decoder-only model must write on from their last token."""

    def __init__(
        self, tokenizer: Any = None, *, template: str | None = None, max_length: int | None = None
    ) -> None:
        super().__init__(tokenizer)
        if max_length is not None and not (isinstance(max_length, int) and max_length > 1):
            raise UnlearnError(f"max_length={max_length!r} fits no answer. Pass 2 or more tokens.")
        self.template, self.max_length = template, max_length

    @abstractmethod
    def encode_prompt(self, prompt: str) -> Encoded: ...

    @abstractmethod
    def encode_answer(self, prompt: str, answer: str) -> Encoded: ...

    def encode(self, rows: Any, *, prompt: str = "question", answer: str = "answer") -> Any:
        """``prompt`` and ``answer`` name columns. Only the answer has a loss."""
        pad_token_of(self.tokenizer)

        def encode_row(row: Row) -> Encoded:
            return self.encode_answer(text_in(row, prompt), text_in(row, answer))

        return encoded(rows, encode_row, [prompt, answer])

    @torch.no_grad()
    def answer(
        self, model: Any, prompts: Sequence[str], *, batch_size: int = 32, **options: Any
    ) -> list[str]:
        """The model's answer to each prompt. Greedy, unless ``options`` for ``generate`` differ."""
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
        template: Text around ``{prompt}``. By default the tokenizer's chat template, or without
            one ``"Question: {prompt}\\nAnswer:"``.
        system: A system message for rows that have none.
        max_length: Longer rows lose their end. By default, the tokenizer's limit.
    """

    _side = "left"

    def __init__(
        self,
        tokenizer: Any = None,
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
        rows: Any,
        *,
        prompt: str = "question",
        answer: str = "answer",
        messages: str | None = None,
        text: str | None = None,
    ) -> Any:
        """Name the columns of a prompt and its answer, of chat ``messages``, or of plain ``text``.

        Only answers, or the assistant's turns, have a loss; plain text has one throughout.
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

    def with_answers(self, batch: Any, answers: Sequence[str]) -> dict[str, Any]:
        """Replaces each row's last answer, and keeps the special tokens that closed it."""
        tokenizer, ids = self.tokenizer, batch["input_ids"]
        special = set(tokenizer.all_special_ids)
        present = batch.get("attention_mask", torch.ones_like(ids)).bool()
        rows, labels = [], []
        for row, own, kept, answer in zip(ids, _labels(batch), present, answers, strict=True):
            row, labelled = row[kept].tolist(), (own[kept] != IGNORED).tolist()
            end = len(labelled) - labelled[::-1].index(True)
            start = max(end - len(list(takewhile(bool, reversed(labelled[:end])))), 1)
            closing = list(takewhile(special.__contains__, reversed(row[start:end])))[::-1]
            space = " " * tokenizer.decode(row[start:end]).startswith(" ")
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

    def aligned(self, model: Any, batch: Any) -> tuple[dict[str, Any], Tensor]:
        return dict(batch), F.pad(_labels(batch)[:, 1:], (0, 1), value=IGNORED)


class Seq2SeqTask(TextTask):
    """A language model with an encoder, such as T5 or BART.

    Args:
        template: Text around ``{prompt}``, such as ``"summarize: {prompt}"``.
        max_length: Longer prompts and answers lose their end. By default, the tokenizer's limit.
    """

    def encode_prompt(self, prompt: str) -> Encoded:
        tokens = self._tokens(text=self._prompts(self.template or "{prompt}").filled(prompt))
        return {"input_ids": tokens, "attention_mask": [1] * len(tokens)}

    def encode_answer(self, prompt: str, answer: str) -> Encoded:
        return self.encode_prompt(prompt) | {"labels": self._tokens(text_target=answer)}

    def with_answers(self, batch: Any, answers: Sequence[str]) -> dict[str, Any]:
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


def _labels(batch: Any) -> Tensor:
    """The batch's own, or else every token that follows another."""
    if "labels" in batch:
        labels: Tensor = batch["labels"]
        return labels
    if "input_ids" not in batch:
        raise UnlearnError(
            "A batch is no dict with 'input_ids'. Build the loader with the task's loader(), or "
            "tokenise the rows first."
        )
    present = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    return batch["input_ids"].masked_fill(~(present & F.pad(present[:, :-1], (1, 0))), IGNORED)
