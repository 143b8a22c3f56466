"""One request on one of the Trainer's ranks. The first holds the store's lock and writes."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import weights_hash
from lightning_unlearn.methods import SISA, Method, Retrain
from lightning_unlearn.methods.base import Work
from lightning_unlearn.methods.serving.pretrained import note_pretrained_base, source_files
from lightning_unlearn.requests import LifeCycle, UnlearnResult, open_request
from lightning_unlearn.sisa.binding import as_template, bound_ensemble
from lightning_unlearn.sisa.loading import load_version
from lightning_unlearn.training.checkpoints import CheckpointWatch
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.launching import spawns
from lightning_unlearn.training.preflight import check_subjects, note_unchecked_validation
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.tasks import Task
from lightning_unlearn.training.tracking import Tracking, tracking_of

T = TypeVar("T")


@dataclass
class Call:
    """The arguments of ``UnlearnLoop.run``."""

    ids: list[str]
    subjects: list[str]
    method: Method | None
    task: Task | None
    sources: Sources
    forget: Any
    retain: Any
    unknown: Literal["raise", "record"]
    dry_run: bool
    purge: bool
    findings: Findings


def serve(trainer: Any, call: Call, module: nn.Module | None) -> UnlearnResult:
    tracking, method = tracking_of(trainer, module) or Tracking(), call.method
    approximate = method is not None and method.guarantee != "exact"
    store = tracking.join(trainer, create=approximate and call.forget is not None)
    ranks = ranks_of(store)
    only_reads = call.dry_run or not ranks.is_first
    request = open_request(store, call.ids, call.subjects, unknown=call.unknown, dry_run=only_reads)
    with ExitStack() as stack:
        cycle = ranks.in_turn(partial(stack.enter_context, request))
        if not (cycle.ids or cycle.subjects or call.forget is not None):
            raise UnlearnError("The request names nothing to erase. Pass ids or subjects=.")
        job = Job(
            trainer,
            tracking,
            store,
            ranks.lead(partial(store.lineage.find, tracking.name)),
            cycle.own,
            ranks.lead(lambda: cycle.erased),
            module,
            call.sources,
            call.findings,
            call.task,
            call.forget,
            call.retain,
        )
        method = method or (SISA() if job.record.kind == "sisa" else Retrain())
        with as_template(job.given_module) as job.ensemble:
            if ranks.together and job.given_module is not None:
                # A module's setup may wait for the other ranks.
                job.module  # noqa: B018
            work = method.prepare(job)
            needed = _shared_as(work, ranks.each, partial(_check, cycle, work))
            if needed and call.dry_run:
                work.service.weights_after = None
                cycle.leave_unchanged(work.service, job.model)
            elif needed:
                _execute(cycle, work)
            current = None if call.dry_run else _adopt(work)
        finish = partial(cycle.finish, [] if needed else [work.service], purge=call.purge)
        result = ranks.lead(lambda: finish(leftovers=source_files(job, work.service)))
    if not spawns(trainer):
        result.model = _if_current(job) if call.dry_run else current
    return result


def adopt_from_store(trainer: Any, tracking: Tracking, module: Any) -> nn.Module | None:
    """Give ``module`` the weights that spawned ranks have published, if they have."""
    store = tracking.open(trainer)
    model = store.lineage.find(tracking.name)
    if model is None or model.weights is None:
        return None
    CheckpointWatch.on(trainer, store, sharded=model.kind == "sisa")
    aggregate = tracking.sharding.aggregate if tracking.sharding else None
    with as_template(module):
        module.configure_model()
        return load_version(store, model, module, aggregate, tracking.model_factory)


def _shared_as(work: Work, exact: Callable[[Callable[[], T]], T], action: Callable[[], T]) -> T:
    """An approximate method takes few steps, and runs on the first rank while the others wait."""
    if work.method.guarantee == "exact":
        return exact(action)
    ranks = ranks_of(work.job.store)
    return ranks.lead(ranks.alone()(action))


def _check(cycle: LifeCycle, work: Work) -> bool:
    """Whether there is work to do."""
    job = work.job
    if cycle.subjects:
        check_subjects(job)
    if needed := work.is_needed(cycle):
        work.check()
    elif job.model:
        note_unchecked_validation(job)
    note_pretrained_base(job)
    job.findings.settle()
    return needed


def _execute(cycle: LifeCycle, work: Work) -> None:
    job, status = work.job, "failed"
    ranks = ranks_of(job.store)
    try:
        if draft := _shared_as(
            work, operator.call, partial(work.execute, ranks.lead(cycle.record))
        ):
            ranks.lead(partial(cycle.publish, work.service, draft))
        else:
            ranks.lead(partial(cycle.leave_unchanged, work.service, job.model))
        status = "success"
    finally:
        for logger in job.trainer.loggers:
            logger.finalize(status)


def _adopt(work: Work) -> nn.Module | None:
    """Leave the module and the Trainer with the current weights, ready for the next call."""
    job = work.job
    model = job.store.lineage.find(work.service.name)
    if job.given_module is None or model is None or model.weights is None:
        return job.given_module if model is None else None
    current = ranks_of(job.store).each(partial(work.adopt, model))
    job.tracking.module, job.tracking.sources = job.module, job.sources
    CheckpointWatch.on(job.trainer, job.store, sharded=model.kind == "sisa")
    return current


def _if_current(job: Job) -> nn.Module | None:
    """A dry run loads nothing, so it returns the module only if that already is the model."""
    module: nn.Module | None = job.given_module
    if module is None or job.model is None:
        return module
    return bound_ensemble(module) or module if weights_hash(module) == job.model.weights else None
