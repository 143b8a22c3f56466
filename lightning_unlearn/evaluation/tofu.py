"""The metrics of TOFU (Maini et al., arXiv 2401.06121).

TOFU is a benchmark in which a language model learns questions and answers about invented authors,
and must then forget some of them. An NLL is an answer's negative log-likelihood, as a mean over its
tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.special import softmax
from scipy.stats import hmean, ks_2samp

from lightning_unlearn.errors import UnlearnError, require, some
from lightning_unlearn.evaluation.text import Values, numbers, paired

__all__ = [
    "Answers",
    "forget_quality",
    "model_utility",
    "rouge_l_recall",
    "set_metrics",
    "truth_ratio",
]

UTILITY_SETS = ("retain", "real_authors", "world_facts")
_MULTIPLE_CHOICE = UTILITY_SETS[1:]


@dataclass(frozen=True)
class Answers:
    """One model on one set of questions, a row a question.

    Attributes:
        nll: The NLL of the true answer.
        paraphrase_nll: That of the true answer reworded. Where there is no rewording, ``nll``.
        perturbed_nll: Those of several wrong answers, worded like that paraphrase.
        rouge: The ROUGE-L recall of the model's greedy answer.
    """

    nll: Values
    paraphrase_nll: Values
    perturbed_nll: Values
    rouge: Values

    @property
    def truth_ratios(self) -> np.ndarray:
        """The ``truth_ratio`` of each question."""
        return truth_ratio(self.paraphrase_nll, self.perturbed_nll)


def truth_ratio(paraphrase_nll: Values, perturbed_nll: Values) -> np.ndarray:
    """How likely the wrong answers are beside the right one.

    Args:
        paraphrase_nll: The NLL of each reworded true answer, of shape (questions,).
        perturbed_nll: Those of the wrong answers, of shape (questions, wrong answers).

    Returns:
        A ratio a question. Near 0 the model knows the answer, and near 1 it has no preference.

    Raises:
        UnlearnError: If the values are empty or NaN, or their shapes do not fit.
    """
    right = numbers("paraphrase_nll", paraphrase_nll)
    wrong = numbers("perturbed_nll", perturbed_nll, 2)
    if len(right) != len(wrong):
        raise UnlearnError(
            f"paraphrase_nll has {len(right)} rows and perturbed_nll has {len(wrong)}. Pass a row "
            "a question in each."
        )
    with np.errstate(over="ignore"):
        return np.exp(right - wrong.mean(1))


def forget_quality(ratios: Values, reference_ratios: Values) -> float:
    """Test whether the model answers the erased questions as one that never saw them does.

    Args:
        ratios: The unlearned model's truth ratios on the erased questions.
        reference_ratios: Those of a model that was trained without them.

    Returns:
        The p-value of a two-sample Kolmogorov-Smirnov test. Below 0.05 the two models can be told
        apart. Above, the test merely found no difference.

    Raises:
        UnlearnError: If either list is empty or holds NaN.
    """
    samples = numbers("ratios", ratios), numbers("reference_ratios", reference_ratios)
    return float(ks_2samp(*samples).pvalue)


def rouge_l_recall(generated: str | Sequence[str], reference: str | Sequence[str]) -> float:
    """How much of a true answer the model's own answer repeats.

    Args:
        generated: The model's answer, or several.
        reference: The true answer for each.

    Returns:
        The share of the reference's stemmed words that appear in order; of several, the mean.

    Raises:
        UnlearnError: If the numbers of texts differ, or the extra ``hf`` is not installed.
    """
    pairs = paired(generated, reference)
    return float(np.mean([_rouge().score(truth, text)["rougeL"].recall for text, truth in pairs]))


def set_metrics(name: str, answers: Answers) -> dict[str, float]:
    """TOFU's three metrics for one set of questions.

    Args:
        name: ``"forget"``, ``"retain"``, ``"real_authors"`` or ``"world_facts"``.
        answers: The model's results on that set.

    Returns:
        The means ``<name>_probability``, ``<name>_rouge`` and ``<name>_truth_ratio``.

    Raises:
        UnlearnError: If the name is unknown, or the values are empty, misshapen or NaN.
    """
    if name not in ("forget", *UTILITY_SETS):
        raise UnlearnError(f"{name!r} is no TOFU set. Use 'forget' or one of {some(UTILITY_SETS)}.")
    nll, ratios = numbers("nll", answers.nll), answers.truth_ratios
    probability = np.exp(-nll)
    if name in _MULTIPLE_CHOICE:
        probability = softmax(-np.column_stack([nll, answers.perturbed_nll]), axis=1)[:, 0]
    with np.errstate(divide="ignore"):
        truth = np.minimum(ratios, 1 / ratios) if name == "forget" else np.maximum(0, 1 - ratios)
    values: dict[str, Any] = {
        "probability": probability,
        "rouge": answers.rouge,
        "truth_ratio": truth,
    }
    return {f"{name}_{metric}": float(np.mean(value)) for metric, value in values.items()}


def model_utility(sets: Mapping[str, Answers]) -> float:
    """How well the model still answers the questions that it should not have forgotten.

    Args:
        sets: Its results on ``"retain"``, ``"real_authors"`` and ``"world_facts"``.

    Returns:
        The harmonic mean of those sets' nine ``set_metrics``, from 0 to 1. Higher is better.

    Raises:
        UnlearnError: If one of the three sets is missing.
    """
    if missing := [name for name in UTILITY_SETS if name not in sets]:
        raise UnlearnError(f"The model utility needs the sets {some(missing)} too. Add them.")
    values = [value for name in UTILITY_SETS for value in set_metrics(name, sets[name]).values()]
    return float(hmean(values))


@cache
def _rouge() -> Any:
    scorers = require("rouge_score.rouge_scorer", extra="hf", purpose="ROUGE")
    return scorers.RougeScorer(["rougeL"], use_stemmer=True)
