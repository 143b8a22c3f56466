"""The verdict: is the model further from retraining than chance and other seeds explain?"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from lightning_unlearn.errors import counted
from lightning_unlearn.evaluation.estimates import Estimate
from lightning_unlearn.evaluation.measurements import Table
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, UNLEARNED
from lightning_unlearn.evaluation.scores import Performance

Outcome = Literal[
    "indistinguishable", "under_forgotten", "over_forgotten", "too_few_samples", "no_reference"
]
HEADLINES: dict[Outcome, str] = {
    "indistinguishable": "Indistinguishable from retraining at this sample size",
    "under_forgotten": "Under-forgotten",
    "over_forgotten": "Over-forgotten",
    "too_few_samples": "Too few samples to tell",
    "no_reference": "Not compared with retraining",
}
FEWEST_SAMPLES = 10

# How much two honest trainings are taken to differ (a standard deviation) before the references
# have shown more: in fractions such as accuracy and AUC, and relative to a loss or an error.
SEED_SPREAD = 0.01
RELATIVE_SEED_SPREAD = 0.08


@dataclass(frozen=True)
class Check:
    """One gap to retraining, beside the largest gap that chance would explain."""

    metric: str
    gap: float
    tolerance: float
    finding: Literal["under", "over", "damage"] | None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    headline: str
    explanation: str
    level: float
    """The share of honest retrainings that may be flagged, over all checks together."""
    checks: tuple[Check, ...] = ()

    def __str__(self) -> str:
        return f"{self.headline}. {self.explanation}"


def judge(table: Table, metric: Performance, samples: int) -> Verdict:
    models, level = table.models, table.level

    def verdict(outcome: Outcome, explanation: str, checks: list[Check]) -> Verdict:
        return Verdict(outcome, HEADLINES[outcome], explanation, level, tuple(checks))

    if not models.rows(RETRAINED):
        return verdict(*_without_reference(table, samples), [])
    checks = _checks(table, metric, UNLEARNED)
    found = {check.finding: check for check in reversed(checks)}
    kept = next(check for check in checks if check.metric == f"forget_{metric.name}")
    # A wrecked model does alike on all data, which can be better than retraining on hard samples.
    wrecked = "damage" in found and abs(found["damage"].gap) > abs(kept.gap)
    if "under" in found and not wrecked:
        text = "The model still treats the forget set as data that it was trained on."
        return verdict("under_forgotten", f"{text} {_evidence(table, found['under'])}", checks)
    if "damage" in found:
        text = "The model lost more than the forget set: it does worse on other data too."
        return verdict("over_forgotten", f"{text} {_evidence(table, found['damage'])}", checks)
    if "over" in found:
        text = (
            "The model does worse on the forget set than one that never saw it, "
            "which gives away what was erased."
        )
        return verdict("over_forgotten", f"{text} {_evidence(table, found['over'])}", checks)
    size = counted(samples, "forget sample")
    if samples < FEWEST_SAMPLES:
        text = f"No difference was found, but {size} could hardly show one."
        return verdict("too_few_samples", text, checks)
    if not _could_detect(table, metric, checks):
        text = (
            f"No difference was found, but with {size} even a model that was trained on them "
            "would pass these checks."
        )
        return verdict("too_few_samples", text, checks)
    text = (
        f"On {size}, no check found a gap beyond what chance and another seed would give. "
        "That is evidence of forgetting, not proof."
    )
    return verdict("indistinguishable", text, checks)


def tolerance(
    estimate: Estimate, row: int, references: list[int], seed_spread: float, level: float
) -> float:
    """The gap to the references' mean that an honest retraining exceeds with chance ``level``.

    It adds the noise of the samples to that of the seeds. Where the references differ by more
    than that, the excess is known only from those few models, and gets Student's wider factor.
    """
    gap, count = estimate.gap([row], references), len(references)
    assert gap.draws is not None
    # The spread about zero, not about the observed gap: three samples that agree prove nothing.
    variance = gap.draws.var() + gap.values**2 / estimate.samples + seed_spread**2 * (1 + 1 / count)
    squared = stats.norm.isf(level / 2) ** 2 * variance
    if count > 1:
        excess = estimate.values[references].var(ddof=1) * (1 + 1 / count) - variance
        squared += stats.t.isf(level / 2, count - 1) ** 2 * max(excess, 0)
    return float(np.sqrt(squared))


def _checks(table: Table, metric: Performance, role: str) -> list[Check]:
    """Forget-set checks, then damage. They share the level equally (Bonferroni)."""
    better = 1 if metric.higher_is_better else -1
    signs = {
        f"forget_{metric.name}": better,
        "forget_loss": -1,
        "mia_auc": 1,
        f"relearn_{metric.name}": better,
    }
    signs = {name: sign for name, sign in signs.items() if name in table.estimates}
    utility = f"kept_classes_{metric.name}"
    utility = utility if utility in table.estimates else f"test_{metric.name}"
    row, references = table.models.rows(role)[0], table.models.rows(RETRAINED)
    checks = []
    for name, sign in {**signs, utility: better}.items():
        estimate = table.estimates[name]
        gap = float(estimate.gap([row], references).values)
        if np.isnan(gap):
            continue
        spread = RELATIVE_SEED_SPREAD * abs(estimate.values[references].mean())
        if name == "mia_auc" or table.measurements[name].fraction:
            spread = SEED_SPREAD
        limit = tolerance(estimate, row, references, spread, table.level / (len(signs) + 1))
        finding: Literal["under", "over", "damage"] | None = None
        if sign * gap > limit and name != utility:
            finding = "under"
        elif sign * gap < -limit:
            finding = "damage" if name == utility else "over"
        checks.append(Check(name, gap, limit, finding))
    return checks


def _could_detect(table: Table, metric: Performance, checks: list[Check]) -> bool:
    """Whether these checks would flag a model that forgot nothing."""
    if table.models.rows(ORIGINAL):
        return any(check.finding == "under" for check in _checks(table, metric, ORIGINAL))
    # Without the original, the references' retained samples show how trained-on data scores.
    references = table.models.rows(RETRAINED)
    for check in checks:
        if check.metric.startswith("forget_"):
            retain = table.estimates[check.metric.replace("forget_", "retain_", 1)]
            gap = (retain.values - table.estimates[check.metric].values)[references].mean()
            higher = metric.higher_is_better and check.metric != "forget_loss"
            if (gap if higher else -gap) > check.tolerance:
                return True
    return False


def _without_reference(table: Table, samples: int) -> tuple[Outcome, str]:
    attack = table.measurements["mia_auc"].unlearned
    advice = "Pass retrained= to compare it with a model that never saw them."
    if samples < FEWEST_SAMPLES:
        return "too_few_samples", f"No test can tell from {counted(samples, 'forget sample')}."
    if attack is None or attack.interval is None:
        return "no_reference", f"There is no unseen data to compare the samples with. {advice}"
    low, high = attack.interval
    if low > 0.5:
        return "under_forgotten", (
            f"An attack tells the forget set from unseen data (AUC {attack.value:.2f}; chance is "
            f"0.5), unless these samples are simply easier than the unseen ones. {advice}"
        )
    if high < 0.5:
        return "no_reference", (
            f"The model does worse on the forget set than on unseen data (AUC {attack.value:.2f}; "
            f"chance is 0.5): they are over-forgotten, or simply harder. {advice}"
        )
    return "no_reference", (
        f"The loss attack cannot tell the forget set from unseen data (AUC {attack.value:.2f}; "
        f"chance is 0.5). {advice}"
    )


def _evidence(table: Table, check: Check) -> str:
    measured = table.measurements[check.metric]
    assert measured.unlearned and measured.retrained
    style = ".1%" if measured.fraction else ".3g"
    return (
        f"{measured.title}: {measured.unlearned.value:{style}}, against "
        f"{measured.retrained.value:{style}} after retraining."
    )
