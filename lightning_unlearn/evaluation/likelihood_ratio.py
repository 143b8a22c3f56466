"""The statistics of U-LiRA (Hayes et al., arXiv 2403.01218). ``audit`` trains the shadows.

For each sample, one Gaussian is fitted to the scores of shadow models that trained on it and then
unlearned it, and one to those that never had it. The attack's score is their likelihood ratio.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation import membership
from lightning_unlearn.evaluation.estimates import Bootstrap, Estimate

FEWEST_SHADOWS = 6
# A few shadows give a poor variance, so each sample's is mixed with the median of all samples',
# which counts as this many observations.
_PRIOR_OBSERVATIONS = 4
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class ULiRAResult:
    """How well an attacker tells "trained on, then unlearned" from "never trained on".

    ``audit.ulira_attack`` returns it, after training several extra "shadow" models to try this on.

    Attributes:
        method: The name of the unlearning method that was attacked.
        auc: The area under the attack's ROC curve. 0.5 is guessing, and 1 is always right.
        interval: The confidence interval of ``auc``.
        tpr: The true-positive rate at each false-positive rate that there are enough guesses for.
        shift: The mean score after unlearning, less that of never training. Above 0, the samples
            are still known too well.
        exposure: For each id, the share of shadow models on which the attack guessed right.
        roc: The false-positive and true-positive rates at every threshold.
        estimate: ``auc`` on each bootstrap resample, for the verdict.
        weights: Hashes of the shadow models.
        missed: On how many of them the method missed its goal, and so changed nothing.
    """

    method: str
    auc: float
    interval: tuple[float, float] | None
    tpr: Mapping[float, float]
    shift: float
    exposure: Mapping[str, float] = field(repr=False)
    roc: tuple[np.ndarray, np.ndarray] = field(repr=False)
    estimate: Estimate = field(repr=False)
    weights: Sequence[str] = field(default=(), repr=False)
    missed: int = 0


def check_shadows(shadows: int) -> None:
    if not isinstance(shadows, int) or shadows < FEWEST_SHADOWS or shadows % 2:
        raise UnlearnError(
            f"shadows={shadows!r} must be an even number of at least {FEWEST_SHADOWS}: each "
            "sample needs several models that trained on it, and as many that did not."
        )


def paired_halves(samples: int, shadows: int, seed: int) -> np.ndarray:
    """Which samples each shadow trains on: a random half, and for its partner the other half."""
    generator = np.random.default_rng(seed)
    halves = [generator.permutation(samples) < samples // 2 for _ in range(shadows // 2)]
    return np.array([side for half in halves for side in (half, ~half)])


def confidence(loss: np.ndarray, *, likelihood: bool = True) -> np.ndarray:
    """Losses on a scale where they are nearly Gaussian: log p/(1-p) for p = exp(-loss).

    Other losses that are never negative, such as squared errors, get their logarithm.
    """
    if loss.min() < 0:
        return -loss
    if not likelihood:
        return -np.log(loss.clip(min=1e-12))
    loss = loss.clip(min=1e-300)
    return -loss - np.log(-np.expm1(-loss))


def likelihood_ratios(scores: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """The log ratio for each shadow and sample, from Gaussians fitted without that shadow's pair.

    Both arrays have a row a shadow, with partners next to each other, and a column a sample.
    """
    ratios = np.empty_like(scores, dtype=float)
    pairs = np.arange(len(scores)) // 2
    for pair in np.unique(pairs):
        own = pairs == pair
        inside, outside = (_gaussian(scores[~own], side[~own]) for side in (trained, ~trained))
        ratios[own] = stats.norm.logpdf(scores[own], *inside)
        ratios[own] -= stats.norm.logpdf(scores[own], *outside)
    return ratios


def attack(
    scores: np.ndarray,
    trained: np.ndarray,
    *,
    method: str,
    ids: Sequence[str] = (),
    weights: Sequence[str] = (),
    level: float = 0.05,
    seed: int = 0,
) -> ULiRAResult:
    """Attack each shadow model in turn with the others."""
    ratios = likelihood_ratios(scores, trained)
    members, others = ratios[trained], ratios[~trained]
    placements = np.empty_like(ratios)
    placements[trained] = membership.share_below(others, members)
    placements[~trained] = membership.share_below(-members, -others)
    area = membership.auc(members, others)
    # One sample's guesses share its Gaussians, so samples are resampled, not guesses.
    influence = 2 * placements.mean(0, keepdims=True) - area
    estimate = Bootstrap(seed=seed).mean(influence).mean([0])
    interval = estimate.interval(level)
    curve = membership.roc_curve(members, others)
    rates = [rate for rate in membership.FALSE_POSITIVE_RATES if rate * len(others) >= 1]
    right = ((ratios > 0) == trained).mean(0).tolist()
    return ULiRAResult(
        method=method,
        auc=area,
        interval=interval and (max(interval[0], 0.0), min(interval[1], 1.0)),
        tpr={rate: membership.tpr_at(curve, rate) for rate in rates},
        shift=float(scores[trained].mean() - scores[~trained].mean()),
        exposure=dict(zip(ids or map(str, range(len(right))), right, strict=True)),
        roc=curve,
        estimate=estimate,
        weights=tuple(weights),
    )


def _gaussian(scores: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = scores.mean(0, where=chosen), scores.var(0, ddof=1, where=chosen)
    own = chosen.sum(0) - 1
    mixed = (own * variance + _PRIOR_OBSERVATIONS * np.median(variance)) / (
        own + _PRIOR_OBSERVATIONS
    )
    return mean, np.sqrt(mixed.clip(min=_LEAST_VARIANCE))
