"""What ``compare`` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import counted
from lightning_unlearn.evaluation import Evaluation
from lightning_unlearn.report.formats import number
from lightning_unlearn.store.pages import render, write_page

UNTOUCHED, RETRAIN = "untouched", "retrain"


@dataclass(frozen=True)
class MethodTrial:
    """One row of a comparison.

    Attributes:
        method: The method's name. ``"untouched"`` is the model before any request.
        status: The request's status, or ``"refused"``. The untouched model has ``"fitted"``.
        guarantee: ``"exact"`` or ``"approximate"``, if the request was done.
        seconds: The time of the request, or for the untouched model that of the fit.
        attack_auc: Of a membership attack that is calibrated for each sample. 0.5 is chance.
        evaluation: All that ``evaluate`` found. There is none unless the weights are new.
        measured: What the caller's ``measure`` gave.
        notes: Why the method was refused or missed its goal.
    """

    method: str
    status: str
    guarantee: str | None = None
    seconds: float | None = None
    attack_auc: float | None = None
    evaluation: Evaluation | None = None
    measured: dict[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()


@dataclass(frozen=True, repr=False)
class Comparison:
    """Methods beside retraining, on one model and one request. Print it for a table.

    ``comparison["orthograd"]`` gives one row by its method's name.

    Attributes:
        trials: The untouched model, the retrained one, and then each method.
        samples: How many samples the request erases.
        references: How many further retrained models the rows were judged against.
        notes: What to know when reading the figures.
    """

    trials: Sequence[MethodTrial]
    samples: int
    references: int
    notes: Sequence[str]

    def __getitem__(self, method: str) -> MethodTrial:
        return {trial.method: trial for trial in self.trials}[method]

    def to_dict(self) -> dict[str, Any]:
        """Convert it for JSON.

        Returns:
            All attributes as plain values, with each evaluation cut down to its verdict and its
            metrics. It holds no ids.
        """
        trials = []
        for trial in self.trials:
            facts = vars(trial) | {"notes": list(trial.notes)}
            del facts["evaluation"]
            found = trial.evaluation
            metrics = dict(found.metrics) if found else {}
            trials.append(facts | {"verdict": found and found.verdict.outcome, "metrics": metrics})
        return vars(self) | {"trials": trials, "notes": list(self.notes)}

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the table as one page, which loads nothing from outside.

        Args:
            path: Where to write it.

        Returns:
            The path that was written.

        Raises:
            UnlearnError: If ``path`` is another kind of file.
        """
        header, *rows = self._table()
        facts = {"comparison": self, "header": header, "rows": rows, "remarks": self._remarks()}
        return write_page(path, render("lightning_unlearn.report", "comparison.html", **facts))

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([f"Erasing {counted(self.samples, 'sample')}:", *lines, *self._remarks()])

    def _remarks(self) -> list[str]:
        own = [f"{trial.method}: {note}" for trial in self.trials for note in trial.notes]
        return [*own, *self.notes]

    def _table(self) -> list[list[str]]:
        """The header, and a row of text for each trial."""
        first = self[UNTOUCHED]
        assert first.evaluation is not None
        metric = first.evaluation.metric.name
        shown = {"Test": f"test_{metric}", "Erased": f"forget_{metric}"}
        shown["Relearnt"] = f"relearn_{metric}"
        header = ["Method", "Result", "Seconds", "Speed-up"]
        header += [f"{title} {metric.replace('_', ' ')}" for title in shown]
        table = [[*header, "Attack AUC", *first.measured, "Verdict"]]
        for trial in self.trials:
            found, full = trial.evaluation, self[RETRAIN].seconds
            is_request = trial.status == "done" and trial.seconds and full
            row = [
                trial.method,
                trial.guarantee or trial.status.replace("_", " "),
                _shown(trial.seconds, ".3g"),
                f"{full / trial.seconds:.1f}x" if is_request and full and trial.seconds else "-",
                *(_measurement(found, name) for name in shown.values()),
                _shown(trial.attack_auc, ".3f"),
                *(_shown(trial.measured.get(name), ".3g") for name in first.measured),
                found.verdict.outcome.replace("_", " ") if found else "-",
            ]
            table.append(row)
        return table


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _measurement(evaluation: Evaluation | None, name: str) -> str:
    found = evaluation.measurements.get(name) if evaluation else None
    return number(found.unlearned.value, vars(found)) if found and found.unlearned else "-"
