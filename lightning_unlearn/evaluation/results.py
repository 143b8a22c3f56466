"""What ``evaluate`` returns."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.measurements import (
    NOT_A_NUMBER,
    Direction,
    Measurement,
    Value,
    reference_for,
    require_new_name,
)
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, UNLEARNED
from lightning_unlearn.evaluation.scores import Performance
from lightning_unlearn.evaluation.verdict import Verdict
from lightning_unlearn.report import write_report
from lightning_unlearn.report.files import EVALUATION_FORMAT, EVALUATION_VERSION, write_evaluation
from lightning_unlearn.report.summary import summary_html, summary_text


class Metrics(dict[str, float]):
    """Values by name. Asking for one that could not be computed tells the reason."""

    def __init__(
        self,
        values: Mapping[str, float] | Iterable[tuple[str, float]] = (),
        missing: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(values)
        self._missing = missing or {}

    def __missing__(self, name: str) -> float:
        if name in self._missing:
            raise KeyError(f"{name} was not computed. {self._missing[name]}")
        raise KeyError(f"{name} is not among the metrics: {', '.join(self)}")


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What ``evaluate`` found. Print it for a summary, or write a report with ``to_html``.

    Attributes:
        verdict: Whether the model can be told from one that never saw the forget set.
        measurements: Every metric for every model, with intervals, its direction and its reference.
        weights: Hashes of the unlearned, original and retrained models.
        samples: How many samples each set had.
        metric: The task's own metric, such as accuracy.
        notes: What to know when reading the figures, in sentences.
        charts: The numbers behind the report's charts.
        memorization: For each forget sample, in the order that they were read, how much better the
            original model knows it than the retrained ones do.
        added: The names of the metrics from ``with_metric``.
    """

    verdict: Verdict
    measurements: Mapping[str, Measurement]
    weights: Mapping[str, Sequence[str]]
    samples: Mapping[str, int]
    metric: Performance
    notes: Sequence[str]
    charts: Mapping[str, Any] = field(default_factory=dict)
    memorization: np.ndarray | None = None
    added: Sequence[str] = ()

    @property
    def metrics(self) -> Metrics:
        """The unlearned model's values, and as ``<name>_gap`` their gaps to retraining."""
        gaps = {f"{name}_gap": value for name, value in self._values("gap").items()}
        gaps.pop("retraining_gap_gap", None)
        return Metrics({**self._values("unlearned"), **gaps}, self.missing)

    @property
    def original(self) -> Metrics:
        """The values of the model before unlearning, by name."""
        return self._values("original")

    @property
    def retrained(self) -> Metrics:
        """The mean values of the retrained models, by name."""
        return self._values("retrained")

    @property
    def missing(self) -> dict[str, str]:
        """Why each absent metric could not be computed."""
        return {name: each.missing for name, each in self.measurements.items() if each.missing}

    def with_metric(
        self,
        name: str,
        value: float | None = None,
        *,
        direction: Direction,
        title: str | None = None,
        reference: tuple[float, str] | None = None,
        original: float | None = None,
        retrained: float | None = None,
        fraction: bool = False,
        missing: str | None = None,
    ) -> "Evaluation":
        """A copy that also reports a figure measured elsewhere. The verdict does not count it.

        Args:
            name: The figure's key in ``metrics``.
            value: The figure for the unlearned model.
            direction: ``"higher"`` or ``"lower"`` is better, or it should ``"match"``.
            title: What the report calls it. By default, ``name``.
            reference: A value to aim for, and what it is. By default the retrained models'
                figure, else the original's.
            original: The figure for the model before unlearning.
            retrained: The mean figure for the retrained models.
            fraction: Show it as a percentage.
            missing: Why there is no value.

        Returns:
            A new evaluation. This one stays as it is.

        Raises:
            UnlearnError: If the name is taken, the direction is unknown, or a figure is no number.
        """
        require_new_name(name, [*self.metrics, *self.measurements])
        if direction not in get_args(Direction):
            raise UnlearnError(f"direction={direction!r} must be 'higher', 'lower' or 'match'.")
        figures = {UNLEARNED: value, ORIGINAL: original, RETRAINED: retrained}
        cells = {
            role: Value(number, None, tuple(self.weights.get(role, ())))
            for role, figure in figures.items()
            if math.isfinite(number := _as_number(name, figure))
        }
        own, before, peer = (cells.get(role) for role in figures)
        aim, aim_name = reference or reference_for(peer, before)
        measurement = Measurement(
            name,
            title or name,
            direction,
            fraction,
            reference=None if aim is None else _as_number(name, aim),
            reference_name=aim_name,
            unlearned=own,
            original=before,
            retrained=peer,
            gap=own and peer and Value(own.value - peer.value, None, own.weights + peer.weights),
            missing=None if own else missing or NOT_A_NUMBER,
        )
        measurements = {**self.measurements, name: measurement}
        return replace(self, measurements=measurements, added=[*self.added, name])

    def to_dict(self) -> dict[str, Any]:
        """The evaluation as plain data, without any id or per-sample score.

        Returns:
            What ``to_json`` saves and the report reads.
        """
        return {
            "format": EVALUATION_FORMAT,
            "version": EVALUATION_VERSION,
            "verdict": asdict(self.verdict),
            "measurements": [asdict(each) for each in self.measurements.values()],
            "weights": dict(self.weights),
            "samples": dict(self.samples),
            "metric": asdict(self.metric),
            "added": list(self.added),
            "notes": list(self.notes),
            "charts": dict(self.charts),
        }

    def to_json(self, path: str | os.PathLike[str]) -> Path:
        """Save the evaluation, for ``lightning-unlearn report --evaluation``.

        Args:
            path: Where to write it.

        Returns:
            The path that was written.

        Raises:
            UnlearnError: If the file cannot be written.
        """
        return write_evaluation(path, self.to_dict())

    def to_html(
        self, path: str | os.PathLike[str], *, result: Any = None, verification: Any = None
    ) -> Path:
        """Write the report, a single file that loads nothing from outside.

        Args:
            path: Where to write it.
            result: The request's ``UnlearnResult``, or its receipt's path. It adds the guarantee,
                the shard map, the lineage and the leftovers.
            verification: What ``verify`` returned for that receipt, to add its checks.

        Returns:
            The path that was written.

        Raises:
            UnlearnError: If the receipt cannot be read, or the file cannot be written.
        """
        return write_report(path, self.to_dict(), result=result, verification=verification)

    def __repr__(self) -> str:
        return summary_text(self.to_dict())

    def _repr_html_(self) -> str:
        return summary_html(self.to_dict())

    def _values(self, column: str) -> Metrics:
        cells = {name: getattr(each, column) for name, each in self.measurements.items()}
        return Metrics({name: cell.value for name, cell in cells.items() if cell}, self.missing)


def _as_number(name: str, figure: float | None) -> float:
    try:
        return math.nan if figure is None else float(figure)
    except (TypeError, ValueError, RuntimeError):
        raise UnlearnError(f"{figure!r} for {name!r} is not one number. Pass a float.") from None
