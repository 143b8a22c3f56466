"""Metrics as they are reported: with a direction, a reference and the weights they describe."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.estimates import Estimate
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, UNLEARNED, Models

Direction = Literal["higher", "lower", "match"]
NOT_A_NUMBER = "It is not a number for this model."


@dataclass(frozen=True)
class Value:
    """One figure, with its uncertainty.

    Attributes:
        value: The figure.
        interval: Its confidence interval, if the samples allow one.
        weights: Hashes of the weights that it was measured on.
    """

    value: float
    interval: tuple[float, float] | None = None
    weights: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """One metric for every model, or the reason why there is none.

    Attributes:
        name: The metric's key in ``Evaluation.metrics``.
        title: What the report calls it.
        direction: Whether ``"higher"`` or ``"lower"`` is better, or a ``"match"`` with
            ``reference``.
        fraction: Whether it reads as a percentage.
        reference: The value to compare with.
        reference_name: What that value is, such as ``"retraining"`` or ``"chance"``.
        unlearned: The figure of the model after unlearning.
        original: That of the model before unlearning.
        retrained: The mean over the models that were trained without the forget set.
        gap: Unlearned less retrained, with an interval from paired resamples.
        missing: Why the unlearned model has no figure, if it has none.
    """

    name: str
    title: str
    direction: Direction
    fraction: bool = False
    reference: float | None = None
    reference_name: str | None = None
    unlearned: Value | None = None
    original: Value | None = None
    retrained: Value | None = None
    gap: Value | None = None
    missing: str | None = None


def require_new_name(name: str, taken: Container[str]) -> None:
    if name in taken:
        raise UnlearnError(f"Two metrics would be called {name!r}. Give yours another name.")


def reference_for(
    retrained: Value | None, original: Value | None, fallback: tuple[float, str] | None = None
) -> tuple[float, str] | tuple[None, None]:
    """The retrained models' value, else ``fallback``, else the original's, with its name."""
    if retrained:
        return retrained.value, "retraining"
    return fallback or ((original.value, "the original") if original else (None, None))


@dataclass
class MetricTable:
    """Collects measurements, and keeps the estimates behind them for the verdict.

    Attributes:
        worst_of: For a measurement that was picked as the worst of several, how many there were.
    """

    models: Models
    level: float
    measurements: dict[str, Measurement] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    worst_of: dict[str, int] = field(default_factory=dict)

    def add(
        self,
        name: str,
        title: str,
        direction: Direction,
        estimate: Estimate | str,
        *,
        fraction: bool = False,
        fallback: tuple[float, str] | None = None,
    ) -> None:
        """Add an estimate, or the reason for its absence."""
        require_new_name(name, self.measurements)
        if isinstance(estimate, str):
            self.measurements[name] = Measurement(name, title, direction, missing=estimate)
            return
        rows, references = self.models.rows(UNLEARNED), self.models.rows(RETRAINED)
        unlearned, original, retrained = (
            self._value(estimate.mean(own), own) if own else None
            for own in (rows, self.models.rows(ORIGINAL), references)
        )
        gap = self._value(estimate.gap(rows, references), rows + references) if retrained else None
        reference, reference_name = reference_for(retrained, original, fallback)
        self.estimates[name] = estimate
        self.measurements[name] = Measurement(
            name,
            title,
            direction,
            fraction,
            reference,
            reference_name,
            unlearned,
            original,
            retrained,
            gap,
            None if unlearned else NOT_A_NUMBER,
        )

    def _value(self, estimate: Estimate, rows: list[int]) -> Value | None:
        if not np.isfinite(estimate.values):
            return None
        weights = tuple(self.models.hashes[row] for row in rows)
        return Value(float(estimate.values), estimate.interval(self.level), weights)
