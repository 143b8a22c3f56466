"""The verdict, in words, from the checks."""

from dataclasses import dataclass
from typing import Literal

from lightning_unlearn.errors import counted
from lightning_unlearn.evaluation.checks import Finding, GapCheck, could_detect, run_checks
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.measurements import MetricTable
from lightning_unlearn.evaluation.models import RETRAINED, UNLEARNED
from lightning_unlearn.evaluation.scores import Performance
from lightning_unlearn.report.formats import number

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
_FINDINGS = {
    "under": "The model still shows that it was trained on the forget set.",
    "over": "The model does worse on the forget set than one that never saw it, which gives away "
    "what was erased.",
    "damage": "The model does worse than retraining on other data.",
    "residue": "On other data it does worse than retraining, as the original did: the samples' "
    "influence remains, or the references were trained in another way.",
}


@dataclass(frozen=True)
class Verdict:
    """Whether a model can be told from one that was trained without the erased samples.

    Attributes:
        outcome: ``"indistinguishable"`` if no check found a difference. ``"under_forgotten"`` if
            the model still shows the samples. ``"over_forgotten"`` if it does worse than
            retraining. ``"too_few_samples"`` or ``"no_reference"`` if the checks cannot tell.
        headline: The outcome in words.
        explanation: The evidence for it, in sentences.
        level: The share of honest retrainings that may be flagged, over all checks together.
        checks: Each gap to retraining, beside the largest gap that chance would explain.
    """

    outcome: Outcome
    headline: str
    explanation: str
    level: float
    checks: tuple[GapCheck, ...] = ()

    def __str__(self) -> str:
        return f"{self.headline}. {self.explanation}"


def judge(
    table: MetricTable, metric: Performance, samples: int, ulira: ULiRAResult | None
) -> Verdict:
    checks = run_checks(table, metric, UNLEARNED, ulira)
    if any(check.finding for check in checks):
        outcome, explanation = _flagged(table, metric, checks)
    elif samples < FEWEST_SAMPLES:
        outcome = "too_few_samples"
        explanation = (
            f"No difference was found, but {counted(samples, 'forget sample')} could hardly show "
            f"one. The checks need at least {FEWEST_SAMPLES}."
        )
    elif not table.models.rows(RETRAINED):
        outcome, explanation = _without_reference(table)
    elif not could_detect(table, metric, checks):
        outcome = "too_few_samples"
        explanation = (
            f"No difference was found, but on these {samples:,} samples a model that had "
            "forgotten nothing would pass the checks too."
        )
    else:
        outcome = "indistinguishable"
        explanation = (
            f"On {samples:,} forget samples, no check found a larger gap than chance and another "
            "seed would give. That is evidence of forgetting, not proof."
        )
    return Verdict(outcome, HEADLINES[outcome], explanation, table.level, tuple(checks))


def _flagged(
    table: MetricTable, metric: Performance, checks: list[GapCheck]
) -> tuple[Outcome, str]:
    """A model that may still hold the data is called under-forgotten, whatever else is wrong."""
    first = {check.finding: check for check in reversed(checks) if check.finding}
    if (
        "under" in first
        and "damage" in first
        and _is_wrecked(table, metric, first["damage"], checks)
    ):
        del first["under"]
    if "under" in first:
        shown: tuple[Finding, ...] = ("under", "damage")
    else:
        shown = ("over", "damage") if first.keys() - {"residue"} else ("residue",)
    sentences = [
        f"{_FINDINGS[finding]} {_evidence(table, first[finding])}"
        for finding in shown
        if finding in first
    ]
    return "over_forgotten" if "over" in shown else "under_forgotten", " ".join(sentences)


def _is_wrecked(
    table: MetricTable, metric: Performance, damage: GapCheck, checks: list[GapCheck]
) -> bool:
    """A model that only guesses beats retraining on hard samples, and yet knows nothing of them."""
    sign = 1 if metric.higher_is_better else -1
    kept, gain = (
        table.measurements[name].gap for name in (f"forget_{metric.name}", "relearn_gain")
    )
    attack = table.measurements["mia_auc"].unlearned
    looks_trained_on = attack and attack.interval and attack.interval[0] > 0.5
    comes_back = gain and any(
        check.metric.startswith("relearn_") and sign * gain.value > check.tolerance
        for check in checks
    )
    if kept is None or looks_trained_on or comes_back:
        return False
    return abs(damage.gap) > sign * kept.value


def _without_reference(table: MetricTable) -> tuple[Outcome, str]:
    attack = table.measurements["mia_auc"].unlearned
    advice = "Only a model that was retrained without them can settle it."
    if attack is None or attack.interval is None:
        return "no_reference", f"There is no unseen data to compare the samples with. {advice}"
    low, high = attack.interval
    figures = f"(AUC {attack.value:.2f}; chance is 0.5)"
    if low > 0.5:
        return "under_forgotten", (
            f"The forget samples look trained on {figures}, unless they are simply easier than "
            f"the unseen ones. {advice}"
        )
    if high < 0.5:
        return "no_reference", (
            f"The model does worse on the forget samples than on unseen ones {figures}: they "
            f"are over-forgotten, or simply harder. {advice}"
        )
    return "no_reference", (
        f"The loss attack cannot tell the forget samples from unseen ones {figures}. {advice}"
    )


def _evidence(table: MetricTable, check: GapCheck) -> str:
    measured = table.measurements[check.metric]
    assert measured.unlearned and measured.reference is not None
    own, reference = (
        number(value, vars(measured)) for value in (measured.unlearned.value, measured.reference)
    )
    source = "after retraining" if measured.retrained else "by chance"
    return f"{measured.title}: {own}, against {reference} {source}."
