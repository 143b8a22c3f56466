"""An exact method on one model: its learner trains again what the erased rows reached."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

from torch import nn

from lightning_unlearn._learners.isolation.compared_redo import was_assumed
from lightning_unlearn._learners.isolation.rows import find_copies, ids_of
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._lightning.repeatability import note_clock_stop, noting_kernels
from lightning_unlearn._runtime.internals import uncompiled
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.methods._update import MethodUpdate
from lightning_unlearn.methods.base import ExactMethod
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.isolation import NOT_COVERED
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import within
from lightning_unlearn.store.records import INPUTS

T = TypeVar("T")


class ExactUpdate(MethodUpdate):
    def __init__(self, job: Job, method: ExactMethod) -> None:
        super().__init__(job, method)
        if job.forget is not None or job.retain is not None:
            raise UnlearnError(
                f"forget= and retain= serve approximate methods, and {self.service.method!r} is "
                "exact. Pass ids and the training data, or name a method such as 'orthograd'."
            )
        self._redo = method.redo(job)
        self._cost: Cost | None = None
        self._retrained: Retrained | None = None

    def on_its_ranks(self, action: Callable[[], T]) -> T:
        return ranks_of(self.job.store).each(action)

    def is_needed(self, cycle: LifeCycle) -> bool:
        is_reached = bool(self.job.rebuilt_first) or super().is_needed(cycle)
        return is_reached or self._redo.is_needed() or self._reached_otherwise()

    def check(self) -> None:
        job, redo, service = self.job, self._redo, self.service
        cost = self._cost = self._cost or redo.check()
        service.shards, service.samples_retrained = cost.shards, cost.visits
        service.samples_full, service.seconds_left = job.visits, cost.seconds
        self._describe_isolation()
        service.details = redo.details
        if len(job.vanished):
            service.details["rows_vanished"] = len(job.vanished)
        if redo.reads_data and len(copies := find_copies(job, cost.visits)):
            self.copies = ids_of(job.fit_data, copies)
            job.findings.warn(
                f"The data keeps {counted(len(copies), 'row')} with the same content as an erased "
                "one, under another id. If they are copies, erase them too: see result.copies."
            )

    def run(self, request: int) -> Model:
        ranks = ranks_of(self.job.store)
        if self.job.rebuilt_first:
            # Its start is there only now.
            self.job.rebuilt_first = []
            ranks.each(self._redo.choose_origin)
            self.job.findings.settle()
        if len({repr(cost) for cost in ranks.gather(self._cost)}) > 1:
            raise UnlearnError(
                "The ranks disagree on what has to be trained again. Build the module and the data "
                "the same way on every rank, or pass check=False."
            )
        with noting_kernels(self.job.findings):
            retrained: Retrained = self.method.run(
                SimpleNamespace(train=partial(self._redo.train, request))
            )
        self._retrained, draft = retrained, retrained.draft
        note_clock_stop(draft.recipe, self.job.findings)
        self.job.findings.settle()
        runs = (run for run in self.job.store.lineage.runs(draft) if run.model == draft.id)
        visits = sum(run.samples_trained for run in runs)
        self.service.samples_retrained = visits if retrained.visits is None else retrained.visits
        self.service.weights_after = retrained.weights
        self.service.best_checkpoint, self.service.weights_best = retrained.best or (None, None)
        self._describe_isolation()
        return draft

    def on_publish(self, draft: Model) -> None:
        """What differed carried the erased rows into the old runs, and into their checkpoints."""
        job, rows = self.job, self.job.own.samples
        if INPUTS in job.record.recipe:
            rows = within(rows, job.store.lineage.inputs(job.record))
        for run in job.trained_runs if self._redo.differences else ():
            if run.id not in draft.runs:
                job.store.recording.add_reads(run, rows)

    def _reached_otherwise(self) -> bool:
        """No batch holds the rows, or a request has taken them out. A scaler may still do."""
        job, redo = self.job, self._redo
        if job.record.request is not None:
            self._repeat_isolation()
        is_rebuilt = uncompiled(job.given_module) not in (None, job.tracker.module)
        if not (job.check and is_rebuilt and len(job.own.samples) and not redo.afresh):
            return False
        findings, job.findings = job.findings, Findings(job.findings.waive)
        try:
            cost = redo.check()
        except UnlearnError:
            # Nothing was asked of these objects but to name the model.
            if job.tracker.recipe:
                raise
            return False
        finally:
            findings, job.findings = job.findings, findings
        is_checked = bool(redo.compared) and not findings.doubts
        is_upgrade = is_checked and job.tracker.recipe and was_assumed(job.record)
        if (redo.differences and cost.visits) or is_upgrade:
            job.findings.take_over(findings)
            self._cost = cost
            return True
        if is_checked and not was_assumed(job.record) and (job.tracker.recipe or not cost.visits):
            self._describe_isolation()
        return False

    def _repeat_isolation(self) -> None:
        """A call that is repeated says what the request's own call found."""
        job = self.job
        request = job.store.records.requests[job.record.request or 0]
        if job.store.erasures.of(request).same_as(job.own):
            for served in (s for s in request.services if s["model"] == job.record.id):
                self.service.isolation = served.get("isolation") or "assumed"
                self.service.compared = served.get("compared", {})

    def _describe_isolation(self) -> None:
        redo, service = self._redo, self.service
        service.isolation = redo.isolation
        service.compared = redo.compared | {
            "differences": redo.differences,
            "doubts": self.job.findings.doubts,
            "not_covered": NOT_COVERED,
        }

    def adopt(self, model: Model) -> nn.Module:
        adopt = self._retrained and self._retrained.adopt
        return adopt() if adopt else super().adopt(model)
