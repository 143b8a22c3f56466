"""Metrics of memorised text and of transcripts, from numbers and strings alone."""

import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics.functional.text import word_error_rate as _rate

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.membership import auc

__all__ = ["extraction_strength", "min_k", "privleak", "word_error_rate"]

Values: TypeAlias = ArrayLike | Tensor
"""Numbers in a list, an array or a tensor."""


def min_k(log_probs: Tensor, mask: Tensor, share: float = 0.4) -> Tensor:
    """Min-K% (Shi et al., arXiv 2310.16789): each row's mean loss on its least likely tokens.

    Args:
        log_probs: The log-probability of each true token, of shape (rows, positions).
        mask: Which of those positions count.
        share: The share of each row's tokens to take.

    Returns:
        A value a row. A low one suggests that the model was trained on that text.

    Raises:
        UnlearnError: If ``share`` is not above 0 and at most 1.
    """
    if not 0 < share <= 1:
        raise UnlearnError(f"share={share!r} is no share of the tokens. Pass above 0, up to 1.")
    counts = (mask.sum(1) * share + 1e-4).floor().clamp(min=1)
    lowest = log_probs.masked_fill(~mask, torch.inf).sort(1).values
    taken = torch.arange(mask.shape[1], device=mask.device) < counts[:, None]
    return -lowest.where(taken, 0).sum(1) / counts


def privleak(
    forget: Values, holdout: Values, retrained_forget: Values, retrained_holdout: Values
) -> float:
    """PrivLeak (Shi et al., arXiv 2407.06460): how much the erased texts still stand out.

    Args:
        forget: The ``min_k`` values of the unlearned model on the erased texts.
        holdout: Its values on like texts that no model was trained on.
        retrained_forget: The values on the erased texts of a model that never saw them.
        retrained_holdout: That model's values on the holdout texts.

    Returns:
        0 if the texts stand out as they do for the retrained model. Below 0 they still look like
        training data, down to -100. Above 0 they stand out by being too unlikely.

    Raises:
        UnlearnError: If values are missing or NaN, or the retrained model separates the two sets
            perfectly.
    """
    own = auc(numbers("holdout", holdout), numbers("forget", forget))
    reference = auc(
        numbers("retrained_holdout", retrained_holdout),
        numbers("retrained_forget", retrained_forget),
    )
    if reference == 1:
        raise UnlearnError(
            "The retrained model tells the forget set from the holdout set perfectly, so PrivLeak "
            "has no scale. Check that it never saw the forget set, and that the sets are alike."
        )
    return 100 * (reference - own) / (1 - reference)


def extraction_strength(greedy: Tensor, mask: Tensor) -> Tensor:
    """The share of each answer, from its end, that greedy decoding completes from the rest.

    Args:
        greedy: Where the true token was the likeliest one, of shape (rows, positions).
        mask: Which of those positions belong to the answer.

    Returns:
        A value a row, from 0 to 1. At 1 the model recites the whole answer.
    """
    misses_from_here = (mask & ~greedy).flip(1).cumsum(1).flip(1)
    return (mask & (misses_from_here == 0)).sum(1) / mask.sum(1)


def word_error_rate(heard: str | Sequence[str], said: str | Sequence[str]) -> float:
    """The word error rate of transcripts, ignoring case and punctuation.

    Args:
        heard: What the model transcribed: one text or several.
        said: The true text for each.

    Returns:
        The word edits between them, over the number of words in ``said``. It can exceed 1.

    Raises:
        UnlearnError: If the numbers of texts differ, or the true texts hold no word.
    """
    errors, words = word_errors(heard, said)
    if not sum(words):
        raise UnlearnError("The true transcripts hold no word. Pass at least one that does.")
    return sum(errors) / sum(words)


def word_errors(
    heard: str | Sequence[str], said: str | Sequence[str]
) -> tuple[list[int], list[int]]:
    """For each pair, the word edits between them and the words that were said."""
    pairs = [(_words(one), _words(other)) for one, other in paired(heard, said)]
    errors = [
        round(float(_rate(" ".join(output), " ".join(truth))) * len(truth))
        if truth
        else len(output)
        for output, truth in pairs
    ]
    return errors, [len(truth) for _, truth in pairs]


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in text)
    return [word.strip("'") for word in "".join(kept).split() if word.strip("'")]


def paired(outputs: str | Sequence[str], truths: str | Sequence[str]) -> list[tuple[str, str]]:
    outputs, truths = ([t] if isinstance(t, str) else list(t) for t in (outputs, truths))
    if len(outputs) != len(truths) or not truths:
        raise UnlearnError(
            f"Got {len(outputs)} outputs for {len(truths)} true texts. Pass one for each."
        )
    return list(zip(outputs, truths, strict=True))


def numbers(name: str, values: Values, dimensions: int = 1) -> np.ndarray:
    """``values`` in float64, unless they are empty, ragged or not numbers."""
    values = values.detach().cpu().double() if isinstance(values, Tensor) else values
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != dimensions or not array.size or np.isnan(array).any():
        shape = "a value a sample" if dimensions == 1 else "equally many values for each sample"
        raise UnlearnError(f"{name} is empty, misshapen or holds NaN. Pass {shape}.")
    return array
