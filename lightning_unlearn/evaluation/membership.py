"""Membership inference: can a score tell the forget set from data that was never seen?

Unseen samples are weighted so that their classes are mixed as the forget set's are. Otherwise an
easy or a hard class would pass for evidence. TorchMetrics' ROC takes no weights, hence ours.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from lightning_unlearn.evaluation.estimates import Bootstrap, Estimate

FALSE_POSITIVE_RATES = (0.1, 0.01, 0.001)


@dataclass(frozen=True)
class Matching:
    """Which forget samples have unseen peers, which those peers are, and their weights."""

    forget: np.ndarray
    unseen: np.ndarray
    weight: np.ndarray


def match_classes(forget: np.ndarray, unseen: np.ndarray) -> Matching:
    wanted, available = Counter(forget.tolist()), Counter(unseen.tolist())
    peers = np.isin(unseen, forget)
    weight = np.array([wanted[label] / available[label] for label in unseen[peers].tolist()])
    return Matching(np.isin(forget, unseen), peers, weight)


def roc_curve(
    members: np.ndarray, others: np.ndarray, weight: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """False- and true-positive rates at every threshold. Higher scores mean "member"."""
    thresholds = np.unique(np.concatenate([members, others]))[::-1]
    false = share_below(-others, -thresholds, weight, ties=1)
    true = share_below(-members, -thresholds, None, ties=1)
    return np.append(0.0, false), np.append(0.0, true)


def auc(members: np.ndarray, others: np.ndarray, weight: np.ndarray | None = None) -> float:
    """The chance that a member scores above one of the others, with ties counting half."""
    return float(share_below(others, members, weight).mean())


def tpr_at(curve: tuple[np.ndarray, np.ndarray], false_positive_rate: float) -> float:
    false, true = curve
    return float(true[false <= false_positive_rate * (1 + 1e-9)].max())


def auc_estimate(
    members: np.ndarray, others: np.ndarray, weight: np.ndarray, bootstrap: Bootstrap
) -> Estimate:
    """The AUC of each row, resampled through DeLong's placement values of both sets."""
    pairs = list(zip(members, others, strict=True))
    above = bootstrap.mean(np.array([share_below(o, m, weight) for m, o in pairs]))
    below = bootstrap.mean(np.array([share_below(-m, -o, None) for m, o in pairs]), weight, 1)
    assert above.draws is not None and below.draws is not None
    draws = (above.draws + below.draws - above.values).clip(0, 1)
    return Estimate(above.values, draws, min(above.samples, below.samples))


def share_below(
    population: np.ndarray, values: np.ndarray, weight: np.ndarray | None = None, ties: float = 0.5
) -> np.ndarray:
    """For each value, the weighted share of the population that lies below it."""
    order = np.argsort(population)
    ranked = population[order]
    mass = np.append(0.0, np.cumsum(np.ones(len(order)) if weight is None else weight[order]))
    less, at_most = (mass[np.searchsorted(ranked, values, side)] for side in ("left", "right"))
    return (less + ties * (at_most - less)) / mass[-1]
