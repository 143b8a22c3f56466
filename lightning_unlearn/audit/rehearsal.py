"""Training a recorded model again with other seeds and rows. Nothing reaches the store."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._learners.bound_module import as_template
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Builder, learner_of
from lightning_unlearn._learners.record_checks import check_against_record, check_subjects
from lightning_unlearn._learners.tracker import Tracker, tracker_of
from lightning_unlearn._lightning.module_copies import built_by
from lightning_unlearn._lightning.packages import from_package_of, require_whole_weights
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._weights.inheritance import Origin, recorded_origin
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    copied,
    put_weights,
    state_of,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests import open_request
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased


@dataclass
class Rehearsal:
    job: Job
    origin: Origin
    build: Builder | None

    def train(self, left_out: Erased, seed: int) -> nn.Module:
        """A new module, or after SISA an ensemble, in evaluation mode."""
        job = self.job
        learner = learner_of(job.record)
        return learner.train_reference(job, left_out, seed, self._start(seed), self.build)

    def _start(self, seed: int) -> Start:
        start = self.origin.start
        if self.build is None:
            return start
        with isolated():
            seed_globals(seed)
            fresh = built_by(self.build, self.job.module)
        check_architecture(fresh, start.state, self.job.record.label)
        inherited = {name: start.state[name] for name in self.origin.inherited}
        return Start(start.state | copied(state_of(fresh)) | inherited)


@contextmanager
def rehearsing(
    trainer: Trainer,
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
    require_whole_weights(trainer, "Training a reference")
    if isinstance(start, nn.Module) or not (start is None or callable(start)):
        raise UnlearnError(
            f"start= is a {type(start).__name__}. Pass a function that builds the module anew, "
            "such as its class."
        )
    tracker = tracker_of(trainer, model) or Tracker()
    store = tracker.open(trainer)
    with open_request(store, ids, subjects, dry_run=True) as cycle:
        record, findings = store.lineage.require(tracker.name), Findings(waive)
        own, erased = cycle.own, cycle.erased
        job = Job(trainer, tracker, store, record, own, erased, model, sources, findings, task)
    learner = learner_of(record)
    if not learner.kind:
        raise UnlearnError(
            f"{record.label!r} cannot be trained again here: no Trainer with our callback recorded "
            "its training. Train models without the samples yourself, and pass them to evaluate."
        )
    with as_template(job.given_module), weights_kept(job.module):
        if cycle.subjects:
            check_subjects(job)
        origin = recorded_origin(store, record, erased, findings)
        check_against_record(job, origin.start, plans_batches=learner.plans_batches)
        findings.settle()
        yield Rehearsal(job, origin, start)


def independent_seeds(seed: int, count: int) -> list[int]:
    """Seeds that are unrelated to each other, and to the small numbers that people choose."""
    if not isinstance(seed, int) or seed < 0:
        raise UnlearnError(f"seed={seed!r} must be a whole number of at least 0.")
    return np.random.SeedSequence(seed).generate_state(count).tolist()


@contextmanager
def weights_kept(module: nn.Module) -> Iterator[None]:
    state = copied(state_of(module))
    try:
        yield
    finally:
        put_weights(module, state)
