"""Metrics as they are reported: with a direction, a reference and the weights they describe."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.estimates import Estimate
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, UNLEARNED, Models

Direction = Literal["higher", "lower", "match"]


@dataclass(frozen=True)
class Value:
    value: float
    interval: tuple[float, float] | None = None
    weights: tuple[str, ...] = ()
    """Hashes of the weights that it was measured on."""


@dataclass(frozen=True)
class Measurement:
    """One metric for every model, or the reason why there is none."""

    name: str
    title: str
    direction: Direction
    """Whether higher or lower is better, or a match with ``reference``."""
    fraction: bool = False
    reference: float | None = None
    reference_name: str | None = None
    unlearned: Value | None = None
    original: Value | None = None
    retrained: Value | None = None
    """The mean over the retrained models."""
    gap: Value | None = None
    """Unlearned less retrained, with an interval from paired resamples."""
    missing: str | None = None


@dataclass
class Table:
    """Collects measurements, and keeps the estimates behind them for the verdict."""

    models: Models
    level: float
    measurements: dict[str, Measurement] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)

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
        """Add an estimate, or the reason for its absence.

        The reference is the retrained models' value, else ``fallback``, else the original's.
        """
        if name in self.measurements:
            raise UnlearnError(f"Two metrics would be called {name!r}. Give yours another name.")
        if isinstance(estimate, str):
            self.measurements[name] = Measurement(name, title, direction, missing=estimate)
            return
        rows, references = self.models.rows(UNLEARNED), self.models.rows(RETRAINED)
        unlearned, original, retrained = (
            self._value(estimate.mean(own), own) if own else None
            for own in (rows, self.models.rows(ORIGINAL), references)
        )
        gap = self._value(estimate.gap(rows, references), rows + references) if retrained else None
        if retrained:
            fallback = retrained.value, "retraining"
        elif original and not fallback:
            fallback = original.value, "the original"
        reference, reference_name = fallback or (None, None)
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
            None if unlearned else "It is not a number for this model.",
        )

    def _value(self, estimate: Estimate, rows: list[int]) -> Value | None:
        if not np.isfinite(estimate.values):
            return None
        weights = tuple(self.models.hashes[row] for row in rows)
        return Value(float(estimate.values), estimate.interval(self.level), weights)
