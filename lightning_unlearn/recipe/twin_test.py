"""The twin test: does a cheap request give the weights of a run that never had the rows?"""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn._data.item_digests import ItemReader
from lightning_unlearn._learners.isolation.rows import ids_of, is_readable
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._lightning.settings import differences
from lightning_unlearn._weights.module_state import constant_digests
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.errors import UnlearnError, UnlearnWarning, counted, some
from lightning_unlearn.recipe.builder import Builder, inputs_of, keeping_files
from lightning_unlearn.recipe.handles import handle_of
from lightning_unlearn.recipe.row_choice import RowChoice, TrialChoice
from lightning_unlearn.recipe.run import Setup
from lightning_unlearn.recipe.step_trace import StepTrace
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.numbers import Numbers, union, within, without

_SHARE_ERASED, _LEAST_ERASED = 0.05, 5
_SHOWN = 3


@dataclass(repr=False)
class TwinTest:
    """What ``Recipe.check`` found.

    Attributes:
        findings: Where the two runs first part, or why the request was not cheap. Empty if ``ok``.
        ids: The rows that the test erased, in its scratch store.
        samples_retrained: The sample visits of its request.
        samples_full: The sample visits of its first fit.
    """

    findings: list[str]
    ids: list[str] = field(default_factory=list)
    samples_retrained: int = 0
    samples_full: int = 0

    @property
    def ok(self) -> bool:
        """Whether the cheap request gave the twin's weights, bit for bit."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        erased = counted(len(self.ids), "row")
        if self.ok:
            share = self.samples_retrained / max(self.samples_full, 1)
            return (
                f"Passed: erasing {erased} took {share:.0%} of a full retrain, and gave the "
                "weights of a run that never had them."
            )
        headline = f"Failed: a cheap request for {erased} does not stand in for a run without them."
        return "\n".join([headline, *(f"  - {finding}" for finding in self.findings)])


def run_twin_test(
    builder: Builder, ids: list[str], max_epochs: int | None, rows: int | None
) -> TwinTest:
    """Fit, erase with the very objects that were fitted, and fit anew without the rows."""
    choice = TrialChoice(builder.store, most=rows)
    with tempfile.TemporaryDirectory() as name, keeping_files(), quiet(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UnlearnWarning)
        folder = Path(name).resolve()
        first = replace(builder, store=folder / "first")
        fitted = _TracedFit(first, first.build_twice(choice), max_epochs)
        test = TwinTest([], ids or fitted.cheapest_ids())
        read_outside = fitted.read_by_hooks(test.ids)
        try:
            result = fitted.setup.trainer.unlearn(test.ids)
        except UnlearnError as error:
            if ids and fitted.lacks(ids):
                raise
            test.findings.append(f"The request is refused. {error}")
            return test
        test.samples_retrained, test.samples_full = result.samples_retrained, result.samples_full
        second = replace(builder, store=folder / "twin")
        fewer = replace(choice, without=frozenset(test.ids), first=fitted.recorded)
        twin = _TracedFit(second, second.build(fewer), max_epochs)
        if result.weights_after != twin.weights:
            test.findings += [*fitted.differences(twin), fitted.trace.first_parting(twin.trace)]
            test.findings += fitted.suspects(twin)
        elif read_outside and len(result.shards) > 1:
            test.findings.append(
                "A hook reads the rows of all shards, outside the training loop, so the request "
                "trained every shard again. Have it read trainer.train_dataloader."
            )
    return test


class _TracedFit:
    """A fit in a scratch store, with all that another one is compared by."""

    def __init__(self, builder: Builder, setup: Setup, max_epochs: int | None) -> None:
        self._handle = handle = handle_of(setup)
        self.setup, self.trace, tracker = setup, StepTrace(), handle.tracker
        if max_epochs is not None and tracker.sharding:
            max_epochs = max(max_epochs, tracker.sharding.slices)
        handle.prepare_trial(self.trace, builder.store.with_suffix(".output"), max_epochs)
        self._constants = constant_digests(setup.model)
        self._outside = handle.outside_state()
        handle.fit()
        self._kept_outside = self._outside.after_training()
        inputs, tracker.recipe = inputs_of(setup), None
        self._store = Store(builder.store)
        self.recorded = RowChoice(builder.store, f"{tracker.name}@1")
        self._model = self._store.lineage.require(tracker.name)
        self.weights = self._model.weights
        self._start = Start.of(self._store, self._model).digests
        self._fit_data = handle.job(self._store, as_fitted=True).fit_data
        inputs.require_used(self._fit_data, Erased.combined([]))
        self._rows = self._digests_by_id()
        members = union(map(self._store.lineage.members, self._store.lineage.runs(self._model)))
        self._trained = set(ids_of(self._fit_data, members))

    def cheapest_ids(self) -> list[str]:
        """Some that only one last stage has seen, so that all other stages are reused."""
        lineage = self._store.lineage
        runs = lineage.runs(self._model)
        trained = union(map(lineage.used, runs))
        own = [
            without(lineage.used(run), union(lineage.used(r) for r in runs if r is not run))
            for run in runs
        ]
        count = max(round(_SHARE_ERASED * len(trained)), _LEAST_ERASED)
        candidates = next((samples for samples in own if len(samples) > 1), trained)
        # By id, since sample numbers differ from store to store.
        chosen = sorted(ids_of(self._fit_data, candidates))[: min(count, len(candidates) // 2)]
        if not chosen or self._fit_data.catalogue.is_packed:
            raise UnlearnError("The test cannot choose rows to erase from this data. Pass ids=.")
        return chosen

    def lacks(self, ids: list[str]) -> bool:
        return bool((self._samples(ids) < 0).any())

    def read_by_hooks(self, ids: list[str]) -> bool:
        lineage = self._store.lineage
        read = union(map(lineage.read, lineage.runs(self._model)))
        return bool(len(within(self._samples(ids), read)))

    def differences(self, twin: "_TracedFit") -> Iterator[str]:
        """What differs before any training."""
        starts = _differing(self._start | self._constants, twin._start | twin._constants)
        yield from (f"`{name}` differs before the first step." for name in starts[:_SHOWN])
        settings = (fit._handle.recorded_settings(fit._model) for fit in (self, twin))
        for shaping in zip(*settings, strict=True):
            if changes := differences(*shaping):
                yield f"Without the rows the settings differ: {changes}."
        if moved := sorted(twin._trained - self._trained):
            yield (
                f"Without the erased rows, {some(moved)} cross the split into training. Pass your "
                "split through run.trains, which keeps the recorded one."
            )
        if changed := _differing(self._rows, twin._rows):
            others = f", as do {len(changed) - 1:,} more" * (len(changed) > 1)
            yield f"Row `{changed[0]}` reads differently without the erased rows{others}."

    def suspects(self, twin: "_TracedFit") -> Iterator[str]:
        if changed := _differing(self._outside.digests, twin._outside.digests):
            yield f"The module's code refers to {some(changed)}, which differs without the rows."
        if self._kept_outside:
            yield f"Training keeps state in {some(self._kept_outside)}, outside the module."

    def _samples(self, ids: list[str]) -> Numbers:
        return self._store.registry.numbers("sample", ids)

    def _digests_by_id(self) -> dict[str, Any]:
        if not is_readable(self._model.recipe):
            return {}
        digests = ItemReader(self._fit_data, key=b"").read(None)
        ids = ids_of(self._fit_data, digests.samples)
        places = np.searchsorted(digests.samples, self._samples(ids))
        return dict(zip(ids, digests.values[places].tolist(), strict=True))


def _differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [name for name, value in one.items() if other.get(name, value) != value]
