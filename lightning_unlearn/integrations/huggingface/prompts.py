"""Text as tokens, with labels on the answers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.batches import IGNORED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Encoded = dict[str, list[int]]
Messages = Sequence[Mapping[str, Any]]

_SLOT = "{prompt}"


@dataclass(frozen=True)
class Prompts:
    """For a decoder-only model. ``template`` is None for the tokenizer's chat template."""

    tokenizer: PreTrainedTokenizerBase
    template: str | None
    system: str | None
    max_length: int | None

    def __post_init__(self) -> None:
        if self.template is not None and _SLOT not in self.template:
            raise UnlearnError(
                f"template={self.template!r} has no place for the prompt. Put {_SLOT} in it."
            )

    def prompt(self, prompt: str) -> Encoded:
        """What the model is given when it is asked."""
        if self.template is None:
            ids = self._chat([{"role": "user", "content": prompt}], asking=True)[1]
        else:
            ids = self._plain(self.filled(prompt))
        return as_inputs(ids)

    def answered(self, prompt: str, answer: str) -> Encoded:
        if self.template is None:
            turns = {"user": prompt, "assistant": answer}
            return self.conversation([{"role": r, "content": text} for r, text in turns.items()])
        asked = self.filled(prompt)
        ids = self._plain(asked + ("" if asked[-1:].isspace() else " ") + answer) + self._end
        return self._labelled(ids, [range(_shared(ids, self._plain(asked)), len(ids))])

    def document(self, text: str) -> Encoded:
        ids = self._plain(text) + self._end
        return self._labelled(ids, [range(len(ids))])

    def conversation(self, messages: Messages) -> Encoded:
        """Each of the assistant's turns is an answer, up to and with its closing token."""
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise UnlearnError("Its messages are not a list of dicts with a role and content.")
        whole, ids = self._chat(messages, asking=False)
        answers = []
        for turn in [n for n, message in enumerate(messages) if message["role"] == "assistant"]:
            before, before_ids = self._chat(messages[:turn], asking=True)
            after, after_ids = self._chat(messages[: turn + 1], asking=False)
            if not (whole.startswith(before.rstrip()) and whole.startswith(after)):
                raise UnlearnError(
                    "The chat template rewrites earlier turns, so its answers cannot be located. "
                    "Give each answer a row of its own, or pass template=."
                )
            answers.append(range(_shared(ids, before_ids), _shared(ids, after_ids)))
        return self._labelled(ids, answers)

    @property
    def _end(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def filled(self, prompt: str) -> str:
        assert self.template is not None
        # Not format(): braces in a template or a prompt are only text.
        return (f"{self.system}\n\n" if self.system else "") + self.template.replace(_SLOT, prompt)

    def _plain(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text)["input_ids"]
        return ids[:-1] if ids and ids[-1:] == self._end else ids

    def _chat(self, messages: Messages, *, asking: bool) -> tuple[str, list[int]]:
        if not self.tokenizer.chat_template:
            raise UnlearnError(
                "The tokenizer has no chat template to lay out messages with. Set "
                "tokenizer.chat_template, or use prompt= and answer= columns."
            )
        if self.system is not None and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self.system}, *messages]
        if not messages:
            return "", []
        turns, layout = [dict(message) for message in messages], self.tokenizer.apply_chat_template
        text = str(layout(turns, tokenize=False, add_generation_prompt=asking))
        text = text if asking else text.rstrip()
        return text, self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _labelled(self, ids: list[int], answers: list[range]) -> Encoded:
        # Nothing predicts the first token.
        places = {place for answer in answers for place in answer} - {0}
        if not places:
            raise UnlearnError("It has no answer to learn from. Fill it, or drop the row.")
        if self.max_length is not None and min(places) >= self.max_length:
            raise UnlearnError(
                f"Its answer would be lost entirely to truncation: it starts after {min(places)} "
                f"tokens, and max_length is {self.max_length}. Raise that, or shorten the prompt."
            )
        ids = ids[: self.max_length]
        labels = [token if place in places else IGNORED for place, token in enumerate(ids)]
        return as_inputs(ids) | {"labels": labels}


def as_inputs(tokens: list[int]) -> Encoded:
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens)}


def _shared(first: list[int], second: list[int]) -> int:
    """How many tokens two texts start with alike. A token across the border joins the answer."""
    pairs = zip(first, second, strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
