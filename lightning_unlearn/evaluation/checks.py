"""Is a model further from retraining than the samples' noise and other seeds explain?"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from lightning_unlearn.evaluation.estimates import Estimate
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.measurements import MetricTable
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED
from lightning_unlearn.evaluation.scores import Performance

Finding = Literal["under", "over", "damage", "residue"]

# The standard deviation that is allowed between two honest trainings, however few references
# there are to measure it with. It is small for the AUC, in which most of a seed's effect cancels.
FRACTION_SPREAD = 0.01
AUC_SPREAD = 0.004
RELATIVE_SPREAD = 0.1
# Seeds trade the accuracy of like classes against each other.
CLASS_SPREAD = 0.05


@dataclass(frozen=True)
class GapCheck:
    """One gap to retraining, beside the largest gap that chance would explain."""

    metric: str
    gap: float
    tolerance: float
    finding: Finding | None


def tolerance(
    estimate: Estimate, row: int, references: list[int], seed_spread: float, level: float
) -> float:
    """The gap to the references' mean that an honest retraining exceeds with chance ``level``.

    It adds the noise of the samples to that of the seeds. Where the references differ by more
    than that, the excess is known only from those few models, and gets Student's wider factor.
    """
    gap, count = estimate.gap([row], references), len(references)
    variance = _variance_about_zero(gap, gap.values) + seed_spread**2 * (1 + 1 / count)
    squared = stats.norm.isf(level / 2) ** 2 * variance
    if count > 1:
        excess = estimate.values[references].var(ddof=1) * (1 + 1 / count) - variance
        squared += stats.t.isf(level / 2, count - 1) ** 2 * max(excess, 0)
    return float(np.sqrt(squared))


def run_checks(
    table: MetricTable, metric: Performance, role: str, ulira: ULiRAResult | None = None
) -> list[GapCheck]:
    """The checks share the level equally (Bonferroni)."""
    row, references = table.models.rows(role)[0], table.models.rows(RETRAINED)
    meanings = _meanings(table, metric) if references else {}
    level = table.level / max(len(meanings) + (ulira is not None), 1)
    checks = []
    for name, (if_above, if_below) in meanings.items():
        estimate = table.estimates[name]
        gap = float(estimate.gap([row], references).values)
        if np.isnan(gap):
            continue
        own_level = level / table.worst_of.get(name, 1)
        limit = tolerance(estimate, row, references, _seed_spread(table, name), own_level)
        finding = if_above if gap > limit else if_below if gap < -limit else None
        # Bad samples harm a model, so the original too may do worse than retraining.
        originals = table.models.rows(ORIGINAL)
        if finding == "damage" and originals:
            change = float(estimate.gap([row], originals).values)
            finding = "damage" if change * np.sign(gap) > limit / 2 else "residue"
        checks.append(GapCheck(name, gap, limit, finding))
    if ulira:
        gap = ulira.auc - 0.5
        limit = float(stats.norm.isf(level) * np.sqrt(_variance_about_zero(ulira.estimate, gap)))
        direction: Finding = "under" if ulira.shift > 0 else "over"
        checks.append(GapCheck("ulira_auc", gap, limit, direction if gap > limit else None))
    return checks


def could_detect(table: MetricTable, metric: Performance, checks: list[GapCheck]) -> bool:
    """Whether these checks would flag a model that forgot nothing."""
    if table.models.rows(ORIGINAL):
        return any(check.finding == "under" for check in run_checks(table, metric, ORIGINAL))
    # Without the original, the references' retained samples show how trained-on data scores.
    references, meanings = table.models.rows(RETRAINED), _meanings(table, metric)
    for check in checks:
        if check.metric.startswith("forget_"):
            retain = table.estimates[check.metric.replace("forget_", "retain_", 1)]
            gap = (retain.values - table.estimates[check.metric].values)[references].mean()
            # A gap as large as the tolerance would be caught only half of the time.
            is_clear = abs(gap) > 1.5 * check.tolerance
            if is_clear and meanings[check.metric][int(gap < 0)] == "under":
                return True
    return False


def _seed_spread(table: MetricTable, name: str) -> float:
    if name == "mia_auc":
        return AUC_SPREAD
    if table.measurements[name].fraction:
        return CLASS_SPREAD if name in table.worst_of else FRACTION_SPREAD
    # An error on trained samples is near zero, and varies by far more than a share of itself.
    names = {name, name.replace("retain_", "test_", 1)}
    references = table.models.rows(RETRAINED)
    return RELATIVE_SPREAD * max(abs(table.estimates[n].values[references].mean()) for n in names)


def _variance_about_zero(estimate: Estimate, gap: float | np.ndarray) -> float:
    """Not about the observed gap, or three samples that agree would count as certainty."""
    assert estimate.draws is not None
    return float(estimate.draws.var() + gap**2 / estimate.samples)


def _meanings(table: MetricTable, metric: Performance) -> dict[str, tuple[Finding | None, ...]]:
    """What it means when each checked metric is above retraining, and when it is below."""
    step = 1 if metric.higher_is_better else -1
    kept = f"kept_classes_{metric.name}"
    both: tuple[Finding | None, ...] = ("under", "over")
    only_under: tuple[Finding | None, ...] = ("under", None)
    only_damage: tuple[Finding | None, ...] = (None, "damage")
    meanings = {
        f"forget_{metric.name}": both[::step],
        "forget_loss": both[::-1],
        "mia_auc": both,
        f"gme_top_{metric.name}": only_under[::step],
        f"relearn_{metric.name}": only_under[::step],
        kept if kept in table.estimates else f"test_{metric.name}": only_damage[::step],
        f"retain_{metric.name}": only_damage[::step],
        f"worst_class_{metric.name}": only_damage[::step],
    }
    if len(table.models.rows(RETRAINED)) < 2:
        # A lone reference chose the top group, so any other model would look under-forgotten.
        del meanings[f"gme_top_{metric.name}"]
    return {name: meaning for name, meaning in meanings.items() if name in table.estimates}
