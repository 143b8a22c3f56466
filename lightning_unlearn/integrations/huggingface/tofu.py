"""Evaluating a model on TOFU (Maini et al., arXiv 2401.06121), or on questions in its format."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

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
from lightning_unlearn.functional.weights import digest_of
from lightning_unlearn.integrations.huggingface.encoding import Row, encoded
from lightning_unlearn.integrations.huggingface.measuring import score_rows, text_task
from lightning_unlearn.integrations.huggingface.reading import read_rows, rows_of
from lightning_unlearn.integrations.huggingface.tasks.text import TextTask, text_in
from lightning_unlearn.store.files import write_atomically

_FORMAT = "lightning-unlearn/tofu-result/1"
_SETS = ("forget", *UTILITY_SETS)


@dataclass
class TOFUData:
    """Rows with a ``question``, an ``answer``, a list ``perturbed_answer`` of wrong ones, and
    optionally a ``paraphrased_answer``. Each set may also be given as a file.

    Attributes:
        holdout: Questions like the forget set's that no model was trained on, for PrivLeak. They
            need only their answers.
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
        """From the hub, or from a folder of its files. ``holdout`` is a name like ``holdout10``."""
        sets = [read_rows(source, f"{name}_perturbed") for name in (forget, *UTILITY_SETS)]
        return cls(*sets, *([read_rows(source, holdout)] if holdout else []))


@dataclass(frozen=True)
class TOFUResult:
    """One model's values for every question.

    Attributes:
        generated: Its greedy answers, by set. They are not saved.
    """

    sets: Mapping[str, Answers]
    min_k: Mapping[str, Any]
    extraction_strength: Any
    questions: str
    """A digest of the forget and holdout rows, which a comparison must share."""
    generated: Mapping[str, list[str]]

    def metrics(self, retrained: "TOFUResult | None" = None) -> dict[str, float]:
        """With the result of a ``retrained`` model, also ``forget_quality`` and ``privleak``."""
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
        """As JSON, without any text, so that a retrained model need be evaluated only once."""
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
    model: Any, data: TOFUData, *, task: Any = None, batch_size: int = 16, max_new_tokens: int = 200
) -> TOFUResult:
    """Score and answer every question. ``task`` is by default that of an ``HFModule``."""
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
