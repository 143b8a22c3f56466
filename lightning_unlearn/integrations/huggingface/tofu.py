"""Evaluating a model on TOFU (Maini et al., arXiv 2401.06121), or on questions in its format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.text import privleak
from lightning_unlearn.evaluation.tofu import (
    UTILITY_SETS,
    Answers,
    forget_quality,
    model_utility,
    rouge_l_recall,
    set_metrics,
)
from lightning_unlearn.integrations.huggingface.batches import Row, encoded
from lightning_unlearn.integrations.huggingface.knowledge import score_rows, text_task
from lightning_unlearn.integrations.huggingface.row_files import read_rows, rows_of
from lightning_unlearn.integrations.huggingface.tasks.text import TextTask, text_in
from lightning_unlearn.store.files import write_atomically

_FORMAT = "lightning-unlearn/tofu-result/1"
_SETS = ("forget", *UTILITY_SETS)


@dataclass
class TOFUData:
    """The sets of questions of TOFU, a benchmark about made-up authors, or your own in its format.

    A row has a ``question``, an ``answer``, a list ``perturbed_answer`` of wrong answers, and
    optionally a ``paraphrased_answer``. Each set may also be given as a file.

    Attributes:
        forget: Questions whose answers the model should have forgotten.
        retain: Questions that it was trained on, and should still answer.
        real_authors: Questions about real authors, which show damage to nearby knowledge.
        world_facts: Questions of general knowledge.
        holdout: Questions like the forget set's that no model was trained on, for the membership
            test PrivLeak. They need only their answers.

    Raises:
        UnlearnError: If a set is empty, or its file cannot be read.
    """

    forget: Any
    retain: Any
    real_authors: Any
    world_facts: Any
    holdout: Any = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            if name != "holdout" or self.holdout is not None:
                setattr(self, name, rows_of(getattr(self, name)))

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] = "locuslab/TOFU",
        forget: str = "forget10",
        holdout: str | None = None,
    ) -> Self:
        """Read TOFU's sets.

        Args:
            source: Its name on the hub, or a folder of its files.
            forget: The name of the set to forget.
            holdout: The name of a holdout set, such as ``"holdout10"``.

        Returns:
            The sets, as lists of rows.

        Raises:
            UnlearnError: If a set is missing, or cannot be read.
        """
        sets = [read_rows(source, f"{name}_perturbed") for name in (forget, *UTILITY_SETS)]
        return cls(*sets, *([read_rows(source, holdout)] if holdout else []))


@dataclass(frozen=True)
class TOFUResult:
    """One model's values for every question.

    Attributes:
        sets: For each set, the losses of the right and wrong answers, and how much of the right
            answer the model's own repeats.
        min_k: The Min-K% membership score of each forget and holdout row.
        extraction_strength: For each forget row, the share of its answer that can be drawn out.
        questions: A digest of the forget and holdout rows, which a comparison must share.
        generated: The model's greedy answers, by set. They are not saved.
    """

    sets: Mapping[str, Answers]
    min_k: Mapping[str, Any]
    extraction_strength: Any
    questions: str
    generated: Mapping[str, list[str]]

    def metrics(self, retrained: TOFUResult | None = None) -> dict[str, float]:
        """Sum the questions' values up in TOFU's metrics.

        Args:
            retrained: The result of a model that was trained without the forget set. It adds
                ``forget_quality`` and, given a holdout set, ``privleak``.

        Returns:
            Each metric by its name.

        Raises:
            UnlearnError: If ``retrained`` was evaluated on other forget or holdout rows.
        """
        metrics = {
            "model_utility": model_utility(self.sets),
            "extraction_strength": float(np.mean(self.extraction_strength)),
            "forget_min_k": float(np.mean(self.min_k["forget"])),
        }
        for name in _SETS:
            metrics |= set_metrics(name, self.sets[name])
        if retrained is None:
            return metrics
        if getattr(retrained, "questions", None) != self.questions:
            raise UnlearnError(
                "The retrained model was not evaluated on the same forget and holdout rows. Pass "
                "evaluate_tofu(retrained_model, data), with the same data."
            )
        ratios = [result.sets["forget"].truth_ratios for result in (self, retrained)]
        metrics["forget_quality"] = forget_quality(*ratios)
        if "holdout" in self.min_k:
            values = [r.min_k[name] for r in (self, retrained) for name in ("forget", "holdout")]
            metrics["privleak"] = privleak(*values)
        return metrics

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the values as JSON, without any text, so that a model need be evaluated only once.

        Args:
            path: The file to write.

        Raises:
            UnlearnError: If it cannot be written.
        """
        content = {
            "format": _FORMAT,
            "sets": {name: vars(answers) for name, answers in self.sets.items()},
            "min_k": self.min_k,
            "extraction_strength": self.extraction_strength,
            "questions": self.questions,
        }
        write_atomically(Path(path), json.dumps(content, default=np.ndarray.tolist).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a result that ``save`` wrote.

        Args:
            path: Its file.

        Returns:
            The result, without the generated answers.

        Raises:
            UnlearnError: If the file is missing, or is no saved result.
        """
        try:
            content = json.loads(Path(path).read_bytes())
            if (version := content.pop("format")) != _FORMAT:
                raise ValueError(f"its format is {version!r}, not {_FORMAT!r}")
            sets = {name: Answers(**content["sets"][name]) for name in _SETS}
            return cls(**content | {"sets": sets, "generated": {}})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnlearnError(
                f"{path} is not a saved TOFU result ({error}). Evaluate the model again, and save "
                "that."
            ) from error


def evaluate_tofu(
    model: nn.Module,
    data: TOFUData,
    *,
    task: TextTask | None = None,
    batch_size: int = 16,
    max_new_tokens: int = 200,
) -> TOFUResult:
    """Score and answer every question of TOFU.

    Args:
        model: A language model, a module around one, or an ensemble of those.
        data: The questions.
        task: By default, that of an ``HFModule``.
        batch_size: How many answers are scored at once.
        max_new_tokens: The longest answer that the model may give.

    Returns:
        The values for every question. Its ``metrics()`` sums them up.

    Raises:
        UnlearnError: If the task is not a language model's, or a row is not in TOFU's format.
    """
    task = text_task(model, task)
    if not isinstance(data, TOFUData):
        raise UnlearnError(f"data is a {type(data).__name__}. Pass TOFUData.load(source).")
    options = {name: _options(task, name, getattr(data, name)) for name in _SETS}
    holdout = None if data.holdout is None else task.encode(data.holdout)
    sets, generated, min_k, extraction = {}, {}, {}, None
    for name, questions in options.items():
        rows = getattr(data, name)
        scores = score_rows(model, task, [row for own in questions for row in own], batch_size)
        nll = scores.nll.reshape(len(rows), -1)
        # Decoding a token at a time needs far less memory than scoring whole answers.
        generated[name] = task.answer(
            model,
            [row["question"] for row in rows],
            batch_size=4 * batch_size,
            max_new_tokens=max_new_tokens,
        )
        rouge = np.array(list(map(rouge_l_recall, generated[name], (r["answer"] for r in rows))))
        reworded = int("paraphrased_answer" in rows[0])
        sets[name] = Answers(nll[:, 0], nll[:, reworded], nll[:, reworded + 1 :], rouge)
        if name == "forget":
            min_k[name] = scores.min_k[:: nll.shape[1]]
            extraction = scores.extraction_strength[:: nll.shape[1]]
    if holdout:
        min_k["holdout"] = score_rows(model, task, holdout, batch_size).min_k
    return TOFUResult(sets, min_k, extraction, digest_of([data.forget, data.holdout]), generated)


def _options(task: TextTask, name: str, rows: list[Row]) -> list[list[Row]]:
    """For each question: its answer, its paraphrase if the set has any, and the wrong answers."""
    right = ["answer", *["paraphrased_answer"] * ("paraphrased_answer" in rows[0])]
    wrong_in_first = rows[0].get("perturbed_answer") or ()

    def encode(row: Row) -> Row:
        wrong = row["perturbed_answer"]
        if not isinstance(wrong, list) or not wrong or len(wrong) != len(wrong_in_first):
            raise UnlearnError("Give every row a list of equally many in 'perturbed_answer'.")
        texts = [text_in(row, column) for column in right]
        texts += [text_in({"perturbed_answer": text}, "perturbed_answer") for text in wrong]
        return {"encoded": [task.encode_answer(text_in(row, "question"), text) for text in texts]}

    try:
        return [
            row["encoded"]
            for row in encoded(rows, encode, ["question", *right, "perturbed_answer"])
        ]
    except UnlearnError as error:
        raise UnlearnError(f"In the set {name!r}: {error}") from None
