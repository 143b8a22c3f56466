"""Training a recorded model again with other seeds and rows. Nothing reaches the store."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests import open_request
from lightning_unlearn.sisa import recorded
from lightning_unlearn.sisa.binding import as_template
from lightning_unlearn.store import Erased
from lightning_unlearn.training import refit
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.copies import built_by, copy_of, require_copyable
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.inheritance import Heritage
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.packages import from_package_of
from lightning_unlearn.training.preflight import check_against_record, check_subjects
from lightning_unlearn.training.randomness import isolated, seed_globals
from lightning_unlearn.training.stored_weights import (
    Start,
    check_architecture,
    copied,
    put_weights,
    state_of,
)
from lightning_unlearn.training.tracking import Tracking, tracking_of

Builder = Callable[[], nn.Module]


@dataclass
class Rehearsal:
    job: Job
    heritage: Heritage
    build: Builder | None

    def train(self, left_out: Erased, seed: int) -> nn.Module:
        """A new module, or after SISA an ensemble, in evaluation mode."""
        job, start = self.job, self._start(seed)
        if job.record.kind == "sisa":
            return recorded.train_unrecorded(job, left_out, seed=seed, start=start)
        state = refit.train_unrecorded(job, left_out, seed=seed, start=start).state
        with isolated():
            module = built_by(self.build, job.module) if self.build else copy_of(job.module)
        put_weights(module, state)
        return module.eval()

    def _start(self, seed: int) -> Start:
        start = self.heritage.start
        if self.build is None:
            return start
        with isolated():
            seed_globals(seed)
            fresh = built_by(self.build, self.job.module)
        check_architecture(fresh, start.state, self.job.record.label)
        inherited = {name: start.state[name] for name in self.heritage.inherited}
        return Start(start.state | copied(state_of(fresh)) | inherited)


@contextmanager
def rehearsing(
    trainer: Any,
    ids: Any,
    subjects: Any,
    *,
    model: nn.Module | None,
    sources: Sources,
    start: Builder | None,
    waive: Collection[str],
    task: Any = None,
) -> Iterator[Rehearsal]:
    """Check the Trainer, the module and the data against the record, as a request would."""
    from_package_of(trainer, "Trainer")
    if isinstance(start, nn.Module) or not (start is None or callable(start)):
        raise UnlearnError(
            f"start= is a {type(start).__name__}. Pass a function that builds the module anew, "
            "such as its class."
        )
    tracking = tracking_of(trainer, model) or Tracking()
    store = tracking.open(trainer)
    with open_request(store, ids, subjects, dry_run=True) as cycle:
        record, findings = store.lineage.require(tracking.name), Findings(waive)
        own, erased = cycle.own, cycle.erased
        job = Job(trainer, tracking, store, record, own, erased, model, sources, findings, task)
    if record.kind not in ("fit", "sisa"):
        raise UnlearnError(
            f"{record.label!r} cannot be trained again here: no Trainer with our callback recorded "
            "its training. Train models without the samples yourself, and pass them to evaluate."
        )
    with as_template(job.given_module), weights_kept(job.module):
        if cycle.subjects:
            check_subjects(job)
        heritage = Heritage(store, record, erased, findings)
        by_shard = recorded.runs_by_shard(job).values() if record.kind == "sisa" else None
        last_runs = [runs[-1] for runs in by_shard or [job.trained_runs]]
        check_against_record(job, last_runs, heritage.start)
        if record.kind == "fit" and start is None:
            _check_copyable(job)
        findings.settle()
        yield Rehearsal(job, heritage, start)


def independent_seeds(seed: int, count: int) -> list[int]:
    """Seeds that are unrelated to each other, and to the small numbers that people choose."""
    if not isinstance(seed, int) or seed < 0:
        raise UnlearnError(f"seed={seed!r} must be a whole number of at least 0.")
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def _check_copyable(job: Job) -> None:
    try:
        require_copyable(job.module)
    except UnlearnError:
        job.findings.refuse(
            f"{type(job.module).__name__} cannot be copied safely. Pass start=, a function that "
            "builds the module anew."
        )


@contextmanager
def weights_kept(module: nn.Module) -> Iterator[None]:
    state = copied(state_of(module))
    try:
        yield
    finally:
        put_weights(module, state)
