"""What a deletion trains again. Each learner has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.record_checks import check_ids, note_limits
from lightning_unlearn._weights.inheritance import Origin, given_origin, recorded_origin
from lightning_unlearn._weights.stored import copied, state_of
from lightning_unlearn.requests.isolation import Isolation
from lightning_unlearn.store import Model


@dataclass
class Cost:
    """The sample visits of a deletion, and the shards that they go to."""

    visits: int
    shards: list[int] = field(default_factory=list)
    seconds: float | None = field(default=None, repr=False)
    """If it can be foreseen. Ranks need not agree on it."""


@dataclass
class Retrained:
    """A draft with its weights hash.

    ``adopt`` gives the user's module those weights without reading the store, and returns what
    answers for the model. It is called once the draft is published. ``visits`` is for a learner
    whose new runs list more rows than it had to visit.
    """

    draft: Model
    weights: str
    adopt: Callable[[], nn.Module] | None = None
    visits: int | None = None
    best: tuple[Path | str, str] | None = None
    """The checkpoint that the user's callback chose as the best, and its weights hash."""


class Redo(ABC):
    """One model's exact retraining. The job's module is unbound from any ensemble throughout.

    Args:
        afresh: Start from the given module, Trainer and data, in place of the recorded ones.
        everything: Keep nothing of the recorded training.

    Attributes:
        differences: What in the given set-up differs from the record, and is now trained with.
    """

    origin: Origin
    reads_data = True
    """After ``check``, false if the store has all that it needs. There may then be no data."""

    def __init__(self, job: Job, *, afresh: bool, everything: bool) -> None:
        self.job, self.afresh, self.everything = job, afresh, everything
        self.compared: dict[str, Any] = {}
        """What was compared with the record. While it is empty, isolation is only assumed."""
        self.differences: list[str] = []
        self.details: dict[str, Any] = {}
        """For the result and the receipt."""

    def is_needed(self) -> bool:
        """Whether it has work to do although the erased rows were in no batch that counted."""
        return False

    def check(self) -> Cost:
        """Raise all that stands in the way, or estimate the cost. Changes nothing."""
        job, findings = self.job, self.job.findings
        self.choose_origin()
        self.check_set_up()
        if findings.refusals:
            findings.settle()
        cost = self.plan()
        note_limits(job)
        return cost

    def choose_origin(self) -> None:
        job, findings = self.job, self.job.findings
        if not self.afresh:
            self.origin = recorded_origin(
                job.store, job.record, job.erased, findings, job.rebuilt_first
            )
            return
        state = copied(state_of(job.module))
        self.origin = given_origin(job.store, state, job.erased, findings, job.module)
        with findings.collecting():
            check_ids(job, compare_rows=job.fit_data.catalogue.positional)
            job.fit_data.require_rows(job.erased)

    @property
    def isolation(self) -> Isolation:
        return "checked" if self.compared and not self.job.findings.doubts else "assumed"

    @abstractmethod
    def check_set_up(self) -> None:
        """Add to the job's findings whatever in the Trainer, module and data cannot serve."""

    @abstractmethod
    def plan(self) -> Cost:
        """Decide what to train. It is called only if the checks refused nothing."""

    @abstractmethod
    def train(self, request: int) -> Retrained:
        """Train, and record the result as a draft of that request."""
