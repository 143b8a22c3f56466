"""From a Trainer and some ids to a request and a method."""

from collections.abc import Collection
from typing import Any, Literal

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import weights_hash
from lightning_unlearn.methods import SISA, Method, Retrain, resolve_method
from lightning_unlearn.methods.base import Work
from lightning_unlearn.requests import LifeCycle, UnlearnResult, open_request
from lightning_unlearn.sisa.binding import as_template, bound_ensemble
from lightning_unlearn.training.checkpoints import CheckpointWatch
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.packages import from_package_of, require_one_process
from lightning_unlearn.training.preflight import check_subjects, note_unchecked_validation
from lightning_unlearn.training.tasks import Task
from lightning_unlearn.training.tracking import Tracking, tracking_of


class UnlearnLoop:
    """Serves erasure requests with a Trainer's settings. ``trainer.unlearn`` forwards to it."""

    def __init__(self, trainer: Any) -> None:
        from_package_of(trainer, "Trainer")
        self.trainer = trainer

    def run(
        self,
        ids: Any = (),
        *,
        subjects: Any = (),
        method: str | Method | None = None,
        model: nn.Module | None = None,
        task: Task | None = None,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        forget: Any = None,
        retain: Any = None,
        unknown: Literal["raise", "record"] = "raise",
        dry_run: bool = False,
        purge: bool = False,
        waive: Collection[str] = (),
    ) -> UnlearnResult:
        """Remove samples from the model that the Trainer's callback names.

        Args:
            ids: Samples to erase; one bare id will do.
            subjects: People or sources, all of whose samples are erased.
            method: A name, or an instance from ``lightning_unlearn.methods``. By default the exact
                one that the lineage allows: ``"sisa"`` after SISA, else ``"retrain"``.
            model: The architecture, updated in place. By default, the module of the last fit.
            task: The loss and predictions for an approximate method.
            train_dataloaders, val_dataloaders, datamodule: The data, with or without the erased
                rows. By default, that of the last fit.
            forget, retain: Loaders for an approximate method, in place of the lineage's.
            unknown: ``"record"`` goes on past ids that the store never saw, and bars them.
            dry_run: Show the shards, the cost and the files, and change nothing.
            purge: Delete the user's own tainted checkpoints, instead of only listing them.
            waive: Checks to overrule, of ``"settings"``, ``"rows"`` and ``"starting_state"``.
        """
        trainer = self.trainer
        require_one_process(trainer)
        chosen = None if method is None else resolve_method(method)
        findings = Findings(waive)
        tracking = tracking_of(trainer, model) or Tracking()
        if forget is not None and chosen is None:
            raise UnlearnError(
                "forget= serves approximate methods, and those are never the default. Name one, "
                "as in method='orthograd', or pass ids for an exact method."
            )
        approximate = chosen is not None and chosen.guarantee != "exact"
        store = tracking.open(trainer, create=approximate and forget is not None)
        with open_request(store, ids, subjects, unknown=unknown, dry_run=dry_run) as cycle:
            if not (cycle.ids or cycle.subjects or forget is not None):
                raise UnlearnError("The request names nothing to erase. Pass ids or subjects=.")
            record = store.lineage.find(tracking.name)
            sources = Sources(train_dataloaders, val_dataloaders, datamodule)
            job = Job(
                trainer,
                tracking,
                store,
                record,
                cycle.own,
                cycle.erased,
                model,
                sources,
                findings,
                task,
                forget,
                retain,
            )
            if chosen is None:
                chosen = SISA() if job.record.kind == "sisa" else Retrain()
            return self._serve(cycle, chosen.prepare(job), purge)

    def _serve(self, cycle: LifeCycle, work: Work, purge: bool) -> UnlearnResult:
        job, service = work.job, work.service
        with as_template(job.given_module):
            if cycle.subjects:
                check_subjects(job)
            if needed := work.is_needed(cycle):
                work.check()
            elif job.model:
                note_unchecked_validation(job)
            job.findings.settle()
            if needed and cycle.dry_run:
                service.weights_after = None
                cycle.leave_unchanged(service, job.model)
            elif needed:
                self._execute(cycle, work)
            current = None if cycle.dry_run else self._adopt(work)
        result = cycle.finish([] if needed else [service], purge=purge)
        result.model = _if_current(job) if cycle.dry_run else current
        return result

    def _execute(self, cycle: LifeCycle, work: Work) -> None:
        status = "failed"
        try:
            if draft := work.execute(cycle.record()):
                cycle.publish(work.service, draft)
            else:
                cycle.leave_unchanged(work.service, work.job.model)
            status = "success"
        finally:
            for logger in self.trainer.loggers:
                logger.finalize(status)

    def _adopt(self, work: Work) -> nn.Module | None:
        """Leave the module and the Trainer with the current weights, ready for the next call."""
        job = work.job
        model = job.store.lineage.find(work.service.name)
        if job.given_module is None or model is None or model.weights is None:
            return job.given_module if model is None else None
        current = work.adopt(model)
        job.tracking.module, job.tracking.sources = job.module, job.sources
        CheckpointWatch.on(self.trainer, job.store, sharded=model.kind == "sisa")
        return current


def _if_current(job: Job) -> nn.Module | None:
    """A dry run loads nothing, so it returns the module only if that already is the model."""
    module: nn.Module | None = job.given_module
    if module is None or job.model is None:
        return module
    return bound_ensemble(module) or module if weights_hash(module) == job.model.weights else None
