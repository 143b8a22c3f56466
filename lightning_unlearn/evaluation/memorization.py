"""Grouped Memorization Evaluation (GME; arXiv 2605.24545).

A mean over the forget set hides the few samples that the model knew only by heart. GME ranks the
samples by memorisation and compares each group with retraining.
"""

from dataclasses import dataclass

import numpy as np

from lightning_unlearn.evaluation.estimates import Bootstrap, Estimate
from lightning_unlearn.evaluation.score_pass import SetScores

PERCENTILES = ((95, 100), (90, 95), (85, 90), (80, 85), (0, 80))


@dataclass(frozen=True)
class MemorizationGroup:
    percentiles: tuple[int, int]
    members: np.ndarray
    estimate: Estimate | None
    """None for a group that so few samples leave empty."""


def memorization_scores(forget: SetScores, original: int, references: list[int]) -> np.ndarray:
    """The original's probability of the target, less the retrained models' mean.

    Where the loss is no log-probability, it is the retrained models' loss less the original's.
    """
    fit = np.exp(-forget.loss) if forget.likelihood else -forget.loss
    return fit[original] - fit[references].mean(0)


def group_members(scores: np.ndarray, percentiles: tuple[int, int]) -> np.ndarray:
    """Positions of the samples whose rank lies in (low, high] per cent, least memorised first."""
    low, high = (len(scores) * percentile // 100 for percentile in percentiles)
    return np.argsort(scores, kind="stable")[low:high]


def groups(
    forget: SetScores, original: int, references: list[int], bootstrap: Bootstrap
) -> list[MemorizationGroup]:
    """Each group's performance (else its loss) for every model.

    A reference does badly on a top group that it helped to choose, by that very choice. So where
    there are several, each is measured on the groups that the others choose.
    """
    values = forget.headline
    scores = memorization_scores(forget, original, references)
    ranked_by = {
        row: memorization_scores(forget, original, [r for r in references if r != row])
        for row in references
        if len(references) > 1
    }
    found = []
    for percentiles in PERCENTILES:
        members = group_members(scores, percentiles)
        if not forget.weight[members].sum():
            found.append(MemorizationGroup(percentiles, members, None))
            continue
        chosen = np.zeros_like(values)
        for row in range(len(values)):
            chosen[row, group_members(ranked_by.get(row, scores), percentiles)] = 1
        sums = bootstrap.mean(np.vstack([values * chosen, chosen]), forget.weight)
        assert sums.draws is not None
        estimate = _ratio(sums.values, np.nan), _ratio(sums.draws, _ratio(sums.values, np.nan))
        found.append(MemorizationGroup(percentiles, members, Estimate(*estimate, len(members))))
    return found


def _ratio(sums: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
    total, mass = np.split(sums, 2, axis=-1)
    return np.divide(
        total, mass, out=np.broadcast_to(otherwise, total.shape).copy(), where=mass > 0
    )
