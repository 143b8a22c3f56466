"""A retraining that first compares the given set-up with the record, and redoes what differs."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._learners.fit_start import OUTSIDE, UNCHECKED
from lightning_unlearn._learners.isolation.rows import ids_of, is_readable, refuse_moved_ids
from lightning_unlearn._learners.isolation.start import compare_start
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.recipe_inputs import INPUT_ORDER, UntestedStart
from lightning_unlearn._learners.record_checks import (
    check_ids,
    check_module,
    check_rows_on_offer,
    check_same_settings,
)
from lightning_unlearn._learners.redo import Cost, Redo
from lightning_unlearn._learners.todays_data import allow_missing, last_runs, recorded_rows, tell_of
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.pre_fit_state import was_trained_here
from lightning_unlearn._lightning.settings import describe_trainer
from lightning_unlearn._weights.inheritance import given_origin
from lightning_unlearn._weights.module_state import keyed
from lightning_unlearn._weights.stored import Start, copied, state_of
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import Numbers, union, without
from lightning_unlearn.store.records import INPUTS
from lightning_unlearn.store.roles import CONTENTS, ROWS, START

ASSUMED = "assumed"
"""In a model's ``recipe``: the requests that were served unchecked since the last checked one."""


class ComparedRedo(Redo):
    """For models that a Lightning Trainer fitted.

    Attributes:
        compares: The module and the data were built anew, without the rows, by the same script
            under the same seed. Whatever differs from the record then comes from those rows.
        reads_rows: The data is new, so its rows are compared with their digests.
        rows_changed: The spot check found rows that read differently.
    """

    plans_batches: ClassVar[bool]

    def __init__(self, job: Job, *, afresh: bool, everything: bool) -> None:
        super().__init__(job, afresh=afresh, everything=everything)
        self.compares = self.reads_rows = self.rows_changed = self.has_new_rows = False
        self.recipe, self._start_was_asked_for = job.tracker.recipe, afresh

    def check(self) -> Cost:
        job = self.job
        if self.recipe:
            self.recipe.require_used(job.fit_data, job.erased)
            self._check_missing_inputs()
        cost = super().check()
        if self.differences and self.compares:
            job.findings.note(
                f"Built without the erased rows, the set-up differs from the recorded one in "
                f"{'; '.join(self.differences)}. All that depends on that is trained again."
            )
        for parent in _assumed_ancestors(job.store, self.origin.parents):
            job.findings.doubt(
                f"It starts from {parent.label!r}, whose isolation was only assumed."
            )
        if self.differences and self.has_new_rows:
            job.findings.doubt("What differs may come from the new rows, which the twin lacks.")
        if self.compares:
            chosen = "given" if self.start_is_given else "equal"
            self.compared["start"] = "asked" if self._start_was_asked_for else chosen
            self.compared |= {"files": self.recipe.files} if self.recipe else {}
            if self.trains_unreplayed() and (left := self.outside.left_by_training()):
                job.findings.doubt(
                    f"Earlier training in this process changed {some(left)}, outside the module. "
                    "Serve the request in a new process, or have the set-up reset that."
                )
        return cost

    @abstractmethod
    def check_own_limits(self) -> None:
        """Refuse what this learner cannot train, whatever the record says."""

    def check_same_settings(self) -> None:
        check_same_settings(self.job, plans_batches=self.plans_batches)

    def recorded_batching(self) -> dict[str, Any] | None:
        """The batch size to use in place of the given loader's."""
        return None

    def describe_last_part(self) -> str:
        return (
            f"the earlier fit {self.job.record.label!r}"
            if self.job.is_earlier_fit
            else "the recorded fit"
        )

    def trains_unreplayed(self) -> bool:
        """Whether it trains, with no replay to show that leftover state does no harm."""
        return True

    def choose_origin(self) -> None:
        self.compares, self.start_is_given = self._is_built_anew(), self.afresh
        with self._forgiven() as refusals:
            super().choose_origin()
        if refusals:
            self.go_afresh("the models that it starts from")
        if self.compares:
            self._compare_start()

    def check_set_up(self) -> None:
        job, findings = self.job, self.job.findings
        if not self.afresh and not self.compares:
            with findings.collecting():
                check_module(job, self.origin.start)
        if not self.afresh:
            with findings.collecting():
                self._check_against_record()
        self.check_own_limits()

    def go_afresh(self, difference: str) -> None:
        """A recipe is the twin's script, so all that it builds can stand in for the record."""
        self.differences.append(difference)
        self.afresh = self.start_is_given = True
        super().choose_origin()

    def describe_version(self, request: int) -> dict[str, Any]:
        """For the new version's ``recipe``. It writes, so call it where the version is begun."""
        job, old = self.job, self.job.record.recipe
        assumed = [] if self.isolation == "checked" else [*old.get(ASSUMED, ()), request]
        entries: dict[str, Any] = {ASSUMED: assumed}
        if INPUTS in old:
            kept = without(job.store.lineage.inputs(job.record), job.erased.barred)
            entries[INPUTS] = job.store.journal.put_set(kept)
        order = {INPUT_ORDER: old[INPUT_ORDER]} if INPUT_ORDER in old else {}
        return entries | job.tracker.describe_inputs(job.store, ordered=False) | order

    @cached_property
    def outside(self) -> OutsideState:
        return OutsideState(self.job.trainer, self.job.module, self.job.fit_data.train)

    def changed_outside(self) -> list[str]:
        """The names of the values in closures, globals and attributes that differ."""
        now = keyed(self.job.store, self.outside.digests)
        recorded = self.job.record.recipe.get(OUTSIDE, {})
        return [name for name, mark in recorded.items() if now.get(name, mark) != mark]

    def _forgiven(self) -> AbstractContextManager[list[str]]:
        """What would refuse another caller only makes a recipe train more."""
        return self.job.findings.set_aside() if self.recipe else nullcontext([])

    def _is_built_anew(self) -> bool:
        """Each cause for doubt is noted, also where the comparison can go on."""
        job, doubt = self.job, self.job.findings.doubt
        tracker, module = job.tracker, job.module
        if not job.check:
            doubt("The caller skipped the check.")
            return False
        if job.is_earlier_fit:
            doubt("The model was fitted in several segments, and one set-up was given.")
            return False
        is_fitted = module is tracker.module or was_trained_here(module) or job.ensemble is not None
        if is_fitted or (job.has_old_data and tracker.has_fitted):
            doubt("The request was given the module or the data that had been used before.")
            return False
        try:
            fit_data = job.fit_data
        except UnlearnError:
            # The other checks report it, together with all else.
            return False
        if any(catalogue.barred(job.erased).any() for catalogue in fit_data.catalogues):
            doubt("The dataset still holds erased rows, which its other items may draw on.")
            return self.recipe is not None
        if any(map(is_stream, fit_data.train)) and not self.recipe:
            doubt("A stream cannot be searched for the erased rows beforehand.")
            return False
        if tracker.has_fitted and describe_trainer(job.trainer)["callbacks"]:
            doubt("The Trainer's own callbacks were built for the recorded fit.")
        if job.record.recipe.get(UNCHECKED) and any(run.steered for run in job.trained_runs):
            self.cannot_compare("Validation steered the training, and its rows have no ids.")
        return True

    def cannot_compare(self, cause: str) -> None:
        """A recipe then reuses nothing. Other callers get the cheap result, as assumed."""
        if self.recipe:
            self.everything = True
            self.job.findings.note(f"{cause} So nothing of the recorded training is reused.")
        else:
            self.job.findings.doubt(cause)

    def _compare_start(self) -> None:
        job = self.job
        if self.afresh and START not in job.record.files:
            return
        start = compare_start(
            job, Start.of(job.store, job.record) if self.afresh else self.origin.start
        )
        if start.is_trained and self.recipe:
            raise UnlearnError(
                f"The recipe's module holds trained weights of {job.record.label!r}, which have "
                "seen the erased rows. Have it return the module as it is before the fit."
            )
        if start.differing and self.recipe and not self.recipe.is_repeatable:
            raise UntestedStart
        if not (start.repeated or self.recipe):
            self.compares = False
            job.findings.doubt(
                "The given module does not start as the recorded one did: it is trained, unseeded, "
                "or was built under another seed or after other random draws."
            )
        elif start.differing and not self.afresh:
            self.differences.append(f"the start ({some(start.differing)})")
            state = copied(state_of(job.module))
            self.origin = given_origin(job.store, state, job.erased, job.findings, job.module)
            self.start_is_given = True

    def _check_against_record(self) -> None:
        job = self.job
        with self._forgiven() as settings:
            self.check_same_settings()
        self._check_ids()
        with self._forgiven() as rows:
            self._arrange()
            check_rows_on_offer(job, plans_batches=self.plans_batches)
        if settings:
            changes = (text.partition(": ")[2].partition(". Use")[0] for text in settings)
            self.go_afresh(f"its settings ({'; '.join(changes)})")
        if rows:
            job.fit_data = job.given_data
            self.go_afresh("which rows it trains and validates on")

    def _arrange(self) -> None:
        job = self.job
        found = recorded_rows(job, last_runs(job), self.recorded_batching())
        if self.recipe and not job.keeps_settings:
            # With the same inputs, other rows or another order are the recipe's own doing.
            if len(without(found.missing, job.vanished)) or (found.added and not found.moved):
                raise UnlearnError("The recipe chooses other rows.")
            if not found.moved and self.recipe.has_recorded_order(job.store, job.record):
                return
        else:
            allow_missing(job, len(found.missing), found.expected, self.describe_last_part())
            job.vanished = found.missing
        self.has_new_rows, job.fit_data = bool(found.added), found.data
        tell_of(job, found, order_counts=not self.plans_batches)

    def _check_ids(self) -> None:
        job = self.job
        has_digests = not job.record.files.keys().isdisjoint((ROWS, CONTENTS))
        is_positional = job.fit_data.catalogue.positional
        self.reads_rows = self.compares or (
            job.check and has_digests and not (job.has_old_data or is_positional)
        )
        serves_changes = self.reads_rows and (has_digests or self.recipe is not None)
        check_ids(job, compare_rows=not serves_changes or is_positional)
        if not serves_changes:
            return
        with job.findings.set_aside() as changed:
            check_ids(job)
        self.rows_changed = bool(changed)
        if changed and has_digests:
            refuse_moved_ids(job)
        if len(job.fit_data.catalogue.rows) and not is_readable(job.record.recipe):
            self.cannot_compare("The rows do not read the same twice, so they cannot be compared.")

    def accept_changed_rows(self, changed: Numbers, compared: int) -> None:
        """They are trained on as they read now. Only a repeated script explains very many."""
        job, count = self.job, counted(len(changed), "kept row")
        if not self.rows_changed:
            refuse_moved_ids(job)
        if self.compares:
            self.differences.append(f"the content of {count}")
        elif len(changed) > job.max_missing * compared:
            job.findings.refuse(
                f"The rows with ids {some(ids_of(job.fit_data, changed))} failed a spot check: "
                f"{len(changed):,} of {compared:,} differ from the recorded ones. The data was "
                "edited, or its preprocessing changed. Restore the rows, or use a recipe.",
                check="rows",
            )
        else:
            job.findings.warn(
                f"The content of {count} has changed since the fit, and is used as it is."
            )
        job.findings.settle()

    def _check_missing_inputs(self) -> None:
        job, lineage = self.job, self.job.store.lineage
        assert self.recipe is not None
        recorded = lineage.inputs(job.record)
        if not job.fit_data.catalogue.is_packed:
            recorded = union([recorded, *map(lineage.members, last_runs(job))])
        expected = without(recorded, job.erased.samples)
        job.vanished = without(expected, self.recipe.samples(job.store))
        allow_missing(job, len(job.vanished), len(expected), self.describe_last_part())


def was_assumed(model: Model) -> bool:
    """A request of the first release left no list, and checked nothing."""
    return bool(model.recipe.get(ASSUMED, model.request))


def _assumed_ancestors(store: Store, parents: list[int]) -> Iterator[Model]:
    for parent in map(store.lineage.model, parents):
        if was_assumed(parent):
            yield parent
        yield from _assumed_ancestors(store, parent.parents)
