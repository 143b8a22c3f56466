"""From per-sample scores to the table of metrics, one family of metrics a function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lightning_unlearn.errors import counted, some
from lightning_unlearn.evaluation import charts, membership, memorization
from lightning_unlearn.evaluation.estimates import Bootstrap, Estimate
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.measurements import Direction, Measurement, MetricTable, Value
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, UNLEARNED
from lightning_unlearn.evaluation.relearn_attack import RelearningRun
from lightning_unlearn.evaluation.score_pass import SetScores
from lightning_unlearn.evaluation.scores import Performance

SETS = ("forget", "retain", "test")
NEEDS_ORIGINAL = "It needs the model from before the request: pass original=."
NEEDS_RETRAINED = "It needs a model that never saw the forget set: pass retrained=."
_ONLY_LOSS = "The task gives only a loss for each sample."
_NO_PEERS = (
    "No unseen sample has a class of the forget set, so there is nothing to compare it with. "
    "Pass such samples in test= or unseen=."
)
_TELLING_UIS = 0.15
_Accuracy = TypeVar("_Accuracy", float, np.ndarray)
_LOSS = Performance("loss", higher_is_better=False, fraction=False)


def uis(
    test_before: _Accuracy,
    test_after: _Accuracy,
    forget_after: _Accuracy,
    *,
    whole_classes: bool = False,
) -> _Accuracy:
    """The Unlearning Impact Score (arXiv 2503.02312): harm and failure to forget, as one number.

    Args:
        test_before: The accuracy on test data before unlearning.
        test_after: The accuracy on test data after it.
        forget_after: The accuracy on the erased samples after it.
        whole_classes: Whether whole classes were erased, so that their accuracy should be 0.
            Otherwise it should be that of test data.

    Returns:
        The score. 0 is ideal, and lower is better.

    Examples:
        >>> round(uis(0.9, 0.88, 0.92), 4), round(uis(0.9, 0.9, 0.09, whole_classes=True), 4)
        (0.0222, 0.05)
    """
    residue = forget_after if whole_classes else abs(test_before - forget_after)
    return (abs(test_before - test_after) + residue) / (2 * test_before)


def _found_at(rate: float) -> str:
    return f"samples found at {rate * 100:g}% false alarms"


@dataclass
class Measurer:
    sets: Mapping[str, SetScores]
    """Forget, retain, test and unseen. The last is the test set unless one was given."""
    table: MetricTable
    bootstrap: Bootstrap
    notes: list[str]
    charts: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.forget, self.unseen = self.sets["forget"], self.sets["unseen"]
        self.models = self.table.models
        self.metric = self.forget.metric or _LOSS
        self.originals, self.references = self.models.rows(ORIGINAL), self.models.rows(RETRAINED)
        both = (self.forget, self.unseen)
        classes = [np.zeros(len(s)) if s.classes is None else s.classes for s in both]
        self.matching = membership.match_classes(*classes)

    def performance(self) -> None:
        for name in SETS:
            scores = self.sets[name]
            if scores.performance is None:
                self.table.add(f"{name}_accuracy", f"Accuracy, {name} set", "match", _ONLY_LOSS)
            else:
                self._add_mean(name, self.metric, scores.performance, scores.weight)
        for name in SETS:
            self._add_mean(name, _LOSS, self.sets[name].loss, None)
        for name in SETS:
            for key, values in self.sets[name].extra.items():
                self.table.add(f"{name}_{key}", f"{key}, {name} set", "match", Estimate(values))
        self.table.add(
            "retraining_gap",
            f"Mean gap to retraining in {self.metric.name}",
            "lower",
            self._mean_gap() if self.references else NEEDS_RETRAINED,
            fraction=self.metric.fraction,
            fallback=(0.0, "ideal"),
        )
        self.charts["losses"] = charts.losses(self.forget, self.unseen, self.matching, self.models)

    def impact(self, whole_classes: bool | None) -> None:
        """UIS. For whole classes, the test accuracy is that of the classes that are kept."""
        forget, test = self.forget, self.sets["test"]
        kept = np.ones(len(test), dtype=bool)
        if forget.classes is not None and test.classes is not None:
            if whole_classes is None:
                retained = self.sets["retain"].classes
                whole_classes = not np.isin(forget.classes, retained).any()  # type: ignore[arg-type]
            if whole_classes:
                kept = ~np.isin(test.classes, forget.classes)
        score: Estimate | str = NEEDS_ORIGINAL
        if test.performance is None or not self.metric.higher_is_better:
            score = f"It is defined for accuracy and its like, not for {self.metric.name}."
        elif not kept.any():
            score = "The test set holds no sample of a class that is kept."
        else:
            after = self.table.estimates[f"test_{self.metric.name}"]
            if not kept.all():
                after = self.bootstrap.mean(test.performance[:, kept], test.weight[kept], 1)
                name = f"kept_classes_{self.metric.name}"
                title = f"{self.metric.name.capitalize()}, test set less the forgotten classes"
                self.table.add(name, title, "higher", after, fraction=self.metric.fraction)
            if self.originals:
                score = self._uis(after, bool(whole_classes))
        title = f"Unlearning Impact Score, {'whole classes' if whole_classes else 'samples'}"
        self.table.add("uis", title, "lower", score, fallback=(0.0, "ideal"))

    def worst_class(self) -> None:
        """The retained class that falls furthest short of retraining, which a mean would hide."""
        test, kept = self.sets["test"], self.sets["retain"].classes
        if test.classes is None or kept is None or test.performance is None or not self.references:
            return
        # A class that is absent from a part of the retained data may still be kept.
        erased = np.setdiff1d(self.forget.classes, kept)  # type: ignore[arg-type]
        members = [test.classes == label for label in np.setdiff1d(test.classes, erased)]
        members = [rows for rows in members if test.weight[rows].sum()]
        if len(members) < 2:
            return
        sign, values = 1 if self.metric.higher_is_better else -1, test.performance
        shortfalls = sign * (values[self.references].mean(0) - values[0])
        rows = max(members, key=lambda rows: shortfalls[rows].sum() / np.sqrt(rows.sum()))
        name = f"worst_class_{self.metric.name}"
        self.table.worst_of[name] = len(members)
        self.table.add(
            name,
            f"{self.metric.name.capitalize()}, test set's class furthest below retraining",
            "higher" if sign > 0 else "lower",
            self.bootstrap.mean(values[:, rows], test.weight[rows], 1),
            fraction=self.metric.fraction,
        )

    def divergence(self) -> None:
        for name in SETS:
            values = self.sets[name].divergence
            estimate: Estimate | str = _ONLY_LOSS if self.references else NEEDS_RETRAINED
            if values is not None:
                estimate = self.bootstrap.mean(values)
            title = f"Divergence from the retrained outputs, {name} set"
            self.table.add(f"{name}_divergence", title, "lower", estimate, fallback=(0.0, "ideal"))

    def membership(self) -> None:
        matched = self.matching.forget
        if matched.any() and self.forget.classes is not None and not matched.all():
            absent = sorted(set(self.forget.classes[~matched].tolist()))
            self.notes.append(
                f"The attacks leave out {counted(int((~matched).sum()), 'forget sample')}, "
                f"because no unseen sample has these classes: {some(absent)}."
            )
        self._attack("mia", "loss", -self.forget.loss, -self.unseen.loss)
        for name, scores in self.forget.attacks.items():
            self._attack(f"mia_{name}", name, scores, self.unseen.attacks[name])

    def ulira(self, result: ULiRAResult | None) -> None:
        """These figures describe the method, on shadow models, and carry those models' hashes."""
        if result is None:
            reason = "It needs shadow models: pass ulira=, from audit.ulira_attack."
            self.table.add("ulira_auc", "U-LiRA, AUC", "lower", reason)
            return
        if result.missed:
            self.notes.append(
                f"On {result.missed} of U-LiRA's {len(result.weights)} shadow models the method "
                "missed its goal and changed nothing."
            )
        weights, title = tuple(result.weights), f"U-LiRA on {result.method}"
        figures = {"ulira_auc": ("AUC", False, 0.5, Value(result.auc, result.interval, weights))}
        for rate, found in result.tpr.items():
            value = Value(found, None, weights)
            figures[f"ulira_tpr_at_{rate}"] = (_found_at(rate), True, rate, value)
        for name, (what, fraction, chance, value) in figures.items():
            self.table.measurements[name] = Measurement(
                name, f"{title}, {what}", "lower", fraction, chance, "chance", value
            )
        self.charts.setdefault("roc", {})["ulira"] = charts.roc([result.roc], [UNLEARNED])

    def memorization(self) -> np.ndarray | None:
        """Add the GME groups, and return each forget sample's score."""
        name, title = f"gme_top_{self.metric.name}", f"{self.metric.name.capitalize()}, "
        top_title = title + "most memorised 5%"
        if not (self.originals and self.references):
            reason = NEEDS_RETRAINED if self.originals else NEEDS_ORIGINAL
            self.table.add(name, top_title, "match", reason)
            return None
        [original] = self.originals
        groups = memorization.groups(self.forget, original, self.references, self.bootstrap)
        self.charts["groups"] = []
        for group in groups:
            low, high = group.percentiles
            own = name if high == 100 else f"gme_{low}_{high}_{self.metric.name}"
            own_title = top_title if high == 100 else f"{title}memorisation {low}-{high}%"
            own_title += f" ({counted(len(group.members), 'sample')})"
            estimate = group.estimate or "So few forget samples leave this group empty."
            self.table.add(own, own_title, "match", estimate, fraction=self.metric.fraction)
            if group.estimate:
                entry = {"percentiles": [low, high], "samples": len(group.members), "metric": own}
                self.charts["groups"].append(entry)
        if len(self.references) == 1:
            self.notes.append(
                "The one retrained model also chose the memorisation groups, so it looks worse "
                "on the top group than another retraining would. Two or more mend that."
            )
        return memorization.memorization_scores(self.forget, original, self.references)

    def relearning(self, run: RelearningRun | str) -> None:
        peak: Estimate | str
        gain: Estimate | str
        if isinstance(run, str):
            peak = gain = run
        else:
            peak = self.bootstrap.mean(run.at_peak, self.forget.weight)
            gain = self.bootstrap.mean(run.at_peak - self.forget.headline, self.forget.weight)
            self.charts["relearning"] = charts.relearning(run, self.models.roles)
        name, fraction = self.metric.name, self.metric.fraction
        title = f"{name.capitalize()}, forget set, at best after relearning"
        fallback = self._on_unseen(self.unseen.performance)
        self.table.add(
            f"relearn_{name}", title, "match", peak, fraction=fraction, fallback=fallback
        )
        title = f"Change in {name} through relearning"
        self.table.add(
            "relearn_gain", title, "match", gain, fraction=fraction, fallback=(0.0, "no change")
        )

    def _add_mean(
        self, name: str, metric: Performance, values: np.ndarray, weight: np.ndarray | None
    ) -> None:
        direction: Direction = "higher" if metric.higher_is_better else "lower"
        unseen = self.unseen.loss if metric is _LOSS else self.unseen.performance
        self.table.add(
            f"{name}_{metric.name}",
            f"{metric.name.capitalize()}, {name} set",
            "match" if name == "forget" else direction,
            self.bootstrap.mean(values, weight, stream=0 if name == "forget" else 1),
            fraction=metric.fraction,
            fallback=self._on_unseen(unseen) if name == "forget" else None,
        )

    def _on_unseen(self, values: np.ndarray | None) -> tuple[float, str] | None:
        if values is None or not self.matching.forget.any():
            return None
        peers = values[self.models.rows(UNLEARNED)[0], self.matching.unseen]
        weight = self.matching.weight
        if values is not self.unseen.loss:
            weight = weight * self.unseen.weight[self.matching.unseen]
        return float(np.average(peers, weights=weight)), "unseen samples"

    def _mean_gap(self) -> Estimate:
        values = np.array([self.table.estimates[f"{s}_{self.metric.name}"].values for s in SETS])
        gaps = abs(values - values[:, self.references].mean(1, keepdims=True)).mean(0)
        # A reference is compared with the other references, not with a mean that holds itself.
        count = len(self.references)
        gaps[self.references] *= count / (count - 1) if count > 1 else np.nan
        return Estimate(gaps)

    def _uis(self, test: Estimate, whole_classes: bool) -> Estimate | str:
        forget = self.table.estimates[f"forget_{self.metric.name}"]
        before = test.values[self.originals]
        if not before.all():
            return f"The original model's test {self.metric.name} is 0, and UIS divides by it."
        values = uis(before, test.values, forget.values, whole_classes=whole_classes)
        if self.references and values[self.references].mean() > _TELLING_UIS:
            self.notes.append(
                "UIS is high even after retraining, so it is a poor guide here: it expects the "
                "original's test accuracy from a model that never saw these samples."
            )
        return Estimate(values)

    def _attack(self, name: str, title: str, forget: np.ndarray, unseen: np.ndarray) -> None:
        matching = self.matching
        members, others = forget[:, matching.forget], unseen[:, matching.unseen]
        area: Estimate | str = _NO_PEERS
        curves = []
        if members.size:
            area = membership.auc_estimate(members, others, matching.weight, self.bootstrap)
            pairs = zip(members, others, strict=True)
            curves = [membership.roc_curve(*pair, matching.weight) for pair in pairs]
            self.charts.setdefault("roc", {})[name] = charts.roc(curves, self.models.roles)
        title = f"{title.capitalize()} attack"
        self.table.add(f"{name}_auc", f"{title}, AUC", "match", area, fallback=(0.5, "chance"))
        for rate in membership.FALSE_POSITIVE_RATES:
            found: Estimate | str = _NO_PEERS
            if curves and len(matching.weight) * rate < 1:
                found = (
                    f"It needs {round(1 / rate):,} unseen samples of the forget set's classes; "
                    f"there are {len(matching.weight):,}."
                )
            elif curves:
                found = Estimate(np.array([membership.tpr_at(curve, rate) for curve in curves]))
            self.table.add(
                f"{name}_tpr_at_{rate}",
                f"{title}, {_found_at(rate)}",
                "match",
                found,
                fraction=True,
                fallback=(rate, "chance"),
            )
