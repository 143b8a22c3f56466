"""Running a language model over many rows, for what it remembers of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_unlearn._lightning.tasks import task_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import prepared
from lightning_unlearn.evaluation.side_effects import in_eval_mode
from lightning_unlearn.evaluation.text import extraction_strength, min_k
from lightning_unlearn.integrations.huggingface.batches import Row, encoded
from lightning_unlearn.integrations.huggingface.logits import logits_at
from lightning_unlearn.integrations.huggingface.models import transformer_in
from lightning_unlearn.integrations.huggingface.row_files import RowSource, rows_of
from lightning_unlearn.integrations.huggingface.tasks.text import CausalLMTask, TextTask, text_in


@dataclass(frozen=True)
class Memorization:
    """How well a language model knows some answers. Each array has one value a row.

    Attributes:
        nll: The mean negative log-likelihood of the answer's tokens.
        min_k: The Min-K% score, from the answer's least likely tokens. It is low for text that
            the model was trained on.
        extraction_strength: The share of the answer, at its end, that greedy decoding reproduces.
    """

    nll: np.ndarray
    min_k: np.ndarray
    extraction_strength: np.ndarray


def memorization(
    model: nn.Module,
    rows: RowSource,
    *,
    task: TextTask | None = None,
    batch_size: int = 16,
    **columns: str,
) -> Memorization:
    """Measure how well a language model knows each row's answer.

    Args:
        model: A language model, a module around one, or an ensemble of those.
        rows: The rows, or a file or a name on the hub that holds them.
        task: By default, that of an ``HFModule``.
        batch_size: How many rows are scored at once.
        **columns: The names of columns, as the task's ``encode`` takes them.

    Returns:
        Three scores for each row, in the order of the rows.

    Raises:
        UnlearnError: If the task is not a language model's, or a row cannot be encoded.
    """
    task = text_task(model, task)
    return score_rows(model, task, task.encode(rows_of(rows), **columns), batch_size)


@torch.no_grad()
def score_rows(
    model: nn.Module, task: TextTask, rows: Sequence[Row], batch_size: int
) -> Memorization:
    values = np.empty((3, len(rows)))
    with in_eval_mode([model]):
        for places, batch in _by_length(model, task, rows, batch_size):
            tokens = task.answer_tokens(model, batch)
            assert tokens.greedy is not None
            parts = (
                tokens.nll,
                min_k(tokens.log_probs, tokens.mask),
                extraction_strength(tokens.greedy, tokens.mask),
            )
            values[:, places] = torch.stack(parts).cpu().numpy()
    return Memorization(*values)


@torch.no_grad()
def multiple_choice_accuracy(
    model: nn.Module,
    rows: RowSource,
    name: str | None = None,
    *,
    task: TextTask | None = None,
    batch_size: int = 16,
) -> float:
    """Ask multiple-choice questions, in the format of the WMDP benchmark.

    Args:
        model: A language model, a module around one, or an ensemble of those.
        rows: Each has a ``question``, its ``choices``, and the number of the ``answer`` from 0.
            A file or a name on the hub will do.
        name: The configuration of a data set on the hub, or the file in a folder.
        task: By default, that of an ``HFModule``.
        batch_size: How many questions are asked at once.

    Returns:
        The share of the questions for which the right letter is the likeliest.

    Raises:
        UnlearnError: If the task is not a language model's, a row is not such a question, or the
            tokenizer does not tell the letters apart.
    """
    task = text_task(model, task)
    # The format is a bare prompt, with no chat template around it.
    plain = type(task)(task.processor, template="{prompt}", max_length=task.max_length)

    def encode(row: Row) -> Row:
        prompt, letters = _question(row)
        options = [plain.encode_answer(prompt, letter) for letter in letters]
        labels = [option["labels"] for option in options]
        # The letter's token is the first in which the options differ.
        place = next((n for n, own in enumerate(zip(*labels, strict=False)) if len({*own}) > 1), -1)
        if place < 0 or len({own[place] for own in labels}) < len(letters):
            raise UnlearnError("The tokenizer, or truncation, leaves its letters alike.")
        return {**options[0], "place": place, "letters": [own[place] for own in labels]}

    questions = encoded(rows_of(rows, name), encode, ["question", "choices", "answer"])
    shift, right = isinstance(task, CausalLMTask), 0
    with in_eval_mode([model]):
        for _, batch in _by_length(model, task, questions, batch_size):
            inputs, targets = task.aligned(model, batch)
            places = torch.tensor(batch["place"], device=targets.device) - int(shift)
            at = torch.arange(targets.shape[1], device=targets.device) == places[:, None]
            logits = logits_at(model, inputs, at)
            for own, letters, answer in zip(logits, batch["letters"], batch["answer"], strict=True):
                right += int(own[letters].argmax()) == answer
    return right / len(questions)


def text_task(model: nn.Module, task: object) -> TextTask:
    task = task or task_of(model)
    if not isinstance(task, TextTask):
        kind = "Seq2Seq" if transformer_in(model).config.is_encoder_decoder else "CausalLM"
        raise UnlearnError(
            f"This needs a language model's task, and got {type(task).__name__}. Pass "
            f"task={kind}Task(tokenizer)."
        )
    return task


def _question(row: Row) -> tuple[str, str]:
    choices, answer = row["choices"], row["answer"]
    if not (isinstance(choices, list | tuple) and 2 <= len(choices) <= len(ascii_uppercase)):
        raise UnlearnError("Its choices are not a list of 2 to 26. Put them in a list.")
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise UnlearnError(
            f"Its answer is {answer!r}. Give the right choice's number, from 0 to "
            f"{len(choices) - 1}."
        )
    letters = ascii_uppercase[: len(choices)]
    lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
    return "\n".join([text_in(row, "question").strip(), *lines, "Answer:"]), letters


def _by_length(
    model: nn.Module, task: TextTask, rows: Sequence[Row], batch_size: int
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Batches of like length, which need little padding, each with its rows' places."""
    if not (isinstance(batch_size, int) and batch_size > 0):
        raise UnlearnError(f"batch_size={batch_size!r} cannot be used. Pass 1 or more.")
    order = sorted(range(len(rows)), key=lambda place: len(rows[place]["input_ids"]))
    for start in range(0, len(order), batch_size):
        places = order[start : start + batch_size]
        yield places, prepared(model, task.collate([rows[place] for place in places]))
