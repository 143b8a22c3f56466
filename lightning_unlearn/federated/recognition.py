"""The measure by which a federation has forgotten a client.

A method plays a fixed number of rounds, so it cannot step on until a goal is just met. The measure
therefore leaves room for chance, as one that a retrained model passes must.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_unlearn.evaluation.membership import share_below
from lightning_unlearn.methods._approximate.scorer import Scores

_STANDARD_ERRORS = 2
_LEAST_OF_A_CLASS = 10


@dataclass(frozen=True)
class Recognition:
    """How much better the model does on the leaving rows than on unseen ones.

    Attributes:
        auc: The chance that a leaving row does better than an unseen one of its class.
        error: Its standard error, were the rows unseen too.
    """

    auc: float
    error: float


def recognitions(leaving: Scores, unseen: Scores) -> dict[str, Recognition]:
    """By the loss, and by the accuracy: a model can grow less sure and still be right."""
    measures = {"loss": (-leaving.loss, -unseen.loss)}
    if leaving.correct is not None and unseen.correct is not None:
        measures["accuracy"] = (leaving.correct, unseen.correct)
    groups = _like_rows(leaving, unseen)
    return {
        name: _recognition([(own[rows].numpy(), others[alike].numpy()) for rows, alike in groups])
        for name, (own, others) in measures.items()
    }


def shortfall(before: dict[str, Recognition], after: dict[str, Recognition]) -> str | None:
    """Why the rows are not forgotten, unless each lead has halved or may be chance."""
    for name, now in after.items():
        was = before[name].auc
        if now.auc > (most := 0.5 + max((was - 0.5) / 2, _STANDARD_ERRORS * now.error)):
            return (
                f"the model still recognises the rows of forget=. The AUC of their {name} went "
                f"from {was:.3f} to {now.auc:.3f}, and has to reach {most:.3f}. Use a method that "
                "resets more, such as 'rapid_retrain', or retrain"
            )
    return None


def _like_rows(leaving: Scores, unseen: Scores) -> list[tuple[Tensor, Tensor]]:
    """Clients have their own mix of classes, and some classes are easier than others."""
    own, others = (
        torch.zeros(len(scores)) if scores.classes is None else scores.classes
        for scores in (leaving, unseen)
    )
    groups = [(own == label, others == label) for label in own.unique()]
    return [(rows, alike | (alike.sum() < _LEAST_OF_A_CLASS)) for rows, alike in groups]


def _recognition(groups: list[tuple[np.ndarray, np.ndarray]]) -> Recognition:
    wins = variance = 0.0
    for own, others in groups:
        wins += float(share_below(others, own).sum())
        # Of the Mann-Whitney statistic, with ties.
        size = len(pooled := np.concatenate([own, others]))
        variance += share_below(pooled, pooled).var(ddof=1) * len(own) * size / len(others)
    rows = sum(len(own) for own, _ in groups)
    return Recognition(wins / rows, math.sqrt(variance) / rows)
