"""Verdicts: which models saw a sample or a subject, and how."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.records import Model
from lightning_unlearn.store.registry import UNKNOWN, Registry

Verdict = Literal["trained", "validated", "input", "inherited", "clean", "unknown"]

_BY_GRAVITY: tuple[Verdict, ...] = (
    "clean",
    "unknown",
    "input",
    "validated",
    "inherited",
    "trained",
)
_CLEAN, _UNKNOWN, _INPUT, _VALIDATED, _INHERITED, _TRAINED = range(6)
_NOWHERE = -1
_NEVER_SEEN = "the store has never seen it; check the spelling"
_UNCHECKED = "validation was not checked: it used another dataset, without val_ids"


@dataclass(frozen=True)
class Exposure:
    """How one id, or some of one subject's samples, reached one model.

    Attributes:
        model: The model's name, or ``name@2`` for an earlier fit of that name.
        verdict: ``"trained"`` if it was in a training batch, ``"inherited"`` if the model started
            from weights that saw it, ``"validated"`` if it was used for validation only,
            ``"clean"`` if the recorded training never had it, and otherwise ``"unknown"``.
        shard: Its shard under SISA, from 0.
        slice: Its slice under SISA, from 0.
        id: The id that was asked about.
        subject: The subject that was asked about.
        samples: How many of the subject's samples have this verdict and place.
        forgotten: Whether an approximate method has treated the samples. The verdict stays,
            since only retraining removes them.
        weights: The hash of the model's weights.
        reason: Why the verdict is unknown, or what a clean one does not cover.
    """

    model: str
    verdict: Verdict
    shard: int | None = None
    slice: int | None = None
    id: str | None = None
    subject: str | None = None
    samples: int = 1
    forgotten: bool = False
    weights: str | None = None
    reason: str | None = None


class Tracer:
    def __init__(self, journal: Journal, registry: Registry, lineage: Lineage) -> None:
        self._journal, self._registry, self._lineage = journal, registry, lineage

    def trace(self, ids: list[str], subjects: list[str]) -> list[Exposure]:
        named = self._registry.numbers("sample", ids)
        owned, owners = self._registry.samples_of(self._registry.numbers("subject", subjects))
        bounds = np.searchsorted(owners, np.arange(len(subjects) + 1))
        exposures = []
        for model in self._lineage.live():
            describe = self._describer(model)
            rows = self._findings(model, named).tolist()
            exposures += [describe(row, id=text) for text, row in zip(ids, rows, strict=True)]
            findings = self._findings(model, owned)
            if subjects and self._lineage.lacks_subjects(model):
                findings[:, 0] = np.maximum(findings[:, 0], _UNKNOWN)
                describe = _Describer(model, "its rows were recorded without subjects")
            for subject, start, end in zip(subjects, bounds, bounds[1:], strict=False):
                own = findings[start:end]
                if not len(own):
                    exposures.append(describe(None, subject=subject, samples=0))
                    continue
                own = own[own[:, 0] >= min(own[:, 0].max(), _INPUT)]
                groups, counts = np.unique(own, axis=0, return_counts=True)
                for row, count in zip(groups.tolist(), counts.tolist(), strict=True):
                    exposures.append(describe(row, subject=subject, samples=count))
        return exposures

    def _findings(self, model: Model, samples: Numbers) -> Numbers:
        """A row a sample: gravity, shard, slice, whether it is forgotten, whether it is known."""
        rows, held = self._registry.rows_holding(samples)
        if not len(rows):
            return self._direct_findings(model, samples)
        # A packed sample has the verdict and the place of the gravest row that holds it.
        findings = self._direct_findings(model, np.concatenate([samples, rows]))
        places = np.concatenate([np.arange(len(samples)), held])
        order = np.lexsort((-findings[:, 0], places))
        gravest = findings[order[np.searchsorted(places[order], np.arange(len(samples)))]]
        return np.column_stack([gravest[:, :3], findings[: len(samples), 3:]])

    def _direct_findings(self, model: Model, samples: Numbers) -> Numbers:
        lineage = self._lineage
        gravity = np.full(len(samples), _UNKNOWN if lineage.gap(model) else _CLEAN)
        gravity[samples == UNKNOWN] = _UNKNOWN
        place = np.full((len(samples), 2), _NOWHERE)
        forgotten = contains(self._journal.set(model.forgotten), samples)

        def raise_to(level: int, where: np.ndarray) -> None:
            gravity[where] = np.maximum(gravity[where], level)

        for parent in lineage.parents(model):
            theirs = self._direct_findings(parent, samples)
            raise_to(_INHERITED, theirs[:, 0] >= _INPUT)
            raise_to(_UNKNOWN, theirs[:, 0] == _UNKNOWN)
        raise_to(_INPUT, contains(lineage.inputs(model), samples))
        for run in reversed(lineage.runs(model)):
            raise_to(_INPUT, contains(lineage.read(run), samples))
            raise_to(_TRAINED, contains(lineage.used(run), samples))
            raise_to(_VALIDATED, contains(lineage.used(run, "validate"), samples))
            if not run.finished:
                raise_to(_UNKNOWN, contains(lineage.members(run), samples))
                raise_to(_UNKNOWN, contains(lineage.members(run, "validate"), samples))
            if run.slice is not None:
                place[contains(lineage.members(run), samples)] = (run.shard, run.slice)
        return np.column_stack([gravity, place, forgotten, samples != UNKNOWN])

    def _describer(self, model: Model) -> "_Describer":
        gap = self._lineage.gap(model) or "a fit that was given it did not finish"
        return _Describer(model, gap)


@dataclass
class _Describer:
    model: Model
    gap: str

    def __call__(
        self,
        row: list[int] | None,
        id: str | None = None,
        subject: str | None = None,
        samples: int = 1,
    ) -> Exposure:
        gravity, shard, slice_, forgotten, known = row or (_UNKNOWN, _NOWHERE, _NOWHERE, 0, 0)
        reason: str | None = self.gap if known else _NEVER_SEEN
        if gravity == _CLEAN:
            reason = _UNCHECKED if self.model.recipe.get("unchecked_validation") else None
        return Exposure(
            model=self.model.label,
            verdict=_BY_GRAVITY[gravity],
            shard=None if shard == _NOWHERE else shard,
            slice=None if slice_ == _NOWHERE else slice_,
            id=id,
            subject=subject,
            samples=samples,
            forgotten=bool(forgotten),
            weights=self.model.weights,
            reason=reason if gravity in (_UNKNOWN, _CLEAN) else None,
        )
